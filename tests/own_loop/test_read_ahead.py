"""A backward pass must be of the batch in hand."""

import pytest
import torch
import torch.nn.functional as F
from live.launching import launch
from own_loop.scripts.common import batches, mlp

import paceline


def prefetched(loader):
    ahead = None
    for batch in loader:
        yield from [ahead] if ahead else []
        ahead = batch
    yield ahead


def train(form, plain=False):
    torch.manual_seed(0)
    model, loader = mlp(), batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    shared = (lambda data: data) if plain else paceline.join(model, optimizer).batches
    data = shared(prefetched(loader) if form == "prefetcher inside" else loader)
    total, wrapper = 0, {"prefetcher outside": prefetched, "collected": list}.get(form, iter)
    for i, (x, y) in enumerate(wrapper(data)):
        total = F.cross_entropy(model(x), y) + (total if form == "summed" else 0)
        if i % 2:
            total.backward()
            optimizer.step()
            total = 0
    return model.state_dict()


@pytest.mark.parametrize(
    ("form", "fix"),
    [
        ("summed", "Call backward() on each batch's loss"),
        ("prefetcher outside", "Put the prefetcher inside"),
        ("collected", "do not collect its batches"),
    ],
)
def test_one_of_an_earlier_batch_is_refused(tmp_path, form, fix):
    launch(tmp_path, train, 2, form=form).failed_with(fix)


def test_batches_may_be_skipped_and_read_ahead_inside_the_stream(tmp_path):
    results = launch(tmp_path, train, 2, form="prefetcher inside").finished().results
    torch.testing.assert_close(results[0], train("prefetcher inside", True), rtol=0, atol=1e-12)


def test_the_batches_stand_in_for_the_loader():
    model, loader = mlp(), batches()
    with paceline.join(model, torch.optim.SGD(model.parameters(), 0.1)) as run:
        assert run.batches(loader).dataset is loader.dataset
        assert not hasattr(run.batches([1]), "dataset")
