"""One loss scale for all workers, by the rule of `torch.amp.GradScaler`."""

_LARGEST = 3.4e38  # GradScaler keeps its scale in float32, and does not grow it to infinity


class LossScale:
    def __init__(self, state: dict[str, float]) -> None:
        self.scale = state["scale"]
        self._growth = state["growth_factor"]
        self._backoff = state["backoff_factor"]
        self._interval = state["growth_interval"]
        self._clean = state["_growth_tracker"]

    @property
    def steady(self) -> float:
        """For how many more updates it holds, unless one overflows."""
        return self._interval - self._clean

    def state(self) -> list[float]:
        return [self.scale, self._clean]

    def restore(self, state: list[float]) -> None:
        self.scale, self._clean = state

    def overflowed(self, scale: float) -> None:
        """Back off, unless another overflow at that `scale` has already made it do so."""
        if scale <= self.scale:
            self.scale *= self._backoff
        self._clean = 0

    def updated(self) -> None:
        self._clean += 1
        if self._clean >= self._interval:
            self._clean = 0
            if self.scale * self._growth < _LARGEST:
                self.scale *= self._growth
