"""The run folder of `--out`. Its format is described in docs/run-folder.md."""

import datetime
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from paceline.errors import UsageError
from paceline.launch.job import Job
from paceline.version import __version__

FORMAT = 1

_OURS = ("settings.json", "events.jsonl", "model.safetensors")


def settings_of(job: Job) -> dict[str, Any]:
    """What `settings.json` says of a job."""
    return {
        "module" if job.is_module else "script": job.program,
        "digest": job.digest,
        "arguments": job.arguments,
        "workers": job.workers,
        "servers": job.servers,
        "strategy": job.strategy,
        "compress": job.compress,
        "seed": job.seed,
        "timeout": job.timeout,
        "simulated": job.simulated,
        "cluster": msgspec.json.decode(msgspec.json.encode(job.cluster)),
        "duration": job.duration,
        "evaluate_every": job.evaluate_every,
        "batch_seconds": job.batch_seconds,
    }


class RunFolder:
    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self._logs: list[BinaryIO] = []
        self._existed = path.exists()
        header = {"format": FORMAT, "paceline": __version__}
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        settings = header | {"started": started} | settings_of(job)
        try:
            if any(os.path.lexists(path / name) for name in _OURS) or any(self._log_files()):
                raise FileExistsError
            if self._existed and not path.is_dir():
                raise UsageError(f"--out {path} is a file. Name a folder.")
            path.mkdir(parents=True, exist_ok=True)
            with (path / "settings.json").open("x") as file:  # of two launchers, one gets here
                file.write(json.dumps(settings, indent=2) + "\n")
            (path / "logs").mkdir(exist_ok=True)
            self._events = (path / "events.jsonl").open("xb", buffering=0)
        except FileExistsError:
            raise UsageError(
                f"{path} already holds a run, and paceline never overwrites one. Choose another "
                "--out, or remove it."
            ) from None
        except OSError as error:
            raise UsageError(f"--out {path} cannot be written: {error.strerror}.") from None
        self.record([{"event": "header", "time": 0.0} | header])

    def record(self, events: Iterable[dict[str, Any]]) -> None:
        """Raises `OSError` if the disk is full. The file still ends with a whole line."""
        lines = msgspec.json.Encoder().encode_lines(events)
        start = self._events.tell()
        try:
            while lines:
                lines = lines[self._events.write(lines) :]
        except OSError:
            self._events.truncate(start)
            self._events.seek(start)
            raise

    def log_for(self, name: str) -> BinaryIO:
        log = (self.path / "logs" / f"{name.replace(' ', '-')}.log").open("ab", buffering=0)
        self._logs.append(log)
        return log

    def close(self, trained: bool) -> None:
        """A launch that failed before training leaves nothing, so that it can be tried again."""
        for file in (self._events, *self._logs):
            file.close()
        if not trained:
            for file in self._logs:
                Path(file.name).unlink(missing_ok=True)
            for name in ("settings.json", "events.jsonl"):
                (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # the script has put something there
                (self.path / "logs").rmdir()
                if not self._existed:
                    self.path.rmdir()

    def _log_files(self) -> Iterable[Path]:
        return self.path.glob("logs/worker-*.log")
