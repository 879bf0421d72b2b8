"""The main worker's role passes on in the middle of a loop over batches."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live.interrupting import die
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from live.test_loop import problem
from sim.simulating import cluster, simulate

import paceline

BATCHES, EPOCHS = 6, 8


def note(text):
    with open("notes", "a") as file:
        print(text, file=file)


def notes(folder):
    return [[*map(int, line.split())] for line in (folder / "notes").read_text().splitlines()]


def saves(seconds=(1, 1, 1)):
    model, optimizer, loader = problem(count=16 * BATCHES)
    with paceline.join(model, optimizer) as run:
        report_seconds_a_row(run, *seconds)
        for x, y in run.batches(loader, epochs=EPOCHS):
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if run.every(4):
                note(f"{run.rank} {run.steps} {run.is_main:d}")
                die(run, 0, 24)
            if address() == 1 and run.steps >= 36 and run.is_main:
                die(run, 1, 36)


@pytest.mark.parametrize("seconds", [(1, 1, 1), (1, 100, 1)], ids=["alike", "one given nothing"])
@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_under_sync_no_call_of_every_is_missed(tmp_path, strategy, seconds):
    run = launch(tmp_path, saves, 3, "--strategy", strategy, seconds=seconds).finished()
    assert [event["worker"] for event in run.events("lost")] == [0, 1]
    steps = range(4, BATCHES * EPOCHS + 1, 4)
    # A worker that has been given nothing does not know that step 24 has had its call.
    assert [each for each in notes(tmp_path) if each != [1, 24, 1]] == [
        [(step > 24) + (step > 36), step, 1] for step in steps
    ]


def until_the_successor_saves():
    model, optimizer, loader = problem(count=16 * BATCHES)
    with paceline.join(model, optimizer) as run:
        for x, y in run.batches(loader, epochs=2000):
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if run.every(4):
                die(run, 0, 0)
                run.stop()
                return run.steps


@pytest.mark.parametrize("strategy", ["async", "local-sgd", "gossip", "hogwild"])
def test_under_other_strategies(tmp_path, strategy):
    run = launch(tmp_path, until_the_successor_saves, 2, "--strategy", strategy).finished()
    assert (tmp_path / "fired-0").exists() and run.results[1] < 2000 * BATCHES


def test_in_the_simulator(tmp_path):
    def train():
        model, optimizer, loader = problem(count=16 * BATCHES)
        with paceline.join(model, optimizer) as run:
            for x, y in run.batches(loader, epochs=EPOCHS):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
                if run.every(4):
                    seen.append((run.rank, run.steps // 4))

    seen = []
    simulate(tmp_path, train, cluster({"die": 5.2}, {}, {})).finished()
    ranks, multiples = zip(*seen, strict=True)
    assert multiples[:11] == tuple(range(1, 12)) and ranks[0] == 0 and ranks[-1] == 1


def keeps_the_best(form):
    """The best score comes early. All workers count the batches if the script steps by itself."""
    model, optimizer, loader = problem(count=16 * BATCHES)
    state, counts = {"best": 0.0}, {"batches": torch.zeros(())}
    with paceline.join(model, optimizer, keep={"state": state, "counts": counts}) as run:
        for x, y in run.batches(loader, epochs=4):
            loss = run.backward(x, y, loss_fn=F.cross_entropy)
            if form == "run.step":
                run.step(loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
                counts["batches"] += 1
            if run.every(1):
                note(f"{run.rank} {state['best']:.0f}")
                state["best"] = max(state["best"], 9.0 if len(notes(Path())) == 2 else 1.0)
                die(run, 0, 12)
    return state["best"], counts["batches"], run.steps


@pytest.mark.parametrize("form", ["run.step", "own loop"])
def test_the_successor_never_sees_an_older_best_score(tmp_path, form):
    run = launch(tmp_path, keeps_the_best, 2, form=form).finished()
    best, batches, steps = run.results[1]
    seen = [score for rank, score in notes(tmp_path) if rank == 1]
    assert best == 9 and len(seen) >= 10 and set(seen) == {9}
    assert batches == (steps if form == "own loop" else 0)
