"""The run folder of `--out`. Its format is described in docs/run-folder.md."""

import datetime
import itertools
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from paceline import linux
from paceline.errors import RunFailed, UsageError
from paceline.recovery.checkpoint.lock import hold
from paceline.recovery.checkpoint.result_files import INDEX, MODEL
from paceline.report.board import Board
from paceline.report.events import EVENTS, SETTINGS, read_settings
from paceline.version import __version__
from paceline.worker.job import Job

FORMAT = 1
ADDRESS = ".address"  # of the head server, while there is one

_HEADER = {"format": FORMAT, "paceline": __version__}
_OURS = (SETTINGS, EVENTS, MODEL, INDEX)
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
    """Those of the run that a folder holds, if it holds one. Its log has the seed too."""
    if os.path.lexists(path / SETTINGS):
        return read_settings(path)
    with suppress(OSError, ValueError, RecursionError), (path / EVENTS).open("rb") as events:
        match json.loads(events.readline(4096)):
            case {"event": "header", "format": 1} as header:
                return {"seed": header["seed"]} if "seed" in header else {}
    return None


class RunFolder:
    """No other run can have the folder until `close`.

    Someone may delete it all the same, and start another run under its name. So every process
    writes through `handle`, a path that leads to the folder which this process has open, whatever
    has the name now. When that folder is deleted, `tend` makes the handle lead to a new one.
    """

    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self._job = job
        self._logs: dict[str, BinaryIO] = {}
        self._offset = 0.0  # the seconds of earlier attempts
        self._full = False
        self._address: str | None = None
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out {path} is a file. Name a folder.")
        with ExitStack() as stack:
            self._holds = stack.enter_context(hold(path))
            self._earlier = earlier_settings(path) if job.resume else None
            self._require_room()
            try:
                self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, self._fd)
                self.handle = Path(linux.path_of(self._fd, linux.own_pid()))
                self._board = Board(self.handle / "tensorboard") if job.tensorboard else None
                self._open(stack)
            except OSError as error:
                self._remove_unless(self._earlier is not None)
                raise UsageError(
                    f"--out {path} cannot be written: {error.strerror}. Mend that and run the "
                    "command again, or choose another --out."
                ) from None
            self._stack = stack.pop_all()
        self._earlier_model = self._model_stamp()

    @property
    def has_model(self) -> bool:
        return self._model_stamp() is not None

    @property
    def has_new_model(self) -> bool:
        return self._model_stamp() not in (None, self._earlier_model)

    @property
    def same_script(self) -> bool:
        """As the latest launch had, and with the same arguments."""
        before = (
            _last_event(self._events, b'{"event":"resumed"').get("settings") or self._earlier or {}
        )
        now, keys = settings_of(self._job), ("module", "digest", "arguments")
        return "digest" not in before or all(before.get(key) == now.get(key) for key in keys)

    @property
    def ending(self) -> dict[str, Any] | None:
        """The `end` event, if the latest launch has finished."""
        event = _last_event(self._events)
        return event if self.has_model and event.get("finished") is True else None

    def shown(self, text: str) -> str:
        """With the folder's name in place of its handle."""
        return text.replace(f"{self.handle}/", f"{self.path}/")

    def tend(self) -> tuple[str, bool] | None:
        """If the folder has been moved or deleted: what to tell the user, and whether it is new."""
        before = self.path
        try:
            if self._holds(self.handle) and (self.handle / SETTINGS).exists():
                if self._holds(before):
                    return None
                self.path = self.handle.resolve()
                moved = self.path != before
                return (
                    (f"{before} has been moved, so the run is now in {self.path}", False)
                    if moved
                    else None
                )
        except (
            OSError
        ):  # the file system is in trouble, which is not to say that the folder is gone
            return None
        for parent in (before.parent, Path(tempfile.gettempdir())):
            names = (parent / f"{before.name}-rescued-{number}" for number in itertools.count(1))
            if parent.is_dir():
                with suppress(OSError, UsageError):
                    self._move_to(next(name for name in names if not os.path.lexists(name)))
                    text = f"{before} has been deleted, with its checkpoints"
                    return f"{text}. The run goes on, and from now on saves to {self.path}", True
        raise RunFailed(f"{before} has been deleted, and no other folder can be written")

    def resume(self, steps: int) -> None:
        """The updates that the log has after `steps` no longer count. Its clock goes on."""
        self._offset, self._full = _last_event(self._events).get("time") or 0.0, False
        if self._offset or self._earlier is not None:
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
        self._address = address
        with suppress(OSError):
            (self.handle / ADDRESS).unlink(missing_ok=True)
            if address:
                (self.handle / ADDRESS).write_text(f"{address}\n")

    def log_for(self, name: str) -> BinaryIO:
        if name not in self._logs:
            path = self.handle / "logs" / f"{name.replace(' ', '-')}.log"
            path.parent.mkdir(exist_ok=True)
            self._logs[name] = self._stack.enter_context(path.open("a+b", buffering=0))
        return self._logs[name]

    def close(self, trained: bool) -> None:
        if self._board:
            self._board.close()
        with self._stack, suppress(OSError):
            if self._holds(self.handle):
                self.advertise(None)
                self._remove_unless(trained or self._earlier is not None)
                (self.handle / "checkpoints").rmdir()  # if it is empty

    def _remove_unless(self, of_use: bool) -> None:
        """A launch that failed before training leaves nothing, so that it can be tried again."""
        if of_use:
            return
        with suppress(OSError):  # the script may have put something among the logs
            for file in self._logs.values():
                Path(file.name).unlink(missing_ok=True)
            for name in (SETTINGS, EVENTS):
                (self.path / name).unlink(missing_ok=True)
            (self.path / "logs").rmdir()

    def _require_room(self) -> None:
        path = self.path
        if self._earlier is None:
            found = [path / name for name in _OURS] + [*path.glob("logs/worker-*.log")]
            if not self._job.resume:
                found += path.glob("checkpoints/*-step-*")
            if any(map(os.path.lexists, found)):
                resumable = not (self._job.simulated or self._job.resume)
                advice = (
                    "Add --resume to go on with it. Otherwise choose" if resumable else "Choose"
                )
                raise UsageError(
                    f"{path} already holds a run, and paceline never overwrites one. "
                    f"{advice} another --out, or remove it."
                )
        elif self._earlier.get("simulated"):
            raise UsageError(f"{path} holds a simulation, which cannot be resumed.")

    def _open(self, stack: ExitStack) -> None:
        if not os.path.lexists(settings := self.handle / SETTINGS):
            started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            text = json.dumps(_HEADER | {"started": started} | settings_of(self._job), indent=2)
            try:
                settings.write_text(text + "\n")
            except OSError:
                settings.unlink(missing_ok=True)
                raise
        self.settings = settings.read_bytes()
        (self.handle / "logs").mkdir(exist_ok=True)
        fd = os.open(self.handle / EVENTS, os.O_RDWR | os.O_CREAT, 0o666)
        self._events: BinaryIO = stack.enter_context(os.fdopen(fd, "r+b", 0))
        _drop_torn_line(self._events)
        if not self._events.tell():
            self.record([{"event": "header", "time": 0.0, **_HEADER, "seed": self._job.seed}])

    def _move_to(self, path: Path) -> None:
        """The log and the processes' output are still open, and so can be copied."""
        holds = self._stack.enter_context(hold(path))
        (path / SETTINGS).write_bytes(self.settings)
        for name in (
            "logs",
            *["checkpoints"] * self._job.saves,
            *["journal"] * (not self._job.simulated),
        ):
            (path / name).mkdir(0o700 if name == "journal" else 0o777)
        logs = {path / "logs" / Path(log.name).name: log for log in self._logs.values()}
        for target, file in {path / EVENTS: self._events, **logs}.items():
            with target.open("x+b", buffering=0) as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
                os.dup2(copy.fileno(), file.fileno(), inheritable=False)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        os.dup2(fd, self._fd, inheritable=False)
        os.close(fd)
        self.path, self._holds = path, holds
        self.advertise(self._address)
        if self._board:
            self._board.close()

    def _model_stamp(self) -> tuple[int, int] | None:
        for name in (MODEL, INDEX):
            with suppress(OSError):
                status = (self.handle / name).stat()
                return status.st_ino, status.st_mtime_ns
        return None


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
