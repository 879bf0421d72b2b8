"""Finds a boolean selection that the rows decide together, as in `losses[losses > losses.mean()]`.

A replay keeps such a mask as it was recorded, because it decides a shape. So the numbers that were
compared to make it are replayed by themselves, and each must follow from one place alone.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from paceline.worker.cutting.replay import TapeReplay, is_dynamic
from paceline.worker.cutting.tape import Level, Operation, Tape, TensorView

_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_LEAST_TOLERANCE = 1e-3


def shared_threshold(
    tape: Tape, replay: TapeReplay, replay_of: Callable[[list[TensorView]], TapeReplay]
) -> tuple[Operation, float] | None:
    """The comparison, and how far apart two halves put its operand. Raises `Inconclusive`."""
    operands = {
        view: comparison
        for comparison in _comparisons(replay)
        if tape.has_rows(comparison.writes[0])
        for view in comparison.reads
        if view.storage.floating and view.storage.level == Level.BATCH
        if view.storage.writers or view.storage.external is None
    }
    if not operands:
        return None
    second = replay_of([*operands])
    runs = second.with_halves_exchanged()
    for view, comparison in operands.items():
        samples = [run[view] for run in runs if view in run]
        if not samples or _is_presence(comparison, torch.cat(samples)):
            continue
        if _from_both_halves(samples) > max(second.tolerance, _LEAST_TOLERANCE):
            *_, one, other = samples
            return comparison, float(2 * (one - other).norm() / (one.norm() + other.norm()))
    return None


def _comparisons(replay: TapeReplay) -> Iterator[Operation]:
    """Those from which only integers lead to a shape."""
    wanted = {view.storage for op in replay.operations if is_dynamic(op) for view in op.reads}
    for operation in reversed(replay.recorded):
        if any(view.storage in wanted and not view.storage.floating for view in operation.writes):
            wanted.update(view.storage for view in operation.reads)
            if operation.name in _COMPARISONS:
                yield operation


def _is_presence(comparison: Operation, values: Tensor) -> bool:
    """As when experts or classes that have no rows are skipped."""
    with_zero = len(comparison.reads) == 1 and comparison.args[1] == 0
    return not values.frac().any() or (with_zero and bool((values >= 0).all()))


def _from_both_halves(samples: list[Tensor]) -> float:
    """How far the elements are from following either the first half's rows or the second's."""
    own, other, first_own, second_own = samples = [each.nan_to_num(0, 0, 0) for each in samples]
    by_first = (own - first_own).abs() + (other - second_own).abs()
    by_second = (own - second_own).abs() + (other - first_own).abs()
    scale = max(each.norm() for each in samples)
    return float(by_first.minimum(by_second).norm() / scale) if scale else 0.0
