"""A record of the ATen operations of one turn of the loop's body, forward and backward.

It holds no activations. A tensor is recorded as a view of a numbered storage, so operations that
only make views need no record, and a write through any view is seen.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from paceline.worker.spmd.notes import script_line

_MOST_OPERATIONS = 200_000  # a body that also validates may have any number
_MOST_KEPT = 2**20  # elements of an integer tensor


class Level(IntEnum):
    """What a value follows from."""

    FREE = 0  # weights and constants alone, as a weight penalty does
    SIZED = 1  # also noise or a constant that may have been made for each row
    BATCH = 2  # the batch's tensors


@dataclass(eq=False)
class Storage:
    level: Level
    floating: bool
    external: UntypedStorage | None = None  # if it was there before, and not made on the tape
    kept: UntypedStorage | None = None  # of one number or some integers, which a replay may need
    writers: list["Operation"] = field(default_factory=list)


class View(NamedTuple):
    storage: Storage
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def of(self, memory: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        return empty.set_(memory, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Operation:
    function: OpOverload
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[View]
    results: list[View | None]  # None for what is no new tensor
    changes: list[View]  # in place
    node: int  # the number of the autograd node that was made last
    line: str

    @property
    def writes(self) -> list[View]:
        return [view for view in self.results if view] + self.changes


class Tape(TorchDispatchMode):
    """Args:
    batch: its tensors, which are copied since the body may change them.
    from_python: whether the body may make further tensors of the batch, as a tokenizer does.
    """

    supports_higher_order_operators = True

    def __init__(self, batch: list[Tensor], rows: int, from_python: bool) -> None:
        super().__init__()
        self.rows = rows
        self.operations: list[Operation] = []
        self.inputs: list[tuple[View, Tensor]] = []
        self.items: list[tuple[float, View]] = []  # numbers that the script has read with `item`
        self.parameters: dict[Storage, Tensor] = {}
        self.recording = True
        self.gathered = False  # the body has also had other workers' rows
        self._from_python = from_python
        self._storages: weakref.WeakKeyDictionary[UntypedStorage, Storage]
        self._storages = weakref.WeakKeyDictionary()
        for tensor in filter(is_plain, batch):
            self._add_input(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.recording and isinstance(func, OpOverload):
            name, is_view, changed = _traits(func)
            for argument in args:
                if type(argument) is torch.nn.Parameter and is_plain(argument):
                    self.parameters[self.view(argument).storage] = argument
            if name == "lift_fresh":
                self._lift(result)
            elif not is_view:
                self._record(func, name, changed, args, kwargs or {}, result)
        return result

    def paused(self) -> Any:
        return _disable_current_modes()

    def view(self, tensor: Tensor) -> View:
        memory = tensor.untyped_storage()
        if (storage := self._storages.get(memory)) is None:
            storage = Storage(Level.FREE, _is_floating(tensor), memory)
            self._storages[memory] = storage
        offset = int(tensor.storage_offset())
        return View(storage, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def find(self, tensor: Any) -> View | None:
        """Only if the tape has seen it."""
        seen = is_plain(tensor) and tensor.untyped_storage() in self._storages
        return self.view(tensor) if seen else None

    def forget(self, tensor: Tensor) -> None:
        """From now on it is a constant, as a gradient is once the workers have shared it."""
        if is_plain(tensor):
            self._storages.pop(tensor.untyped_storage(), None)

    def of_node(self, node: Any) -> list[Operation]:
        """From the one that made this autograd node up to the one that made the next."""
        number = node._sequence_nr()
        return [each for each in self.operations if each.node == number]

    def has_rows(self, view: View) -> bool:
        return any(size and size % self.rows == 0 for size in view.shape)

    def _add_input(self, tensor: Tensor) -> None:
        view = self.view(tensor)
        view.storage.level = Level.BATCH
        self.inputs.append((view, tensor.detach().clone()))

    def _lift(self, tensor: Tensor) -> None:
        if not is_plain(tensor) or not self.has_rows(view := self.view(tensor)):
            return
        if self._from_python and len(tensor) == self.rows and not view.storage.level:
            self._add_input(tensor)
        view.storage.level = max(view.storage.level, Level.SIZED)

    def _record(
        self, func: OpOverload, name: str, changed: list[Any], args: Any, kwargs: Any, result: Any
    ) -> None:
        reads: list[View] = []
        shapes_only = name.endswith("_like") or name.startswith("new_")
        noted = self._noted(args, reads)
        options = {key: self._noted(value, reads) for key, value in kwargs.items()}
        if name == "_local_scalar_dense":
            self.items += [(result, view) for view in reads]
            return
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        results = [self._fresh(each) for each in outputs]
        changes: list[View] = []
        for place, key in changed:
            self._noted(args[place] if place < len(args) else kwargs.get(key), changes)
        node, line = torch.autograd._get_sequence_nr() - 1, script_line(sys._getframe(2))
        operation = Operation(func, name, noted, options, reads, results, changes, node, line)
        level = max([view.storage.level for view in reads], default=Level.FREE)
        if shapes_only:
            level = min(level, Level.SIZED)
        if not reads and any(view and self.has_rows(view) for view in results):
            level = Level.SIZED
        for view in operation.writes:
            view.storage.level = max(view.storage.level, level)
            view.storage.writers.append(operation)
        self.operations.append(operation)
        self.recording = len(self.operations) < _MOST_OPERATIONS

    def _noted(self, value: Any, views: list[View]) -> Any:
        if isinstance(value, list | tuple):
            return [self._noted(each, views) for each in value]
        if is_plain(value):
            views.append(self.view(value))
            return views[-1]
        return None if isinstance(value, torch.Generator) else value

    def _fresh(self, tensor: Any) -> View | None:
        if not is_plain(tensor) or (memory := tensor.untyped_storage()) in self._storages:
            return None
        self._storages[memory] = storage = Storage(Level.FREE, _is_floating(tensor))
        if tensor.numel() <= (1 if storage.floating else _MOST_KEPT):
            storage.kept = memory
        return self.view(tensor)


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """A compiled model runs eagerly meanwhile, or its operations could not be seen."""
    with torch.compiler.set_stance("force_eager"), tape:
        yield


def is_plain(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta)


def _is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@cache
def _traits(function: OpOverload) -> tuple[str, bool, list[tuple[int, str]]]:
    """Its name, whether it only makes a view, and the arguments that it changes."""
    arguments = enumerate(function._schema.arguments)
    changed = [(n, each.name) for n, each in arguments if each.is_write]
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    return function.overloadpacket.__name__, is_view, changed
