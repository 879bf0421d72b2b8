"""TRL's trainers note more numbers in `compute_loss`, such as an accuracy, for their next log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.integrations.front_end import FrontEnd

_TOTAL = "num_tokens"  # the only one that is no mean


class SideMetrics:
    def __init__(self, trainer: Any, front: FrontEnd) -> None:
        self._trainer, self._front = trainer, front
        self._sums: dict[str, list[float]] = {}  # of values and of weights, since the last log
        self._new_tokens = 0  # likewise. The trainer's count has only those of all workers

    @contextmanager
    def weighing(self, weight: float) -> Iterator[None]:
        """Around a piece that is this part of a micro-batch."""
        tokens = self._tokens
        with self.taking("train") as taken:
            yield
        self._new_tokens += (self._tokens - tokens) * bool(weight)
        self._tokens = tokens
        for name, values in taken.items() if weight else ():
            total = self._sums.setdefault(name, [0.0, 0.0])
            total[:] = total[0] + weight * sum(values), total[1] + weight * len(values)

    @contextmanager
    def taking(self, mode: str) -> Iterator[dict[str, list[float]]]:
        """What is noted inside goes into the dict, and not to the trainer."""
        noted, taken = self._noted(mode), dict[str, list[float]]()
        before = {name: len(values) for name, values in noted.items() if name != _TOTAL}
        yield taken
        for name in list(noted):
            start = before.get(name, 0)
            taken[name], noted[name] = noted[name][start:], noted[name][:start]
            if not start:
                del noted[name]

    def give(self, mode: str, taken: dict[str, list[float]]) -> None:
        for name, values in taken.items():
            noted = self._noted(mode)
            noted[name] = [self._tokens] if name == _TOTAL else noted.get(name, []) + values

    def before_log(self, together: bool) -> None:
        """If they are `together`, all workers call it."""
        if not hasattr(self._trainer, "_metrics"):
            return
        own: Any = [self._sums, self._new_tokens]
        everyones = self._front.from_all(own) if together else [own]
        self._tokens += sum(n for _, n in everyones)
        for name in dict.fromkeys(name for sums, _ in everyones for name in sums):
            pairs = [sums[name] for sums, _ in everyones if name in sums]
            total, weight = map(sum, zip(*pairs, strict=True))
            self.give("train", {name: [total / weight] if weight else []})
        self._sums, self._new_tokens = {}, 0

    def _noted(self, mode: str) -> dict[str, list[float]]:
        noted: dict[str, list[float]] = getattr(self._trainer, "_metrics", {}).get(mode, {})
        return noted

    @property
    def _tokens(self) -> int:
        return int(getattr(self._trainer, "_total_train_tokens", 0))

    @_tokens.setter
    def _tokens(self, count: int) -> None:
        if hasattr(self._trainer, "_total_train_tokens"):
            self._trainer._total_train_tokens = count
