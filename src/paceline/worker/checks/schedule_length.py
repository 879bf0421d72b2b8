"""Refuses a batch scheduler that was sized for one worker's local data.

It is stepped for every worker's batches, so with N workers it would end after 1/N of the run.
"""

from collections.abc import Iterable
from typing import Any

from torch.optim import lr_scheduler

from paceline.errors import UsageError

_MARGIN = 0.1  # by which the workers' amounts of data may differ
_NEGLIGIBLE = 1e-4  # of the rate in the middle of a schedule


def require_room_for_all(schedulers: Iterable[Any], own: int, workers: int) -> None:
    """`own` is the number of batches that this worker has in the whole run, or 0 if unknown."""
    for scheduler in schedulers if own > 1 and workers > 1 else ():
        if _ends_near(scheduler, own):
            raise UsageError(
                f"the {type(scheduler).__name__} in batch_scheduler= ends after about {own} steps, "
                "which are this worker's batches. With local=True it is stepped for every worker's "
                f"batches, so it would end after 1/{workers} of the run. Size it for those of all "
                f"workers, about {own * workers}."
            )


def _ends_near(scheduler: Any, steps: int, start: int = 0) -> bool:
    """As far as its settings show. It is first stepped after `start` steps."""
    own = steps - start
    match scheduler:
        case lr_scheduler.SequentialLR():
            last = max(scheduler._milestones, default=0)
            return _ends_near(scheduler._schedulers[-1], steps, start + last)
        case lr_scheduler.ChainedScheduler():
            return any(_ends_near(each, steps, start) for each in scheduler._schedulers)
        case lr_scheduler.LambdaLR():
            return own > 1 and all(_vanishes_at(each, own) for each in scheduler.lr_lambdas)
        case lr_scheduler.CosineAnnealingLR():
            end = scheduler.T_max
        case lr_scheduler.OneCycleLR():
            end = scheduler.total_steps
        case lr_scheduler.PolynomialLR():
            end = scheduler.total_iters
        case lr_scheduler.LinearLR() if scheduler.end_factor < scheduler.start_factor:
            end = scheduler.total_iters
        case _:
            return False
    return bool(abs(end - own) <= _MARGIN * steps)


def _vanishes_at(factor: Any, step: int) -> bool:
    try:
        return bool(abs(factor(step)) < _NEGLIGIBLE * factor(step // 2))
    except (IndexError, ArithmeticError, ValueError):  # it is not defined that far
        return True
