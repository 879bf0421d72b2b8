"""Dense codecs send during backward, and that changes no bit of the result."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from live import cases, faults
from live.interrupting import cut_power
from live.launching import address, launch
from live.test_catchup import lines, rejoined
from live.test_coded import BF16, assert_explained, coded
from live.test_coded_faults import faulty
from live.test_resume import interrupt, resume
from torch import nn

import paceline
from paceline.comm.communicator import Communicator
from paceline.comm.server import client

WIDTH = 560  # 1.2 MiB a layer, which is a bucket
LAYER = WIDTH * WIDTH
# Pieces, of which six are a pass:
WATCHED, OVERFLOWS, SKIPPED, BREAKS, EDITED = (1, 3, 7, 10), 2, 4, 8, 11


class Net(nn.Module):
    """Buffers, a parameter that is never used, and a layer that one worker uses now and then."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH))
        self.middle, self.last, self.rare = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head, self.never = nn.Linear(WIDTH, 3), nn.Linear(4, 4)

    def forward(self, x, rare, in_backward):
        h = self.first(x)
        h.register_hook(in_backward)
        h = self.last(self.middle(h.tanh()).tanh())
        return self.head(self.rare(h.tanh()) if rare else h)


def watch_the_wire():
    """An event for a large transfer having ended, and a list of the sizes of all."""
    through, sizes, trade, send = threading.Event(), [], Communicator.all_to_all, client._send

    def note(size):
        sizes.append(size)
        if size > LAYER // 4:
            through.set()

    def traded(self, parcels):
        future, size = trade(self, parcels), sum(len(parcels[other]) for other in self.others)
        if self._scope[1]:  # not the headers
            future.add_done_callback(lambda _: note(size))
        return future

    def sent(connection, push, payload):
        send(connection, push, payload)
        note(sum(map(len, push.coded.values())))

    Communicator.all_to_all, client._send = traded, sent
    return through, sizes


def eventful(overlap, edit):
    through, sizes = watch_the_wire()
    torch.manual_seed(0)
    model, scaler = Net(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader, piece, early = cases.shuffled(cases.points(69), batch_size=12), -1, []

    def in_backward(gradient):
        if overlap and piece in WATCHED:
            early.append(through.wait(20))

    totals = []
    with paceline.join(model, optimizer, scaler=scaler) as run:
        for _ in run.epochs(3):
            for x, y in run.batches(loader):
                piece += 1
                through.clear()
                odd = piece if address() == 1 else None
                loss = F.cross_entropy(model(x.float(), odd in (3, 5, 10), in_backward), y)
                scaled = scaler.scale(loss * (math.inf if odd == OVERFLOWS else 1))
                scaled.backward(retain_graph=True)
                if odd == SKIPPED:
                    continue
                if odd == BREAKS:
                    break
                if odd == EDITED and edit == "data":
                    model.last.weight.grad.data.mul_(0.5)
                if odd == EDITED and edit == "backward":
                    scaled.backward()
                run.step(loss)
            totals.append(sum(sizes))
    return {"model": model.state_dict(), "early": early, "bytes": totals[0]}


@pytest.mark.parametrize(
    ("codec", "workers", "via", "edit"),
    [
        ("fp16", 2, "allreduce", "backward"),
        ("fixed", 3, "allreduce", "data"),
        ("fixed", 2, "server", "data"),
    ],
)
def test_payloads_leave_during_backward_and_no_bit_changes(tmp_path, codec, workers, via, edit):
    runs = []
    for overlap in (True, False):
        (folder := tmp_path / str(overlap)).mkdir()
        strategy = f"sync:balance=false,via={via}" + ("" if overlap else ",overlap=false")
        flags = ["--compress", codec, "--strategy", strategy]
        runs.append(
            launch(folder, eventful, workers, *flags, overlap=overlap, edit=edit).finished()
        )
    ahead, behind = runs
    assert [event["dropped"] for event in ahead.events("epoch")] == [
        {"loss scale overflow": 12, "left without run.step": 12 // workers},
        {"epoch ended early": 45},
        {},
    ]
    assert len(ahead.results) == workers
    for result in ahead.results.values():
        assert result["early"] == [True] * len(WATCHED)
        torch.testing.assert_close(result["model"], behind.results[0]["model"], rtol=0, atol=0)
    assert ahead.stderr.count("worker 1 changed a gradient") == (via == "allreduce")
    for step in (1, 4, 7):  # ordinary ones, in which nothing is sent twice
        assert sent_by(ahead, 0)[step] == pytest.approx(sent_by(behind, 0)[step], rel=0.01)
    if via == "allreduce":  # the first pass, with what left in vain
        traded = ahead.results[0]["bytes"]
        assert sum(sent_by(ahead, 0)[:5]) == pytest.approx(traded, rel=0.01)


def eventful_own_loop(overlap):
    """One worker's gradient overflows, it leaves the body early, or it edits a gradient that has
    left. Each has the others finish a transfer that they have begun, or send a payload again."""
    through, _ = watch_the_wire()
    torch.manual_seed(0)
    model, scaler = Net(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader, early, odd = cases.shuffled(cases.points(72), batch_size=12), [], None

    def in_backward(gradient):
        if overlap and batch in (7, 10):
            early.append(through.wait(20))
        if odd == 9:
            model.last.weight.grad.mul_(0.5)

    run, batch = paceline.join(model, optimizer), -1
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            batch += 1
            through.clear()
            odd = batch if address() == 1 else None
            optimizer.zero_grad()
            if odd == SKIPPED:
                continue
            loss = F.cross_entropy(model(x.float(), odd in (3, 10), in_backward), y)
            scaler.scale(loss * (math.inf if odd == 5 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    return {"model": model.state_dict(), "early": early}


@pytest.mark.parametrize(("codec", "workers"), [("fp16", 2), ("fixed", 3)])
def test_they_also_leave_early_when_the_script_steps(tmp_path, codec, workers):
    results = []
    for overlap in (True, False):
        (folder := tmp_path / str(overlap)).mkdir()
        strategy = "sync:balance=false" + ("" if overlap else ",overlap=false")
        flags = ["--compress", codec, "--strategy", strategy, "--seed", 1]
        run = launch(folder, eventful_own_loop, workers, *flags, overlap=overlap)
        results.append(run.finished().results)
    ahead, behind = results
    assert len(ahead) == workers
    for result in ahead.values():
        assert result["early"] == [True, True]
        torch.testing.assert_close(result["model"], behind[0]["model"], rtol=0, atol=0)


def sent_by(run, worker):
    leases = [lease for update in run.events("update") for lease in update["contributions"]]
    return [lease["sent"] for lease in leases if lease["worker"] == worker]


@pytest.mark.parametrize("workers", [3, 4])
def test_a_worker_dies_with_its_payloads_on_the_way(tmp_path, workers):
    planned = [(1, "backward", 2), (workers - 1, "swapped", 7)][: workers - 2]
    run = coded(tmp_path, "bf16", workers, "wide", function=faulty, planned=planned, how="kill")
    assert faults.fired(tmp_path) == [rank for rank, _, _ in planned]
    assert_explained(run, "wide", BF16(), 1e-7)


def test_a_joiner_replays_rounds_that_overlapped(tmp_path):
    run = rejoined(tmp_path, "fixed", 3, "wide_sgd")
    assert len(run.results) == 3 and lines(tmp_path, "briefings") == ["digest"]


def resumable(after=0):
    """The last piece waits in backward until a payload has left."""
    through, _ = watch_the_wire()
    torch.manual_seed(0)
    model, scaler = Net(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader, early = cases.shuffled(cases.points(72), batch_size=12), []

    def in_backward(gradient):
        if run.steps == 5:
            early.append(through.wait(20))

    with paceline.join(model, optimizer, scaler=scaler) as run:
        for x, y in run.batches(loader):
            if after:
                cut_power(run, after)
            through.clear()
            loss = F.cross_entropy(model(x.float(), run.steps % 2, in_backward), y)
            scaler.scale(loss).backward()
            run.step(loss)
    assert early == [True]
    return model.state_dict(), scaler.get_scale()


@pytest.mark.parametrize(("workers", "via"), [(2, "allreduce"), (3, "allreduce"), (2, "server")])
def test_a_resumed_run_overlaps_and_rounds_as_it_would_have(tmp_path, workers, via):
    flags = (workers, "--seed", 1, "--compress", "fixed")
    flags += ("--strategy", f"sync:balance=false,via={via}")
    (calm := tmp_path / "calm").mkdir()
    # Servers' mirrors start again at a checkpoint. An allreduce must not notice one.
    every = ("--checkpoint-every", "3steps" if via == "server" else "never")
    expected = launch(calm, resumable, *flags, *every).finished()
    interrupt(tmp_path, resumable, *flags, after=3)
    resumed = resume(tmp_path, resumable, *flags).finished()
    assert "resuming at step 3" in resumed.stderr and len(resumed.results) == workers
    torch.testing.assert_close(resumed.results, expected.results, rtol=0, atol=0)
