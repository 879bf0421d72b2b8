"""How much more memory a process can get, under each limit that applies to it."""

import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from paceline import linux
from paceline.state.devices import is_gpu

OWN = "own"  # the limit that no other process shares

_SMALL = 32 << 20  # bytes, for which it is not worth asking
_SHARE = 0.25  # of the free memory
_CAPS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}
# By the version of cgroups: the files of the limit and of the usage, and the prefix of the totals
# in memory.stat.
_CGROUPS = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def free_memory(device: torch.device, root: Path = Path("/")) -> dict[str, int]:
    """Bytes by limit. Processes that report the same name share those bytes, except for `OWN`.

    A limit that cannot be read is left out. `root` is where /proc and /sys are.
    """
    if is_gpu(device):
        module, held = torch.get_device_module(device), torch.accelerator.memory_allocated(device)
        free, total = torch.accelerator.get_memory_info(device)
        name = str(module.get_device_properties(device).uuid)
        return {
            name: free + torch.accelerator.memory_reserved(device) - held,
            OWN: int(total * module.get_per_process_memory_fraction(device)) - held,
        }
    limits = {}
    with suppress(OSError, LookupError):
        machine = linux.boot_id(root)
        limits[machine] = available = linux.available_memory(root)
        limits |= {f"{machine} {name}": n for name, n in _cgroups(root) if n < available}
    with suppress(OSError, LookupError):
        used = linux.own_memory(root)
        caps = {field: resource.getrlimit(kind)[0] for kind, field in _CAPS.items()}
        if rooms := [cap - used[field] for field, cap in caps.items() if cap >= 0]:
            limits[OWN] = min(rooms)
    return limits


def headroom(devices: Iterable[torch.device]) -> float:
    """After backward: how many times its activations would fit on the GPUs. 0 if there is none."""
    factors = []
    for device in filter(is_gpu, devices):
        held = torch.accelerator.memory_allocated(device)
        activations = max(torch.accelerator.max_memory_allocated(device) - held, 1)
        room = min(free_memory(device).values()) + held
        factors.append(max(0.9 * room - held, 1) / activations)
    return min(factors, default=0.0)


def has_room(nbytes: int, device: torch.device) -> bool:
    """For a copy that only saves time. Training needs more, and other processes may copy too."""
    return nbytes <= _SMALL or all(nbytes <= _SHARE * free for free in free_memory(device).values())


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The inode and the free bytes of the process's cgroup, and of each above it, if it has a cap.

    Cached files count as free, since the kernel drops them before it ends a process.
    """
    for version, folder in linux.cgroups_of("memory", root):
        limit, usage, prefix = _CGROUPS[version]
        with suppress(OSError, ValueError):
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            kinds = linux.numbers_in(folder / "memory.stat")
            room += sum(kinds.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield os.stat(folder).st_ino, room


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's caching allocator has a class for it. The rest raise `RuntimeError`."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = "can't allocate memory", "out of memory", "bad_alloc", "_ALLOC_FAILED"
    return isinstance(error, RuntimeError) and any(each in str(error) for each in phrases)
