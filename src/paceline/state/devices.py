"""Work on many tensors at once. A GPU makes its caller pay for each call, and more for each wait.

On the CPU each of these is the plain loop.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

from paceline.torch_internals import flatten_dense_tensors

_SMALL = 1 << 16  # elements, up to which a copy costs less than a wait


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Host memory, on either side, is free for other use once this returns."""
    kinds: dict[tuple[object, ...], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        pair = kinds.setdefault((target.device, source.device, source.dtype), ([], []))
        pair[0].append(target)
        pair[1].append(source)
    crossed = set()
    for into, out_of in kinds.values():
        crossing = into[0].is_cuda != out_of[0].is_cuda
        torch._foreach_copy_(into, out_of, non_blocking=crossing)
        if crossing:
            crossed.add(into[0].device if into[0].is_cuda else out_of[0].device)
    for device in crossed:
        torch.cuda.current_stream(device).synchronize()


def moved(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Each tensor on its device: itself if it is already there."""
    results = [
        tensor if tensor.device == device else torch.empty_like(tensor, device=device)
        for tensor, device in zip(tensors, devices, strict=True)
    ]
    new = [number for number, tensor in enumerate(tensors) if results[number] is not tensor]
    copy_all([results[number] for number in new], [tensors[number] for number in new])
    return results


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    if scalars and scalars[0].is_cuda and len({scalar.device for scalar in scalars}) == 1:
        values: list[float] = torch.stack(list(scalars)).tolist()
        return values
    return [scalar.item() for scalar in scalars]


def dense_on_gpu(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and all([t.is_cuda and not t.is_sparse for t in tensors])  # noqa: C419


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Of tensors that are `dense_on_gpu`, in no particular order, and in at least float32."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    values: list[float] = []
    for (_, dtype), alike in kinds.items():
        wide = torch.promote_types(dtype, torch.float32)
        values += torch.stack(torch._foreach_norm(alike, 2, dtype=wide)).tolist()
    return values


def differing(these: Sequence[Tensor], those: Sequence[Tensor]) -> list[bool]:
    """For each pair, `not torch.equal`."""
    answers = [False] * len(these)
    kinds = defaultdict(list)
    for number, (this, that) in enumerate(zip(these, those, strict=True)):
        if this.is_cuda and 0 < this.numel() <= _SMALL and this.shape == that.shape:
            kinds[this.device, this.dtype].append(number)
        else:
            answers[number] = not torch.equal(this, that)
    for alike in kinds.values():
        left, right = (flatten_dense_tensors([side[n] for n in alike]) for side in (these, those))
        starts = np.cumsum([0] + [these[number].numel() for number in alike[:-1]])
        unequal = np.logical_or.reduceat((left != right).cpu().numpy(), starts)
        for number, answer in zip(alike, unequal.tolist(), strict=True):
            answers[number] = answer
    return answers


class PageLocks:
    """Host memory that a GPU reads and writes directly, and so several times faster."""

    def __init__(self) -> None:
        self._locked: list[Tensor] = []

    def lock(self, memory: Tensor) -> None:
        """If the system refuses, copies still work."""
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
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since torch deals its 32 out in turn, and a later one could be the script's own."""
    return torch.cuda.Stream(device)


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """For paceline's own threads. The device stays set, since a new thread's is GPU 0, and to go
    back to that would make a context there."""
    if stream:
        torch.cuda.set_device(stream.device)
    with torch.cuda.stream(stream) if stream else nullcontext():
        yield


def capacity(devices: Iterable[torch.device]) -> int:
    """Bytes of those GPUs, or of the machine if there are none, to the nearest GiB."""
    sizes = [torch.cuda.get_device_properties(d).total_memory for d in devices if d.type == "cuda"]
    total = sum(sizes) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return round(total / 2**30) << 30


def headroom(devices: Iterable[torch.device]) -> float:
    """After backward: how many times its activations would fit on the GPUs. 0 if there is none."""
    factors = []
    for device in devices:
        if device.type == "cuda":
            held = torch.cuda.memory_allocated(device)
            activations = max(torch.cuda.max_memory_allocated(device) - held, 1)
            room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            factors.append(max(0.9 * room - held, 1) / activations)
    return min(factors, default=0.0)
