"""What this machine has, and each process's share of it."""

import errno
import importlib.metadata
import math
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from paceline.errors import UsageError
from paceline.linux import allowed_cores, cgroups_of
from paceline.net.shared import LOCAL_WORKERS

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}  # by version
_CUDA = "CUDA_VISIBLE_DEVICES"
_VISIBLE = {"rocm": "HIP_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}  # by torch's build
_NVIDIA_DRIVER = Path("/dev/nvidiactl")  # a container may have it without nvidia-smi
_ENOUGH_FILES = 65_536  # not the hard limit, since some programs close every possible descriptor


def cores(root: Path = Path("/")) -> int:
    """Those that this process may use, within any quota. `root` is where /proc and /sys are."""
    count = len(allowed_cores())
    with suppress(OSError):
        for version, folder in cgroups_of("cpu", root):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version])
                quota, period = map(int, text.split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def thread_environment(workers: int) -> dict[str, str]:
    """Nothing if the user has chosen a number of threads."""
    if any(variable in os.environ for variable in _THREAD_VARIABLES):
        return {}
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores() // max(1, workers))))


@cache
def gpu_variable() -> str:
    """The one that limits which GPUs this build of torch sees."""
    build = importlib.metadata.version("torch").partition("+")[2]
    return next((name for kind, name in _VISIBLE.items() if build.startswith(kind)), _CUDA)


def environment(workers: int) -> dict[str, str]:
    """For the processes of a machine that runs so many workers."""
    return thread_environment(workers) | {LOCAL_WORKERS: str(workers)}


def gpus() -> list[str]:
    """Values for `gpu_variable`, one a device, found without starting a GPU in this process."""
    variable = gpu_variable()
    if (visible := os.environ.get(variable)) is not None:
        return [gpu for part in visible.split(",") if (gpu := part.strip()) not in ("", "-1")]
    if variable == _CUDA:
        listing = _output("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
        if listing or not _NVIDIA_DRIVER.exists():
            return [str(number) for number, _ in enumerate(listing)]
    elif variable == _VISIBLE["rocm"] and _CUDA in os.environ:  # which ROCm also obeys
        return list(filter(str.isdigit, os.environ[_CUDA].replace(",", " ").split()))
    count = _output(sys.executable, "-c", "import torch; print(torch.accelerator.device_count())")
    return [str(number) for number in range(int(count[-1]) if count else 0)]


def _output(*command: str) -> list[str]:
    """Its words, or none if it fails."""
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=60
        ).split()
    except (OSError, subprocess.SubprocessError):
        return []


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
