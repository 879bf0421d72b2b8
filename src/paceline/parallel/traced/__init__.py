"""The graph of a model that is not an `nn.Sequential`.

It is made as `torch.distributed.pipelining` makes its own: `torch.export` traces the model, with a
`pipe_split` marker at each boundary. `carving` says why the cutting is done here.
"""
