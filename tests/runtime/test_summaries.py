"""Summaries tell other data from the same data with other rounding."""

import copy
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.coordinator.data_agreement import differing
from paceline.state import tree
from paceline.worker.checks.summaries import summarize


@dataclasses.dataclass(slots=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def batch():
    generator = torch.Generator().manual_seed(0)
    return {
        "images": torch.randint(256, (16, 3, 64, 64), generator=generator, dtype=torch.uint8),
        "features": torch.randn(16, 40, generator=generator) + 1000,
        "half": torch.randn(16, 40, generator=generator).bfloat16(),
        "masked": torch.tensor([0.5, -math.inf, math.nan]),
        "labels": torch.arange(16),
        "text": ["a cat", "a dog"],
        "paths": ["/home/a/data/1.jpg"],
        "boxes": [{"box": np.arange(4.0)}, {"box": np.ones(4)}],
        "pair": Pair(torch.ones(3).to_sparse(), torch.ones(2, dtype=torch.complex64)),
        "graph": SimpleNamespace(edges=torch.zeros(2, 0, dtype=torch.long), count=3),
    }


def jitter(images):
    """As between two decoders, one of which is a little brighter."""
    noise = torch.randint(-1, 3, images.shape, generator=torch.Generator().manual_seed(1))
    return (images + noise).clamp(0, 255).to(torch.uint8)


def with_row(tensor, row):
    tensor[5] = row
    return tensor


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("images", jitter),
        ("features", lambda x: torch.nextafter(x, x + 1)),
        ("labels", lambda y: y.int()),
        ("paths", lambda _: ["/mnt/data/1.jpg"]),
    ],
)
def test_what_differs_between_machines_is_the_same(key, change):
    other = batch()
    other[key] = change(other[key])
    assert differing(summarize(batch()), summarize(other)) == set()


@pytest.mark.parametrize(
    ("key", "change", "field"),
    [
        ("images", lambda x: with_row(x, x[6]), "['images']"),
        ("images", lambda x: x.flip(1), "['images']"),
        ("features", lambda x: with_row(x, x[6]), "['features']"),
        ("half", lambda x: x * 1.1, "['half']"),
        ("masked", lambda x: x.flip(0), "['masked']"),
        ("labels", lambda y: with_row(y, 6), "['labels']"),
        ("labels", lambda y: y[:, None], "['labels']"),
        ("text", lambda _: ["a cat", "a log"], "['text']"),
        ("paths", lambda _: ["/home/a/data/2.jpg"], "['paths']"),
        ("boxes", lambda boxes: boxes[::-1], "['boxes']['box']"),
        ("pair", lambda pair: Pair(pair.x, pair.y * 1j), "['pair'].y"),
        ("graph", lambda graph: SimpleNamespace(edges=graph.edges, count=4), "['graph'].count"),
    ],
)
def test_other_data_differs_in_its_own_field(key, change, field):
    other = batch()
    other[key] = change(copy.deepcopy(other[key]))
    names = differing(summarize(batch()), summarize(other))
    assert {name.removeprefix("the columns of ") for name in names} == {f"batch{field}"}


def test_a_large_column_hides_no_other():
    income, category = torch.linspace(2e4, 3e5, 16)[:, None], torch.eye(4).repeat(4, 1)
    this, that = (summarize(torch.cat([income, c], 1)) for c in (category, category.flip(1)))
    assert differing(this, that) == {"the columns of batch"}


def test_the_arithmetic_that_checkpoints_rely_on_stays():
    """If this fails, every resume of a stored run would be refused."""
    values = (torch.arange(62.0).view(2, 31) / 4, torch.tensor([3, 1]), ["a", "b"])
    assert (
        tree.digest({name: field[:2] for name, field in summarize(values).items()}, stored=True)
        == "5cde316bdc45046684b15200"
    )
