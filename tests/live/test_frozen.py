"""Frozen weights neither travel nor fill checkpoints, and no script loses any by that."""

import copy
import json
import os
import socket
from pathlib import Path

import pytest
import torch
from live.interrupting import checkpoints, cut_power, die, said, wait_for
from live.launching import address, launch
from live.test_resume import SERVER, interrupt, resume
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.comm.catchup.replay import Replay
from paceline.worker import placement
from paceline.worker.resume.recovery import Recovery

EPOCHS = 3


class Tuned(nn.Module):
    """An adapter of 1 MiB on a base of 32 MiB."""

    def __init__(self, rows):
        super().__init__()
        self.base = nn.Embedding.from_pretrained(torch.rand(rows, 512))
        self.adapter = nn.Sequential(nn.Linear(512, 128), nn.Tanh(), nn.Linear(128, 512))
        self.teacher = copy.deepcopy(self.adapter[0]).requires_grad_(False)
        self.double()

    def forward(self, tokens):
        x = self.base(tokens)
        taught = (self.adapter[0](x) - self.teacher(x)).square().mean(1)
        return ((self.adapter(x) - x).square().mean(1) + taught).mean()


ADAPTER = 8 * (2 * 512 * 128 + 512 + 128)
STATE = 3 * ADAPTER  # with AdamW's


def build(base=0, rows=8192, whole=False, unseeded=None):
    """The parameter named `unseeded` is another in each process, and the first worker's is kept."""
    torch.manual_seed(base)
    model = Tuned(rows)
    if unseeded and placement.current:
        tensor = model.get_parameter(unseeded).data
        tensor.uniform_(generator=torch.Generator().manual_seed(os.getpid()))
        if address() == 0 and not Path("drawn.pt").exists():
            torch.save(tensor, "drawn.pt")
    optimizer = torch.optim.AdamW((model if whole else model.adapter).parameters(), 0.01)
    return model, optimizer, DataLoader(torch.arange(32) * 7 % rows, 8)


def edit(model, optimizer, epoch, how):
    """At the top of each epoch. In the first, neither a teacher nor the base has changed by it."""
    if how == "teacher":
        model.teacher.weight.data.copy_(model.adapter[0].weight.data)
    elif how == "merge":
        state = optimizer.state.get(model.adapter[2].bias, {})
        model.base.weight.data[7] += state.get("exp_avg", 0)
    elif how == "later":
        model.adapter[0].requires_grad_(epoch < 1)
        model.teacher.requires_grad_(epoch == 1)


def plain(folder, how=None, **options):
    model, optimizer, loader = build(**options)
    if name := options.get("unseeded"):
        model.get_parameter(name).data.copy_(torch.load(folder / "drawn.pt"))
    for epoch in range(EPOCHS):
        edit(model, optimizer, epoch, how)
        for tokens in loader:
            optimizer.zero_grad()
            model(tokens).backward()
            optimizer.step()
    return model.state_dict()


def count_received():
    """Returns a function that notes the bytes so far in a file, the first time that it is called.
    A variable of the loop would be given the main worker's value."""
    counts, file = [], Path(f"received-{address()}-{placement.current.life}")

    def counting(method):
        def receive(*arguments):
            result = method(*arguments)
            first = result[0] if isinstance(result, tuple) else result
            counts.append(first if isinstance(first, int) else len(first))
            return result

        return receive

    for name in "recv", "recv_into", "recvmsg", "recvmsg_into":
        setattr(socket.socket, name, counting(getattr(socket.socket, name)))

    def note():
        return file.exists() or file.write_text(str(sum(counts)))

    if "server" not in (
        placement.current.job.strategy or ""
    ):  # it may be in a round or two before its first piece
        caught_up = Recovery.caught_up
        Recovery.caught_up = lambda recovery: (note(), caught_up(recovery))
    return note


def received(folder, life):
    return int((folder / f"received-1-{life}").read_text())


def train(after=None, how=None, driven=False, dies=False, **options):
    note_received = count_received()
    model, optimizer, loader = build(**options)
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(EPOCHS):
            edit(model, optimizer, epoch, how)
            for tokens in run.batches(loader):
                note_received()
                if after:
                    cut_power(run, after)
                if dies:
                    die(run, 1, 1)
                    if address() == 0 and run.steps == 2:
                        wait_for(lambda: said("started again"))
                optimizer.zero_grad()
                (loss := model(tokens)).backward()
                run.step(loss) if driven else optimizer.step()
    return float(sum(parameter.sum() for parameter in model.parameters()))


def assert_ends_as_plain(launched, **options):
    weights = load_file(launched.folder / "run" / "model.safetensors")
    torch.testing.assert_close(weights, plain(launched.folder, **options), rtol=1e-7, atol=1e-9)
    sums = list(launched.results.values())
    assert sums == pytest.approx(sums[:1] * len(sums), rel=1e-12)


def newest(folder):
    return max((folder / "run" / "checkpoints").glob("0*"))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def omitted(folder):
    return Tuned(1).state_dict().keys() - load_file(newest(folder) / "model.safetensors").keys()


@pytest.mark.parametrize("flags", [(), SERVER], ids=["allreduce", "server"])
def test_a_checkpoint_lacks_the_base_and_refuses_another(tmp_path, flags):
    options = {"whole": bool(flags)}
    interrupt(tmp_path, train, 2, *flags, after=5, driven=True, **options)
    assert STATE < size_of(newest(tmp_path)) <= 1.2 * STATE
    assert json.loads((newest(tmp_path) / "checkpoint.json").read_text())["format"] == 2

    refused = resume(tmp_path, train, 1, driven=True, base=1, **options)
    refused.failed_with("of another base model: 3 of its 3", "seed was 0, and is 1")
    assert checkpoints(tmp_path) == [5]

    resumed = resume(tmp_path, train, 1, *flags, driven=True, **options).finished()
    assert_ends_as_plain(resumed, **options)
    assert checkpoints(tmp_path)[-1] == 12 and size_of(newest(tmp_path)) <= 1.2 * STATE


@pytest.mark.parametrize(
    ("workers", "options", "lacks"),
    [
        (2, {"unseeded": "base.weight"}, set()),
        (2, {"unseeded": "teacher.bias"}, {"base.weight", "teacher.weight"}),
        (1, {}, set()),
        (2, {"rows": 64}, set()),
    ],
    ids=["unseeded base", "unseeded bias", "no witness", "small"],
)
def test_what_the_script_may_not_make_again_is_stored(tmp_path, workers, options, lacks):
    interrupt(tmp_path, train, workers, after=5, **options)
    assert omitted(tmp_path) == lacks
    base = 0 if lacks else 1
    assert_ends_as_plain(resume(tmp_path, train, 2, base=base, **options).finished(), **options)


@pytest.mark.parametrize(
    ("how", "after", "flags", "stored"),
    [
        ("merge", 2, (), set()),
        ("teacher", 2, (), set()),
        ("merge", 6, SERVER, {"base.weight"}),
        ("later", 9, (), {"teacher.weight", "teacher.bias"}),
        ("later", 9, SERVER, {"teacher.weight", "teacher.bias"}),
    ],
    ids=["merge undone", "teacher undone", "merge stored", "later", "later server"],
)
def test_a_script_may_change_frozen_weights(tmp_path, how, after, flags, stored):
    options = {"how": how, "whole": how == "later"}
    interrupt(tmp_path, train, 2, *flags, after=after, **options)
    assert omitted(tmp_path) == {"base.weight", "teacher.weight", "teacher.bias"} - stored
    assert_ends_as_plain(resume(tmp_path, train, 2, *flags, **options).finished(), **options)


def rejoined(folder, *flags, **options):
    flags = ("--max-restarts", 1, "--min-workers", 2, *flags)
    launched = launch(folder, train, 2, *flags, hosts="ab", dies=True, **options).finished()
    assert (folder / "fired-1").exists() and "worker 1 has joined" in launched.stderr
    return launched


@pytest.mark.parametrize(
    ("flags", "driven"), [((), False), ((), True), (SERVER, True)], ids=["own", "step", "server"]
)
def test_a_joiner_receives_only_the_adapter_and_its_state(tmp_path, flags, driven):
    """It comes in the first epoch, whose code then has to be undone in its teacher."""
    launched = rejoined(tmp_path, *flags, driven=driven, whole=True, how="teacher")
    assert (ADAPTER if flags else STATE) < received(tmp_path, 1) <= 1.2 * STATE
    if driven:  # or a later batch has had the lost rows
        assert_ends_as_plain(launched, whole=True, how="teacher")
    assert launched.results[0] == launched.results[1]


@pytest.mark.parametrize("flags", [(), SERVER], ids=["allreduce", "server"])
def test_a_joiner_is_sent_the_frozen_tensors_that_it_has_otherwise(tmp_path, flags):
    options = {"whole": True, "unseeded": "teacher.weight", "how": "merge"}
    launched = rejoined(tmp_path, *flags, driven=True, **options)
    assert received(tmp_path, 1) <= 1.2 * STATE + ADAPTER / 2
    assert_ends_as_plain(launched, **options)


def until_caught_up():
    """The others train on, so the joiner replays updates. Returns their number."""
    replays, apply = [], Replay.apply
    Replay.apply = lambda *arguments: replays.append(apply(*arguments))
    count_received()
    model, optimizer, loader = build()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(10**6):
            for tokens in run.batches(loader):
                die(run, 1, 1)
                (loss := model(tokens)).backward()
                run.step(loss)
                if placement.current.life:
                    run.stop()
    return len(replays)


def test_a_joiner_that_catches_up_receives_besides_only_the_updates(tmp_path):
    flags = ("--max-restarts", 1, "--strategy", "sync:balance=false")
    launched = launch(tmp_path, until_caught_up, 2, *flags, hosts="ab").finished()
    assert "catches up" in launched.stderr and "the whole state" not in launched.stderr
    updates = launched.results[1] * ADAPTER
    assert STATE < received(tmp_path, 1) - updates <= 1.2 * STATE + updates / 100


def drops_a_batch():
    """The worker that goes on with the first batch merges into the base, which must be undone."""
    model, optimizer, loader = build()
    with paceline.join(model, optimizer) as run:
        for tokens in run.batches(loader):
            if 7 * 7 in tokens:
                continue
            optimizer.zero_grad()
            model(tokens).backward()
            optimizer.step()
            if tokens.max() < 7 * 8:
                Path("merged").touch()
                model.base.weight.data[3] += 1
    return torch.equal(model.base.weight, build()[0].base.weight)


def test_a_dropped_batch_leaves_the_base_as_it_was(tmp_path):
    launched = launch(tmp_path, drops_a_batch, 2, "--strategy", "sync:balance=false").finished()
    assert (tmp_path / "merged").exists() and launched.results == {0: True, 1: True}


def test_the_start_sends_only_what_differs(tmp_path):
    options = {"unseeded": "teacher.weight"}
    launched = launch(tmp_path, train, 2, hosts="ab", **options).finished()
    assert ADAPTER < received(tmp_path, 0) < 2 * ADAPTER
    assert_ends_as_plain(launched, **options)
