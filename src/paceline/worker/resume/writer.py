"""Writes a process's sections of a checkpoint on a thread, while it trains on."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from paceline.coordinator.pauses import Saved
from paceline.errors import PacelineError, RunFailed, UsageError
from paceline.net.shared import host_name
from paceline.recovery.checkpoint import files, sections
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.worker.placement import Placement

_TIMEOUTS = 20
_LEAST_RATE = 125_000  # bytes a second

_Write = Callable[[], dict[str, str]]  # it returns each file's checksum


class Writer:
    """The run may wait for a write, so one that hangs, as on a dead mount, is given up."""

    def __init__(
        self, place: Placement, checkpoint_dir: Path, tell: Callable[[Saved], None]
    ) -> None:
        self._remote_store = place.remote_store
        self._timeout = place.job.timeout
        self._checkpoint_dir = CheckpointDir(checkpoint_dir)
        self._tell = tell
        self._writing: threading.Thread | None = None
        self._thread: threading.Thread | None = None  # the one that waits for the write

    def start(
        self,
        token: str,
        gather: Callable[[], dict[str, Any]],
        parts: Callable[[dict[str, Any]], Callable[[], list[Saved]]] | None = None,
    ) -> None:
        """The sections are copied before this returns. No failure is the training's.

        `parts` is given them, has a group write its parts, and returns a wait for their outcomes.
        """
        try:
            trees = gather()
            try:
                size, write = self._freeze(token, trees)
            except MemoryError:
                size, write = self._stream(token, trees)
        except (PacelineError, OSError, MemoryError) as error:
            self._tell(Saved(token, failure=_cause(error)))
            return
        self._in_background(token, size, write, parts(trees) if parts else list)

    def stream(self, token: str, name: str, tree: object) -> None:
        """For a section that is too large to copy."""
        try:
            self._in_background(token, *self._stream(token, {name: tree}))
        except (UsageError, OSError, MemoryError) as error:
            self._tell(Saved(token, failure=_cause(error)))

    def _freeze(self, token: str, trees: dict[str, Any]) -> tuple[int, _Write]:
        """Copies them to memory. Returns their size, and what remains to be done."""
        frozen = {name: sections.freeze(tree, name) for name, tree in trees.items()}
        size = sum(section.safetensors.nbytes for section in frozen.values())
        return size, partial(self._write, token, frozen)

    def _stream(self, token: str, trees: dict[str, Any]) -> tuple[int, _Write]:
        """The same into their files, which takes longer and no memory.

        Those of another machine than the head's are temporary, and are sent later.
        """
        stack, opened = ExitStack(), dict[str, BinaryIO]()

        def create(file: str) -> BinaryIO:
            if self._remote_store:  # without a name, so that a death leaves nothing behind
                return stack.enter_context(TemporaryFile(prefix="paceline-"))
            (draft := self._checkpoint_dir.draft(token)).mkdir(exist_ok=True)
            return stack.enter_context((draft / file).open("w+b"))

        try:
            for name, tree in trees.items():
                opened |= sections.stream(tree, name, create)
        except BaseException:
            with suppress(OSError):  # a full disk fails the last flush too
                stack.close()
            raise
        size = sum(map(files.size_of, opened.values()))
        return size, partial(self._secure, token, opened, stack)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _in_background(self, *arguments: Any) -> None:
        self._thread = threading.Thread(
            target=self._oversee, args=arguments, name="paceline-write-timer", daemon=True
        )
        self._thread.start()

    def _oversee(
        self, token: str, size: int, write: _Write, others: Callable[[], list[Saved]] = list
    ) -> None:
        saved = Saved(token, failure="its writer failed")
        seconds = _TIMEOUTS * self._timeout + size / _LEAST_RATE
        if not (self._writing and self._writing.is_alive()):
            self._writing = threading.Thread(
                target=_attempt, args=(saved, write), name="paceline-writer", daemon=True
            )
            self._writing.start()
            self._writing.join(seconds)
        if self._writing.is_alive():
            who = f"pid {os.getpid()} on {host_name()}"
            saved = Saved(token, failure=f"a write by {who} is stuck, as on a dead mount")
        with suppress(RunFailed):  # the group is lost, and the coordinator hears of that
            for part in others():
                saved.files |= part.files
                saved.failure = saved.failure or part.failure
            self._tell(saved)

    def _write(self, token: str, frozen: dict[str, sections.FrozenSection]) -> dict[str, str]:
        checksums: dict[str, str] = {}
        if self._remote_store:  # in one call, since each takes several round trips to begin
            contents = {n: b for name in frozen for n, b in frozen[name].files(name).items()}
            checksums = self._remote_store.deposit(token, contents)
            frozen.clear()
        while frozen:
            name, section = frozen.popitem()
            checksums |= sections.write(section, self._checkpoint_dir.draft(token), name)
        return checksums

    def _secure(self, token: str, opened: dict[str, BinaryIO], stack: ExitStack) -> dict[str, str]:
        checksums = {}
        with stack:
            for name, file in opened.items():
                file.seek(0)
                checksums[name] = files.checksum_of(file)
                if self._remote_store:
                    self._remote_store.deposit_file(token, name, file)
                else:
                    os.fsync(file.fileno())
        return checksums


def _attempt(saved: Saved, write: _Write) -> None:
    try:
        saved.files, saved.failure = write(), None
    except OSError as error:
        saved.failure = _cause(error)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or "there is no memory for a copy"
