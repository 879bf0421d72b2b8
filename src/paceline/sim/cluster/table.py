"""A TOML table that knows its place in the file, so that every error can name it."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paceline.coordinator.spec import suggest
from paceline.errors import UsageError
from paceline.sim.cluster import units


@dataclass(frozen=True)
class Table:
    values: dict[str, Any]
    title: str

    def where(self, key: str) -> str:
        return f"{key} in {self.title}"

    def wrong(self, key: str, expected: str) -> UsageError:
        value = units.show(self.values[key])
        return UsageError(f"{self.where(key)} is {value}, but must be {expected}.")

    def allow(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                raise UsageError(f"{self.title} has an unknown key {key!r}. {suggest(key, keys)}")

    def seconds(self, key: str) -> float:
        """The time under `key`, or 0."""
        return units.seconds(self.values.get(key, 0), self.where(key))

    def number(self, key: str, *, positive: bool = False) -> float:
        """The plain number under `key`, or 1. It is finite and not negative."""
        value = self.values.get(key, 1)
        if isinstance(value, str):
            raise self.wrong(key, "a number, without quotes or a unit")
        fits = type(value) in (int, float) and 0 <= value <= sys.float_info.max
        if not fits or (positive and value == 0):
            raise self.wrong(key, "a finite number " + ("above 0" if positive else "of 0 or more"))
        return float(value)

    def whole(self, key: str) -> int:
        """The whole number above zero under `key`, or 1."""
        value = self.values.get(key, 1)
        if isinstance(value, str):
            raise self.wrong(key, "a whole number, without quotes")
        if type(value) not in (int, float) or value % 1 != 0 or value < 1:
            raise self.wrong(key, "a whole number of 1 or more")
        return int(value)
