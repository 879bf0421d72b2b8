"""Puts the script's variables back after a dropped batch, to those of the worker that left it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline.worker.variables.finding import UNBOUND, Variable, is_number

Changes = dict[str, list[bool | int | float | None]]
"""The variables that a body has assigned, each with its value if that is a plain one."""


class Assignments:
    """What the latest turn of one loop over batches has assigned to its variables."""

    def __init__(self, variables: Sequence[Variable] = ()) -> None:
        self._variables = variables
        self._start: list[Any] = []
        self._left_with: Changes | None = None

    @property
    def is_open(self) -> bool:
        return self._left_with is None

    def begin(self) -> None:
        self._start = [each.get() for each in self._variables]

    def close(self) -> None:
        """The script has left the loop."""
        self._left_with, self._start = self.changes(), []

    def assigned(self) -> list[Variable]:
        pairs = zip(self._variables, self._start, strict=False)
        return [variable for variable, value in pairs if variable.get() is not value]

    def changes(self) -> Changes:
        if self._left_with is not None:
            return self._left_with
        values = {variable.key: variable.get() for variable in self.assigned()}
        return {key: [value] * _is_plain(value) for key, value in values.items()}

    def as_dropped(self, skipper: Mapping[str, list[Any]] | None) -> dict[Variable, Any]:
        """At the sync point at which another worker has left the body, with those changes.

        A sum that both have added to keeps this worker's own term.
        """
        values = {}
        for variable, start in zip(self._variables, self._start, strict=False):
            value = variable.get()
            if skipper is not None and variable.key not in skipper:
                value = start
            elif skipper and skipper[variable.key] and value is start:
                value = skipper[variable.key][0]
            if value is not UNBOUND:
                scalar = isinstance(value, Tensor) and is_number(value) and not value.requires_grad
                values[variable] = value.clone() if scalar and variable.kind == "state" else value
        return values


def _is_plain(value: object) -> bool:
    whole = type(value) is int and abs(value) < 2**63
    return whole or value is None or type(value) in (bool, float)
