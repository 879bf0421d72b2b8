"""The journal in a folder, which every coordinator of the run must see at once.

Each coordinator has a *term*, which it takes by making the file `term-N`. That fences the one
before. It writes only `inputs-N`, so what a deposed one still writes is in nobody's way.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


class JournalFiles:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self.term = 1
        while not self._claim():
            self.term += 1
        self._fence = os.fsencode(folder / f"term-{self.term + 1}")
        self._file: BinaryIO | None = None

    @property
    def age(self) -> float:
        """Seconds since the first term began."""
        return time.time() - (self._folder / "term-1").stat().st_mtime if self.term > 1 else 0.0

    def read(self) -> bytes | None:
        for term in range(self.term - 1, 0, -1):
            with suppress(FileNotFoundError):
                return self._inputs(term).read_bytes()
        return None

    def append(self, data: bytes) -> None:
        assert self._file
        done = self._file.write(data)
        while done < len(data):
            done += self._file.write(memoryview(data)[done:])

    def replace(self, data: bytes) -> None:
        first = self._file is None
        self.close()
        draft = self._draft(self.term)
        try:
            self._file = draft.open("wb", buffering=0)
            self.append(data)
            draft.rename(self._inputs(self.term))
        except OSError:
            self.close()
            draft.unlink(missing_ok=True)
            raise
        if first and not self.fenced():  # or a successor may be about to read an earlier one
            self._remove(self.term - 1)

    def discard(self) -> None:
        self.close()
        self._remove(self.term)

    def fenced(self) -> bool:
        return os.access(self._fence, os.F_OK)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _claim(self) -> bool:
        try:
            file = (self._folder / f"term-{self.term}").open("xb", buffering=0)
        except FileExistsError:
            return False
        with file, suppress(OSError):  # only people read it
            file.write(b"%d\n" % os.getpid())
        return True

    def _inputs(self, term: int) -> Path:
        return self._folder / f"inputs-{term}"

    def _draft(self, term: int) -> Path:
        return self._folder / f"draft-{term}"

    def _remove(self, last: int) -> None:
        for term in range(1, last + 1):
            self._inputs(term).unlink(missing_ok=True)
            self._draft(term).unlink(missing_ok=True)


def clear(folder: Path) -> None:
    """Once no coordinator is left. Whatever else the folder holds stays."""
    with suppress(OSError):
        for path in folder.iterdir():
            if re.fullmatch(r"(term|inputs|draft)-\d+", path.name):
                path.unlink()
        folder.rmdir()
