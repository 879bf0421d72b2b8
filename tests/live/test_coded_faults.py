"""Under a codec, whatever breaks a round, the survivors agree and the log explains the weights."""

import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from live import faults
from live.launching import address
from live.test_coded import BF16, Dense, Power, TopK, assert_explained, build, coded, train

import paceline
from paceline.comm.coded.peers import Peers
from paceline.comm.coded.worker import CodedExchange
from paceline.net.mesh import Mesh
from paceline.optim.low_rank import Matrix

POSITIONS = {
    "encoded": (CodedExchange, "submit", False),
    "reported": (CodedExchange, "submit", True),
    "probing": (Peers, "probe", False),
    "summed": (Peers, "sum", True),
    "gathering": (Peers, "gather", False),
    "gathered": (Peers, "gather", True),
    "swapping": (Peers, "swap", False),  # twice in a round: the terms, and then the sums
    "swapped": (Peers, "swap", True),
    "between P and Q": (Matrix, "right", False),
    "applying": (CodedExchange, "apply", False),
    "connecting": (Mesh, "connect", True),
}

SCHEMES = {
    "top-k:ratio=0.125": partial(TopK, 0.125),
    "powersgd:rank=2": partial(Power, 2),
    "factors": Dense,
    "bf16": BF16,
}
TOP_K, POWERSGD, FACTORS, SLICED = SCHEMES


def faulty(name, planned, how):
    faults.POSITIONS.update(POSITIONS)
    mine = [faults.Fault(place, count, how) for rank, place, count in planned if rank == address()]

    def at(place, run):
        for fault in mine:
            fault.reached(place)
        if how == "freeze" and address() == 0 and (place, run.steps) == ("forward", 5):
            for file in Path().glob("fired-*"):  # it has been dropped: let it do its worst
                with suppress(ProcessLookupError):  # an earlier piece has woken it
                    os.kill(int(file.read_text()), signal.SIGCONT)

    return train(name, at)


@pytest.mark.parametrize(
    ("codec", "workers", "planned", "how"),
    [
        (TOP_K, 4, [(1, "gathering", 2), (0, "gathered", 5)], "kill"),
        (TOP_K, 4, [(3, "probing", 1), (2, "encoded", 3), (0, "applying", 6)], "kill"),
        (POWERSGD, 4, [(0, "between P and Q", 5), (2, "summed", 10)], "kill"),
        (POWERSGD, 4, [(1, "connecting", 1), (3, "reported", 3)], "kill"),
        (FACTORS, 4, [(2, "backward", 2), (0, "gathering", 5)], "kill"),
        (SLICED, 5, [(1, "swapping", 3), (0, "swapping", 8), (4, "swapped", 14)], "kill"),
        (TOP_K, 3, [(1, "gathering", 3)], "freeze"),
    ],
    ids=str,
)
def test_a_lost_worker_costs_only_what_it_had_saved_up(tmp_path, codec, workers, planned, how):
    flags = ["--timeout", 3 if how == "freeze" else 30]
    arguments = {"function": faulty, "planned": planned, "how": how, "cold": how == "freeze"}
    name = "branches" if codec == FACTORS else "momentum"  # whose batches are too large for factors
    run = coded(tmp_path, codec, workers, name, *flags, **arguments)
    victims = sorted(rank for rank, _, _ in planned)
    assert faults.fired(tmp_path) == victims
    assert sorted(event["worker"] for event in run.events("lost")) == victims
    assert sorted([*run.results, *victims]) == list(range(workers))
    assert [event["samples"] for event in run.events("epoch")] == [50, 50]
    assert_explained(run, name, SCHEMES[codec](), 1e-7)


def unruly(name):
    """A gradient that is not finite, a piece left without a step, a break and a stop."""
    case = build(name)
    with paceline.join(case.model, case.optimizers) as run:
        poisoned = False
        for _ in run.epochs(5):
            for batch in run.batches(case.loader):
                loss = case.loss(case.model, batch)
                loss.backward()
                if (address(), run.steps, poisoned) == (1, 1, False):
                    case.model[2].weight.grad[0, 0], poisoned = torch.nan, True
                if (address(), run.steps) == (0, 2):
                    continue
                run.step(loss)
                if (address(), run.steps) == (1, 5):
                    break
                if address() == 0 and run.steps >= 6:
                    run.stop()
    return case.model.state_dict()


@pytest.mark.parametrize("codec", [POWERSGD, FACTORS, "fp16"])
def test_a_script_that_spoils_rounds(tmp_path, codec):
    run = coded(tmp_path, codec, 3, "small_batches", function=unruly)
    assert [event["worker"] for event in run.events("non-finite")] == [1]
    assert len(run.events("update")) == 6
    assert_explained(
        run, "small_batches", SCHEMES.get(codec, Dense)(), 1e-3 if codec == "fp16" else 1e-7
    )
