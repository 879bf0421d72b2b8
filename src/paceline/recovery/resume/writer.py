"""Writes a process's sections of a checkpoint on a thread, while it trains on."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from paceline.coordinator.pauses import Saved
from paceline.errors import PacelineError
from paceline.net.shared import host_name
from paceline.recovery.checkpoint import sections
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.worker.placement import Placement

_TIMEOUTS = 20
_LEAST_RATE = 125_000  # bytes a second


class Writer:
    """The run may wait for a write, so one that hangs, as on a dead mount, is given up."""

    def __init__(
        self, place: Placement, checkpoint_dir: Path, tell: Callable[[Saved], None]
    ) -> None:
        self._remote_store = place.remote_store
        self._timeout = place.timeout
        self._checkpoint_dir = CheckpointDir(checkpoint_dir)
        self._tell = tell
        self._writing: threading.Thread | None = None
        self._thread: threading.Thread | None = None  # the one that waits for the write

    def start(self, token: str, gather: Callable[[], Mapping[str, object]]) -> None:
        """The sections are copied before this returns. No failure is the training's."""
        try:
            frozen = {name: sections.freeze(tree, name) for name, tree in gather().items()}
        except (PacelineError, MemoryError) as error:
            self._tell(Saved(token, failure=str(error) or "there is no memory for a copy"))
            return
        self._thread = threading.Thread(
            target=self._oversee, args=(token, frozen), name="paceline-write-timer", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _oversee(self, token: str, frozen: dict[str, sections.FrozenSection]) -> None:
        saved = Saved(token, failure="its writer failed")
        size = sum(section.safetensors.nbytes for section in frozen.values())
        seconds = _TIMEOUTS * self._timeout + size / _LEAST_RATE
        if not (self._writing and self._writing.is_alive()):
            self._writing = threading.Thread(
                target=self._write, args=(saved, frozen), name="paceline-writer", daemon=True
            )
            self._writing.start()
            self._writing.join(seconds)
        if self._writing.is_alive():
            who = f"pid {os.getpid()} on {host_name()}"
            saved = Saved(token, failure=f"a write by {who} is stuck, as on a dead mount")
        self._tell(saved)

    def _write(self, saved: Saved, frozen: dict[str, sections.FrozenSection]) -> None:
        token = saved.token
        try:
            if self._remote_store:  # in one call, since each takes several round trips to begin
                contents = {n: b for name in frozen for n, b in frozen[name].files(name).items()}
                saved.files |= self._remote_store.deposit(token, contents)
                frozen.clear()
            while frozen:
                name, section = frozen.popitem()
                saved.files |= sections.write(section, self._checkpoint_dir.draft(token), name)
            saved.failure = None
        except OSError as error:
            saved.failure = error.strerror or str(error)
