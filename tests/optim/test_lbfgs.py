"""The strategy lbfgs against L-BFGS in one process."""

from functools import partial

import pytest
import torch
from live import full_batch
from live.full_batch import flat, loss_of, problem
from sim.simulating import CHANGING, UNEVEN, machines, simulate

import paceline


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("cluster", "history"), [(UNEVEN, 10), (CHANGING, 2)])
def test_stragglers_and_deaths_change_nothing(tmp_path, cluster, history, stream):
    train = partial(full_batch.train, 12, stream, micro_batch=5)
    run = simulate(tmp_path, train, cluster, f"lbfgs:history={history}").finished()
    assert {event["reason"] for event in run.events("discarded")} == {"duplicate"}
    full_batch.assert_matches_plain([run.result], run.events("evaluation"), 12, history)


def test_without_a_launcher_it_finds_the_minimum_and_stays_there():
    weights = full_batch.train(120, stream=True, strategy="lbfgs:history=30")["weights"]
    assert full_batch.evaluate(weights)[1].norm() < 1e-6


def test_an_edit_between_epochs_stands_and_a_frozen_parameter_stays(tmp_path):
    def train():
        model, loader = problem()
        with paceline.join(model, torch.optim.SGD(model.parameters(), lr=1.0)) as run:
            for epoch in run.epochs(12):
                for batch in run.batches(loader):
                    (loss := loss_of(model, batch)).backward()
                    run.step(loss)
                if epoch == 3:
                    model.weight.data.zero_()
                if epoch == 4:  # which has only measured the edited weights
                    assert not model.weight.any()
                if epoch == 7:
                    frozen, before = model.bias.requires_grad_(False).clone(), flat(model)
        assert torch.equal(model.bias, frozen) and not torch.equal(flat(model), before)

    simulate(tmp_path, train, machines(3), "lbfgs").finished()
