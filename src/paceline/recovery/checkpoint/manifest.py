"""`checkpoint.json`: what a checkpoint consists of. Its second line is the checksum of the rest."""

import datetime
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from paceline.coordinator.pauses import Cursor
from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint import files
from paceline.version import __version__

FORMAT = 2

_Count = Annotated[int, msgspec.Meta(ge=0)]


class File(msgspec.Struct, frozen=True):
    size: _Count
    checksum: str


class _Manifest(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]
    steps: _Count
    files: dict[str, File]
    record: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    steps: int
    record: dict[str, Any]
    files: dict[str, File]
    format: int

    @property
    def sections(self) -> list[str]:
        return sorted({name.rpartition(".")[0] for name in self.files})

    def verify(self, checksums: bool = True) -> None:
        """Raises `Damaged` unless each file has its size, and its checksum."""
        for name, entry in self.files.items():
            with files.reading(self.path / name) as file:
                if (size := files.size_of(file)) != entry.size:
                    raise Damaged(f"{self.path / name} has {size} bytes, not {entry.size}")
                if checksums and files.checksum_of(file) != entry.checksum:
                    raise Damaged(f"{self.path / name} does not match its checksum")


def write_manifest(
    folder: Path, steps: int, checksums: dict[str, str], record: dict[str, Any]
) -> None:
    """A number in `record` that is not finite becomes `null`."""
    manifest = {
        "format": FORMAT,
        "paceline": __version__,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "steps": steps,
        "files": {
            name: {"size": (folder / name).stat().st_size, "checksum": checksum}
            for name, checksum in sorted(checksums.items())
        },
        "record": json.loads(json.dumps(record), parse_constant=lambda _: None),
    }
    body = json.dumps(manifest, indent=2).encode().removeprefix(b"{\n") + b"\n"
    if len(text := _head(body) + body) > files.LARGEST_JSON:
        raise OSError(f"{files.MANIFEST} would have more than {files.LARGEST_JSON} bytes")
    files.write_durably(folder / files.MANIFEST, text)


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the manifest alone. Raises `Damaged`, or `UsageError` for a newer format."""
    source = path / files.MANIFEST
    text = files.read_json_text(source)
    try:
        content = json.loads(text)
        _refuse_newer(path, content)  # first, because a later format may be summed otherwise
        body = text.split(b"\n", 2)[-1]
        if text != _head(body) + body:
            raise Damaged(f"{source} does not match its checksum")
        manifest = msgspec.convert(content, _Manifest)
    except (msgspec.ValidationError, RecursionError, ValueError) as error:
        raise Damaged(f"{source} is malformed: {error}") from None
    for name in manifest.files:
        if not files.is_section_file(name):
            raise Damaged(f"{source} lists {name!r:.200}, which is not the file of a section")
    return Checkpoint(path, manifest.steps, manifest.record, manifest.files, manifest.format)


def _head(body: bytes) -> bytes:
    return f'{{\n  "checksum": "{files.checksum(body)}",\n'.encode()


def _refuse_newer(path: Path, content: object) -> None:
    match content:
        case {"format": int(number)} if number > FORMAT:
            raise UsageError(
                f"The checkpoint {path} has format {number}, and paceline {__version__} reads up "
                f"to format {FORMAT}. Upgrade paceline, or move that checkpoint away."
            )


def cursor_of(checkpoint: Path) -> Cursor:
    try:
        return msgspec.convert(open_checkpoint(checkpoint).record, Cursor, str_keys=True)
    except msgspec.ValidationError as error:
        raise Damaged(f"{checkpoint} does not say where its run stood: {error}") from None
