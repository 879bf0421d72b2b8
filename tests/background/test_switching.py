"""`auto` may change its method at any batch, and the workers stay of one mind."""

import pytest
import torch
from background.training import BATCHES, EPOCHS, ROWS, one_model, samples_of, train
from live.interrupting import die
from live.launching import launch

from paceline.strategies import Auto
from paceline.strategies.background import AveragingPlan, Chooser, Timings


class Scripted(Chooser):
    """Changes its plan after so many batches, and keeps what it was told."""

    measures = True
    PLANS = ((3, AveragingPlan(1, 1, 8)), (6, AveragingPlan(3, 2, 4, 0.9, 0.2)), (17, None))

    def __init__(self):
        self.batches, self.probes = 0, []

    def forget(self):
        self.batches, self.plan = 0, None

    def observe(self, timings, load):
        self.probes += [each.exchanges for each in timings if each.latency]
        self.batches += len(timings[0].work)
        for start, plan in self.PLANS:
            self.plan = plan if self.batches >= start else self.plan


def switching(form, victim=None, remembers=False):
    chooser, weights = Scripted(), []
    if remembers:
        chooser.links = lambda: Timings(latency=1.0, exchanges=[(7, 2.0)])
    Auto._chooser = lambda self: chooser

    def at(run):
        weights.append(run._worker.context.replica.parameters[0].sum().item())
        die(run, victim, 9)

    return train(form, adam=True, at=at) | {"weights": weights, "probes": chooser.probes}


@pytest.mark.parametrize(("form", "victim"), [("own", None), ("run", None), ("own", 0)])
def test_from_sync_and_back(tmp_path, form, victim):
    flags = "--strategy", "auto:balance=false"
    run = launch(tmp_path, switching, 3, *flags, hosts="abc", form=form, victim=victim)
    assert one_model(run)["loss"] < 1.2 * train(adam=True)["loss"]
    assert samples_of(run) == ROWS * BATCHES * EPOCHS and len(run.results) == 3 - (victim == 0)
    one, other = (torch.tensor(run.results[rank]["weights"]) for rank in (1, 2))
    alike = (one == other).tolist()
    assert all(alike[:3]) and not any(alike[5:9]) and all(alike[-4:])
    assert len(run.results[1]["probes"]) == 3 and all(run.results[1]["probes"])


@pytest.mark.parametrize("remembers", [False, True])
def test_a_joiner_comes_while_the_others_are_apart(tmp_path, remembers):
    flags = "--strategy", "auto:balance=false", "--max-restarts", 1, "--min-workers", 3
    options = {"form": "own", "victim": 1, "remembers": remembers}
    run = launch(tmp_path, switching, 3, *flags, hosts="abc", **options)
    assert one_model(run)["loss"] < 1.2 * train(adam=True)["loss"]
    assert samples_of(run) == ROWS * BATCHES * EPOCHS and len(run.results) == 3
    probes = run.results[0]["probes"]
    assert [each == [(7, 2.0)] for each in probes] == [False] * 3 + [remembers] * 3
