"""Notices a teacher that only some workers update, as under `if run.every(1):`.

A *teacher* is any parameter that the gradient follows from, and that no optimizer of the run steps.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor

from paceline.state.fingerprint import Fingerprint


class Teachers:
    def __init__(self, stepped: frozenset[int]) -> None:
        self._stepped = stepped  # by identity
        self._parameters: dict[int, weakref.ref[Tensor]] = {}
        self._last: tuple[int, list[object]] | None = None

    def add(self, parameters: Iterable[Tensor]) -> None:
        known = self._stepped | self._parameters.keys()
        if new := {id(each): weakref.ref(each) for each in parameters if id(each) not in known}:
            self._parameters.update(new)
            self.forget()

    def forget(self) -> None:
        """Between passes the main worker may change them, for all."""
        self._last = None

    def changed(self, version: int) -> tuple[int, bool] | None:
        """The run's version at the last call, and whether any has changed since."""
        alive = [
            each for reference in self._parameters.values() if (each := reference()) is not None
        ]
        last, self._last = self._last, (version, Fingerprint([p.data for p in alive]).take())
        return (last[0], last[1] != self._last[1]) if last and alive else None
