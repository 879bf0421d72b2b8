"""Reading and writing one file of a checkpoint."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from paceline.coordinator.messages import server_address
from paceline.errors import Damaged

MANIFEST = "checkpoint.json"
LARGEST_JSON = 1 << 28

_SECTION_FILE = re.compile(r"[\w-][\w .-]{0,200}\.(json|safetensors)", re.ASCII)


def section_of(address: int) -> str:
    """The section that holds what only that process has."""
    return f"worker-{address}" if address >= 0 else f"server-{server_address(address)}"


def is_section_file(name: str) -> bool:
    """Such a name cannot lead out of its folder."""
    return name != MANIFEST and _SECTION_FILE.fullmatch(name) is not None


def checksum(data: bytes | memoryview) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def checksum_of(file: BinaryIO) -> str:
    hasher = hashlib.sha256()
    while chunk := file.read(1 << 20):
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


def write_durably(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb", buffering=0) as file:
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """A file or a folder."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Raises `Damaged` for a failure to read, and for a link or a pipe in place of the file."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise Damaged(f"{path} is not a plain file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror or error}") from None


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def read_json_text(path: Path) -> bytes:
    with reading(path) as file:
        if (size := size_of(file)) > LARGEST_JSON:
            raise Damaged(f"{path} has {size} bytes, and the limit is {LARGEST_JSON}")
        return file.read()
