"""Reading one table of a cluster file: a group of workers, its delay, or a link."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paceline.cluster import units
from paceline.cluster.description import Delay, Distribution, Machine, NetworkLink
from paceline.coordinator.spec import suggest
from paceline.errors import UsageError

LINK_KEYS = ("bandwidth", "latency")
GROUP_KEYS = (
    "name",
    "count",
    "compute",
    "speed",
    "delay",
    *LINK_KEYS,
    "memory",
    "host",
    "join",
    "die",
)
_LONGEST_NAME = 200

# Each distribution's keys, in the order of `Delay.parameters`, with values for examples in errors.
_PARAMETERS: dict[Distribution, dict[str, str]] = {
    "constant": {"time": '"50ms"'},
    "normal": {"mean": "0", "sd": '"250ms"'},
    "exponential": {"mean": '"50ms"'},
    "uniform": {"low": '"10ms"', "high": '"90ms"'},
    "lognormal": {"median": '"50ms"', "sigma": "0.5"},
    "pareto": {"scale": '"50ms"', "shape": "2.5"},
}


@dataclass(frozen=True)
class Table:
    """A TOML table that knows its place in the file, so that every error can name it."""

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


def read_link(table: Table) -> NetworkLink:
    bandwidth = table.values.get("bandwidth", "unlimited")
    return NetworkLink(
        units.bytes_per_second(bandwidth, table.where("bandwidth")), table.seconds("latency")
    )


def read_host(table: Table) -> str | None:
    host = table.values.get("host")
    if not (host is None or (isinstance(host, str) and 0 < len(host) <= _LONGEST_NAME)):
        raise table.wrong("host", 'a short name, such as "box", or left out')
    return host


def read_group(group: Table) -> list[Machine]:
    """The group's workers. Their names are empty if it has none, since ranks are not yet known."""
    group.allow(GROUP_KEYS)
    count = group.whole("count")
    compute, speed = _compute(group), group.number("speed", positive=True)
    delay, link = _delay(group), read_link(group)
    memory = units.size(group.values.get("memory", "unlimited"), group.where("memory"))
    joins, deaths = _moments(group, "join", count), _moments(group, "die", count)
    host, workers = read_host(group), []
    for index, name in enumerate(_names(group, count)):
        join, die = joins[index] or 0.0, deaths[index]
        if die is not None and die <= join:
            raise UsageError(
                f"a worker in {group.title} would die at {die:g} s, but joins at {join:g} s. "
                "Both count from the start of the run, so make die later than join."
            )
        workers.append(Machine(name, compute, speed, delay, link, join, die, memory, host))
    return workers


def _names(group: Table, count: int) -> list[str]:
    if "name" not in group.values:
        return [""] * count
    value = group.values["name"]
    name = " ".join(value.split()) if isinstance(value, str) else ""
    if not name:
        raise group.wrong("name", 'text, such as "lab", or left out')
    if len(name) > _LONGEST_NAME:
        raise UsageError(f"{group.where('name')} is longer than {_LONGEST_NAME} characters.")
    return [name] if count == 1 else [f"{name}-{index}" for index in range(count)]


def _compute(group: Table) -> float | None:
    value = group.values.get("compute", "measured")
    if _says(value, "measured"):
        return None
    if isinstance(value, str) and not any(map(str.isdigit, value)):
        raise group.wrong("compute", '"measured" or a time, such as "100ms"')
    if (time := group.seconds("compute")) == 0:
        raise group.wrong("compute", '"measured" or a time above 0, such as "100ms"')
    return time


def _moments(group: Table, key: str, count: int) -> list[float | None]:
    """A time or None for each worker. One value is for them all, and a list for the first few."""

    def moment(value: object, where: str) -> float | None:
        return None if key == "die" and _says(value, "never") else units.seconds(value, where)

    value, where = group.values.get(key, []), group.where(key)
    if not isinstance(value, list):
        return [moment(value, where)] * count
    if len(value) > count:
        raise UsageError(
            f"{where} lists {len(value)} times, but count is {count}. "
            "Give at most one time for each worker."
        )
    times = [moment(item, f"item {n} of {where}") for n, item in enumerate(value, 1)]
    return times + [None] * (count - len(times))


def _says(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _delay(group: Table) -> Delay | None:
    if "delay" not in group.values:
        return None
    if not isinstance(group.values["delay"], dict):
        time = group.seconds("delay")
        return Delay.constant(time) if time else None

    table = Table(group.values["delay"], f"the delay of {group.title}")
    name = _distribution(table)
    keys = _PARAMETERS[name]
    table.allow(["distribution", *keys, "probability"])
    if missing := [key for key in keys if key not in table.values]:
        raise UsageError(f"{table.title} has no {' or '.join(missing)}. {_example(name)}")
    parameters = tuple(_parameter(table, key) for key in keys)
    if name == "uniform" and parameters[1] < parameters[0]:
        raise table.wrong("high", f"at least low, which is {parameters[0]:g} s")
    probability = table.number("probability")
    if probability > 1:
        raise table.wrong("probability", "between 0 and 1")
    return Delay(name, parameters, probability)


def _distribution(table: Table) -> Distribution:
    if "distribution" not in table.values:
        every = dict.fromkeys(key for keys in _PARAMETERS.values() for key in keys)
        table.allow(["distribution", *every, "probability"])
        raise UsageError(f"{table.title} has no distribution. {_example('normal')}")
    word = str(table.values["distribution"])
    for name in _PARAMETERS:
        if word.strip().lower() == name:
            return name
    raise UsageError(
        f"{table.title} has an unknown distribution {word!r}. {suggest(word, _PARAMETERS)}"
    )


def _parameter(table: Table, key: str) -> float:
    if key in ("sigma", "shape"):
        return table.number(key, positive=key == "shape")
    time = table.seconds(key)
    if time == 0 and key in ("median", "scale"):  # every draw is a multiple of these
        raise table.wrong(key, 'a time above 0, such as "50ms"')
    return time


def _example(name: Distribution) -> str:
    values = ", ".join(f"{key} = {value}" for key, value in _PARAMETERS[name].items())
    return f'Write, for example, delay = {{ distribution = "{name}", {values} }}.'
