"""Hogwild's workers step one piece of memory."""

import pytest
import torch
from live import replaying
from live.faults import Fault, fired
from live.launching import address, launch
from live.replaying import CLOSE
from live.test_loop import learn, problem
from torch import nn

import paceline

HOGWILD = ("--strategy", "hogwild:lr_scale=1")


def table():
    torch.manual_seed(0)
    model = nn.Embedding(12, 8, sparse=True).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def rows(rank):
    """Batches that touch the worker's own four rows."""
    return [torch.tensor([n % 4, n % 3]) + 4 * rank for n in range(30)]


def disjoint(victim):
    model, optimizer = table()
    fault = Fault("backward", 40 if address() == victim else -1, "kill")
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches(rows, local=True):
                (loss := model(batch).sin().mean()).backward()
                fault.reached("backward")
                run.step(loss)
    return model.state_dict()


@pytest.mark.parametrize("victim", [None, 0])
def test_on_disjoint_coordinates_it_is_serial_sgd(tmp_path, victim):
    """Weights are never sent, so a worker can have the others' rows only from common memory."""
    run = launch(tmp_path, disjoint, 3, *HOGWILD, victim=victim).finished()
    assert fired(tmp_path) == ([] if victim is None else [victim])
    model, optimizer = table()
    for rank in range(3):
        for batch in (rows(rank) * 2)[: 39 if rank == victim else None]:
            model(batch).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for weights in run.results.values():
        torch.testing.assert_close(weights, model.state_dict(), **CLOSE)


def signalling():
    """Within one piece, each worker waits to see a mark that the other makes in the weights."""
    model, optimizer, loader = problem(count=32)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            marks = model[0].bias.data[:2]
            marks[run.rank] = 1000.0
            while marks[1 - run.rank] < 900:
                pass
            del marks
            learn(run, batch)


def test_a_write_is_seen_at_once(tmp_path):
    launch(tmp_path, signalling, 2, *HOGWILD).finished()


def normed():
    return replaying.train("normed")["model"]


def test_all_end_with_the_same_weights_and_statistics(tmp_path):
    first, second = launch(tmp_path, normed, 2, *HOGWILD).finished().results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["1.running_mean"].all()


def viewing():
    model, optimizer, loader = problem()
    view = model.state_dict()
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            learn(run, batch)
    return view


@pytest.mark.parametrize(("hosts", "phrase"), [("aa", "holds a view"), ("ab", "on one machine")])
def test_what_cannot_be_shared_is_refused(tmp_path, hosts, phrase):
    launch(tmp_path, viewing, 2, *HOGWILD, hosts=hosts).failed_with(phrase)
