"""The small state with which the latest pass ended, before the script's own code changed it.

Only the script knows that a pass is its last, when it breaks or has a loop of its own. The exact
checkpoint for a longer run is the one after that pass's last batch. It can still be written at the
end of the block, from this and from the weights, if the script has left those alone.
"""

import copy
import time
import weakref
from typing import Any

from paceline.comm.base import TrainContext
from paceline.recovery.resume import kept, schedulers, snapshots
from paceline.state import tree
from paceline.worker.parts import SharedParts

_SEARCH_EVERY = 10.0  # seconds. A search for schedulers goes through all of Python's objects


class PassEnd:
    def __init__(self, context: TrainContext, parts: SharedParts) -> None:
        self.state: dict[str, Any] = {}  # keys of a checkpoint's section "run". "keep" is outlined
        self._context = context
        self._parts = parts
        self._large = ""
        self._schedulers: dict[str, list[weakref.ref[Any]]] = {}
        self._searched_at = -_SEARCH_EVERY

    def note(self, others: dict[str, Any]) -> None:
        if time.monotonic() - self._searched_at >= _SEARCH_EVERY:
            self._schedulers, self._searched_at = self._search(), time.monotonic()
        alive = {
            name: [each for reference in references if (each := reference())]
            for name, references in self._schedulers.items()
        }
        states = kept.states_of(self._parts.keep)
        settings = snapshots.settings_of(self._context) | {
            "schedulers": schedulers.states_of(alive)
        }
        self.state = copy.deepcopy(settings) | others | {"keep": kept.outline(states)}
        self.state["modes"], self._large = self._parts.modes(), tree.digest(kept.large(states))

    def recoverable(self) -> bool:
        """Whether all that `state` lacks is still as it was."""
        return (
            "modes" in self.state
            and not {"model", "optimizer"} & set(self._parts.edited())
            and self._large == tree.digest(kept.large(kept.states_of(self._parts.keep)))
            and self._schedulers == self._search()
        )

    def _search(self) -> dict[str, list[weakref.ref[Any]]]:
        found = schedulers.loose(self._context.optimizers, self._parts.keep.values())
        return {name: [weakref.ref(each) for each in alike] for name, alike in found.items()}
