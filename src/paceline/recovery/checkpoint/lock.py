"""One run to a folder. The lock is the kernel's, so it ends with its process however that ends."""

import errno
import fcntl
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paceline.errors import UsageError

_NAME = ".lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_held: set[int] = set()


def _close_in_child() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def hold(folder: Path) -> Iterator[Callable[[Path], bool]]:
    """Makes the folder if there is none, and in that case removes it again if it ends empty.

    Yields a test of whether the folder at a path is the one that is held, and still has its lock.
    """
    made, pid = not os.path.lexists(folder), os.getpid()
    try:
        fd = _acquire(folder)
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"{folder} cannot be written: {cause}.") from None
    _held.add(fd)
    try:
        with suppress(OSError):  # a full disk costs only the name in a rival's message
            os.ftruncate(fd, 0)
            os.write(fd, f"process {pid} on {socket.gethostname()}\n".encode())
        yield lambda path: _is_at(fd, path / _NAME)
    finally:
        if os.getpid() == pid:
            with suppress(OSError):
                if _is_at(fd, folder / _NAME):
                    (folder / _NAME).unlink()  # while it is held, or it might be a successor's
                    if made:
                        folder.rmdir()
            _held.remove(fd)
            os.close(fd)


def _acquire(folder: Path) -> int:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as failing:
            fd = os.open(folder / _NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            failing.callback(os.close, fd)
            _lock(fd, folder)
            if _is_at(fd, folder / _NAME):  # or else its last holder has just removed it
                failing.pop_all()
                return fd


def _lock(fd: int, folder: Path) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(fd, 200).decode(errors="replace").strip() or "which is just starting"
        raise UsageError(
            f"{folder} is in use by another run ({holder}). Wait for that to end, or choose "
            "another --out."
        ) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        message = f"{folder} is on a file system without locks, so a second run is not kept out."
        warnings.warn(message, stacklevel=1)


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.lstat())
    except (FileNotFoundError, NotADirectoryError):
        return False
