"""A cheap way to notice that a script has edited the weights."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.state.layout import flattened

_SAMPLES = 16  # of each tensor


class Fingerprint:
    """Reads a few elements of each tensor, so an edit that spares most of one may go unseen.

    Version counters would not do: `.data` bypasses them, and swapping weights out and back in, as
    for validating an average, moves them. The tensors must be alive whenever it is taken.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrays = []
        self._on_devices: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in tensors:
            stride = tensor.numel() // _SAMPLES | 1
            if not tensor.numel():
                continue
            if tensor.is_cpu:  # NumPy is several times quicker at so small a task
                # By address, since a view would pass for one of the script's: see `Replica.house`.
                memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
                elements = np.frombuffer(memoryview(memory), f"u{min(8, tensor.element_size())}")
                self._arrays.append(elements[::stride])
            else:
                kind = tensor.device, tensor.dtype
                self._on_devices.setdefault(kind, []).append(flattened(tensor)[::stride])

    def take(self) -> list[object]:
        """Only to be compared with another."""
        samples: list[object] = [array.tobytes() for array in self._arrays]
        for tensors in self._on_devices.values():
            samples.append(_OnDevice(torch.cat(tensors)))
        return samples


class _OnDevice:
    """Samples that make nobody wait for the device until they are compared."""

    def __init__(self, samples: Tensor) -> None:
        self._bytes = samples.view(torch.uint8)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OnDevice) and torch.equal(self._bytes, other._bytes)
