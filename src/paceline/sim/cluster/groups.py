"""Reading one group of workers, and a link."""

from paceline.errors import UsageError
from paceline.sim.cluster import units
from paceline.sim.cluster.delays import read_delay
from paceline.sim.cluster.description import Machine, NetworkLink
from paceline.sim.cluster.table import Table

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
    delay, link = read_delay(group), read_link(group)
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
