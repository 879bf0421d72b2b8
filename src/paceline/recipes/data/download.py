"""Checksummed downloads into a cache that several processes share.

A file gets its final name only after its checksum has matched, and one process at a time writes
to a folder. The lock dies with its holder, so a killed download blocks nobody.
"""

import fcntl
import hashlib
import http.client
import sys
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paceline.cache import cache_folder
from paceline.recipes.errors import DataError

TIMEOUT_SECONDS = 30.0
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(name: str, files: Iterable[RemoteFile], *, timeout: float = TIMEOUT_SECONDS) -> Path:
    """Fetch those of ``files`` that the cache lacks or holds damaged, and return their folder.

    ``timeout`` is the longest that the server may stay silent, in seconds.
    """
    folder = cache_folder(name)
    try:
        for file in files:
            path = folder / file.name
            if _matches(path, file):  # No lock yet, so a complete cache may be read-only.
                continue
            with _lock(folder):
                if not _matches(path, file):
                    _fetch(file, path, timeout)
    except OSError as error:
        raise DataError(
            f"cannot use the cache folder {folder} ({error.strerror or error}); "
            "set XDG_CACHE_HOME to a writable folder, or pass --data DIR"
        ) from error
    return folder


def _matches(path: Path, file: RemoteFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another process to download into {folder}", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _fetch(file: RemoteFile, path: Path, timeout: float) -> None:
    print(f"downloading {file.url} ({file.size:,} bytes) to {path.parent}", file=sys.stderr)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            stream.writelines(_chunks(file, timeout))
        if (size := partial.stat().st_size) != file.size:
            raise _failed(file, f"got {size:,} bytes, not {file.size:,}")
        if not _matches(partial, file):
            raise _failed(file, f"its SHA-256 is not {file.sha256}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _chunks(file: RemoteFile, timeout: float) -> Iterator[bytes]:
    received = 0
    try:
        with urllib.request.urlopen(file.url, timeout=timeout) as response:
            while chunk := response.read(CHUNK_BYTES):
                received += len(chunk)
                if received > file.size:
                    raise _failed(file, f"got more than its {file.size:,} bytes")
                yield chunk
    except (OSError, http.client.HTTPException) as error:
        raise _failed(file, str(error)) from error


def _failed(file: RemoteFile, reason: str) -> DataError:
    return DataError(
        f"cannot download {file.url} ({reason}); "
        "try again, or get the data set another way and pass --data DIR"
    )
