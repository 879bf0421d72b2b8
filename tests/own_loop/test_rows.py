"""How a batch is cut. The oracle is the same kind of batch, built from fewer samples."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

from paceline.coordinator.messages import Span
from paceline.worker.data.collation import count, examine
from paceline.worker.data.rows import RowFinder, UnclearRows, joined, scaled, time_first_layer

Named = namedtuple("Named", "x y")


@dataclass(frozen=True, slots=True)
class Fields:
    x: Any
    more: Any


def table(ids, width=3):
    return torch.tensor(ids)[:, None] * torch.arange(1.0, width + 1)


KINDS = {
    "tensor": table,
    "array": lambda ids: table(ids).numpy(),
    "strings": lambda ids: [f"text {n}" for n in ids],
    "collated": lambda ids: default_collate([(torch.ones(2) * n, n, str(n)) for n in ids]),
    "namedtuple": lambda ids: Named(table(ids), np.array(ids)),
    "dataclass": lambda ids: Fields(table(ids), {"labels": ids, "rate": 0.5, "task": "a"}),
    "user dict": lambda ids: UserDict(x=table(ids), mask=None),
    "views": lambda ids: ([table(ids), -table(ids)], torch.tensor(ids)),
    "boxes": lambda ids: {"x": table(ids), "boxes": [torch.ones(n, 4) for n in ids]},
    "ragged": lambda ids: {"text": [*map(str, ids)], "tokens": [[1] * n for n in ids]},
    "columns": lambda ids: {"ids": [[n] * 7 for n in ids], "mask": [[1] * 7 for _ in ids]},
    "zipped": lambda ids: (table(ids), tuple(ids), (224, 224)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_parts_are_what_fewer_samples_would_give(kind):
    make, finder = KINDS[kind], RowFinder()
    whole = make([*range(1, 8)])
    first, last = finder.rows(whole), finder.rows(make([8, 9]))  # as many rows as views
    assert (first.count, last.count) == (7, 2) and first.fits(last)
    assert repr(first.cut(2, 5)) == repr(make([3, 4, 5])) and type(first.cut(2, 5)) is type(whole)
    assert repr(joined([(last, 0, 2), (first, 0, 1)])) == repr(make([8, 9, 1]))
    assert repr(whole) == repr(make([*range(1, 8)]))


def test_a_batch_encoding_keeps_its_class_and_its_words():
    transformers, tokenizers = (pytest.importorskip(n) for n in ("transformers", "tokenizers"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encodings = tokenizer.encode_batch(["a", "a b", "b b a"])
    whole = transformers.BatchEncoding({"input_ids": table([1, 2, 3])}, encodings)
    part = RowFinder().rows(whole).cut(1, 3)
    assert torch.equal(part.to("cpu").input_ids, table([2, 3])) and part.word_ids(0) == [0, 1]
    assert len(whole.input_ids) == 3


def test_the_body_cannot_change_the_batch_through_its_part():
    rows = RowFinder().rows((whole := table([1, 2, 3]), array := np.ones(3)))
    for each in rows.cut(0, 2):
        each *= 0
    assert whole.all() and array.all()


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        ((torch.ones(35, 20), torch.ones(700)), r"batch\[0\] has 35 rows, and batch\[1\] has 700"),
        ({"x": torch.ones(4, 2), "classes": ["a", "b"]}, r"batch\['classes'\] has 2"),
        (7, "no tensor"),
        ((torch.ones(3), object()), "whose rows are unknown"),
        ((pack_sequence([torch.ones(3)]), torch.ones(3)), "PackedSequence"),
        ((torch.eye(3).to_sparse(), torch.ones(3)), "sparse"),
        ([torch.ones(8)] * 6, "its rows or its fields"),
        ([{"x": torch.ones(8), "y": 1}] * 2, "its rows or its fields"),
        ({"images": [torch.ones(3, 5, 5)] * 4}, "nothing else shows"),
        (([torch.ones(3, 5, 5)] * 3, torch.ones(3)), "as many items as the batch has rows"),
    ],
)
def test_rows_that_cannot_be_told(batch, why):
    with pytest.raises(UnclearRows, match=why):
        RowFinder().rows(batch)


def test_a_model_that_takes_time_first_casts_doubt_on_the_first_dimension():
    tokens = torch.ones(35, 20)
    finder = RowFinder(time_first_layer(nn.Sequential(nn.LSTM(2, 2))))
    with pytest.raises(UnclearRows, match="LSTM has batch_first=False"):
        finder.rows((tokens, tokens))
    assert finder.rows((tokens, torch.ones(35))).count == 35
    assert time_first_layer(nn.LSTM(2, 2, batch_first=True)) is None


def test_batches_of_other_shapes_or_constants_do_not_fit():
    batches = [(table([1, 2]), "a"), (table([1, 2], 4), "a"), (table([1, 2]), "b")]
    first, *others = map(RowFinder().rows, batches)
    assert not any(map(first.fits, others))


@pytest.mark.parametrize("edges", [(0, 1), (0, 2, 4, 12), (0, 10, 12), (0, 2, 30, 62, 64)])
def test_scaled_spans_cover_each_row_once_and_leave_none_alone(edges):
    for rows in range(100):
        spans = [scaled(Span(0, *pair), edges[-1], rows) for pair in pairwise(edges)]
        assert [row for span in spans for row in range(*span)] == list(range(rows))
        assert rows == 1 or all(stop - start != 1 for start, stop in spans)


SAMPLES = [torch.arange(1.0, 2 + n % 5) + n for n in range(12)]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def by_length(samples):
    order = torch.tensor([len(each) for each in samples]).argsort(stable=True)
    return padded(samples)[order], order.argsort()


def sometimes_mixed(samples):
    x = padded(samples)
    return x + x[torch.randperm(len(x))] if torch.rand(()) < 0.3 else x


def examined(collate):
    def seeded(samples, seed):
        torch.manual_seed(seed)
        return collate(samples)

    return examine(SAMPLES, seeded)


@pytest.mark.parametrize(
    "collate",
    [
        padded,
        by_length,
        pad_sequence,
        list,
        lambda samples: (x := padded(samples)) * (torch.rand(x.shape) > 0.2),
        lambda samples: torch.cat([padded(samples)] * 2),
        lambda samples: torch.cat(samples)[None],
    ],
    ids=["padding", "sorting", "time first", "identity", "masking", "two views", "flattening"],
)
def test_functions_that_leave_each_worker_its_own_rows(collate):
    found = examined(collate)
    assert not found.whole and count(collate(SAMPLES[:5]), SAMPLES[:5], found.counter) == 5


@pytest.mark.parametrize(
    ("collate", "why"),
    [
        (sometimes_mixed, "mixes"),
        (lambda samples: (x := padded(samples)) - x.mean(0), "mixes"),
        (lambda samples: (x := padded(samples).long(), x.roll(1, 0)), "mixes"),
        (lambda samples: padded(samples).view(12, 5), "fails on"),
        (lambda samples: padded(samples)[: len(samples) // 2 * 2], "depends on the batch's size"),
    ],
    ids=["mixup", "centring", "negatives", "fixed size", "even size"],
)
def test_functions_that_need_the_whole_batch(collate, why):
    assert why in examined(collate).whole


def test_dropped_samples_are_counted_in_any_dimension_and_when_none_is_left():
    def long_ones(samples):
        return pad_sequence([each for each in samples if len(each) > 2])  # which fails on none

    found = examined(long_ones)
    assert not found.whole and count(long_ones(SAMPLES[:5]), SAMPLES[:5], found.counter) == 3
