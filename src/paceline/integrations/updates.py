"""Shares the micro-batches of one optimizer step among the workers, with one exchange.

To the run, all of them are one batch of a stream. Its rows are the micro-batches themselves, which
is exact for any loss. If the loss is known to be a sum over samples, its rows are those samples.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch

from paceline.coordinator.messages import Span
from paceline.worker.data import feed
from paceline.worker.data.rows import RowFinder, Rows, UnclearRows

UpdateRows = dict[str, Any]
"""Some rows of such batches. It has those of two only after a worker was lost."""


class AccumulatedStep:
    def __init__(self, batches: list[Any], cuts: bool, count: Any) -> None:
        self.batches = batches
        self.count = count  # that the framework divides each micro-batch's loss by
        self.rows = [_rows_of(batch) if cuts else None for batch in batches]
        self.size = sum(rows.count if rows else 1 for rows in self.rows)


class MicroBatchPiece(NamedTuple):
    """A micro-batch, or those of its rows that are in a share."""

    batch: Any
    update: AccumulatedStep
    number: int  # of the micro-batch in its update
    rows: int  # 1 for a micro-batch that cannot be cut
    part: float  # of its micro-batch
    scale: float  # of its gradient, so that the workers' mean by rows is the update's sum


def updates(
    batches: Iterable[Any],
    size: int,
    cuts: bool = False,
    count: Callable[[list[Any]], Any] = lambda batches: None,
) -> Iterator[UpdateRows]:
    """A batch for each `size` micro-batches."""
    batches = iter(batches)
    while some := list(islice(batches, size)):
        update = AccumulatedStep(some, cuts, count(some))
        places = [
            (number, row)
            for number, rows in enumerate(update.rows)
            for row in range(rows.count if rows else 1)
        ]
        yield {"places": torch.tensor(places, device="cpu"), "updates": [update] * len(places)}


def pieces_of(share: UpdateRows, most: int | None = None) -> list[MicroBatchPiece]:
    """The largest is last, since only its backward pass overlaps the exchange."""
    pieces = []
    owners = zip(share["updates"], share["places"].tolist(), strict=True)
    # Consecutive rows of one micro-batch have the same difference from their place in the share.
    keyed = [(update, number, row - place) for place, (update, (number, row)) in enumerate(owners)]
    start = 0
    for (update, number, offset), alike in groupby(keyed):
        stop, rows = start + len(list(alike)), update.rows[number]
        for _, first, last in feed.pieces_of(Span(0, start + offset, stop + offset), most):
            batch = rows.cut(first, last) if rows else update.batches[number]
            part, scale = (last - first) / rows.count if rows else 1.0, update.size / len(keyed)
            pieces.append(MicroBatchPiece(batch, update, number, last - first, part, scale))
        start = stop
    return sorted(pieces, key=lambda piece: piece.part)


def _rows_of(batch: Any) -> Rows | None:
    try:
        rows = RowFinder().rows(batch)
    except UnclearRows:
        return None
    return rows if rows.count > 1 else None
