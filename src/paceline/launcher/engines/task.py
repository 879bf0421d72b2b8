"""One of the processes that an engine has started, whichever the engine."""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline.errors import UsageError

_FIRST_PORT, _PORTS = 20_000, 9_000  # below torchrun's own, and those that the kernel hands out


@dataclass(frozen=True)
class EngineTask:
    engine: str
    rank: int
    size: int
    local_rank: int
    host: str | None  # of rank 0, unless all are on one machine
    port: int  # of the head server
    key: str  # the same in all tasks of a job, and in no other job's that may meet them
    cores: int | None = None  # its share, if the engine has left the number of threads open
    sole: bool = False  # its exit ends all that it has started, as it is the only task on its node


def port_for(number: int) -> int:
    return _FIRST_PORT + number % _PORTS


def text_in(environment: Mapping[str, str], name: str) -> str:
    if not (text := environment.get(name)):
        raise UsageError(
            f"this process has some of the variables of torchrun or srun, but not {name}. Start "
            "it with one of those, or unset the rest."
        )
    return text


def number_in(environment: Mapping[str, str], name: str, least: int = 0, below: int = 2**63) -> int:
    text = text_in(environment, name)
    if not (text.isdecimal() and least <= int(text) < below):
        bounds = f"from {least}" + (f" to {below - 1}" if below < 2**63 else " up")
        raise UsageError(f"{name} is {text!r}, but must be a whole number {bounds}.")
    return int(text)
