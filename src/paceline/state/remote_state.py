"""The optimizers' state while it lives elsewhere: on servers, or in a host's shared memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch.optim import Optimizer

from paceline.state import tree


class RemoteOptimizerState:
    """Stands in for `optimizer.state`, and fetches the real one when the script looks at it.

    So `state_dict()` is always whole, no edit goes unseen, and a script that never looks pays
    nothing.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._stand_ins = [_StandIn(self, optimizer) for optimizer in optimizers]
        self._fetch: Callable[[], None] | None = None
        self._digest: str | None = None  # of the state as it was fetched

    def lend(self, fetch: Callable[[], None]) -> None:
        """`fetch` must fill the optimizers' `state`."""
        self._fetch, self._digest = fetch, None
        for optimizer, stand_in in zip(self._optimizers, self._stand_ins, strict=True):
            optimizer.state = stand_in  # type: ignore[assignment]

    def lent_to(self, fetch: Callable[[], None]) -> bool:
        """Whether the state is still only where that would fetch it from."""
        return self._fetch == fetch and self._untouched()

    def watch(self) -> None:
        """The state is here. Notice if the script changes it."""
        states = [optimizer.state for optimizer in self._optimizers]

        def put_back() -> None:
            for optimizer, state in zip(self._optimizers, states, strict=True):
                optimizer.state = state

        self.lend(put_back)

    def recall(self) -> None:
        """Fetch the state for the script, which may then change it."""
        if self._fetch is not None:
            replaced = [(o, o.state) for o in self._optimizers if not isinstance(o.state, _StandIn)]
            self._fill()
            self._digest = self._measure()
            for optimizer, state in replaced:
                optimizer.state = state

    def end(self) -> None:
        """Have the state here, with the script's changes, and stop watching it."""
        if self._untouched():
            self._fill()
        self.recall()
        self._digest = None

    def cancel(self) -> None:
        """Stop watching without fetching: the state is about to be replaced."""
        self._fetch = self._digest = None
        for optimizer in self._optimizers:
            if isinstance(optimizer.state, _StandIn):
                optimizer.state = defaultdict(dict)

    def edited(self) -> bool:
        if self._untouched():
            return False
        self.recall()
        return self._digest is not None and self._digest != self._measure()

    def _untouched(self) -> bool:
        return self._fetch is not None and all(
            isinstance(optimizer.state, _StandIn) for optimizer in self._optimizers
        )

    def _fill(self) -> None:
        fetch, self._fetch = self._fetch, None
        assert fetch is not None
        for optimizer in self._optimizers:
            optimizer.state = defaultdict(dict)
        try:
            fetch()
        except BaseException:  # better to fail again than to pass for an empty state
            self.lend(fetch)
            raise

    def _measure(self) -> str:
        return tree.digest(
            [
                optimizer.state.get(parameter) or None
                for optimizer in self._optimizers
                for group in optimizer.param_groups
                for parameter in group["params"]
            ]
        )


class _StandIn(MutableMapping[Any, Any]):
    def __init__(self, remote_state: RemoteOptimizerState, optimizer: Optimizer) -> None:
        self._remote_state = remote_state
        self._optimizer = optimizer

    def _real(self) -> Any:
        self._remote_state.recall()
        return self._optimizer.state

    def __getitem__(self, key: Any) -> Any:
        return self._real()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._real()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._real()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._real()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real())

    def __len__(self) -> int:
        return len(self._real())

    def __reduce__(self) -> Any:
        return self._real().__reduce__()

    def get(self, key: Any, default: Any = None) -> Any:
        return self._real().get(key, default)
