"""The graph of a model that is not an `nn.Sequential`.

It is made as `torch.distributed.pipelining` makes its own: `torch.export` traces the model, with a
`pipe_split` marker at each boundary. But `pipeline()` fixes every shape, binds the buffers of the
moment and interprets its stages node by node, so the cutting is done here.
"""
