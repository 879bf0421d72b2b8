"""What this machine has, and each process's share of it."""

import errno
import math
import os
import resource
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.errors import UsageError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_ENOUGH_FILES = 65_536  # not the hard limit, since some programs close every possible descriptor


def cores() -> int:
    """Those that this process may use, within its container's quota."""
    count = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return count


def thread_environment(workers: int) -> dict[str, str]:
    """Nothing if the user has chosen a number of threads."""
    if any(variable in os.environ for variable in _THREAD_VARIABLES):
        return {}
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores() // max(1, workers))))


def gpus() -> list[str]:
    """Values for `CUDA_VISIBLE_DEVICES`, one a device, found without starting CUDA."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for part in visible.split(",") if (gpu := part.strip()) not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [str(number) for number, _ in enumerate(listing.stdout.split())]


@contextmanager
def many_open_files() -> Iterator[None]:
    """Raise the soft limit for good, and explain if even that does not do for the block."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_FILES)), hard))
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):  # the latter count in a socket
            raise
        raise UsageError(
            f"the limit of {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} open files is too low: "
            "the launcher needs about four for each process. Have the hard limit raised "
            "(ulimit -Hn), or start fewer workers on this machine."
        ) from None
