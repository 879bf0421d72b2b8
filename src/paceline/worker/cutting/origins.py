"""What a tape shows of the way in which a value has come from the batch."""

from collections.abc import Callable, Iterator
from typing import Literal

from paceline.worker.cutting.replay import is_dynamic
from paceline.worker.cutting.tape import Level, Operation, Storage, Tape, TensorView

_COPIES = ("_to_copy", "clone", "copy")
_LINEAR = (*_COPIES, "add", "sub", "mul", "div", "lerp", "neg")
_STATISTICS = ("mean", "sum", "std", "var", "min", "max", "amin", "amax", "aminmax", "norm")


def count_of(storage: Storage) -> Literal["sum", "mean"] | None:
    """If it is a sum or a mean over the rows, as a denominator such as `mask.sum()` is."""
    if storage.level < Level.BATCH or not storage.writers:
        return None
    first, *later = storage.writers
    if not all(map(_keeps_a_count, later)):
        return None
    if first.name in ("sum", "count_nonzero", "mean"):
        return "mean" if first.name == "mean" else "sum"
    kinds = {count_of(view.storage) for view in _from_batch(first)}
    return kinds.pop() if len(kinds) == 1 and _keeps_a_count(first) else None


def may_be_a_metric(tape: Tape, count: Storage) -> bool:
    """Whether it follows from the weights and counts something of no other use, such as hits."""
    earlier = set(_earlier(count.writers, lambda view: True))
    if not any(view.storage in tape.parameters for each in earlier for view in each.reads):
        return False
    own = set(_earlier(count.writers, lambda view: all(map(_only_counts, view.storage.writers))))
    counted = {view.storage for each in own for view in each.reads if view.shape}
    others = (each for each in tape.operations if not _only_counts(each))
    return not any(view.storage in counted for each in others for view in each.reads)


def class_weights(tape: Tape) -> set[Storage]:
    """Those of its cross-entropies, and the tensors of which they are copies."""
    losses = (
        each
        for each in tape.operations
        if each.name.startswith("nll_loss") and "forward" in each.name
    )
    found = [each.args[2].storage for each in losses if each.args[2] is not None]
    for storage in found:
        copies = (each for each in storage.writers if each.name in _COPIES)
        found += {view.storage for each in copies for view in each.reads}.difference(found)
    return set(found)


def _only_counts(operation: Operation) -> bool:
    return operation.name in (*_COPIES, "sum", "count_nonzero", "mean")


def divides(tape: Tape, operations: list[Operation]) -> bool:
    """Whether these, or those that lead to them from a tensor with rows, take a mean."""
    for operation in _earlier(operations, lambda view: not tape.has_rows(view)):
        averages = any(word in operation.name for word in ("mean", "avg", "nll_loss", "div"))
        if averages:
            return True
    return False


def follows_a_selection(operations: list[Operation]) -> bool:
    """Whether the number of elements that they reduce may depend on values, as in `x[mask]`."""
    return any(map(is_dynamic, _earlier(operations, lambda view: True)))


def is_running_mean(tape: Tape, storage: Storage) -> bool:
    """Whether it is linear in means over the rows, so that the workers' mean of it is right."""

    def holds(storage: Storage, divisors: list[object]) -> bool:
        return bool(storage.writers) and all(by(each, divisors) for each in storage.writers)

    def by(operation: Operation, divisors: list[object]) -> bool:
        name, inputs = operation.name.rstrip("_"), _from_batch(operation)
        inputs = [view for view in inputs if view not in operation.changes]
        if name in ("mean", "sum") and inputs and tape.has_rows(inputs[0]):
            reduced = inputs[0].shape.numel() // max(1, operation.writes[0].shape.numel())
            over_rows = reduced % tape.rows == 0
            return over_rows and (name == "mean" or reduced in divisors)
        if name == "div":
            divisors = [*divisors, operation.args[1]]
        linear = name in _LINEAR and (len(inputs) < 2 or name not in ("mul", "div"))
        return not inputs or (linear and all(holds(view.storage, divisors) for view in inputs))

    return holds(storage, [])


def is_statistic(tape: Tape, storage: Storage) -> bool:
    """Whether only reductions lead to it from the rows, so that it has no rows or places."""
    steps = list(_earlier(storage.writers, lambda view: not tape.has_rows(view)))
    first = [each for each in steps if any(map(tape.has_rows, _from_batch(each)))]
    return all(each.name.partition("_")[0] in _STATISTICS for each in first)


def depends_on_the_piece(tape: Tape, operation: Operation, gradients: set[Storage]) -> bool:
    """Whether it changes one of these in a way that the sum of the pieces would not undergo."""
    if not any(view.storage in gradients for view in operation.changes):
        return False
    name = operation.name.removeprefix("_foreach_").rstrip("_")
    if name not in ("mul", "div"):
        return name.startswith(("clamp", "sign"))
    others = [view for view in _from_batch(operation) if view.storage not in gradients]
    return bool(others) or (tape.rows > 1 and operation.args[1] in (tape.rows, 1 / tape.rows))


def _keeps_a_count(operation: Operation) -> bool:
    """A small number that is added, or a floor of 1, only keeps a script from dividing by 0."""
    name = operation.name.rstrip("_")
    numbers = [each for each in operation.args[1:] if isinstance(each, int | float)]
    if name == "add":
        return all(abs(number) <= 1e-4 for number in numbers)
    if name in ("clamp", "clamp_min"):
        return len(numbers) == 1 and numbers[0] == operation.args[1] and numbers[0] <= 1
    return name in _COPIES or (name == "mul" and len(_from_batch(operation)) == 1)


def _from_batch(operation: Operation) -> list[TensorView]:
    return [view for view in operation.reads if view.storage.level == Level.BATCH]


def _earlier(
    operations: list[Operation], follows: Callable[[TensorView], bool]
) -> Iterator[Operation]:
    waiting, seen = list(operations), set(operations)
    while waiting:
        yield (operation := waiting.pop())
        for view in filter(follows, _from_batch(operation)):
            new = set(view.storage.writers) - seen
            seen |= new
            waiting += new
