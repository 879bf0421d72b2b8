"""Reading the `delay` of a group of workers."""

from paceline.coordinator.spec import suggest
from paceline.errors import UsageError
from paceline.sim.cluster.description import Delay, Distribution
from paceline.sim.cluster.table import Table

# Each distribution's keys, in the order of `Delay.parameters`, with values for examples in errors.
_PARAMETERS: dict[Distribution, dict[str, str]] = {
    "constant": {"time": '"50ms"'},
    "normal": {"mean": "0", "sd": '"250ms"'},
    "exponential": {"mean": '"50ms"'},
    "uniform": {"low": '"10ms"', "high": '"90ms"'},
    "lognormal": {"median": '"50ms"', "sigma": "0.5"},
    "pareto": {"scale": '"50ms"', "shape": "2.5"},
}


def read_delay(group: Table) -> Delay | None:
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
