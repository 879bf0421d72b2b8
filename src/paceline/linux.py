"""The system calls and the files of /proc and /sys that only Linux has.

No other module uses them directly, so a port to another system starts here. It would also have to
replace the abstract socket of `net.handover`, and /dev/shm as the default folder of `net.shared`.
"""

import ctypes
import mmap
import os
import re
import select
import signal
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")  # where /proc and /sys are, unless a test has its own

Poller = select.epoll
READABLE, WRITABLE, HUNG_UP = select.EPOLLIN, select.EPOLLOUT, select.EPOLLRDHUP
ENDED = HUNG_UP | select.EPOLLHUP | select.EPOLLERR
TCP_KEEPIDLE, TCP_USER_TIMEOUT = socket.TCP_KEEPIDLE, socket.TCP_USER_TIMEOUT
FREE_SHARED_PAGES = mmap.MADV_REMOVE

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TCP_INFO = struct.Struct("=148xI16xQQQ")  # `struct tcp_info`


def counter() -> int:
    """A descriptor that is readable unless it is 0."""
    return os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)


def add_to_counter(fd: int) -> None:
    os.eventfd_write(fd, 1)


def reset_counter(fd: int) -> None:
    os.eventfd_read(fd)


def memory_file(name: str) -> int:
    return os.memfd_create(name)


def allocate(fd: int, start: int, size: int) -> None:
    os.posix_fallocate(fd, start, size)


def nonblocking_pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def path_of(fd: int, pid: int | str = "self") -> str:
    """By which that process's descriptor can be opened again, even if its file has no name."""
    return f"/proc/{pid}/fd/{fd}"


def own_pid() -> str:
    """As /proc has it, which is not `os.getpid()` if it is that of another namespace."""
    return os.readlink("/proc/self")


def descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(path_of(fd))}  # not the listing's own


def die_with_parent() -> None:
    """Be killed when the thread that has forked this process ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Descendants whose parents end become this process's children."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children_of(pid: int | str) -> list[int]:
    """psutil would read every process of the machine."""
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children += map(
                    int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
                )
    return children


def parent_and_start(pid: int) -> tuple[int, int]:
    """The latter is in ticks since the boot."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[1]), int(fields[19])


def boot_id(root: Path = ROOT) -> str:
    return (root / "proc/sys/kernel/random/boot_id").read_text().strip()


def namespace(kind: str) -> int:
    """This thread's."""
    return os.stat(f"/proc/thread-self/ns/{kind}").st_ino


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


@cache
def processor_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        if found := re.search(r"^(model name|CPU part)\s*:(.*)", file.read(4096), re.M):
            return found[2].strip()
    return "unknown"


def available_memory(root: Path = ROOT) -> int:
    return numbers_in(root / "proc/meminfo")["MemAvailable"] * 1024


def own_memory(root: Path = ROOT) -> dict[str, int]:
    """Bytes, by such names as VmSize."""
    sizes = numbers_in(root / "proc/self/status")
    return {name: size * 1024 for name, size in sizes.items() if name.startswith("Vm")}


def numbers_in(file: Path) -> dict[str, int]:
    return {key: int(n) for key, n in re.findall(r"^(\w+):?\s+(\d+)", file.read_text(), re.M)}


def trim_heap() -> None:
    """Only glibc needs it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cgroups_of(controller: str, root: Path = ROOT) -> Iterator[tuple[int, Path]]:
    """The version and the folder of the process's own, and of each above it. Raises `OSError`.

    A container may have its own cgroup at the top, so that the lower folders are missing.
    """
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            for level in (own := Path(path.lstrip("/")), *own.parents):
                yield version, root / "sys/fs/cgroup" / mount / level


def network_table(name: str) -> list[list[str]]:
    """Such as "route", in this thread's namespace."""
    try:
        return [row.split() for row in Path("/proc/thread-self/net", name).read_text().splitlines()]
    except OSError:
        return []


class TcpInfo(NamedTuple):
    """What the kernel has measured on a connection, in seconds."""

    round_trip: float  # the shortest
    busy: float  # with bytes to send or in flight
    limited: float  # of those, held back by a full buffer at either end


def tcp_info(sock: socket.socket) -> TcpInfo:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    shortest, busy, receiver, sender = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    return TcpInfo(shortest / 1e6, busy / 1e6, (receiver + sender) / 1e6)


def congestion_control(sock: socket.socket) -> bytes:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
