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
INDEX = f"{MODEL}.index.json"  # of a model in shards
WRITTEN = ".result.json"  # the checksums of the other files, which a resumed run may replace

_OF_MODEL = r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json"
_NAME = re.compile(
    rf"([\w-][\w.-]*/)?({_OF_MODEL}|adapter_model\.safetensors|(\w+_)?config\.json)", re.ASCII
)


def is_of_model(name: str) -> bool:
    return re.fullmatch(_OF_MODEL, name) is not None


def require_result_file(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not a file of the final model")


def install(source: Path, folder: Path, name: str) -> None:
    """Rename it, within one file system. Raises `OSError` rather than replace a user's file."""
    require_result_file(name)
    target = folder / name
    written: dict[str, str] = {}
    with suppress(OSError, msgspec.DecodeError):
        written = msgspec.json.decode((folder / WRITTEN).read_bytes(), type=dict[str, str])
    if target.parent != folder and target.parent.is_symlink():
        raise FileExistsError("a link is in its way")
    if target.name == MODEL or target.name.startswith("model-00001-"):
        _remove_earlier_model(folder, target, written)
    if name == MODEL:
        source.replace(target)
        return
    checksum = _checksum(source)
    if os.path.lexists(target) and _checksum(target) not in (written.get(name, ""), checksum):
        raise FileExistsError("a file that paceline did not write is in its way")
    target.parent.mkdir(exist_ok=True)
    source.replace(target)
    (folder / WRITTEN).write_text(json.dumps(written | {name: checksum}))


def _remove_earlier_model(folder: Path, first: Path, written: dict[str, str]) -> None:
    """Or a resumed run's shards would be mixed with older ones, or hidden by one older file."""
    for path in sorted(first.parent.glob("model*"), reverse=True):  # the index goes first
        name = str(path.relative_to(folder))
        ours = is_of_model(path.name) and (name == MODEL or name in written)
        if ours and path != first and (name == MODEL or _checksum(path) == written[name]):
            path.unlink()


def _checksum(path: Path) -> str | None:
    with suppress(Damaged), files.reading(path) as file:
        return files.checksum_of(file)
    return None
