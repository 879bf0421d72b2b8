"""The run folder of `--out`. Its format is described in docs/run-folder.md."""

import datetime
import json
import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from paceline.checkpoint.lock import hold
from paceline.errors import UsageError
from paceline.launcher.job import Job
from paceline.report.board import Board
from paceline.report.events import EVENTS, SETTINGS, read_settings
from paceline.version import __version__

FORMAT = 1
ADDRESS = ".address"  # of the desk, while there is one

_HEADER = {"format": FORMAT, "paceline": __version__}
_OURS = (SETTINGS, EVENTS, "model.safetensors")
_TIMES = {"time", "granted", "arrived"}


def settings_of(job: Job) -> dict[str, Any]:
    """What `settings.json` says of a job."""
    return {
        "module" if job.is_module else "script": job.program,
        "digest": job.digest,
        "arguments": job.arguments,
        "workers": job.workers + job.awaited,
        "servers": job.servers,
        "replicas": job.replicas,
        "strategy": job.strategy,
        "compress": job.compress,
        "parallel": job.parallel,
        "seed": job.seed,
        "timeout": job.timeout,
        "simulated": job.simulated,
        "cluster": msgspec.json.decode(msgspec.json.encode(job.cluster)),
        "duration": job.duration,
        "evaluate_every": job.evaluate_every,
        "batch_seconds": job.batch_seconds,
    } | ({"started_by": list(job.started_by)} if job.started_by else {})


def earlier_settings(path: Path) -> dict[str, Any] | None:
    """Those of the run that a folder holds, if it holds one."""
    return read_settings(path) if os.path.lexists(path / SETTINGS) else None


class RunFolder:
    """No other run can have the folder until `close`."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self._job = job
        self._logs: dict[str, BinaryIO] = {}
        self._offset = 0.0  # the seconds of earlier attempts
        self._full = False
        self._board = Board(path / "tensorboard") if job.tensorboard else None
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out {path} is a file. Name a folder.")
        with ExitStack() as stack:
            stack.enter_context(hold(path))
            self._earlier = earlier_settings(path) if job.resume else None
            try:
                self._events = stack.enter_context(self._open_log())
            except OSError as error:
                raise UsageError(f"--out {path} cannot be written: {error.strerror}.") from None
            self._stack = stack.pop_all()
        self._earlier_model = self._model_stamp()
        if not self._events.tell():
            self.record([{"event": "header", "time": 0.0} | _HEADER])

    @property
    def has_model(self) -> bool:
        return self._model_stamp() is not None

    @property
    def has_new_model(self) -> bool:
        return self._model_stamp() not in (None, self._earlier_model)

    @property
    def same_script(self) -> bool:
        """As the latest launch had, and with the same arguments."""
        before = _last_event(self._events, b'{"event":"resumed"').get("settings") or self._earlier
        now, keys = settings_of(self._job), ("module", "digest", "arguments")
        return not before or all(before.get(key) == now.get(key) for key in keys)

    @property
    def finished(self) -> bool:
        return self.has_model and _last_event(self._events).get("finished") is True

    def resume(self, steps: int) -> None:
        """The updates that the log has after `steps` no longer count. Its clock goes on."""
        self._offset, self._full = _last_event(self._events).get("time") or 0.0, False
        if self._offset or self._earlier:
            event = {"event": "resumed", "time": 0.0, "steps": steps}
            with suppress(OSError):  # the next event says so
                self.record([event | {"settings": settings_of(self._job)}])
            self._full = False

    def record(self, events: Sequence[dict[str, Any]]) -> None:
        """Raises `OSError`, once, if the disk is full. The file still ends with a whole line."""
        if self._full:
            return
        if self._offset:
            events = [_later(event, self._offset) for event in events]
        lines = msgspec.json.Encoder().encode_lines(events)
        start = self._events.tell()
        try:
            while lines:
                lines = lines[self._events.write(lines) :]
        except OSError:
            self._full = True
            self._events.truncate(start)
            self._events.seek(start)
            raise
        if self._board:
            self._board.record(events)

    def advertise(self, address: str | None) -> None:
        """Say where `paceline status` finds the run, in place of what a killed launch has said."""
        with suppress(OSError):
            (self.path / ADDRESS).unlink(missing_ok=True)
            if address:
                (self.path / ADDRESS).write_text(f"{address}\n")

    def log_for(self, name: str) -> BinaryIO:
        if name not in self._logs:
            path = self.path / "logs" / f"{name.replace(' ', '-')}.log"
            self._logs[name] = self._stack.enter_context(path.open("ab", buffering=0))
        return self._logs[name]

    def close(self, trained: bool) -> None:
        """A launch that failed before training leaves nothing, so that it can be tried again."""
        self.advertise(None)
        if not (trained or self._earlier):
            for file in self._logs.values():
                Path(file.name).unlink(missing_ok=True)
            for name in (SETTINGS, EVENTS):
                (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # the script has put something there
                (self.path / "logs").rmdir()
        with suppress(OSError):  # if it is empty
            (self.path / "checkpoints").rmdir()
        if self._board:
            self._board.close()
        self._stack.close()

    def _open_log(self) -> BinaryIO:
        path = self.path
        if self._earlier is None:
            found = [path / name for name in _OURS] + [*path.glob("logs/worker-*.log")]
            if not self._job.resume:
                found += path.glob("checkpoints/*-step-*")
            if any(map(os.path.lexists, found)):
                advice = "" if self._job.simulated else "Add --resume to go on with it. Otherwise "
                raise UsageError(
                    f"{path} already holds a run, and paceline never overwrites one. "
                    f"{advice}{'choose' if advice else 'Choose'} another --out, or remove it."
                )
            started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            settings = _HEADER | {"started": started} | settings_of(self._job)
            (path / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
        elif self._earlier.get("simulated"):
            raise UsageError(f"{path} holds a simulation, which cannot be resumed.")
        (path / "logs").mkdir(exist_ok=True)
        events = os.fdopen(os.open(path / EVENTS, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
        _drop_torn_line(events)
        return events

    def _model_stamp(self) -> tuple[int, int] | None:
        try:
            status = (self.path / "model.safetensors").stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _drop_torn_line(events: BinaryIO) -> None:
    """From here on the log ends with a whole line, and its position is at that end."""
    if size := events.seek(0, os.SEEK_END):
        with mmap.mmap(events.fileno(), size, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
        if end < size:
            events.truncate(events.seek(end))


def _last_event(events: BinaryIO, start: bytes = b"") -> dict[str, Any]:
    """The last whose line has that start."""
    if not (size := events.tell()):
        return {}
    with mmap.mmap(events.fileno(), size, access=mmap.ACCESS_READ) as text:
        begin = text.rfind(b"\n" + start, 0, size - 1) + 1
        line = text[begin : text.find(b"\n", begin) + 1]
    try:
        event = json.loads(line) if line.startswith(start) else {}
    except ValueError:
        return {}
    return event if isinstance(event, dict) else {}


def _later(event: dict[str, Any], seconds: float) -> dict[str, Any]:
    event = event | {key: round(event[key] + seconds, 6) for key in _TIMES & event.keys()}
    if "contributions" in event:
        event["contributions"] = [_later(each, seconds) for each in event["contributions"]]
    return event
