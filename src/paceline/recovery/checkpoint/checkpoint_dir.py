"""The folder of a run's checkpoints.

A checkpoint gets its name by one rename, once all of it is on the disk, and loses it by another
before it is taken apart. So whenever a process dies, every name that can be seen is whole.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint.files import MANIFEST, is_section_file, sync
from paceline.recovery.checkpoint.manifest import Checkpoint, open_checkpoint, write_manifest

_SEALED = re.compile(r"([0-9]{6,})-step-[0-9]+")
_DRAFT = re.compile(r"\.draft-[a-z0-9-]+")
_REMOVED = re.compile(rf"\.removed-{_SEALED.pattern}")


class CheckpointDir:
    def __init__(self, path: Path, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"a checkpoint directory keeps at least one checkpoint, not {keep}")
        self.path = path
        self._keep = keep
        self._damaged: set[Path] = set()

    def draft(self, token: str) -> Path:
        """Where the sections of a checkpoint are written."""
        if not _DRAFT.fullmatch(name := f".draft-{token}"):
            raise ValueError(f"a draft cannot be called {token!r}")
        return self.path / name

    def prepare(self) -> None:
        """Make the folder, and clear what a death has left in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        sync(self.path.parent)
        for path in list(self.path.iterdir()):
            if _DRAFT.fullmatch(path.name) or _REMOVED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def discard(self, token: str) -> None:
        shutil.rmtree(self.draft(token), ignore_errors=True)

    def seal(self, token: str, steps: int, files: dict[str, str], record: dict[str, Any]) -> Path:
        """After an `OSError` the draft is gone, and the earlier checkpoints are as they were."""
        if strays := [name for name in files if not is_section_file(name)]:
            raise ValueError(f"{strays[0]!r} is not the file of a section")
        draft = self.draft(token)
        try:
            draft.mkdir(exist_ok=True)
            for name in set(os.listdir(draft)) - set(files):
                (draft / name).unlink(missing_ok=True)
            write_manifest(draft, steps, files, record)
            return self.publish(token, steps)
        except OSError:
            self.discard(token)
            raise

    def publish(self, token: str, steps: int) -> Path:
        """Give a draft its name. It has its manifest, and its files are on the disk."""
        sync(draft := self.draft(token))
        number = max((number for number, _ in self._sealed()), default=0) + 1
        path = draft.rename(self.path / f"{number:06}-step-{steps}")
        sync(self.path)
        self._damaged.discard(path)
        with suppress(OSError):  # the checkpoint stands, and the next one tries again
            self._prune()
        return path

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest that is whole. Raises `UsageError` rather than let a run start afresh."""
        try:
            sealed = self._sealed()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UsageError(f"{self.path} cannot be read: {error.strerror}.") from None
        for _, path in sealed:
            try:
                checkpoint = open_checkpoint(path)
                checkpoint.verify()
            except Damaged as error:
                self._damaged.add(path)
                warn(f"The checkpoint {path.name} is damaged, and is passed over: {error}.")
            else:
                self._damaged.discard(path)
                return checkpoint
        if sealed:
            raise UsageError(
                f"Every checkpoint in {self.path} is damaged. Put back a copy of one, or remove "
                "that folder to start afresh."
            )
        return None

    def _sealed(self) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = filter(None, map(_SEALED.fullmatch, os.listdir(self.path)))
        return sorted(((int(match[1]), self.path / match[0]) for match in matches), reverse=True)

    def _prune(self) -> None:
        kept = 0
        for _, path in self._sealed():
            if kept < self._keep and path not in self._damaged:
                with suppress(Damaged, UsageError):  # if the fault passes, it may yet be of use
                    open_checkpoint(path).verify(checksums=False)
                    kept += 1
                continue
            with suppress(OSError):
                if _is_all_ours(path):
                    removed = path.rename(self.path / f".removed-{path.name}")
                    shutil.rmtree(removed, ignore_errors=True)


def _is_all_ours(path: Path) -> bool:
    """Not a link, not of a later release, and with nothing that a user has put in it."""
    if path.is_symlink():
        return False
    names = set(os.listdir(path)) - {MANIFEST}
    try:
        return names <= set(open_checkpoint(path).files)
    except Damaged:
        return all(map(is_section_file, names))
    except UsageError:
        return False
