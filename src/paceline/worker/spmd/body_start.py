"""The buffers and the counters as the loop's body finds them, in case its batch is done again."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.state.devices import SMALL, differing
from paceline.state.replica import Replica

_MOST_ENTRIES = 100  # of a dict that may hold counters. A longer one holds weights or data


class BodyStart:
    """It lasts for the run, and reuses its copies.

    A large buffer is not copied while it is *constant*: sync points have always found it equal to
    its committed value, at least twice and in the last batch, and its version counter has stood.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._numbers: list[tuple[dict[Any, Any], dict[Any, float]]] = []  # where, and which
        self._copies: dict[int, Tensor] = {}
        self._constant: set[int] = set()
        entries = replica.layout.entries
        large = [i for i in replica.buffers if entries[i].size > SMALL * entries[i].dtype.itemsize]
        self._stood = dict.fromkeys(large, 0)  # the batches of those that have never changed
        self._versions: dict[int, tuple[int, int]] = {}

    def note(self, holders: Iterable[object], changed: set[int] | None) -> None:
        """Args:
        holders: objects and dicts whose numbers the body may change.
        changed: the buffers that the last batch's sync points found changed, if they looked.
        """
        objects = [each for each in holders if not isinstance(each, nn.Module)]
        tables = [e if isinstance(e, dict) else getattr(e, "__dict__", {}) for e in objects]
        self._numbers = [
            (table, {key: value for key, value in table.items() if type(value) in (int, float)})
            for table in tables
            if len(table) <= _MOST_ENTRIES
        ]
        self._find_constant(changed)
        kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for index in self._replica.buffers:
            live, copy = self._replica.buffer(index), self._copies.get(index)
            if index in self._constant:
                self._copies.pop(index, None)
            elif copy is None or (copy.shape, copy.dtype) != (live.shape, live.dtype):
                self._copies[index] = live.detach().clone()
            else:
                copies, sources = kinds[live.dtype]
                copies.append(copy)
                sources.append(live)
        with torch.no_grad():
            for copies, sources in kinds.values():
                torch._foreach_copy_(copies, sources)

    def restore_numbers(self) -> None:
        for table, numbers in self._numbers:
            table.update(numbers)

    def restore_buffers(self) -> list[str]:
        """Returns the names of any that were constant and are no longer. A write through `.data`
        just after the last batch's backward pass is undone with the rest."""
        replica, constant = self._replica, sorted(self._constant)
        values = [replica.committed[index] for index in constant]
        moved = differing([replica.live(index) for index in constant], values)
        late = {
            i: value for i, value, differs in zip(constant, values, moved, strict=True) if differs
        }
        for index, value in (self._copies | late).items():
            replica.live(index).copy_(value)
        return [replica.layout.entries[index].name for index in late]

    def _find_constant(self, changed: set[int] | None) -> None:
        self._constant = set()
        for index in list(self._stood):
            buffer = self._replica.buffer(index)
            version = id(buffer), 0 if buffer.is_inference() else buffer._version
            stands = self._versions.get(index) == version
            self._versions[index] = version
            if changed and index in changed:
                del self._stood[index]
            elif changed is not None and stands:
                self._stood[index] += 1
                if self._stood[index] >= 2:
                    self._constant.add(index)
