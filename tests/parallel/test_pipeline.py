"""The runners against plain PyTorch, with a thread for each process."""

import copy
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from parallel import pipeline_group
from parallel.pipeline_group import sgd, step
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from paceline.cluster.description import Machine
from paceline.errors import UsageError
from paceline.parallel.graph import Graph, Layer
from paceline.parallel.pipeline import runner as running
from paceline.parallel.pipeline import survey
from paceline.parallel.pipeline.runner import micro_batches
from paceline.parallel.placement.costs import LayerCost, ModelProfile

group, mails = pipeline_group.group, pipeline_group.mails


@pytest.fixture(autouse=True)
def doubles():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Do(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.own = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.own)


def mlp(tied=False):
    a, b, c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    if tied:
        c.weight = a.weight
    return nn.Sequential(a, nn.ReLU(inplace=True), b, nn.Tanh(), c)


def data(size=11):
    return torch.randn(size, 4), torch.randn(size, 4)


PLACES = [
    "stages=1",
    "cut=1",
    "cut=1,on=0/1",
    "stages=3,cut=1/4",
    "stages=3,cut=3,on=1+2/0",
    "stages=3,cut=1/3,on=0+1/2/1+2",
    "cut=1/2/4,on=0/0/1/0",
    "cut=even",
    "stages=3,cut=auto",
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "how", ["schedule=1f1b", "ahead=3,behind=2", "schedule=gpipe", "schedule=gpipe,recompute=true"]
)
def test_gradients_are_the_plain_models(group, place, how):
    model = mlp(tied=True)
    split = group(f"{place},{how}", model, data()[0]).start()
    for size in (11, 1, 3, 40):
        x, y = data(size)
        (loss := mse_loss(model(x), y)).backward()
        assert_close(split.run(x, y), loss.detach())
        split.assert_gradients(model)


def test_micro_batches_cover_the_piece_evenly_and_avoid_single_samples():
    for size in range(1, 40):
        for asked in range(1, 12):
            spans = micro_batches(size, asked)
            assert [n for span in spans for n in range(*span)] == list(range(size))
            sizes = [stop - start for start, stop in spans]
            assert min(2, size) <= min(sizes) >= max(sizes) - 1
            assert len(spans) == asked or size < 2 * asked


def test_a_micro_batch_without_weight_is_left_out(group):
    model, (x, _) = mlp(), data(8)
    y = torch.tensor([0, -100, -100, -100, 1, 2, 3, -100])
    split = group("cut=2,micro_batches=4", model, x).start()
    weigh = {"weigh": lambda y: (y >= 0).sum()}
    assert split.run(x, y * 0 - 100, cross_entropy, batch=y * 0 - 100, **weigh).isnan()
    split.run(x, y, cross_entropy, batch=y, **weigh)
    cross_entropy(model(x), y).backward()
    split.assert_gradients(model)
    assert [action.kind[0] for action in split.stations[1].actions] == list("ffbfbb")
    assert [action.kind[0] for action in split.stations[0].actions] == list("flb" * 3 + "b")


@pytest.mark.parametrize("more", ["", ",recompute=true,schedule=gpipe", ",on=0/1/2"])
def test_values_of_every_kind(group, more):
    def first(x, a, b, c):
        sizes, unused = (len(x), None), c(x)
        return {"t": a(x).T, "n": x.argmax(1), "still": b(x).detach(), "u": unused, "s": sizes}

    def second(v, a):
        assert not v["still"].requires_grad
        flat = v["t"].T.view(-1).mul_(2)  # which needs the strides that it had
        return a(flat.view(v["s"][0], 4)) * v["n"][:, None] + v["still"], v["u"], v["n"]

    lines = [nn.Linear(4, 4) for _ in range(5)]
    model = nn.Sequential(
        Do(first, *lines[:3]), Do(second, lines[3]), Do(lambda v, a: (a(v[0]), *v), lines[4])
    )
    x, y = data()
    split = group(f"stages=3,cut=1/2{more}", model, x).start()
    split.run(x, y, lambda out, y: mse_loss(out[0], y))
    mse_loss(model(x)[0], y).backward()
    assert lines[2].weight.grad is None
    split.assert_gradients(model)


@pytest.mark.parametrize("on", ["1/2/0", "0/1/2", "0+2/1/0+2"])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe,recompute=true"])
def test_a_value_goes_to_each_reader_and_its_gradients_are_summed(group, monkeypatch, on, schedule):
    def graph_of(model):
        def layer(n, inputs, function):
            return Layer(str(n), inputs, (n + 1,), (f"{n}.weight", f"{n}.bias"), (), function)

        layers = (
            layer(0, (0,), lambda x: (model[0](x),)),
            layer(1, (1,), lambda a: (model[1](a).tanh(),)),
            layer(2, (0, 1, 2), lambda x, a, b: (model[2](a * b) * x,)),
        )
        return Graph(model, layers, (0,), (3, 1, 0), lambda args, _: args, tuple)

    def splitter(model, device):
        graph = graph_of(model)
        return SimpleNamespace(graph=lambda *_: graph, follow=lambda *_: graph)

    def loss_fn(out, y):
        return mse_loss(out[0] + out[1] * out[2], y)

    monkeypatch.setattr(running, "Splitter", splitter)
    model, (x, y) = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), data()
    split = group(f"stages=3,cut=1/2,on={on},schedule={schedule}", model, x).start()
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    split.run(ours * 2, y, loss_fn)
    loss_fn(graph_of(model)(theirs * 2), y).backward()
    split.assert_gradients(model)
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("on", ["1/0", "0/1"])
def test_a_frozen_first_stage_that_overwrites_the_batch(group, on):
    model, (x, y) = nn.Sequential(nn.ReLU(inplace=True), *mlp()), data()
    model[1].requires_grad_(False)
    split = group(f"cut=2,on={on},schedule=gpipe,recompute=true", model, x).start()
    split.run(x, y)
    mse_loss(model(x), y).backward()
    split.assert_gradients(model)


def test_recomputation_replays_dropout_and_buffers(group):
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    drop, calls = nn.Dropout(inplace=True), []
    counter = Do(lambda x: calls.append(1) or x)
    model = nn.Sequential(normed, nn.BatchNorm1d(4), drop, counter, nn.Linear(4, 4), nn.Dropout())
    x, y = data(12)
    spec = "stages=1,cut=2,on=0/0,schedule=gpipe,recompute=true,micro_batches=3"
    split = group(spec, model, x).start()
    torch.manual_seed(1)
    split.run(x, y)
    assert len(calls) == 6
    following = torch.rand(1)
    torch.manual_seed(1)
    for rows in torch.arange(12).split(4):
        (mse_loss(model(x[rows]), y[rows]) / 3).backward()
    assert following == torch.rand(1)
    split.assert_gradients(model)
    assert_close(split.stations[0].model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("how", "most"),
    [("1f1b", 2), ("1f1b,ahead=2", 4), ("gpipe", 6), ("gpipe,recompute=true", 1), ("pipedream", 2)],
)
def test_activations_live_no_longer_than_they_must(group, how, most):
    saved, spent, counts = [], [], []

    def watch(x):
        assert not any(each() is not None for each in spent)
        saved.append(weakref.ref((x := x.exp()).untyped_storage()))
        counts.append(sum(each() is not None for each in saved))
        spent.append(weakref.ref((x := x + 1).untyped_storage()))
        return x

    model = nn.Sequential(nn.Linear(4, 4), Do(watch), Do(torch.neg), nn.Linear(4, 4))
    x, y = data(12)
    split = group(f"cut=3,micro_batches=6,schedule={how}", model, x).start()
    split.run(x, y)
    split.each(lambda runner, _: runner.flush())
    assert max(counts) == most
    assert not any(each() is not None for each in saved)


def test_autocast_covers_forward_and_its_repetition_but_not_backward(group):
    seen = set()

    def watch(x):
        x.register_hook(lambda g: seen.add(("backward", torch.is_autocast_enabled("cpu"))))
        seen.add(("forward", x.dtype))
        return x

    model, (x, y) = nn.Sequential(nn.Linear(4, 4), Do(watch), nn.Linear(4, 4)).float(), data()
    spec = "cut=2,recompute=true"
    split = group(spec, model, x.float(), autocast_type=torch.bfloat16).start()
    split.run(x.float(), y.float(), lambda out, y: mse_loss(out.float(), y))
    assert seen == {("forward", torch.bfloat16), ("backward", False)}
    mse_loss(model(x.float()), y.float()).backward()
    split.assert_gradients(model, atol=0.02, rtol=0.05)


def delayed(model, delays, passes):
    """Each update's gradient is taken where a parameter was so many updates ago."""
    optimizer, stale, losses = sgd(model), copy.deepcopy(model), []
    for updates in passes:
        history = []
        for n, (x, y, lr) in enumerate(updates):
            history.append(copy.deepcopy(model.state_dict()))
            for name, weight in stale.named_parameters():
                weight.data, weight.grad = history[max(0, n - delays[name])][name], None
            losses.append(mse_loss(stale(x), y))
            losses[-1].backward()
            pairs = zip(model.parameters(), stale.parameters(), strict=True)
            if losses[-1].isfinite():
                step(optimizer, {weight: old.grad for weight, old in pairs}, lr)
    return torch.stack(losses).detach()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize(
    ("place", "by_layer"),
    [
        ("stages=1", {0: 0, 2: 0, 4: 0}),
        ("cut=3", {0: 1, 2: 1, 4: 0}),
        ("cut=3,on=0/1", {0: 1, 2: 1, 4: 0}),
        ("stages=3,cut=1/4", {0: 2, 2: 1, 4: 0}),
        ("stages=3,cut=1/4,on=2/0/1", {0: 2, 2: 1, 4: 0}),
        ("cut=1/3/4,on=0/1/1/0", {0: 3, 2: 2, 4: 0}),
    ],
)
def test_pipedream_is_a_serial_loop_with_delays(group, place, by_layer, m, tied):
    model, losses, passes = mlp(tied), [], []
    model[0] = Do(lambda x, a: a(a(x)), model[0])  # so that the first stage saves its weight too
    split = group(f"{place},schedule=pipedream,micro_batches={m}", model, data()[0]).start()
    for batches in (6, 1, 3):
        passes.append([])
        for n in range(batches):
            (x, y), lr = data(4 * m), 0.2 / (1 + n)
            y[0, 0] *= torch.nan if n == 3 else 1
            for shares in split.shares:
                shares.optimizer.param_groups[0]["lr"] = lr
            losses.append(split.run(x, y))
            passes[-1] += [(x, y, lr) for x, y in zip(x.chunk(m), y.chunk(m), strict=True)]
        split.each(lambda runner, _: runner.flush())
        assert not any(station.mail._boxes for station in split.stations)
    delays = {name: by_layer[int(name[0])] for name, _ in model.named_parameters()}
    expected = delayed(model, delays, passes).view(-1, m).mean(1)
    assert_close(torch.stack(losses), expected, equal_nan=True)
    for shares in split.shares:
        assert_close(shares.tensors, {name: model.get_parameter(name) for name in shares.tensors})


def test_a_pipedream_stage_keeps_one_version_for_each_later_stage_and_its_own(group):
    model = nn.Sequential(*(Do(lambda x, a: a(a(x)), nn.Linear(4, 4)) for _ in range(3)))
    split = group("stages=3,cut=1/2,schedule=pipedream", model, data()[0]).start()
    for _ in range(5):
        split.run(*data())
    for stage, process in enumerate([1, 2, 0]):
        saved = [each.tensor for each in split.runners[process]._stash._saved]
        weights = [split.stations[process].model[stage].own[0].weight]
        weights += [tensor for tensor in saved if tensor.shape == (4, 4)]
        assert len({weight.data_ptr() for weight in weights}) == 3 - stage
    split.each(lambda runner, _: runner.flush())


def test_pipedream_still_notices_an_overwritten_activation(group):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(4, 4))
    split = group("stages=1,cut=3,on=0/0,schedule=pipedream", model, data()[0]).start()
    split.run(*data())
    with pytest.raises(RuntimeError, match="in-place"):
        split.runners[0].flush()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("schedule=pipedream,recompute=true", "Leave recompute out"),
        ("schedule=pipedream,stages=3,on=1+2/0", r"Leave the \+ out"),
        ("cut=head", "no such layer"),
        ("cut=1/2", "makes 3 stages"),
        ("cut=2,on=1/1", "each of the processes"),
    ],
)
def test_refusals(group, spec, message):
    with pytest.raises(UsageError, match=message):
        group(spec, mlp(), data()[0]).start()


def test_pipedream_refuses_gradients_that_no_stage_would_use(group):
    x, y = data()
    split = group("stages=1,schedule=pipedream", mlp(), x).start()
    with pytest.raises(UsageError, match="Detach it"):
        split.run(x.clone().requires_grad_(), y)
    with pytest.raises(UsageError, match=r"uses 0\.bias"):
        split.run(x, y, lambda out, y: mse_loss(out, y) + split.stations[0].model[0].bias.sum())


def test_noise_does_not_tell_equal_devices_apart():
    assert survey.settled_speeds([1.0, 1.2, 1.1], [1, 1, 1]) == [1, 1, 1]
    assert survey.settled_speeds([1.0, 3.3], [1, 1 / 3]) == [1, 1 / 3]
    assert survey.settled_speeds([2.03, 1.0, 1.15], [1, 1, 1]) == [0.5, 1, 1]
    layers = tuple(LayerCost(f"block.{n}", 0, 0, {f"w{n}": 8}, 4, (), ()) for n in range(4))
    times = [[1.0, 2.0], [1.2, 2.0], [1.0, 2.1], [3.0, 6.0]]
    smooth = survey.smoothed(ModelProfile(layers, {}, (), ()), times).layers
    assert [layer.forward for layer in smooth] == [1.1, 1.1, 1.1, 3.0]


@pytest.mark.parametrize(("slowness", "layers"), [((1, 1), 4), ((1, 3), 2), ((3, 1), 6)])
def test_the_cut_follows_the_measured_speeds(group, monkeypatch, slowness, layers):
    real = survey.profile

    def profile(graph, values, pace, halved):
        measured, took = real(graph, values), pace(0)
        timed = (replace(x, forward=took, backward=2 * took) for x in measured.layers)
        return replace(measured, layers=tuple(timed))

    monkeypatch.setattr(survey, "profile", profile)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    split = group("micro_batches=16", model, data(32)[0])
    for station, factor in zip(split.stations, slowness, strict=True):
        station.pace = lambda _, factor=factor: factor
    holdings = split.start().arrangement.holdings
    assert sum(holding.members == (1,) for holding in holdings.values()) == 2 * layers


@pytest.mark.parametrize(("chores", "layers"), [((0, 0), 4), ((12 / 64, 0), 6)])
def test_the_lead_holds_less_for_a_costly_loss(group, monkeypatch, chores, layers):
    def profile(graph, values, pace, halved, real=survey.profile):
        measured = real(graph, values)
        timed = (replace(x, forward=1, backward=2) for x in measured.layers)
        return replace(measured, layers=tuple(timed))

    monkeypatch.setattr(survey, "profile", profile)
    monkeypatch.setattr(survey, "_chores", lambda station: chores)  # four layers' time for 64 bytes
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    holdings = group("micro_batches=16", model, data(32)[0]).start().arrangement.holdings
    assert sum(holding.members == (1,) for holding in holdings.values()) == 2 * layers


def test_pace_is_part_of_each_action(group):
    split = group("cut=2,micro_batches=2", mlp(), data()[0], pace=lambda _: time.sleep(0.005))
    split.start().run(*data())
    assert all(a.stop - a.start >= 0.005 for station in split.stations for a in station.actions)


def test_a_model_that_outgrows_the_stated_memory_is_refused(group):
    machines = [Machine("a", memory=100), Machine("b", memory=100)]
    with pytest.raises(UsageError, match="does not fit"):
        group("stages=2", mlp(), data()[0], machines=machines).start()


def test_strings_and_lists_of_numbers_are_cut_with_their_samples(group):
    def loss_fn(output, y):
        target, kinds, gains, shape = y
        assert shape == (1,) * 8
        scales = torch.tensor([len(kinds[n]) * gains[n] for n in range(len(output))])
        return mse_loss(output * scales[:, None], target)

    model, (x, y) = mlp(), data(8)
    y = y, tuple("a" * n for n in range(8)), list(range(8)), (1,) * 8
    split = group("cut=2,micro_batches=4", model, x).start()
    split.run(x, y, loss_fn)
    loss_fn(model(x), y).backward()
    split.assert_gradients(model)
