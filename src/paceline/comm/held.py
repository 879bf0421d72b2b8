"""Where a worker's weights and optimizer state are, for its checkpoints and for joiners."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from typing import Any

from torch import Tensor

from paceline.coordinator.pauses import Saved
from paceline.recovery.checkpoint.parts import CheckpointPart
from paceline.state.optimizers import Optimizers
from paceline.state.remote_state import RemoteOptimizerState


class HeldState:
    """As it stands, all is in the worker's own process, and so there are no *parts*."""

    whole = True

    def __init__(self, optimizers: Optimizers, remote_state: RemoteOptimizerState) -> None:
        self.in_parts: Mapping[str, Tensor] = {}  # the parameters that the parts have
        self._optimizers, self._remote_state = optimizers, remote_state

    def dump_optimizers(self) -> list[dict[str, Any]]:
        """With all their state. Between passes, or in a pause."""
        self._remote_state.end()
        try:
            return self._optimizers.dump()
        finally:
            self._remote_state.watch()

    def outline(self, with_optimizers: bool, for_joiner: bool = False) -> dict[str, Any]:
        """The keys of the section "run" that stand for the optimizers' state and for any parts."""
        return {"optimizers": self.dump_optimizers() if with_optimizers else None}

    def gather_for(self, states: Callable[[], object]) -> None:
        """In a pause: make sure that those states can be read, which may have weights."""

    def save(self, token: str, omitted: Collection[str]) -> Callable[[], list[Saved]]:
        """Write a checkpoint's parts. Returns a wait until all are safe, for any thread."""
        return list

    def parts(self, weights: Collection[str]) -> Iterator[CheckpointPart]:
        """For a joiner that lacks these weights."""
        return iter(())

    @property
    def deferred(self) -> Set[Tensor]:
        """The parameters whose optimizer state is not to be loaded, but left to `expect`."""
        return frozenset()

    def expect(self, dumps: Iterable[list[dict[str, Any]]]) -> None:
        """A snapshot has been loaded. Each dump has a `state_dict()` for every optimizer."""
