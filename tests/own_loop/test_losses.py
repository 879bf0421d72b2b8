"""A worker is lost while the script steps by itself. The oracle is one process on the same rows."""

import json
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live import faults
from live.interrupting import die
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from own_loop.scripts.common import mlp, points
from torch.utils.data import DataLoader

import paceline
from paceline.comm import spmd
from paceline.coordinator.link_costs import SET_ASIDE

EPOCHS, ROWS, BATCH = 2, 96, 12
STRAGGLING = 90  # batches
EVEN = ("--strategy", "sync:balance=false")
faults.POSITIONS["confirmed"] = spmd.SpmdProtocol, "commit", False


def build(width):
    torch.manual_seed(0)
    model, data = mlp(width=width), points(ROWS)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return model, data, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(width, fault=None, how="kill", every=1, restart=None):
    mine = faults.Fault(*fault[1:], how) if fault and fault[0] == address() else None
    model, data, optimizer, schedule = build(width)
    run = paceline.join(model, optimizer)
    for _ in run.epochs(EPOCHS):
        for x, y in run.batches(DataLoader(data, BATCH)):
            if restart is not None:
                die(run, restart, 3)
            steps = run.steps % every == every - 1
            with nullcontext() if steps else run.no_sync():
                loss = F.cross_entropy(model(x), y)
                mine and mine.reached("forward")
                loss.backward()
            mine and mine.reached("backward")
            if steps:
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            if run.is_main:
                with Path("log").open("a") as log:
                    print(run.steps, run.rank, run.workers, file=log)
    return model.state_dict()


def rows_of_each_batch(run):
    """By the event log. Rows that were requeued after their batch was logged are taken out."""
    epochs = []
    for event in map(json.loads, (run.folder / "run" / "events.jsonl").read_text().splitlines()):
        if event["event"] == "pass":
            batches = [list(range(start, start + BATCH)) for start in range(0, ROWS, BATCH)] + [[]]
            epochs.append(trained := [])
        elif event["event"] == "update":
            spans = [each["span"] for each in event["contributions"]]
            trained.append([row for b, start, stop in spans for row in batches[b][start:stop]])
        elif event["event"] == "requeued":
            for (b, start, stop), target in zip(event["spans"], event["batches"], strict=True):
                batches[target] += (lost := batches[b][start:stop])
                trained[b] = [row for row in trained[b] if row not in lost]
    for trained in epochs:
        assert sorted(row for batch in trained for row in batch) == list(range(ROWS))
    assert [event["samples"] for event in run.events("epoch")] == [ROWS] * EPOCHS
    return [batch for trained in epochs for batch in enumerate(trained)]


def assert_explained(run, width, every=1):
    model, data, optimizer, schedule = build(width)
    batches = rows_of_each_batch(run)
    for number, (place, rows) in enumerate(batches, 1):
        x, y = data[rows]
        F.cross_entropy(model(x), y).backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()
            if place < ROWS // BATCH:  # or the batch has only lost rows
                schedule.step()
    first, *others = run.results.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, model.state_dict(), rtol=0, atol=1e-10)
    return [rows for _, rows in batches]


def logged(run):
    return [tuple(map(int, line.split())) for line in (run.folder / "log").read_text().splitlines()]


@pytest.mark.parametrize(
    ("hosts", "width", "fault"),
    [
        ("aa", 16, (1, "forward", 1)),
        ("aa", 4000, (0, "after the header", 10)),
        ("aa", 4000, (1, "before the header", 11)),
        ("aaa", 16, (2, "after the header", 8)),
        ("aaa", 4000, (0, "summing", 4)),
        ("aaa", 16, (0, "confirmed", 4)),
        ("ab", 4000, (0, "on the wire", 7)),
        ("ab", 4000, (1, "off the wire", 6)),
        ("abc", 16, (1, "after the header", 9)),
        ("abc", 4000, (2, "off the wire", 5)),
        ("aab", 4000, (1, "backward", 5)),
    ],
    ids=str,
)
def test_the_batch_goes_on_and_the_lost_rows_join_the_next(tmp_path, hosts, width, fault):
    run = launch(tmp_path, train, len(hosts), hosts=hosts, width=width, fault=fault).finished()
    assert faults.fired(tmp_path) == [fault[0]]
    assert len(assert_explained(run, width)) == EPOCHS * ROWS // BATCH


def test_rows_that_are_lost_from_the_last_batch_make_another_that_steps_no_scheduler(tmp_path):
    run = launch(tmp_path, train, 3, *EVEN, width=16, fault=(2, "forward", 8)).finished()
    assert [len(rows) for rows in assert_explained(run, 16)][6:10] == [12, 8, 4, 12]


def test_a_frozen_worker_is_dropped(tmp_path):
    fault = 1, "forward", 4
    run = launch(tmp_path, train, 3, "--timeout", 2, width=16, fault=fault, how="freeze").finished()
    assert faults.fired(tmp_path) == [1]
    assert_explained(run, 16)


def test_the_main_workers_role_passes_on_at_once(tmp_path):
    run = launch(tmp_path, train, 3, width=16, fault=(0, "forward", 4)).finished()
    assert logged(run) == [(n, 0, 3) for n in range(3)] + [(n, 1, 2) for n in range(3, 16)]


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
def test_gradients_that_were_put_off_are_lost_with_their_worker(tmp_path, hosts):
    arguments = {"width": 16, "fault": (1, "forward", 3), "every": 4}
    run = launch(tmp_path, train, 3, *EVEN, hosts=hosts, **arguments).finished()
    assert [len(rows) for rows in assert_explained(run, 16, every=4)][:5] == [8, 8, 8, 24, 12]


def test_no_sync_saves_the_traffic_and_changes_nothing(tmp_path):
    run = launch(tmp_path, train, 2, hosts="ab", width=4000, every=3).finished()
    assert_explained(run, 4000, every=3)


@pytest.mark.parametrize(("hosts", "every"), [("aaa", 1), ("abc", 3)])
def test_a_worker_that_comes_back_has_the_schedule_and_the_gradients(tmp_path, hosts, every):
    flags = (*EVEN, "--max-restarts", 1, "--min-workers", 3)
    run = launch(tmp_path, train, 3, *flags, hosts=hosts, width=16, restart=0, every=every)
    assert len(run.finished().results) == 3 and logged(run)[-1] == (15, 1, 3)
    assert_explained(run, 16, every)


def poisoned():
    model, data, optimizer, _ = build(16)
    run = paceline.join(model, optimizer)
    for x, y in run.batches(DataLoader(data, BATCH)):
        if (x == data[34][0]).all(1).any():
            raise ValueError("a bad sample")
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_a_sample_that_raises_twice_ends_the_run(tmp_path):
    launch(tmp_path, poisoned, 4, *EVEN).failed_with(
        "34", "raised on workers 3 and 2", "a bad sample"
    )


def with_a_straggler(slow, every):
    model, data, optimizer, _ = build(16)
    run = paceline.join(model, optimizer)
    report_seconds_a_row(run, *(300 if rank == slow else 1 for rank in range(3)))
    for x, y in run.batches(DataLoader(data, 48), epochs=STRAGGLING // 2):
        time.sleep(0.12 * (address() == slow))  # the coordinator looks for one by the clock
        steps = run.steps % every == every - 1
        with nullcontext() if steps else run.no_sync():
            F.cross_entropy(model(x), y).backward()
        if steps:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("slow", "every"), [(1, 1), (0, 3)], ids=["another", "main, accumulating"])
def test_a_worker_that_only_slows_the_rest_leaves_between_two_steps(tmp_path, slow, every):
    run = launch(tmp_path, with_a_straggler, 3, slow=slow, every=every).finished()
    assert [(e["worker"], e["reason"]) for e in run.events("lost")] == [(slow, SET_ASIDE)]
    assert "keeps every worker" in run.stderr and "--strategy async" not in run.stderr
    assert len(run.events("update")[59]["contributions"]) == 2

    model, data, optimizer, _ = build(16)
    for number, (x, y) in enumerate([*DataLoader(data, 48)] * (STRAGGLING // 2), 1):
        F.cross_entropy(model(x), y).backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(run.results[2], model.state_dict(), rtol=0, atol=1e-10)
