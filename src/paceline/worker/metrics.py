"""What a worker has given to `run.step`, and what `run.metrics` shows it."""

from paceline.coordinator.messages import Contribution
from paceline.state.devices import Later


class Metrics:
    def __init__(self) -> None:
        self.shown: dict[str, float] = {}
        self.earlier: dict[str, float] = {}  # of the last pass that had any
        self._committed: dict[str, float] = {}  # as the coordinator has told
        self._own: dict[str, tuple[float, float]] = {}  # mean and weight, until it has a mean
        self._weights: dict[str, float] = {}  # behind each, in the lease in hand
        self._put_off: Later[None] | None = None

    def open(self) -> None:
        """A pass begins."""
        self.earlier, self._own = self.shown or self.earlier, {}

    def close(self) -> None:
        """A pass that has reported nothing, as validation may, leaves the last one's metrics."""
        self.shown = self.shown or self.earlier

    def follow(self, committed: dict[str, float]) -> None:
        """A grant has come."""
        self.catch_up()
        self._committed, self._weights = committed, {}
        self._own = {name: own for name, own in self._own.items() if name not in committed}
        self._show()

    def put_off(self, add: Later[None]) -> None:
        """A call of `add` whose values a GPU may have yet to compute. It is made once."""
        if add is not self._put_off:
            self.catch_up()
        self._put_off = add

    def catch_up(self) -> None:
        """Before `shown` or the contribution is read."""
        if add := self._put_off:
            self._put_off = None
            add()

    def add(self, values: dict[str, float], weight: float, contribution: Contribution) -> None:
        """A piece has ended, and its weight is in the contribution's."""
        for name, value in values.items():
            if weight:
                contribution.metrics[name] = contribution.metrics.get(name, 0.0) + value * weight
                self._weights[name] = self._weights.get(name, 0.0) + weight
            if name not in self._committed:
                self._own[name] = _merged(self._own.get(name, (value, 0.0)), value, weight)
        partial = {n: w for n, w in self._weights.items() if w != contribution.weight}
        contribution.metric_weights = partial
        if self._own:
            self._show()

    def suggest(self, values: dict[str, float]) -> None:
        """Of a batch that does not count. The script may still read them back."""
        self.shown = values | self.shown

    def _show(self) -> None:
        self.shown = {name: mean for name, (mean, _) in self._own.items()} | self._committed


def _merged(so_far: tuple[float, float], value: float, weight: float) -> tuple[float, float]:
    """A piece of weight 0 may have a NaN, which counts only for want of any other value."""
    mean, behind = so_far
    if not behind:
        return value, weight
    return (
        (mean + (value - mean) * weight / (behind + weight), behind + weight) if weight else so_far
    )
