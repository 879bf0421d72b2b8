"""Writes a process's sections of a checkpoint on a thread, while it trains on."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from paceline.checkpoint import sections
from paceline.checkpoint.shelf import Shelf
from paceline.core.pauses import Saved
from paceline.errors import PacelineError
from paceline.runtime.depot import Depot


class Writer:
    def __init__(self, shelf: Path, tell: Callable[[Saved], None], depot: Depot | None) -> None:
        self._depot = depot
        self._shelf = Shelf(shelf)
        self._tell = tell
        self._thread: threading.Thread | None = None

    def start(self, token: str, gather: Callable[[], Mapping[str, object]]) -> None:
        """The sections are copied before this returns. No failure is the training's."""
        try:
            frozen = {name: sections.freeze(tree, name) for name, tree in gather().items()}
        except (PacelineError, MemoryError) as error:
            self._tell(Saved(token, failure=str(error) or "there is no memory for a copy"))
            return
        self._thread = threading.Thread(
            target=self._write, args=(token, frozen), name="paceline-writer", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _write(self, token: str, frozen: dict[str, sections.Frozen]) -> None:
        saved = Saved(token, failure="its writer failed")
        try:
            while frozen:
                name, section = frozen.popitem()
                if self._depot:
                    saved.files |= self._depot.deposit(token, section.files(name))
                else:
                    saved.files |= sections.write(section, self._shelf.draft(token), name)
            saved.failure = None
        except OSError as error:
            saved.failure = error.strerror or str(error)
        finally:
            self._tell(saved)
