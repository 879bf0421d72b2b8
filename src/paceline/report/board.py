"""A run's events as scalars in TensorBoard's files."""

import math
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_GAP = 0.05  # seconds. Updates that come faster share a point, or the launcher would fall behind


class Board:
    """Nothing is written until there is a number to show."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        self._folder = folder
        self._file: BinaryIO | None = None
        self._origin: float | None = None  # the date at which the events' clock read zero
        self._void_from: int | None = 0  # a step: what earlier files have from there on is undone
        self._updates: list[Mapping[str, Any]] = []  # since the last point
        self._since = 0.0
        self._workers = 0
        self._broken = False

    def record(self, events: Iterable[Mapping[str, Any]]) -> None:
        """A failure to write is told once, and is not the run's."""
        if self._broken:
            return
        try:
            self._record(events)
        except OSError as error:
            self._broken = True
            with suppress(OSError):
                text = f"the metrics in {self._folder} end here: {error.strerror}"
                print(f"paceline: {text}", file=sys.stderr)

    def _record(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            match event["event"]:
                case "start":
                    self._workers = event["workers"]
                case "joined" | "lost":
                    self._workers += 1 if event["event"] == "joined" else -1
                case "pass":
                    self._plot_updates()
                    self._since = event["time"]
                case "update":
                    self._updates.append(event)
                    if event["time"] - self._since >= _GAP:
                        self._plot_updates()
                case "epoch" | "evaluation" as kind:
                    self._plot_updates()
                    self._plot(event, {f"{kind}/{k}": v for k, v in event["metrics"].items()})
                case "resumed":
                    self._updates, self._origin = [], None
                    self._void_from = event["steps"] + 1 if event["steps"] else 0
                case "end":
                    self._plot_updates()
        if self._file:
            self._file.flush()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `record` has said so
                self._file.close()
        self._file = None  # any further numbers begin another

    def _plot_updates(self) -> None:
        updates, self._updates = self._updates, []
        pieces = [piece for update in updates for piece in update["contributions"]]
        if not pieces:
            return
        last = updates[-1]
        sums: dict[str, float] = {}
        weights: Counter[str] = Counter()
        for piece in pieces:
            for name, total in piece["sums"].items():
                sums[name] = sums.get(name, 0.0) + (math.nan if total is None else total)
                weights[name] += piece["weight"]
        scalars = {f"train/{name}": sums[name] / weights[name] for name in sums if weights[name]}
        scalars["run/staleness"] = sum(piece["staleness"] for piece in pieces) / len(pieces)
        scalars["run/workers"] = self._workers
        arrived = max(piece["arrived"] for piece in pieces)  # a window's updates are logged late
        if (seconds := arrived - self._since) > 0:
            scalars["run/samples_per_second"] = sum(piece["samples"] for piece in pieces) / seconds
            if tokens := sum(piece.get("tokens", 0) for piece in pieces):
                scalars["run/tokens_per_second"] = tokens / seconds
        if pieces[-1].get("lr") is not None:
            scalars["run/learning_rate"] = pieces[-1]["lr"]
        self._since = arrived
        self._plot(last, scalars)

    def _plot(self, event: Mapping[str, Any], scalars: Mapping[str, float | None]) -> None:
        if self._origin is None:
            self._origin = time.time() - event["time"]
        date = self._origin + event["time"]
        if self._file is None:
            self._folder.mkdir(exist_ok=True)
            # A reader takes the files in the order of their names.
            self._file = (self._folder / f"events.out.tfevents.{time.time_ns()}").open("xb")
            self._write(wall_time=date, file_version="brain.Event:2")
        if self._void_from is not None:
            self._write(wall_time=date, step=self._void_from, session_log={"status": "START"})
            self._void_from = None
        values = [
            {"tag": tag, "simple_value": math.nan if value is None else value}
            for tag, value in scalars.items()
        ]
        self._write(wall_time=date, step=event["steps"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._writer(self._file).write(self._event(**fields).SerializeToString())
