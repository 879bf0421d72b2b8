"""A shard's arithmetic."""

import pytest
import torch
from exchange.contexts import context_for

from paceline.comm.server.store import Store
from paceline.coordinator.messages import Term, Update


@pytest.mark.parametrize("folded", [0, 1, 2, 3])
def test_a_buffer_gets_the_weighted_mean_and_keeps_its_infinities(folded):
    model = torch.nn.Linear(1, 1, bias=False)
    model.register_buffer("peaks", torch.full((3,), -torch.inf))
    context = context_for(model, "async")
    store = Store(context, [0, 1], context.replica.live, print)
    store.reload(edited=False)
    terms = [Term(worker, 1.0, weight) for worker, weight in enumerate([1.0, 3.0, 4.0])]
    for worker, peaks in enumerate([[8.0, -torch.inf], [0.0, 1.0], [2.0, 1.0]]):
        store.staged[worker] = {1: torch.tensor([*peaks, -torch.inf])}
    for term in terms[:folded]:
        store.fold(term)
    list(store.apply(Update(1, terms[folded:], 1.0, 1)))
    assert model.peaks.tolist() == [2.0, -torch.inf, -torch.inf]
