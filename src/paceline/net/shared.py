"""Shared memory that cannot outlive its users.

A segment is a file without a name, which another process opens through `/proc`. The kernel frees it
with its last user, however that one ends.
"""

import math
import mmap
import os
import shutil
import struct
import tempfile

from paceline import linux
from paceline.coordinator.rounds import Handle


class SharingError(OSError):
    """Memory cannot be shared here. The message says why, for the user."""


LOCAL_WORKERS = "_PACELINE_LOCAL_WORKERS"
"""The variable in which a launcher tells its processes how many workers it runs on this machine."""


def host_identity() -> str:
    """The same in processes that should share memory. `PACELINE_HOST` overrides it."""
    if override := os.environ.get("PACELINE_HOST"):
        return override
    try:
        return f"{linux.boot_id()}:{linux.namespace('net')}:{linux.namespace('pid')}"
    except OSError:
        return os.uname().nodename


def host_name() -> str:
    """For people."""
    return os.environ.get("PACELINE_HOST") or os.uname().nodename


class Segment:
    """Zeroed memory. The mapping lasts for as long as any view of `memory` does."""

    def __init__(self, size: int) -> None:
        self._folder = os.environ.get("PACELINE_SHM_DIR", "/dev/shm")
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._file.truncate(size)
            self.memory = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise SharingError(
                f"no shared memory can be made in {self._folder} ({error.strerror}). Set "
                "PACELINE_SHM_DIR to a folder that is kept in memory."
            ) from None
        self.handle = handle_of(self._file.fileno())

    def reserve(self, start: int, stop: int) -> None:
        """Claim the pages now. Touching one that the system cannot supply would be fatal."""
        try:
            if stop > start:
                linux.allocate(self._file.fileno(), start, stop - start)
        except OSError:
            total = shutil.disk_usage(self._folder).total
            raise SharingError(
                f"shared memory is too small: {self._folder} holds {total / 2**20:.0f} MiB, and "
                f"has no room for another {math.ceil((stop - start) / 2**20)} MiB. In Docker, "
                "raise --shm-size."
            ) from None

    def write(self, data: bytes, offset: int) -> None:
        """Beyond the mapping, for a process that reads the file."""
        self._file.seek(offset)
        self._file.write(data)

    def close(self) -> None:
        self._file.close()


def handle_of(fd: int) -> Handle:
    return Handle(os.getpid(), fd, _identity(os.fstat(fd)))


def reopen(handle: Handle, flags: int) -> int:
    """Open another process's file or pipe, and nothing else that has since taken its number."""
    path = linux.path_of(handle.fd, handle.pid)
    try:
        if _identity(os.stat(path)) == handle.token:
            fd = os.open(path, flags)
            if _identity(os.fstat(fd)) == handle.token:
                return fd
            os.close(fd)
    except OSError as error:
        raise SharingError(f"{path} cannot be opened ({error.strerror})") from None
    raise SharingError(f"{path} is not the memory that was offered")


class Attachment:
    """Another process's segment, under a handle that holds for as long as this is open."""

    def __init__(self, handle: Handle) -> None:
        self._file = open(reopen(handle, os.O_RDWR), "r+b", buffering=0)  # noqa: SIM115
        self.memory = mmap.mmap(self._file.fileno(), 0)
        self.handle = handle_of(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def attach(handle: Handle) -> mmap.mmap:
    fd = reopen(handle, os.O_RDWR)
    try:
        return mmap.mmap(fd, 0)
    finally:
        os.close(fd)


def _identity(status: os.stat_result) -> bytes:
    return struct.pack("<QQ", status.st_dev, status.st_ino)
