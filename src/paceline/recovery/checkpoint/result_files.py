"""Puts the files of the final model into the run's folder, where a script may save its own too."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from paceline.errors import Damaged
from paceline.recovery.checkpoint import files

MODEL = "model.safetensors"
WRITTEN = ".result.json"  # the checksums of the other files, which a resumed run may replace

_NAME = re.compile(r"([\w-][\w.-]*/)?((adapter_)?model\.safetensors|(\w+_)?config\.json)", re.ASCII)


def require_result_file(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not a file of the final model")


def install(source: Path, folder: Path, name: str) -> None:
    """Rename it, within one file system. Raises `OSError` rather than replace a user's file."""
    require_result_file(name)
    target = folder / name
    if name == MODEL:
        source.replace(target)
        return
    written: dict[str, str] = {}
    with suppress(OSError, msgspec.DecodeError):
        written = msgspec.json.decode((folder / WRITTEN).read_bytes(), type=dict[str, str])
    checksum = _checksum(source)
    taken = os.path.lexists(target) and _checksum(target) not in (written.get(name, ""), checksum)
    if taken or (target.parent != folder and target.parent.is_symlink()):
        raise FileExistsError("a file that paceline did not write is in its way")
    target.parent.mkdir(exist_ok=True)
    source.replace(target)
    (folder / WRITTEN).write_text(json.dumps(written | {name: checksum}))


def _checksum(path: Path) -> str | None:
    with suppress(Damaged), files.reading(path) as file:
        return files.checksum_of(file)
    return None
