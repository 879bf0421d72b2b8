"""What a user is told when a batch cannot be cut: the line, the measured difference and the fix."""

from contextlib import suppress
from typing import NamedTuple

from paceline.errors import UsageError
from paceline.worker.cutting.losses import Loss
from paceline.worker.cutting.replay import Inconclusive, TapeReplay, total_weight
from paceline.worker.cutting.rules import Unclear
from paceline.worker.cutting.state import Write
from paceline.worker.cutting.tape import Operation
from paceline.worker.cutting.weighing import Weighed

PER_WORKER = (
    "For a loss over each worker's own rows, as under DDP, pass per_worker=True to run.batches."
)
_GATHER = "Before that line, pass each tensor through run.gather, which gives all workers' rows."
_STEP = "Use the default sync without micro_batch=, where workers add up each denominator first."


def coupled(replay: TapeReplay, size: float) -> UsageError:
    culprit = None
    with suppress(Inconclusive):
        culprit = replay.first_coupled(surely=True)
    where = f" at {culprit.line} (in {culprit.name})" if culprit else ""
    divides = culprit and (culprit.name.startswith("div") or total_weight(culprit))
    weight = " If the loss is one mean and that is its denominator, pass weight= to run.batches."
    return UsageError(affect_each_other(where, differs(size), _GATHER + weight * bool(divides)))


def selected(comparison: Operation, spread: float) -> UsageError:
    where = f" at {comparison.line} (in {comparison.name})"
    measured = f"Two halves of a batch put what is compared there {percent(spread)} apart."
    return UsageError(affect_each_other(where, measured, _GATHER))


def affect_each_other(
    where: str, measured: str, fix: str, cut: str = "each worker has only some of them"
) -> str:
    return f"the rows of a batch affect each other{where}, and {cut}. {measured} {fix} {PER_WORKER}"


def placed(where: str, size: float) -> UsageError:
    return UsageError(
        f"a row is treated according to its place in the batch at {where}, and each worker counts "
        f"from its own first row. The gradient changes by {percent(size)} if the rows change "
        "places. Decide by a field of the sample, or pass each tensor through run.gather before "
        f"that line, which gives all workers' rows in the batch's order. {PER_WORKER}"
    )


def differs(size: float, what: str = "gradient") -> str:
    return f"The {what} of a batch that is cut in two differs from the whole's by {percent(size)}."


def unshared(write: Write, spread: float, first: bool, per_worker: bool) -> UsageError:
    measured = f" Two halves of a batch leave it {percent(spread)} apart." if spread else ""
    fixes = ["Compute it from run.gather(tensor), which gives all workers' rows."]
    if first:
        fixes.append("If it is set only once, run a batch through the model before join.")
    if write.role != "parameter":
        how = ["register it with persistent=False"] * (write.role == "buffer")
        how += ["pass per_worker=True to run.batches"] * (not per_worker)
        fixes.append(f"For each worker to keep its own, {' and '.join(how)}.")
    return UsageError(
        f"{write.name} is set from the rows of a batch at {write.operation.line}, and each worker "
        f"has only some of them. It is no running mean, so the workers' values cannot be "
        f"combined.{measured} {' '.join(fixes)}"
    )


def edited(line: str) -> UsageError:
    return UsageError(
        f"the script clips or normalises .grad at {line}, and before run.step that is the gradient "
        "of one piece, not of the batch. Pass clip_norm= to join, or let the script call "
        f"optimizer.step() under the default sync, where .grad is the whole batch's. {PER_WORKER}"
    )


def counter(write: Write, rows: int) -> UsageError:
    return UsageError(
        f"{write.name} counts {rows} at {write.operation.line}, which is the number of this "
        "worker's rows and not of the batch's. Count with run.sum(len(x))."
    )


def repeated(write: Write) -> UsageError:
    return UsageError(
        f"{write.name} is changed at {write.operation.line} each time that the loop's body runs, "
        "and here that may be several times for a batch, or never. Let the script call "
        "optimizer.step() under the default sync, where the body runs once for each batch, or "
        "make the change in optimizer.register_step_post_hook."
    )


def percent(part: float) -> str:
    return f"{100 * part:.2g}%" if part < 0.995 else f"{100 * part:.0f}%"


def unweighable(line: str, why: str) -> str:
    return (
        f"paceline cannot weigh a worker's part of the loss of backward() at {line}: {why}. If the "
        "loss is one mean, pass run.batches weight=, a function from a batch to its denominator. "
        f"{PER_WORKER}"
    )


class Explaining(NamedTuple):
    """Turns `Unclear` into a refusal. A generator would cost each step more."""

    line: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Unclear):
            raise UsageError(unweighable(self.line, str(error))) from None


def several_denominators(terms: list[Weighed], loss: Loss, measured: str, fix: str = _STEP) -> str:
    counts = dict.fromkeys(
        f"{each.count:g}" if each.count is not None else "none" for each in terms
    )
    return (
        f"the terms of the loss at {loss.line} have different denominators "
        f"({', '.join(list(counts)[:4])} in a piece of {loss.piece.rows} rows), so no one weight "
        f"makes the pieces add up to the batch.{measured} {fix} {PER_WORKER}"
    )
