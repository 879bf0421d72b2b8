"""Takes over the schedulers that the loop's body steps, so that they follow the run's batches."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paceline.errors import UsageError
from paceline.state import schedulers
from paceline.state.optimizers import Optimizers

_FIX = (
    "Call scheduler.step() once after every optimizer.step(), with no argument. LambdaLR and "
    "SequentialLR can express a warm-up, a pause or a change of schedule."
)


class BodySchedulers:
    """The first body that steps an optimizer shows which schedulers are stepped for each batch.

    Those are adopted, and the script's own calls to them are then only counted.

    Args:
        setting: the strategy, for error messages.
        on_all_stepped: is called when that first body has stepped every scheduler that there is.
    """

    def __init__(
        self, optimizers: Optimizers, setting: str, on_all_stepped: Callable[[], None]
    ) -> None:
        self._optimizers = optimizers
        self._setting = setting
        self._on_all_stepped = on_all_stepped
        self._candidates: dict[str, list[LRScheduler]] = {}  # during that first body
        self._calls: Counter[int] = Counter()  # in the body in hand, by the scheduler's id
        self._patches = ExitStack()
        self._patched: set[type[LRScheduler]] = set()

    @property
    def undecided(self) -> bool:
        """Whether the body in hand may yet step a scheduler that has to be adopted."""
        return any(
            id(each) not in self._calls for alike in self._candidates.values() for each in alike
        )

    def begin_body(self) -> None:
        self._calls.clear()
        self._intercept(self._optimizers.adopted.values())

    def before_first_step(self) -> None:
        """The body is about to step the first of its optimizers."""
        optimizers = self._optimizers
        if self._calls:
            raise self._refusal("stepped a scheduler before its optimizer")
        if not (optimizers.adopted or optimizers.searched):
            optimizers.searched = True
            self._candidates = {
                name: alike
                for name, alike in schedulers.loose(optimizers, ()).items()
                if not isinstance(alike[0], ReduceLROnPlateau)
            }
            self._intercept(each for alike in self._candidates.values() for each in alike)

    def adopt_stepped(self) -> list[bytes] | None:
        """Before the push. Returns the announcement for the other processes, if there is news."""
        candidates, self._candidates = self._candidates, {}
        order = {key: place for place, key in enumerate(self._calls)}
        stepped = [(n, s) for n, alike in candidates.items() for s in alike if id(s) in order]
        for name, scheduler in sorted(stepped, key=lambda pair: order[id(pair[1])]):
            if len(candidates[name]) > 1:
                raise UsageError(
                    f"there is more than one {name}, and under {self._setting} other processes "
                    "cannot tell which the loop steps. Pass it to join as batch_scheduler=, and "
                    "remove its step() from the loop."
                )
            self._optimizers.adopted[name] = scheduler
        return schedulers.announce(self._optimizers) if stepped else None

    def require_stepped_once(self) -> None:
        """At the end of a body that has stepped an optimizer."""
        for name, scheduler in self._optimizers.adopted.items():
            if (calls := self._calls[id(scheduler)]) != 1:
                raise self._refusal(f"stepped the {name} {calls} times for one batch")

    def close(self) -> None:
        self._patches.close()
        self._patched.clear()

    def _intercept(self, found: Iterable[LRScheduler]) -> None:
        """In the class, because a scheduler's `state_dict()` has all of its own attributes."""
        for kind in {type(each) for each in found} - self._patched:
            self._patched.add(kind)
            if "step" in vars(kind):
                self._patches.callback(setattr, kind, "step", kind.step)
            else:
                self._patches.callback(delattr, kind, "step")
            kind.step = self._counting(kind.step)  # type: ignore[method-assign]

    def _counting(self, step: Callable[..., None]) -> Callable[..., None]:
        @wraps(step)
        def counted(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
            optimizers = self._optimizers
            candidates = [each for alike in self._candidates.values() for each in alike]
            if optimizers.advancing or scheduler not in [*optimizers.adopted.values(), *candidates]:
                return step(scheduler, *args, **kwargs)
            if any(value is not None for value in [*args, *kwargs.values()]):
                raise self._refusal("gave scheduler.step() an argument")
            self._calls[id(scheduler)] += 1
            if candidates and not self.undecided:
                self._on_all_stepped()

        return counted

    def _refusal(self, what: str) -> UsageError:
        return UsageError(
            f"the loop {what}. Under {self._setting} a worker does not run the body once for every "
            f"batch, so paceline steps the scheduler once for each batch of the run. {_FIX}"
        )
