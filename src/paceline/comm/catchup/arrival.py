"""A joiner's state as it comes from the coordinator, slice by slice, into a temporary file."""

from collections import defaultdict
from typing import Any

from paceline.coordinator.pauses import Invite, Slices
from paceline.state import tree
from paceline.state.stored import Slice, Spool


class Arrival:
    def __init__(self) -> None:
        self._spool = Spool()
        self._blobs: dict[str, list[Slice]] = defaultdict(list)

    def add(self, slices: Slices) -> None:
        self._blobs[slices.name] += map(self._spool.keep, slices.blob)

    def parts(self, invite: Invite) -> dict[str, Any]:
        """Each is a tree whose tensors are `Stored`."""
        for name, rest in invite.parts.items():
            self.add(Slices(name, rest))
        return {name: self.part(name) for name in invite.parts}

    def part(self, name: str) -> Any:
        return tree.decode(self._blobs[name], lazy=True)
