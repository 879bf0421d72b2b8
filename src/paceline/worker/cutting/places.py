"""Finds code that treats a row according to its place, as `x[0]` or `x[: len(x) // 2]` does.

A replay shows whether the gradient changes when the rows change places. It is made only if some
operation tells places apart, and if the tape has nothing else that belongs to a place.
"""

from collections.abc import Iterator

import torch

from paceline.worker.cutting.replay import TapeReplay, is_batch_norm, is_dynamic
from paceline.worker.cutting.tape import Level, Operation, Slice, Storage, Tape

_MOVES = ("flip", "roll", "cumsum", "cumprod")


def culprit(tape: Tape, replay: TapeReplay) -> str | None:
    """The line and the operation that may do so. None if a replay could not show it."""
    if (numbered := _numbered(tape, replay.recorded)) is None:
        return None
    found = [*_partial_reads(tape, replay.operations), *_uses(tape, replay.operations, numbered)]
    if found and _has_only_rows(tape, replay, numbered):
        return f"{found[0].line} (in {found[0].name})"
    return None


def _partial_reads(tape: Tape, operations: list[Operation]) -> list[Slice | Operation]:
    reads = [view for each in operations for view in each.reads] if tape.slices else []
    return [
        each
        for each in {(each.line, each.whole): each for each in tape.slices}.values()
        if any(
            view.storage is each.whole.storage and view.shape.numel() < each.whole.shape.numel()
            for view in reads
        )
    ]


def _numbered(tape: Tape, operations: list[Operation]) -> dict[Storage, Operation] | None:
    """The constants that differ from place to place, each with the operation that it stems from.

    None if random draws do, as a diffusion model's time steps may, which is noise like any other.
    """
    numbered: dict[Storage, Operation] = {}
    drawn: set[Storage] = set()
    for operation in operations:
        reads = {view.storage for view in operation.reads}
        if any(each.level == Level.BATCH for each in reads):
            continue
        origin = next((numbered[each] for each in reads if each in numbered), None)
        if operation.name in ("arange", "linspace", "cat") and operation.writes:
            origin = operation if operation.writes[0].shape[:1] == (tape.rows,) else origin
        if operation.is_random or reads & drawn:
            if origin:
                return None
            drawn.update(view.storage for view in operation.writes)
        elif origin:
            numbered |= {view.storage: origin for view in operation.writes}
    return numbered


def _uses(
    tape: Tape, operations: list[Operation], numbered: dict[Storage, Operation]
) -> Iterator[Operation]:
    """`scores[torch.arange(rows), labels]` is none."""
    for operation in (each for each in operations if each.reads and not each.backward):
        picks = "index" in operation.name and not is_dynamic(operation)
        if operation.name in _MOVES:
            dims = operation.args[-1] if type(operation.args[-1]) is list else operation.args[-1:]
            yield from [operation] * (0 in dims and operation.reads[0].shape[:1] == (tape.rows,))
        elif not picks and any(view.storage.level == Level.BATCH for view in operation.reads):
            yield from (numbered[v.storage] for v in operation.reads if v.storage in numbered)


def _has_only_rows(tape: Tape, replay: TapeReplay, numbered: dict[Storage, Operation]) -> bool:
    """Whether all else that differs from row to row moves with the rows in a replay."""
    inputs, needed = {view.storage for view, _ in tape.inputs}, replay.reads
    stay = [v for (v, _), dim in zip(tape.inputs, replay.dimensions, strict=True) if dim is None]
    if tape.gathered or any(view.shape and view.storage in needed for view in stay):
        return False
    if any(each.in_a_loop for each in tape.slices):  # which may crop each row at random, say
        return False
    for operation in replay.operations:
        if operation.name == "randperm" and any(map(tape.has_rows, operation.writes)):
            return False
        for view in () if is_batch_norm(operation) else operation.reads:
            storage = view.storage
            if replay.holds(storage) and view.shape.numel() > 1 and storage not in numbered:
                return False
            if storage.external is None or storage in inputs or storage in tape.parameters:
                continue
            if any(each.backward for each in storage.writers):  # it is a `.grad`
                continue
            # It has come from NumPy, say, or is the state of an RNN.
            if storage.level == Level.SIZED or _may_be_by_row(view.shape, tape.rows):
                return False
    return True


def _may_be_by_row(shape: torch.Size, rows: int) -> bool:
    return rows in shape[:2] or (len(shape) > 1 and shape[0] % rows == 0)
