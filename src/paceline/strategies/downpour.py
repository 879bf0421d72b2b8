"""Downpour SGD (Dean et al. 2012): workers step copies of their own, and talk now and then."""

from collections import Counter
from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.asynchronous import Asynchronous, AsyncPolicy


@dataclass(frozen=True, kw_only=True)
class Downpour(Asynchronous):
    """Each worker takes plain SGD steps, and the servers step the optimizer with their sum.

    Args:
        fetch: a worker takes the servers' weights once in this many batches.
        push: it sends the sum of its gradients once in this many batches.
    """

    name = "downpour"
    use = "the link is too slow for an exchange after every batch"
    _needs_server = True
    _steps_locally = True

    fetch: int = 1
    push: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, fetch=1, push=1)

    def _policy(self) -> Policy:
        return DownpourPolicy(self)


class DownpourPolicy(AsyncPolicy):
    def __init__(self, options: Downpour) -> None:
        super().__init__(options)
        self._options = options
        self._leases: Counter[int] = Counter()  # that each worker has had in this pass

    def opened(self, scene: Scene) -> None:
        self._leases.clear()

    def terms(self, worker: int) -> tuple[bool, bool]:
        before = self._leases[worker]
        self._leases[worker] += 1
        return before % self._options.fetch == 0, (before + 1) % self._options.push != 0
