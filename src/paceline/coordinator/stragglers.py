"""Finds workers that hold up every step although they have the smallest share there is.

Under `run.step` such a worker is simply given nothing. If the script steps by itself, each worker
has to run the loop's body, so this one must be set aside.
"""

from paceline.coordinator.messages import Contribution
from paceline.coordinator.shares import smallest_share

_SLOWER = 1.5  # times as long as the others would need for the whole batch
_STEPS, _SECONDS = 12, 1.5  # in a row


class Stragglers:
    def __init__(self) -> None:
        self._streaks: dict[int, tuple[int, float]] = {}  # by worker: its steps and their seconds
        self._without = 0.0

    def observe(self, made: list[Contribution], least_rows: int) -> None:
        rows = sum([each.samples for each in made])
        least = smallest_share(rows, len(made), least_rows) if made else 0
        others = [each for each in made if each.samples > least and each.busy > 0]
        if not others and least_rows and len(made) > 1:  # batch norm may allow only an even cut
            quickest = min([each.busy for each in made])
            others = [each for each in made if each.samples and 0 < each.busy <= _SLOWER * quickest]
        if not others:  # as in a short last batch, which says nothing either way
            return
        self._without = rows / sum([each.samples / each.busy for each in others])
        streaks, self._streaks = self._streaks, {}
        for each in made:
            if each.samples <= least and each.busy > _SLOWER * self._without:
                steps, seconds = streaks.get(each.worker, (0, 0.0))
                self._streaks[each.worker] = steps + 1, seconds + each.busy

    def found(self) -> tuple[list[int], float, float]:
        """The workers, and the seconds that a step computes for with them and without."""
        sure = {w: s / n for w, (n, s) in self._streaks.items() if n >= _STEPS and s >= _SECONDS}
        return sorted(sure), max(sure.values(), default=0.0), self._without
