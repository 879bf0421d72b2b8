"""A rule that is stopped, and restored on other shards, goes on as if it had not been."""

import pytest
import torch

from paceline.coordinator.messages import Term, Update
from paceline.coordinator.quasi_newton import Search
from paceline.optim.rules import rule_for
from paceline.state import tree
from paceline.strategies import as_strategy

SHAPES = [(5,), (2, 3, 2, 2), (), (4, 3)]
STRATEGIES = ["diloco", "lbfgs:history=3", "adaptive", "dc-asgd:adaptive=true"]
STEPS = 12


class Shards:
    """They minimise a quartic. `seen` is all that the rules have measured."""

    def __init__(self, spec, count):
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            i: torch.randn(s, generator=generator).double() for i, s in enumerate(SHAPES)
        }
        self.weights[1] = self.weights[1].contiguous(memory_format=torch.channels_last)
        self.spec, self.search, self.seen = spec, Search(3), []
        self.split(count, [])

    def split(self, count, states):
        self.shards = []
        for shard in range(count):
            own = {i: value for i, value in self.weights.items() if i % count == shard}
            self.shards.append((rule := rule_for(as_strategy(self.spec)), own))
            rule.restore(states, own)

    def states(self):
        return [tree.decode(tree.encode(rule.state())) for rule, _ in self.shards]

    def update(self, step):
        update, measures, loss = Update(step, [Term(step % 2, 1.0, 1.0)], 1.0, 1), [], 0.0
        for rule, own in self.shards:
            read = {i: 0.9 * w for i, w in own.items()}
            at = own | rule.trial(own) if rule.consults else read
            loss += sum(float((w**4).sum()) for w in at.values()) / 40
            gradients = {i: w**3 / 10 for i, w in at.items()}
            rule.released(step % 2, read)
            rule.correct(update, gradients, own)
            if rule.consults:
                measures.append(rule.question(gradients, own))
            elif rule.steps:
                rule.step(gradients, own)
            else:
                for index, gradient in gradients.items():
                    own[index] -= gradient
            if self.spec == "adaptive" and step % 3 == 2:
                measures.append(rule.measure())
        self.seen += (totals := [sum(each) for each in zip(*measures, strict=True)])
        if self.spec.startswith("lbfgs"):
            ruling = self.search.rule(loss, totals)
            for rule, own in self.shards:
                rule.obey(ruling, own)


def outcome(spec, before, after=None, stop=None, keep=lambda states: states):
    shards = Shards(spec, before)
    for step in range(STEPS):
        if step == stop:
            shards.split(after, keep(shards.states()))
        shards.update(step)
    return shards.weights, torch.tensor(shards.seen, dtype=torch.float64)


@pytest.mark.parametrize("spec", STRATEGIES)
@pytest.mark.parametrize(("before", "after"), [(2, 2), (1, 3), (5, 2), (2, 5)])
@pytest.mark.parametrize("stop", [0, 1, 7])
def test_a_restored_rule_goes_on(spec, before, after, stop):
    tolerance = 0 if before == after else 1e-9  # inner products are summed in another order
    resumed = outcome(spec, before, after, stop)
    torch.testing.assert_close(resumed, outcome(spec, before), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("spec", STRATEGIES)
def test_another_rules_state_counts_as_none(spec):
    forgetful = tree.digest(outcome(spec, 2, 2, 7, lambda states: []))
    assert forgetful != tree.digest(outcome(spec, 2))
    for other in {*STRATEGIES, "async"} - {spec}:
        shards = Shards(other, 3)
        shards.update(0)
        assert tree.digest(outcome(spec, 2, 2, 7, lambda _, s=shards: s.states())) == forgetful
