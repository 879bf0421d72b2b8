"""The others go on without a worker that is late, and that comes back by itself."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from background.training import one_model, samples_of
from live.interrupting import die, once, said, wait_for
from live.launching import address, launch
from torch import nn
from torch.utils.data import DataLoader

import paceline

ROWS, BATCHES, LATE_AT = 6, 40, 20


def counting(at, done=lambda run: True):
    """Each row has a weight for each worker, which only that worker's step on that row moves."""
    model = nn.Embedding(ROWS * BATCHES, 3, _weight=torch.zeros(ROWS * BATCHES, 3).double())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    run = paceline.join(model, optimizer)
    for epoch in run.epochs(10**6):
        for rows in run.batches(DataLoader(range(ROWS * BATCHES), ROWS)):
            at(run)
            optimizer.zero_grad()
            (-model(rows)[:, run.rank].mean()).backward()
            optimizer.step()
        if run.is_main and done(run):
            Path("epochs").write_text(str(epoch + 1))
            run.stop()
    return {"model": model.state_dict()}


def being_late(rank, how):
    """It wakes only when another has ended an epoch without it."""

    def at(run):
        if address() == rank and run.steps >= LATE_AT and once(rank):
            Path("pid").write_text(str(os.getpid()))
            if how == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                wait_for(Path("fired-waking").exists)

    def done(run):
        if once("waking"):
            os.kill(int(Path("pid").read_text()), signal.SIGCONT)
        return said(f"worker {rank} has joined")

    return counting(at, done)


@pytest.mark.parametrize(
    ("strategy", "hosts", "rank", "how"),
    [
        ("delayed", "abc", 1, "frozen"),
        ("streaming-diloco", "aab", 0, "frozen"),
        ("streaming-diloco", "ab", 1, "hanging"),
        ("auto", "aaa", 2, "frozen"),
        ("auto", "aaa", 2, "hanging"),
    ],
)
def test_a_late_worker_is_left_behind_and_returns_for_free(tmp_path, strategy, hosts, rank, how):
    flags = "--strategy", strategy, "--timeout", "1h"
    run = launch(tmp_path, being_late, len(hosts), *flags, hosts=hosts, rank=rank, how=how)
    one_model(run)
    assert f"worker {rank} is left behind until it wakes" in run.stderr
    assert rank in [event["worker"] for event in run.events("joined")]
    assert samples_of(run) == ROWS * BATCHES * int((tmp_path / "epochs").read_text())
    assert "Traceback" not in run.stderr


def deadlocked():
    def at(run):
        if address() == 1 and run.steps >= LATE_AT and once(1):
            threading.Event().wait()

    return counting(at, lambda run: said("worker 1 has joined"))


def test_one_that_is_stuck_for_good_is_replaced(tmp_path):
    flags = "--strategy", "delayed", "--timeout", "5s", "--max-restarts", 1
    run = launch(tmp_path, deadlocked, 2, *flags, hosts="ab")
    one_model(run)
    assert "seems to be stuck here" in run.stderr and "1 of at most 1 restarts" in run.stderr


def pausing(rank):
    def at(run):
        if address() == rank and run.steps >= LATE_AT and once(rank):
            time.sleep(10)

    return counting(at)


@pytest.mark.parametrize(
    ("rank", "flags"),
    [
        (0, ["--strategy", "delayed"]),
        (1, ["--strategy", "delayed:balance=false"]),
        (1, ["--strategy", "delayed", "--min-workers", 2]),
    ],
)
def test_the_others_wait_for_a_worker_that_they_must_keep(tmp_path, rank, flags):
    run = launch(tmp_path, pausing, 2, *flags, hosts="ab", rank=rank)
    one_model(run)
    assert (tmp_path / f"fired-{rank}").exists() and not run.events("lost")


def dying(step):
    return counting(lambda run: die(run, 2, step))


@pytest.mark.parametrize("step", [20, 21, 22])
@pytest.mark.parametrize(("steps", "delay"), [(1, 3), (1, 0), (5, 3)])
def test_how_often_the_last_rows_of_a_lost_worker_move_a_weight(tmp_path, steps, delay, step):
    """As `strategies.background` says. The lost worker has the last two rows of each batch."""
    plain = "bits=32,outer_lr=1,outer_momentum=0,mix=0,balance=false"
    strategy = f"streaming-diloco:steps={steps},delay={delay},{plain}"
    run = launch(tmp_path, dying, 3, "--strategy", strategy, hosts="abc", step=step)
    times = (one_model(run)["model"]["weight"] > 1e-3).sum(1).view(BATCHES, ROWS)
    assert (tmp_path / "fired-2").exists() and (times[:, :4] == 1).all() and times.max() <= 2
    assert (times[:, 4] == 2).sum() <= max(1, delay - 1)
    assert (times[:, 4] == 0).sum() <= steps + delay
