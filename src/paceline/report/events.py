"""Parses the two files of a run folder. Their format is described in docs/run-folder.md."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from paceline.errors import UsageError

FORMAT = 1
"""The newest format that can be read."""

SETTINGS, EVENTS = "settings.json", "events.jsonl"

LARGEST_TEXT = 64 << 20
"""Of the settings, and of one line of the log."""

Number = float | None  # one that is not finite is written as null
Count = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=-1e9, le=1e9)]


class LoggedContribution(Struct, gc=False, kw_only=True):
    """A field that a log lacks has its default."""

    worker: Count
    samples: Count = 0
    tokens: Count = 0
    weight: Number = None
    staleness: Number = None
    busy: Number = None
    granted: Number = None
    fetching: Number = 0.0
    arrived: Number = None
    sent: Number = None
    received: Number = None
    lr: Number = None
    sums: dict[str, Number] = {}


class Event(Struct, gc=False, kw_only=True, tag_field="event"):
    time: float


class HeaderEvent(Event, tag="header"):
    format: int = FORMAT


class StartEvent(Event, tag="start"):
    strategy: str | None = None
    exchange: str | None = None
    parallel: str | None = None
    codec: str | None = None
    workers: int = 0
    hosts: tuple[Count | None, ...] = ()
    machines: tuple[str | None, ...] = ()
    server_host: Count | None = None


class PassEvent(Event, tag="pass"):
    pass


class UpdateEvent(Event, tag="update"):
    steps: Count
    k: Number = None
    contributions: tuple[LoggedContribution, ...] = ()  # unlike a list, the collector soon skips it


class Discarded(LoggedContribution, kw_only=True, tag_field="event", tag="discarded"):
    time: float
    reason: str = ""


class Evaluation(Event, tag="evaluation"):
    steps: Count
    metrics: dict[str, Number]


class StageAction(NamedTuple):
    kind: str
    stage: Count
    micro_batch: Count
    start: Seconds
    stop: Seconds


class StagesEvent(Event, tag="stages"):
    worker: Count
    steps: Count
    seconds: Seconds
    actions: tuple[tuple[StageAction, ...], ...]  # by process


class Joined(Event, tag="joined"):
    worker: Count
    machine: str | None = None


class Lost(Event, tag="lost"):
    worker: Count
    reason: str = ""


class LinkEvent(Event, tag="link"):
    worker: Count
    round_trip: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    bandwidth: Annotated[float, Meta(ge=1, le=1e18)] | None = None


class Resumed(Event, tag="resumed"):
    steps: Count


class EndEvent(Event, tag="end"):
    finished: bool
    reason: str | None = None


Known = (
    HeaderEvent
    | StartEvent
    | PassEvent
    | UpdateEvent
    | Discarded
    | Evaluation
    | StagesEvent
    | Joined
    | Lost
    | LinkEvent
    | Resumed
    | EndEvent
)


class _Kind(Struct):
    event: str


_KINDS = {kind.__struct_config__.tag for kind in Known.__args__}
_decode = msgspec.json.Decoder(Known).decode
_decode_kind = msgspec.json.Decoder(_Kind).decode


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    try:
        if (size := path.stat().st_size) > LARGEST_TEXT:
            raise ValueError(f"it has {size} bytes, and the limit is {LARGEST_TEXT}")
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged: {error}. Put back a copy, or remove that one file: the log and "
            "the checkpoints do not need it, and --resume writes a new one."
        ) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("format"), int):
        raise UsageError(f"{folder} is not a paceline run: its {SETTINGS} names no format.")
    _require_format(folder, settings["format"])
    duration = settings.get("duration") or 0
    if not (isinstance(duration, int | float) and 0 <= duration <= sys.float_info.max):
        raise UsageError(f"{path} is damaged: its duration is not a number of seconds.")
    return settings


def read_events(folder: Path) -> Iterator[Known]:
    """Yield the events of the kinds above. A last line that is cut short is left out."""
    path = folder / EVENTS
    try:
        with path.open("rb", buffering=1 << 20) as file:
            for number, line in enumerate(iter(partial(file.readline, LARGEST_TEXT + 1), b""), 1):
                if len(line) > LARGEST_TEXT:
                    raise UsageError(
                        f"{path} is damaged at line {number}: it is over {LARGEST_TEXT} bytes long."
                    )
                try:
                    event = _decode(line)
                except (ValueError, RecursionError) as error:
                    if not line.endswith(b"\n"):
                        return  # reading on could find the rest of it, if the run is still going
                    if line.isspace() or _is_unknown(line):
                        continue
                    raise UsageError(f"{path} is damaged at line {number}: {error}.") from None
                if isinstance(event, HeaderEvent):
                    _require_format(folder, event.format)
                yield event
    except OSError as error:
        raise _unreadable(path, error) from None


def _is_unknown(line: bytes) -> bool:
    try:
        return _decode_kind(line).event not in _KINDS
    except (ValueError, RecursionError):
        return False


def _require_format(folder: Path, found: int) -> None:
    if found > FORMAT:
        raise UsageError(
            f"{folder} is in format {found}, and this paceline reads formats up to {FORMAT}. "
            "Upgrade paceline."
        )


def _unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"{path} cannot be read: {error.strerror}.")
