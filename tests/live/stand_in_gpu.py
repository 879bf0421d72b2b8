"""A stand-in for a GPU, which records each time that the host would wait for it.

Its tensors have the device `gpu:0` and lie in host memory, and CPU kernels do the arithmetic at
once. It keeps the accounts of a device that is infinitely slow: work counts as unfinished until the
host has waited for it. A copy to the host that does not block leaves its target filled with ones
until then, so code that reads too early gets a wrong result. Streams are not told apart.

`install` cannot be undone, so call it only in a process that has been started for the test.
"""

import ctypes
import sys
import threading
from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils import _pytree, backend_registration

import paceline
from paceline.state import devices

aten = torch.ops.aten
_PACKAGE = str(Path(paceline.__file__).parent)
_TORCH = str(Path(torch.__file__).parent)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_SHAPES_FROM_VALUES = ["nonzero", "masked_select", "_unique2", "equal", "_local_scalar_dense"]

_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Wait(NamedTuple):
    place: str  # the innermost function that is not torch's
    ours: bool  # whether that is paceline's
    drains: bool  # the device has nothing left to do when the wait ends
    in_backward: bool


waits: list[Wait] = []
keeps_up = False  # a test may set it, so that work has finished whenever the host asks
_lock = threading.RLock()
_queued = _finished = 0  # kernels
_scripts = 0  # the last kernel that is not of a sum, whose thread has a timing of its own
_copies = deque()  # to the host, that have not finished: the kernel's number, target and value


def _finish(kernel):
    global _finished
    with _lock:
        _finished = max(_finished, kernel)
        while _copies and _copies[0][0] <= _finished:
            _, target, value = _copies.popleft()
            target.data.copy_(value)


def _wait(kernel=None):
    """For that kernel. Without one it is a blocking call, which waits for all."""
    with _lock:
        if kernel is not None and kernel <= _finished:
            return
        _finish(_queued if kernel is None else kernel)
        frame = sys._getframe()
        while frame.f_back and _is_plumbing(frame.f_code.co_filename):
            frame = frame.f_back
        code, in_backward = frame.f_code, torch._C._current_graph_task_id() >= 0
        ours = code.co_filename.startswith(_PACKAGE)
        waits.append(Wait(code.co_qualname, ours, _finished >= _scripts, in_backward))


def _is_plumbing(file):
    return file.startswith((_TORCH, __file__)) or file.endswith("state/devices.py")


def _queue():
    global _queued, _scripts
    with _lock:
        _queued += 1
        if threading.current_thread().name != "paceline-comm":
            _scripts = _queued
        return _queued


class _Event:
    def __init__(self):
        self._kernel = _queued

    def query(self):
        if keeps_up:
            _finish(self._kernel)
        return self._kernel <= _finished

    def synchronize(self):
        _wait(self._kernel)


class _Stream:
    record_event = _Event

    def __init__(self, device=None):
        self.device = torch.device("gpu", 0)

    def synchronize(self):
        _wait(_queued)

    def wait_stream(self, stream):
        pass


def _relabelled(tensor, device_type):
    """The same memory on another device. DLPack names that just after the address."""
    capsule = torch.to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_address_of(capsule, b"dltensor") + 8)
    device[:] = device_type, 0
    return torch.from_dlpack(capsule)


def on_host(tensor):
    """A view of its memory, for which nobody waits."""
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():  # a kernel may resize it
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _relabelled(tensor, _DLPACK_CPU)


def _on_device(tensor):
    return _relabelled(tensor, _DLPACK_OTHER)


def _run(operation, *args, **kwargs):
    leaves, shape = _pytree.tree_flatten((args, kwargs))
    name = operation.overloadpacket.__name__
    views = [on_host(each) if isinstance(each, torch.Tensor) else each for each in leaves]
    views = [torch.device("cpu") if isinstance(each, torch.device) else each for each in views]
    given = {id(view): each for view, each in zip(views, leaves, strict=True)}
    args, kwargs = _pytree.tree_unflatten(views, shape)
    results = operation(*args, **kwargs)
    if not name.startswith("empty"):
        _queue()
    masks = name == "index" and any(getattr(each, "dtype", 0) == torch.bool for each in leaves)
    if masks or name in _SHAPES_FROM_VALUES:
        _wait()

    def back(result):
        if (own := given.get(id(result))) is None:
            return _on_device(result)
        if own.shape != result.shape:  # an `out=` that the kernel has resized
            own.data = _on_device(result)
        return own

    return _pytree.tree_map_only(torch.Tensor, back, results)


def _copy(source, target, non_blocking=False):
    kernel, view = _queue(), on_host(target)
    if target.is_cpu and non_blocking:
        with _lock:
            _copies.append((kernel, target, on_host(source).clone()))
            view.data.fill_(1)
        return target
    if source.is_cpu != target.is_cpu and not non_blocking:
        _wait()
    view.copy_(on_host(source))
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, **options):
    """Torch's own would ask for page-locked memory."""
    target = torch.empty_like(source, dtype=dtype, device=device)
    return _copy(source, target, non_blocking)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        tensor.data = _on_device(torch.empty(size, dtype=tensor.dtype))
    return tensor


class _Module(backend_registration._DummyBackendModule):
    Stream, stream = _Stream, nullcontext

    def get_device_properties(self, device=None):
        return SimpleNamespace(uuid="stand-in")

    def get_per_process_memory_fraction(self, device=None):
        return 1.0

    def get_rng_state(self, device=None):
        return torch.zeros(16, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def manual_seed(self, seed):
        pass

    def get_device_name(self, device=None):
        return "stand-in"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def install():
    """Returns the device."""
    global _libraries
    backend_registration._setup_privateuseone_for_python_backend("gpu", _Module())
    _libraries = everything, some = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
    everything.fallback(_run, "PrivateUse1")
    for name in _VIEWS:
        view = getattr(aten, name).default
        some.impl(view, lambda *args, view=view: view.redispatch(_CPU, *args), "PrivateUse1")
    for empty in (aten.empty.memory_format, aten.empty_strided.default):
        some.impl(empty, partial(_run, empty), "PrivateUse1")  # a suspended mode needs them by name
    some.impl("_copy_from", _copy, "PrivateUse1")
    some.impl("_to_copy", _to_copy, "PrivateUse1")
    some.impl("resize_", _resize, "PrivateUse1")
    torch.Tensor.record_stream = lambda tensor, stream: None
    accelerator = torch.accelerator
    accelerator.current_stream, accelerator.synchronize = _Stream, lambda device=None: _wait()
    accelerator.get_memory_info = lambda device: (1 << 33, 1 << 34)
    for name in ("memory_allocated", "max_memory_allocated", "memory_reserved"):
        setattr(accelerator, name, lambda device: 1 << 20)
    accelerator.empty_cache = lambda: None
    devices.GPUS.add("gpu")
    return torch.device("gpu", 0)
