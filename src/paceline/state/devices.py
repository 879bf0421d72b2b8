"""Work on many tensors at once. A GPU makes its caller pay for each call, and more for each wait.

On the CPU each of these is the plain loop. A function that returns a `Later` only asks the GPU for
its result. Calling that waits for the work that was queued before it and for none that came after,
so ask for everything first, and then call the last one first.
"""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from paceline.torch_internals import flatten_dense_tensors

T = TypeVar("T")
Later = Callable[[], T]

GPUS = {"cuda", "xpu"}  # the types of device that have streams and events. ROCm goes by "cuda"
SMALL = 1 << 16  # elements, up to which a copy costs less than a kernel of its own

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def is_gpu(device: torch.device) -> bool:
    return device.type in GPUS


def on_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type in GPUS


def gpus_in_use() -> dict[str, Any]:
    """Torch's module for each type of GPU that this process has started."""
    modules = {name: getattr(torch, name) for name in sorted(GPUS)}
    return {name: module for name, module in modules.items() if module.is_initialized()}


def current_gpu() -> torch.device | None:
    """None until this process has started one."""
    return next((torch.device(name) for name in gpus_in_use()), None)


def forked_generators(devices: Iterable[torch.device]) -> AbstractContextManager[None]:
    """Torch's generators, of the CPU and of those devices, are afterwards as they were."""
    gpus = list(set(filter(is_gpu, devices)))
    return torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda")


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in filter(is_gpu, devices):
        torch.accelerator.synchronize(device)


def fetch(tensors: Sequence[Tensor]) -> Later[list[Tensor]]:
    """Copies in host memory. A tensor that is there already stands for itself."""
    copies = [each.detach().to("cpu", non_blocking=on_gpu(each)) for each in tensors]
    gpus = {each.device for each in tensors if on_gpu(each)}
    events = [torch.accelerator.current_stream(device).record_event() for device in gpus]

    def arrived() -> list[Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return arrived


def item_later(value: Tensor) -> Later[float]:
    if value.is_cuda and torch.cuda.is_current_stream_capturing():  # it has no value yet
        return value.item
    if on_gpu(value):
        copy = fetch([value])
        return lambda: copy()[0].item()
    known = value.item()
    return lambda: known


def items_later(scalars: Sequence[Tensor]) -> Later[list[float]]:
    if scalars and on_gpu(scalars[0]) and len({scalar.device for scalar in scalars}) == 1:
        copy = fetch([torch.stack(list(scalars))])
        return lambda: copy()[0].tolist()
    known = [scalar.item() for scalar in scalars]
    return lambda: known


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], wait: bool = True) -> None:
    """Host memory, on either side, is free for other use once this returns.

    It need not `wait` if the sources in host memory are pageable, since a GPU takes those at once.
    """
    kinds: dict[tuple[object, ...], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        pair = kinds.setdefault((target.device, source.device, source.dtype), ([], []))
        pair[0].append(target)
        pair[1].append(source)
    crossed = set()
    for into, out_of in kinds.values():
        crossing = on_gpu(into[0]) != on_gpu(out_of[0])
        torch._foreach_copy_(into, out_of, non_blocking=crossing)
        if crossing and wait:
            crossed.add(into[0].device if on_gpu(into[0]) else out_of[0].device)
    for device in crossed:
        torch.accelerator.current_stream(device).synchronize()


def moved(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Each tensor on its device: itself if it is already there."""
    results = [
        tensor if tensor.device == device else torch.empty_like(tensor, device=device)
        for tensor, device in zip(tensors, devices, strict=True)
    ]
    new = [number for number, tensor in enumerate(tensors) if results[number] is not tensor]
    copy_all([results[number] for number in new], [tensors[number] for number in new])
    return results


def dense_on_gpu(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and not tensors[0].is_cpu and all(map(_is_dense_on_gpu, tensors))


def _is_dense_on_gpu(tensor: Tensor) -> bool:
    return on_gpu(tensor) and not tensor.is_sparse


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Of tensors that are `dense_on_gpu`, in at least float32, on the device of the first."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    norms = [
        torch.stack(torch._foreach_norm(alike, 2, dtype=torch.promote_types(dtype, torch.float32)))
        for (_, dtype), alike in kinds.items()
    ]
    whole: Tensor = torch.linalg.vector_norm(torch.cat([n.to(tensors[0].device) for n in norms]))
    return whole


def differing(these: Sequence[Tensor], those: Sequence[Tensor]) -> list[bool]:
    """For each pair, `not torch.equal`."""
    return differing_later(these, those)()


def differing_later(these: Sequence[Tensor], those: Sequence[Tensor]) -> Later[list[bool]]:
    answers = [False] * len(these)
    kinds = defaultdict(list)  # small pairs of one kind are compared at once, and others singly
    for place, (this, that) in enumerate(zip(these, those, strict=True)):
        if on_gpu(this) and this.numel() and this.shape == that.shape:
            kinds[this.device, this.dtype, place if this.numel() > SMALL else None].append(place)
        else:
            answers[place] = not (_same_bytes(this, that) or torch.equal(this, that))
    if not kinds:
        return lambda: answers
    unequal = []
    for (_, _, large), alike in kinds.items():
        left, right = (flatten_dense_tensors([side[n] for n in alike]) for side in (these, those))
        unequal.append(left != right if large is None else (left != right).any()[None])
    starts = [np.cumsum([0] + [these[n].numel() for n in alike[:-1]]) for alike in kinds.values()]
    copies = fetch(unequal)

    def compare() -> list[bool]:
        for alike, flags, start in zip(kinds.values(), copies(), starts, strict=True):
            found = np.logical_or.reduceat(flags.numpy(), start).tolist()
            for place, answer in zip(alike, found, strict=True):
                answers[place] = answer
        return answers

    return compare


def _same_bytes(this: Tensor, that: Tensor) -> bool:
    """Of large tensors in host memory, for which it is several times as quick as `torch.equal`."""
    if this.numel() <= SMALL or (this.shape, this.dtype) != (that.shape, that.dtype):
        return False
    plain = all(type(e) is Tensor and e.is_cpu and e.is_contiguous() for e in (this, that))
    return plain and not _memcmp(this.data_ptr(), that.data_ptr(), this.nbytes)


class PageLocks:
    """Host memory that a GPU reads and writes directly, and so several times faster."""

    def __init__(self) -> None:
        self._locked: list[Tensor] = []

    def lock(self, memory: Tensor) -> None:
        """If the system refuses, copies still work. Only CUDA can lock memory that exists."""
        if not torch.cuda.is_initialized():
            return
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
            self._locked.append(memory)
        else:
            # CUDA keeps the error for whoever next checks a launch, which must not be the script.
            with suppress(RuntimeError):
                torch.ones(1, device="cuda")

    def release(self) -> None:
        while self._locked:
            torch.cuda.cudart().cudaHostUnregister(self._locked.pop().data_ptr())


@cache
def side_stream(device: torch.device) -> Any:
    """Only one, since torch deals its 32 out in turn, and a later one could be the script's own."""
    return torch.get_device_module(device).Stream(device) if is_gpu(device) else None


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """For paceline's own threads. The device stays set, since a new thread's is GPU 0, and to go
    back to that would make a context there."""
    if stream is None:
        yield
        return
    torch.accelerator.set_device_index(stream.device)
    with torch.get_device_module(stream.device).stream(stream):
        yield


def capacity(devices: Iterable[torch.device]) -> int:
    """Bytes of those GPUs, or of the machine if there are none, to the nearest GiB."""
    sizes = [torch.accelerator.get_memory_info(device)[1] for device in devices if is_gpu(device)]
    total = sum(sizes) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return round(total / 2**30) << 30
