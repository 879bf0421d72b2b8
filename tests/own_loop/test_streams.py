"""`run.batches` on any iterable, and on loaders with a `collate_fn`. The oracle is a plain loop."""

import random
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from live import faults
from live.interrupting import checkpoints, cut_power, die
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from own_loop.scripts.common import mlp, points
from sim.simulating import CHANGING, UNEVEN, machines, simulate
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import paceline
from paceline.worker import placement
from paceline.worker.data import streams

EPOCHS = 3
EVEN = ("--strategy", "sync:balance=false")

ASYNC = "async:lr_scale=1"  # so that a row's weight counts its steps


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: np.ndarray
    names: list[str]

    def __iter__(self):
        assert self.names == [str(label) for label in self.y]
        return iter((self.x, torch.from_numpy(self.y)))


class Shuffled(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)).tolist())


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def drawn(data, batches=None):
    """Of random sizes, from all three global generators."""
    for _ in range(batches) if batches else count():
        x, y = data[torch.randint(len(data), (random.randint(1, 17),))]
        yield x + np.random.randn(), y


def from_generator(data, generator):
    for _ in range(7):
        x, y = data[generator.integers(len(data), size=10)]
        yield Pair(x, y.numpy(), [str(label) for label in y.tolist()])


def dropping(samples):
    kept = [(x, y) for x, y in samples if y > 1]
    return default_collate(kept) if kept else None


def mixing(samples):
    x, y = default_collate(samples)
    return 0.7 * x + 0.3 * x.flip(0), y


def pairing(samples):
    assert len(samples) % 2 == 0
    x, y = default_collate(samples)
    return x - x.mean(0), y


def sources(data):
    """For each name, a function that gives an epoch's batches."""
    endless, generator = drawn(data), np.random.default_rng(0)
    own = torch.Generator().manual_seed(1)
    loaders = {
        "iterable": DataLoader(Shuffled(data), 12),
        "subclass": Doubling(data, 12, shuffle=True, generator=own),
        "list": [data[start : start + 11] for start in range(0, len(data), 11)],
        "dropping": DataLoader(data, 6, shuffle=True, collate_fn=dropping),
        "mixing": DataLoader(data, 12, shuffle=True, collate_fn=mixing),
        "pairing": DataLoader(data, 10, shuffle=True, collate_fn=pairing),
    }
    return {name: lambda each=each: each for name, each in loaders.items()} | {
        "random": lambda: drawn(data, 7),
        "own generator": lambda: from_generator(data, generator),
        "sliced": lambda: islice(endless, 7),
        "endless": lambda: endless,
    }


NAMES = list(sources(points(80)))


def stepping(form, run, optimizer):
    return run.step if form == "run" else lambda loss: (optimizer.step(), optimizer.zero_grad())


def train(name, form="script", body=None, norm=False, **settings):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, data = mlp(), points(80)
    model = nn.Sequential(model, nn.BatchNorm1d(3).double()) if norm else model
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    source, steps = sources(data)[name], 0
    run = None if form == "plain" else paceline.join(model, optimizer, **settings)
    finish = stepping(form, run, optimizer)
    for epoch in run.epochs(EPOCHS) if run else range(EPOCHS):
        for batch in run.batches(source()) if run else source():
            if batch is None:
                continue
            body and body(run)
            x, y = batch
            steps = (run.steps if run else steps) + 1
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            finish(loss)
            if name == "endless" and (run.steps if form == "run" else steps) == 7 * (epoch + 1):
                break
        assert loss.isfinite()
    return model.state_dict()


def train_all(names, **arguments):
    """One loop after another, twice over, so that one launch covers them all."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, data, form = mlp(), points(80), arguments.pop("form")
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    run = None if form == "plain" else paceline.join(model, optimizer, **arguments)
    finish = stepping(form, run, optimizer)
    made = sources(data)
    for name in 2 * names:
        for number, batch in enumerate(run.batches(made[name]()) if run else made[name]()):
            if batch is None:
                continue
            x, y = batch
            assert len(x) <= arguments.get("micro_batch", len(x))
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            finish(loss)
            if name == "endless" and number == 4:
                break
    return model.state_dict()


def assert_plain(results, expected):
    first, *others = results.values() if isinstance(results, dict) else results
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", ["script", "run"])
def test_without_a_launcher_the_bits_are_the_same(name, form):
    plain = train(name, "plain"), torch.rand(1), random.random()
    ported = train(name, form), torch.rand(1), random.random()
    torch.testing.assert_close(ported, plain, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["script", "run"])
def test_the_end_of_a_stream_leaves_the_buffers_alone(form):
    plain = train("iterable", "plain", norm=True)
    torch.testing.assert_close(train("iterable", form, norm=True), plain, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_micro_batches(name):
    assert_plain([train(name, "run", micro_batch=3)], train(name, "plain"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cluster", [UNEVEN, CHANGING], ids=["uneven", "changing"])
def test_simulated_workers(tmp_path, name, cluster):
    run = simulate(tmp_path, lambda: train(name, "run"), cluster).finished()
    assert_plain([run.result], train(name, "plain"))
    assert len({each["worker"] for each in run.contributions()}) > 2


FINITE = [name for name in NAMES if name != "endless"]


@pytest.mark.parametrize(
    ("form", "names", "flags"),
    [
        ("script", NAMES, ()),
        ("run", FINITE, ()),
        ("run", FINITE, ("--strategy", "sync:via=server")),
    ],
    ids=["script", "run", "server"],
)
def test_three_workers(tmp_path, form, names, flags):
    run = launch(tmp_path, train_all, 3, *flags, names=names, form=form).finished()
    assert_plain(run.results, train_all(names, form="plain"))
    assert {c["worker"] for u in run.events("update") for c in u["contributions"]} == {0, 1, 2}


def numbered(batches, widths=(1,)):
    """Each row is a unit vector of its own, in as many copies as its batch's width."""
    rows, start = torch.eye(400, dtype=torch.float64), 0
    for number in range(batches):
        size = 6 + 5 * number % 7
        yield rows[start : start + size, None].expand(-1, widths[number % len(widths)], -1)
        start += size


def count_rows(batches=20, widths=(1,), form="run", fault=None, every=1, restart=None, source=None):
    """Returns how often each row has counted, where every row weighs the same in its update."""
    mine = faults.Fault(*fault[1:], "kill") if fault and fault[0] == address() else None
    model = nn.Linear(400, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    run = paceline.join(model, optimizer)
    finish = stepping(form, run, optimizer)
    for x in run.batches(source or numbered(batches, widths)):
        restart is None or die(run, restart, 3)
        mine and mine.reached("forward")
        steps = run.steps % every == every - 1
        with nullcontext() if steps else run.no_sync():
            (loss := -model(x).mean()).backward()
        steps and finish(loss)
    return model.weight.detach()[0] - (0 if model.weight.grad is None else model.weight.grad[0])


def assert_each_row_counted_once(counted, batches=20):
    """A row adds one over its update's size. Returns the size of each row's update."""
    total = sum(len(batch) for batch in numbered(batches))
    sizes = 1 / counted[:total]
    torch.testing.assert_close(sizes, sizes.round())
    sizes = sizes.round().int().tolist()
    assert not counted[total:].any() and all(sizes.count(size) % size == 0 for size in sizes)
    return sizes


def own_sizes(batches=20):
    return [len(batch) for batch in numbered(batches) for _ in batch]


@pytest.mark.parametrize("strategy", [ASYNC, "ssp", "backup", "downpour", "sync:split=false"])
def test_other_strategies_take_each_batch_once_through_deaths(tmp_path, strategy):
    run = simulate(tmp_path, lambda: count_rows(40), CHANGING, strategy).finished()
    batches = sorted(each["span"][0] for each in run.contributions())
    assert batches == list(range(40)) and len(run.events("lost")) >= 1
    assert run.events("epoch")[0]["samples"] == len(own_sizes(40))
    assert (run.result[: len(own_sizes(40))] > 0).all()
    if strategy == ASYNC:
        assert assert_each_row_counted_once(run.result, 40) == own_sizes(40)


@pytest.mark.parametrize("strategy", ["local-sgd:steps=4", "easgd", "gossip", "hogwild", "lbfgs"])
def test_the_remaining_strategies_come_to_the_end_of_a_stream(tmp_path, strategy):
    run = simulate(tmp_path, lambda: count_rows(21), UNEVEN, strategy).finished()
    assert run.events("epoch")[0]["samples"] == len(own_sizes(21))


@pytest.mark.parametrize("strategy", [ASYNC, "local-sgd:steps=3", "sync"])
def test_another_worker_redoes_a_lost_workers_rows(tmp_path, strategy):
    run = launch(tmp_path, count_rows, 3, "--strategy", strategy, fault=(1, "forward", 2))
    assert run.finished() and faults.fired(tmp_path) == [1]
    assert run.events("epoch")[0]["samples"] == len(own_sizes())
    if strategy in (ASYNC, "sync"):
        assert assert_each_row_counted_once(run.results[0]) == own_sizes()


@pytest.mark.parametrize(
    ("widths", "at", "every", "updates"),
    [((1,), 3, 1, 20), ((1, 2), 3, 1, 21), ((1,), 20, 1, 21), ((1, 2), 3, 4, 21)],
    ids=["joined", "other shape", "last batch", "put off"],
)
def test_lost_rows_join_a_batch_or_make_their_own(tmp_path, widths, at, every, updates):
    arguments = {"widths": widths, "fault": (1, "forward", at), "every": every}
    run = launch(tmp_path, count_rows, 3, *EVEN, form="script", **arguments).finished()
    assert faults.fired(tmp_path) == [1] and run.events("requeued")
    assert run.events("epoch")[0]["samples"] == len(own_sizes())
    assert run.events("epoch")[0]["steps"] == updates
    if every == 1:
        assert assert_each_row_counted_once(run.results[0]) != own_sizes()
    else:
        assert (run.results[0][: len(own_sizes())] > 0).all()


def test_a_worker_that_comes_back_knows_of_the_lost_rows(tmp_path):
    flags = (*EVEN, "--max-restarts", 1, "--min-workers", 3)
    run = launch(tmp_path, count_rows, 3, *flags, form="script", widths=(1, 2), restart=0)
    assert len(run.finished().results) == 3 and run.events("requeued")
    assert assert_each_row_counted_once(run.results[0]) != own_sizes()


def until_rejoined():
    """Returns the batches that this process has had. A worker that has come back ends the run."""
    model, seen = nn.Linear(1, 1), []
    torch.manual_seed(0)
    run = paceline.join(model, torch.optim.SGD(model.parameters(), 0.0))
    for x in run.batches(torch.rand(4, 1) for _ in count()):
        die(run, 1, 3)
        (loss := model(x).mean()).backward()
        run.step(loss)
        seen.append(x)
        if placement.current.life and len(seen) == 5:
            run.stop()
    return seen


def test_a_worker_joins_without_a_pause(tmp_path):
    run = launch(tmp_path, until_rejoined, 2, "--strategy", "async", "--max-restarts", 1).finished()
    made = [each for update in run.events("update") for each in update["contributions"]]
    numbers = [each["span"][0] for each in made if each["worker"] == 1][-5:]
    torch.manual_seed(0)
    stream = [torch.rand(4, 1) for _ in range(max(numbers) + 1)]
    torch.testing.assert_close(run.results[1], [stream[n] for n in numbers], rtol=0, atol=0)


def until_power_cut(name, after, form):
    return train(name, form, lambda run: cut_power(run, after))


@pytest.mark.parametrize(
    ("name", "after", "form"),
    [
        ("random", 10, "script"),
        ("endless", 10, "run"),
        ("own generator", 10, "script"),
        ("subclass", 14, "script"),
        ("iterable", 14, "run"),
    ],
)
def test_a_resume_on_other_workers(tmp_path, name, after, form):
    """After 14 steps the second epoch has nothing left."""
    arguments = {"name": name, "after": after, "form": form}
    launch(tmp_path, until_power_cut, 2, "--checkpoint-every", f"{after}steps", **arguments)
    assert (tmp_path / "fired-power").exists() and checkpoints(tmp_path)[-1] >= after
    (tmp_path / "resumed").touch()
    run = launch(tmp_path, until_power_cut, 3, "--resume", **arguments).finished()
    assert_plain(run.results, train(name, "plain"))


def on_data(kind, local=False, check=True, scheduled=0, form="run"):
    torch.manual_seed(0)
    model, data = mlp(), points(80)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: max(0, 1 - n / (scheduled or 1))
    )
    run = paceline.join(model, optimizer, batch_scheduler=schedule if scheduled else None)
    batches = [data[start : start + 8] for start in range(0, 80, 8)]
    shared, finish = iter(batches), stepping(form, run, optimizer)

    def of(rank):
        match kind:
            case "later":
                return batches[:4] + batches[4 + rank :]
            case "shorter":
                return batches[: 6 - rank]
            case "own":
                return batches[rank::2]
            case "continued":
                return islice(shared, 5)
            case "flat":
                return [(torch.ones(8, 5), torch.ones(5))]
        return batches

    for _ in run.epochs(1 + (kind == "continued")):
        source = of if local else of(run.rank)
        for x, y in run.batches(source, local=local, check_data=check):
            kind == "continued" and cut_power(run, 7)
            (loss := F.cross_entropy(model(x), y)).backward()
            finish(loss)
    return run.steps


@pytest.mark.parametrize(
    ("kind", "phrase"), [("later", "of batch 4"), ("shorter", "ended after 5 batches")]
)
@pytest.mark.parametrize("form", ["script", "run"])
def test_streams_that_differ_end_the_run(tmp_path, kind, phrase, form):
    launch(tmp_path, on_data, 2, kind=kind, form=form).failed_with(phrase, "local=True")


def test_a_resume_that_would_repeat_an_earlier_epochs_batches_is_refused(tmp_path):
    launch(tmp_path, on_data, 1, "--checkpoint-every", "7steps", kind="continued")
    assert (tmp_path / "fired-power").exists()
    (tmp_path / "resumed").touch()
    run = launch(tmp_path, on_data, 1, "--resume", kind="continued")
    run.failed_with("not the one that the run has read", "anew for each epoch")


def test_a_batch_with_no_clear_rows_is_refused(tmp_path):
    run = simulate(tmp_path, lambda: on_data("flat"), machines(2))
    assert run.status == 1 and "batch[0] has 8 rows, and batch[1] has 5" in "".join(run.lines)


def test_the_same_local_data_on_two_workers_is_refused(tmp_path):
    simulate(tmp_path, lambda: on_data("same", True), machines(2)).failed_with("Leave local=True")
    launch(tmp_path, on_data, 2, kind="same", local=True).failed_with("Leave local=True out")
    assert simulate(tmp_path, lambda: on_data("same", True, False), machines(2)).result == 20


def test_a_schedule_for_one_workers_local_data_is_refused(tmp_path):
    run = simulate(tmp_path, lambda: on_data("own", True, scheduled=5), machines(2))
    assert run.status == 1 and "those of all workers, about 10" in "".join(run.lines)
    assert simulate(tmp_path, lambda: on_data("own", True, scheduled=10), machines(2)).result == 10


def left_by_one(at, plain=False):
    """The loader's processes load the stream, and one worker leaves the first of two loops."""
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(Shuffled(points(60)), 12, num_workers=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = None if plain else paceline.join(model, optimizer)
    for epoch in range(2):
        for number, (x, y) in enumerate(run.batches(loader) if run else loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if (epoch, number) == (0, at) and (plain or address() == 1):
                break
    return model.state_dict()


@pytest.mark.parametrize("at", [2, 4])
def test_one_worker_leaves_the_loop(tmp_path, at):
    run = launch(tmp_path, left_by_one, 2, hosts="ab", at=at).finished()
    assert_plain(run.results, left_by_one(at, plain=True))


def loading():
    """Returns how many samples this worker has loaded in the last 40 batches."""
    torch.manual_seed(0)
    model, data, loads = mlp(), points(600), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(Counting(data, loads), 12, collate_fn=stacking)
    run = paceline.join(model, optimizer)
    for number, batch in enumerate(run.batches(loader)):
        number == 9 and loads.clear()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
    return len(loads)


class Counting:
    def __init__(self, data, loads):
        self.data, self.loads = data, loads

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.loads.append(index)
        return self.data[index]


def stacking(samples):
    return default_collate(samples)


def test_a_worker_loads_only_its_own_rows_for_a_function_that_does_not_mix(tmp_path):
    run = launch(tmp_path, loading, 2, *EVEN).finished()
    assert run.results == {0: 240, 1: 240}


def in_pairs(samples):
    assert len(samples) == 12
    return (x := default_collate(samples)).view(6, 2, -1).flip(1).reshape(x.shape)[:, None]


def count_collated_rows(fault):
    loader = DataLoader(torch.eye(400).double()[:96], 12, collate_fn=in_pairs)
    return count_rows(form="script", fault=fault, source=loader)


def test_lost_rows_are_cut_from_the_batch_in_which_they_were_collated(tmp_path):
    run = launch(tmp_path, count_collated_rows, 3, *EVEN, fault=(1, "forward", 3)).finished()
    assert faults.fired(tmp_path) == [1]
    sizes = [12] * 24 + [8] * 4 + [16] * 4 + [8] * 4 + [16] * 12 + [12] * 48
    torch.testing.assert_close(1 / run.results[0][:96], torch.tensor(sizes).double())


def split(plain=False):
    torch.manual_seed(0)
    model, data = mlp(), points(80)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = None if plain else paceline.join(model, optimizer)
    batches = (data[torch.randint(80, (size,))] for size in (12, 8, 16, 9))
    for x, y in batches if plain else run.batches(batches):
        if plain:
            F.cross_entropy(model(x), y).backward()
            stepping("plain", None, optimizer)(None)
        else:
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
    return model.state_dict()


def test_a_split_model(tmp_path):
    run = launch(tmp_path, split, 4, "--parallel", "pipeline:stages=2").finished()
    assert_plain(run.results, split(plain=True))


def continued():
    """Three loops take turns at one iterator, and the first two leave it early."""
    model = nn.Linear(400, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    run, batches = paceline.join(model, torch.optim.SGD(model.parameters(), 1.0)), numbered(30)
    for last in (5, 10, None):
        for x in run.batches(batches):
            (loss := -model(x).mean()).backward()
            run.step(loss)
            if last and run.steps >= last:
                break
    return model.weight.detach()[0]


@pytest.mark.parametrize("strategy", ["sync", ASYNC])
def test_a_later_loop_goes_on_with_the_iterator(tmp_path, strategy):
    counted = launch(tmp_path, continued, 3, "--strategy", strategy).finished().results[0]
    sizes = torch.tensor(own_sizes(30))
    times = (counted[: len(sizes)] * sizes).round()
    # Under async the batches that were in hand at a `break` are dropped.
    assert set(times.tolist()) <= ({1} if strategy == "sync" else {0, 1}) and times[-50:].all()


@pytest.mark.parametrize("strategy", ["sync", "async"])
def test_batches_that_are_committed_are_let_go(tmp_path, monkeypatch, strategy):
    copies, copied, held = [], streams.copied, []

    def copy(batch):
        copies.append(weakref.ref(new := copied(batch)))
        held.append(sum(each() is not None for each in copies))
        return new

    monkeypatch.setattr(streams, "copied", copy)
    simulate(tmp_path, lambda: count_rows(40), machines(3), strategy).finished()
    assert len(copies) >= 40 and max(held) < 10


def recurrent(plain=False):
    """The hidden state goes by row from each batch of a generator to the next."""
    torch.manual_seed(0)
    model, hidden = nn.GRU(3, 4, batch_first=True).double(), None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = (torch.randn(12, 5, 3, dtype=torch.float64) for _ in range(40))
    run = None if plain else paceline.join(model, optimizer)
    if run:
        report_seconds_a_row(run, 1, 3)
        batches = run.batches(batches)
    for x in batches:
        output, hidden = model(x, hidden)
        hidden = hidden.detach()
        optimizer.zero_grad()
        (output - 0.5).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_state_by_row_follows_a_streams_shares(tmp_path):
    run = launch(tmp_path, recurrent, 2).finished()
    assert_plain(run.results, recurrent(plain=True))
    assert len({update["contributions"][0]["samples"] for update in run.events("update")}) > 1
