"""Layers that run one by one, on copies as in different processes, equal the plain model."""

import copy
import dataclasses
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from paceline.errors import UsageError
from paceline.parallel.graph import Splitter
from paceline.parallel.values import tensors_in
from paceline.state import absent, randomness, tree


def cut_everywhere(graph, args, kwargs):
    """Each layer gets dense copies of its inputs, and hands on dense copies of its outputs."""

    def travelled(value):
        dense = torch.contiguous_format
        return pytree.tree_map_only(torch.Tensor, lambda t: t.clone(memory_format=dense), value)

    values = dict(zip(graph.inputs, graph.flatten(args, kwargs), strict=True))
    for layer in graph.layers:
        results = layer(*(travelled(values[number]) for number in layer.inputs))
        tree.require_encodable(results, layer.name)
        values.update(zip(layer.outputs, map(travelled, results), strict=True))
    return graph.unflatten([values[number] for number in graph.outputs])


class Pair:
    def __init__(self, model):
        self.model = model.double()
        self.plain = copy.deepcopy(self.model)
        self.splitter = Splitter(self.model)

    def check(self, *args, mode=None, **kwargs):
        graph = self.splitter.graph(args, kwargs, mode)
        outputs = []
        for run in (
            lambda: cut_everywhere(graph, args, kwargs),
            lambda: self.plain(*copy.deepcopy(args), **kwargs),
        ):
            torch.manual_seed(1)
            output = run()
            tensors = tensors_in(vars(output) if isinstance(output, Result) else output)
            sum(tensor.sin().sum() for tensor in tensors).backward()
            outputs.append((type(output), tensors))
        assert outputs[0][0] is outputs[1][0]
        ours, theirs = (
            [tensors, [p.grad for p in model.parameters()], list(model.buffers())]
            for (_, tensors), model in zip(outputs, (self.model, self.plain), strict=True)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)
        return graph


def names(graph):
    return [layer.name for layer in graph.layers]


def floats(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.steps = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.steps(self, *args, **kwargs)


def three(forward, **more):
    return Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4), **more)


@dataclasses.dataclass(frozen=True)
class Result:
    first: torch.Tensor
    second: torch.Tensor


def test_a_sequential_is_flattened_and_never_traced():
    twice = nn.Linear(4, 4)
    hooked = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    hooked.register_forward_hook(lambda module, args, output: 2 * output)
    fork = Net(lambda self, x: {"x": x, "pair": (x.sin(), 3)} if x.sum() > -1e9 else None)
    join = Net(lambda self, given: given["x"] * given["pair"][0] * given["pair"][1])
    inner = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    pair = Pair(nn.Sequential(twice, inner, fork, join, hooked, twice))
    graph = pair.check(floats(3, 4))
    assert names(graph) == ["0", "1.0", "1.1", "2", "3", "4", "5"]
    assert graph.layers[0].parameters == graph.layers[-1].parameters == ("0.weight", "0.bias")
    assert "1.0.running_mean" in graph.layers[1].buffers
    assert pair.check(floats(5, 4)) is graph is pair.splitter.follow(graph.recipe)
    with pytest.raises(UsageError, match="takes one input"):
        graph.flatten((1, 2), {})


def test_a_sequential_keeps_the_calls_of_one_norm_together():
    norm, scale = nn.BatchNorm1d(4), Net(lambda self, x: x * self.factor)
    scale.register_buffer("factor", torch.tensor(2.0))
    pair = Pair(nn.Sequential(scale, norm, nn.Linear(4, 4), norm, nn.Tanh(), scale))
    assert names(pair.check(floats(3, 4))) == ["0", "1", "4", "5"]


def test_a_sequential_may_not_write_to_a_buffer_of_two_layers():
    counter = Net(lambda self, x: x * self.calls.data.add_(1))
    counter.register_buffer("calls", torch.zeros(()))
    with pytest.raises(UsageError, match=r"layer 0 writes to the buffer 0\.calls"):
        Pair(nn.Sequential(counter, nn.Linear(4, 4), counter)).check(floats(3, 4))


def test_a_result_that_a_sequentials_module_keeps_is_warned_of():
    keeper = Net(lambda self, x: setattr(self, "penalty", x.square().mean()) or x, penalty=0)
    with pytest.warns(UserWarning, match=r"keeps a result in 1\.penalty"):
        Pair(nn.Sequential(nn.Linear(4, 4), keeper)).check(floats(3, 4))


def test_a_resnet_updates_its_live_statistics_once_in_each_mode():
    def block(self, x):
        out = self.norm(self.conv(x))
        out += x
        return self.relu(out)

    def forward(self, x):
        x = self.layer1(self.relu(self.norm(self.conv(x))))
        return self.fc(torch.flatten(F.adaptive_avg_pool2d(x, 1), 1))

    def parts(inputs):
        conv = nn.Conv2d(inputs, 2, 3, padding=1, bias=False)
        return {"conv": conv, "norm": nn.BatchNorm2d(2), "relu": nn.ReLU(inplace=True)}

    blocks = nn.Sequential(Net(block, **parts(2)), Net(block, **parts(2)))
    pair = Pair(Net(forward, **parts(3), layer1=blocks, fc=nn.Linear(2, 5)))
    graph = pair.check(floats(4, 3, 4, 4))
    assert names(graph) == ["conv", "norm", "relu", "layer1.0", "layer1.1", "fc"]
    assert [len(layer.buffers) for layer in graph.layers] == [0, 3, 0, 3, 3, 0]
    for model in (pair.model, pair.plain):
        model.norm.running_mean = torch.ones(2, dtype=torch.float64)
        model.fc.weight.data = model.fc.weight.data + 1
    assert pair.check(floats(3, 3, 4, 4)) is graph
    assert pair.check(floats(1, 3, 4, 4)) is not graph
    pair.model.eval(), pair.plain.eval()
    pair.check(floats(4, 3, 4, 4), mode="eval")
    pair.model.train(), pair.plain.train()
    assert pair.check(floats(4, 3, 4, 4)) is graph


def test_gpt2_takes_any_length_with_one_trace():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    pair = Pair(transformers.GPT2LMHeadModel(config))

    def check(*shape):
        mask = torch.ones(shape, dtype=torch.long)
        mask[0, -1] = 0
        return pair.check(input_ids=torch.randint(11, shape), attention_mask=mask)

    graph = check(4, 6)
    inner = ["wte", "wpe", "drop", "h.0", "h.1", "ln_f"]
    assert names(graph) == [*(f"transformer.{name}" for name in inner), "lm_head"]
    assert graph.layers[0].parameters == graph.layers[-1].parameters == ("transformer.wte.weight",)
    assert all(check(*shape) is graph for shape in [(2, 2), (3, 3), (5, 16), (2, 9)])


def test_a_follower_makes_the_same_graph_without_data_or_weights():
    def forward(self, tokens):
        x = self.embed(tokens) + self.places[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], dtype=x.dtype)
        return self.encoder(x, mask, is_causal=True) @ self.embed.weight.T

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    places = nn.Parameter(torch.randn(9, 4))
    pair = Pair(Net(forward, embed=nn.Embedding(7, 4), places=places, encoder=encoder))
    graph = pair.check(torch.randint(7, (3, 5)))
    assert names(graph) == ["embed", "encoder.layers.0", "encoder.layers.1"]
    assert pair.check(torch.randint(7, (2, 8))) is graph
    assert pair.check(torch.randint(7, (1, 3))) is pair.check(torch.randint(7, (1, 6)))

    other = copy.deepcopy(pair.model)
    other.notes = notes = [1]
    gone = [p for name, p in other.named_parameters() if name not in graph.layers[1].parameters]
    for parameter in gone:
        absent.release(parameter)

    def looks():
        modules = [(dict(vars(m)), dict(m._parameters)) for m in other.modules()]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in other.modules()]
        ids = [{k: id(v) for k, v in part.items()} for both in modules for part in both]
        return ids, hooks, tree.digest(randomness.capture())

    before = looks()
    followed = Splitter(other).follow(graph.recipe)
    assert looks() == before and other.notes is notes and all(map(absent.is_absent, gone))
    values = dict(zip(graph.inputs, graph.flatten([torch.randint(7, (4, 4))], {}), strict=True))
    first, *seconds = graph.layers[0], graph.layers[1], followed.layers[1]
    values.update(zip(first.outputs, first(*map(values.get, first.inputs)), strict=True))
    results = []
    for second in seconds:
        torch.manual_seed(0)
        results.append(second(*map(values.get, second.inputs)))
    torch.testing.assert_close(*results)


def test_skips_and_branches_keep_their_own_edges():
    def forward(self, batch, scale):
        top = self.down(batch.x)
        left = self.left(top).tanh()
        right = self.right(top.view(top.shape[0], 2, 2).flip(1).flatten(1))
        return Result(self.up(torch.cat([self.left(left + right), top], 1)) * scale, self.bias)

    parts = {name: nn.Linear(4, 4) for name in ("down", "left", "right")}
    pair = Pair(Net(forward, **parts, up=nn.Linear(8, 2), bias=nn.Parameter(torch.ones(1))))
    batch = namedtuple("Batch", "x")(floats(3, 4))
    graph = pair.check(batch, scale=2)
    assert names(graph) == ["down", "left", "right", "left@2", "up"]
    down, left, right, again, _ = graph.layers
    assert not set(left.outputs) & set(right.inputs)
    assert set(down.outputs) & set(again.inputs)
    assert pair.check(batch, scale=3) is not graph


def test_a_trace_serves_only_shapes_that_pass_its_guards():
    def forward(self, x):
        x = self.a(x)
        return self.c(self.b(x.squeeze(0) * (2 if x.shape[1] % 2 else 3))) / x.shape[1]

    pair = Pair(three(forward))
    graphs = {length: pair.check(floats(2, length, 4)) for length in (2, 3, 4, 5, 6, 7)}
    assert graphs[3] is graphs[5] is graphs[7]
    assert graphs[4] is graphs[6] is not graphs[3]
    pair.check(floats(1, 3, 4))


def test_a_loop_over_the_batch_is_traced_for_each_size():
    pair = Pair(three(lambda self, x: self.b(sum(self.a(x)[i : i + 1] for i in [len(x) - 1]))))
    first = pair.check(floats(2, 4))
    assert pair.check(floats(3, 4)) is not first
    assert pair.check(floats(2, 4)) is first


def through_a_view(self, x):
    x = self.a(x)
    part = x[:, :2]
    y = self.b(x.clone())
    part.mul_(y[:, :2].detach())
    return self.c(x) + y


def to_the_input(self, x):
    y = self.a(x.clone())
    x[:, 0] = y[:, 0]
    return self.c(self.b(y) + x)


def to_a_buffer(self, x):
    x = self.a(x)
    self.mean.data.add_(x.mean(0).detach())
    self.mean += 1
    return self.c(self.b(x) + self.mean)


def other_strides(self, x):
    x = self.a(x[:, None] * x[:, :, None]).transpose(1, 2)
    return self.c(self.b(x) + x.transpose(1, 2).contiguous().view(-1, 16)[:, None, :4])


def regions(self, x):
    with torch.no_grad():
        y = self.b(self.a(x))
    with torch.autocast("cpu", enabled=False):
        return self.c(x) * y * torch.tensor([1.0, 2, 3, 4]) * self.table


def branching(self, x):
    either = lambda x: self.b(x), lambda x: self.b(x.cos())
    return self.c(torch.cond(x.shape[0] - 4 + 0 * x.sum() > 0, *either, (self.a(x),)))


def masked(self, x):
    return self.c(self.b(self.a(x)[x[:, 0] > x[:, 0].min()]))


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (through_a_view, "ac"),
        (to_the_input, "ac"),
        (to_a_buffer, "ac"),
        (other_strides, "abc"),
        (regions, "abc"),
        (masked, "abc"),
        (branching, "ac"),
        (lambda self, x: self.c(self.a(x)) @ self.listed[0], "ac"),
        (lambda self, x: self.c(checkpoint(self.b, self.a(x), use_reentrant=False)), "abc"),
    ],
)
def test_no_cut_changes_the_result(forward, layers):
    model = three(forward, table=torch.arange(4.0))
    model.register_buffer("mean", torch.zeros(4))
    model.listed = [model.b.weight]
    pair = Pair(model)
    pair.check(floats(3, 4))
    pair.model.table = pair.plain.table = torch.ones(4)
    assert "".join(names(pair.check(floats(5, 4)))) == layers


def test_autocast_applies_as_the_layers_run():
    model, x = three(lambda self, x: self.c(self.b(self.a(x)).float() + x)), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(Splitter(model).graph([x], {})(x), model(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, r"test_graph.py:\d+ .* depends on the values"),
        (lambda self, x: x * random.random(), "Python's random"),
        (lambda self, x: x * np.random.rand(), "numpy.random"),
        (lambda self, x: setattr(self, "last", x), "changes the attribute last"),
        (lambda self, x: self.seen.append(1), "changes the attribute seen"),
        (lambda self, x: setattr(self, "mean", x[0].detach()), "replaces the buffer mean"),
        (lambda self, x: self.table.add_(x[0].detach()), "table, a tensor that is not a buffer"),
        (lambda self, x: self.table.add_(1), "table, a tensor that is not a buffer"),
        (lambda self, x: setattr(self.b.bias, "data", x[0]), "assigns to a tensor's .data"),
        (lambda self, x: Reversed.apply(x), "ReversedBackward"),
        (lambda self, x: checkpoint(self.c, x, use_reentrant=True), "use_reentrant=False"),
        (lambda self, x: torch.inference_mode()(self.c)(x).clone(), "inference_mode"),
        (lambda self, x: x.register_hook(torch.neg) and x, "a hook on a tensor"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(step, cause):
    def forward(self, x):
        result = step(self, x := self.a(x))
        return self.b(x if result is None else result)

    model = three(forward, seen=[], table=torch.zeros(4))
    model.register_buffer("mean", mean := torch.zeros(4))
    before = tree.digest(randomness.capture())
    with pytest.raises(UsageError, match=f"{cause}.*nn.Sequential"):
        Splitter(model).graph([torch.ones(1, 4)], {})
    assert tree.digest(randomness.capture()) == before
    assert model.mean is mean and not model.seen and not hasattr(model, "last")


def test_layers_that_come_and_go_are_refused():
    model = three(lambda self, x: self.b(self.a(x)) if self.training else self.a(x))
    splitter = Splitter(model)
    splitter.graph([torch.ones(1, 4)], {}, "train")
    model.eval()
    with pytest.raises(UsageError, match=r"other layers .*\(b\)"):
        splitter.graph([torch.ones(1, 4)], {}, "eval")
