"""A record of the ATen operations of one turn of the loop's body, forward and backward.

It holds no activations. A tensor is recorded as a view of a numbered storage, so operations that
only make views need no record, and a write through any view is seen.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from paceline.parallel.values import tensors_in
from paceline.state.reserve import written_arguments
from paceline.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    current_modes,
    disable_current_modes,
    in_backward,
    next_node_number,
)
from paceline.worker.data.rows import parse
from paceline.worker.spmd.notes import script_line

_MOST_OPERATIONS = 200_000  # a body that also validates may have any number
_MOST_KEPT = 2**20  # elements of an integer tensor
_MOST_COPIED = 2**16  # elements of a tensor that goes to Python or NumPy, or comes from there
_COUNTED = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)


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


class TensorView(NamedTuple):
    storage: Storage
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def of(self, memory: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        return empty.set_(memory, self.offset, self.shape, self.stride)


@dataclass(frozen=True)
class NumberArgument:
    """An argument that is a Python number, which a replay reads from a tensor."""

    view: TensorView


class Exit(NamedTuple):
    """Values of the batch that have left torch. As an *entry*, values that have come into it."""

    values: Tensor  # in float64. Empty if they are too many
    place: int  # the operations before it
    view: TensorView
    line: str


class Slice(NamedTuple):
    """Views of some rows of a tensor that has them along its first dimension."""

    whole: TensorView
    in_a_loop: bool  # it seems, since one of them is a single row other than the first or last
    name: str
    line: str


class Call(NamedTuple):
    """Of the model."""

    arguments: tuple[Any, Any]  # by position and by name
    views: dict[int, TensorView]  # of their tensors, by identity
    outputs: list[TensorView | None]
    operations: range


@dataclass(eq=False)
class Operation:
    function: OpOverload
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[TensorView]
    results: list[TensorView | None]  # None for what is no new tensor
    changes: list[TensorView]  # in place
    node: int  # the number of the autograd node that was made last
    line: str
    backward: bool

    @cached_property
    def writes(self) -> list[TensorView]:
        return [view for view in self.results if view] + self.changes

    @property
    def tags(self) -> list[torch.Tag]:
        return getattr(self.function, "tags", [])

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.tags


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
        self.inputs: list[tuple[TensorView, Tensor]] = []
        self.items: list[
            tuple[float, TensorView]
        ] = []  # numbers that the script has read with `item`
        self.exits: list[Exit] = []
        self.entries: list[Exit] = []  # after the first exit, or made of the batch's other data
        self.slices: list[Slice] = []
        self.calls: list[Call] = []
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
            elif name in ("select", "slice", "split", "split_with_sizes", "unbind"):
                self._note_slice(name, args, result)
        return result

    def paused(self) -> Any:
        return disable_current_modes()

    def view(self, tensor: Tensor) -> TensorView:
        memory = tensor.untyped_storage()
        if (storage := self._storages.get(memory)) is None:
            storage = Storage(Level.FREE, _is_floating(tensor), memory)
            self._storages[memory] = storage
        offset = int(tensor.storage_offset())
        return TensorView(storage, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def find(self, tensor: Any) -> TensorView | None:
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

    def standing_numbers(self) -> list[UntypedStorage]:
        """The memory of single numbers that were there before, such as a scale in a buffer."""
        views = (view for each in self.operations for view in each.reads if not view.shape)
        found = {view.storage for view in views if view.storage.level == Level.FREE}
        return [each.external for each in found if each.external is not None]

    def has_rows(self, view: TensorView) -> bool:
        return any(size and size % self.rows == 0 for size in view.shape)

    def _add_input(self, tensor: Tensor) -> None:
        view = self.view(tensor)
        view.storage.level = Level.BATCH
        self.inputs.append((view, tensor.detach().clone()))

    @property
    def is_active(self) -> bool:
        """On this thread, and not paused."""
        return self.recording and self in current_modes()

    def note_exit(self, tensor: Tensor) -> None:
        """Before `tolist` or `numpy`. The script may then divide by the sum, which is a count."""
        noted = self._note_exit(tensor) and tensor.ndim
        if noted and tensor.dtype in _COUNTED:
            count = tensor.detach().sum()
            with self.paused():
                if tensor.numel() and tensor.min() >= 0:
                    self.items.append((count.item(), self.view(count)))

    def note_call(self, forward: Callable[[], Any], arguments: tuple[Any, Any]) -> Any:
        leaves = [node.value for node in parse(arguments).walk() if is_plain(node.value)]
        views, start = {id(each): self.view(each) for each in leaves}, len(self.operations)
        outputs = [*map(self.find, tensors_in(result := forward()))]
        self.calls.append(Call(arguments, views, outputs, range(start, len(self.operations))))
        return result

    def _note_exit(self, tensor: Tensor) -> bool:
        view = self.find(tensor)
        if not view or view.storage.level < Level.BATCH or in_backward():
            return False
        if view.shape or view.dtype != torch.bool:  # that only decides a branch
            self.exits.append(self._copied(tensor, view))
        return True

    def _copied(self, tensor: Tensor, view: TensorView) -> Exit:
        fits = tensor.numel() <= _MOST_COPIED and not tensor.is_complex()
        with self.paused():
            values = tensor.detach() if fits else torch.empty(0)
            values = values.to("cpu", torch.float64, copy=True)
        return Exit(values, len(self.operations), view, script_line(sys._getframe(2)))

    def _note_slice(self, name: str, args: Any, result: Any) -> None:
        view, dim = self.find(args[0]), [*args, 0, 0][2 if "split" in name else 1]
        if not (view and view.storage.level) or dim or view.shape[0] != self.rows or in_backward():
            return
        parts = result if isinstance(result, list | tuple) else [result]
        rows = [part.numel() * self.rows // max(1, args[0].numel()) for part in parts]
        if min(rows) < self.rows:
            ends = view.offset, view.offset + (self.rows - 1) * view.stride[0]
            offsets = [part.storage_offset() for part, n in zip(parts, rows, strict=True) if n == 1]
            in_a_loop = any(offset not in ends for offset in offsets)
            self.slices.append(Slice(view, in_a_loop, name, script_line(sys._getframe(2))))

    def _lift(self, tensor: Tensor) -> None:
        if not is_plain(tensor):
            return
        view = self.view(tensor)
        by_row = view.shape[:1] == (self.rows,) and not view.storage.level
        is_input = by_row and (self._from_python or bool(self.exits and view.storage.floating))
        if is_input:
            self._add_input(tensor)
        if (self.exits or (is_input and view.storage.floating)) and not in_backward():
            self.entries += [e for e in [self._copied(tensor, view)] if e.values.numel()]
        if self.has_rows(view):
            view.storage.level = max(view.storage.level, Level.SIZED)

    def _record(
        self, func: OpOverload, name: str, changed: list[Any], args: Any, kwargs: Any, result: Any
    ) -> None:
        reads: list[TensorView] = []
        shapes_only = name.endswith("_like") or name.startswith("new_")
        noted = self._noted(args, reads)
        options = {key: self._noted(value, reads) for key, value in kwargs.items()}
        if name == "_local_scalar_dense":
            self.items += [(result, view) for view in reads]
            self._note_exit(args[0])
            return
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        results = [self._fresh(each) for each in outputs]
        changes: list[TensorView] = []
        for place, key in changed:
            self._noted(args[place] if place < len(args) else kwargs.get(key), changes)
        node, line = next_node_number() - 1, script_line(sys._getframe(2))
        operation = Operation(
            func, name, noted, options, reads, results, changes, node, line, in_backward()
        )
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

    def _noted(self, value: Any, views: list[TensorView]) -> Any:
        if isinstance(value, list | tuple):
            return [self._noted(each, views) for each in value]
        if is_plain(value):
            views.append(self.view(value))
            return views[-1]
        return None if isinstance(value, torch.Generator) else value

    def _fresh(self, tensor: Any) -> TensorView | None:
        if not is_plain(tensor) or (memory := tensor.untyped_storage()) in self._storages:
            return None
        self._storages[memory] = storage = Storage(Level.FREE, _is_floating(tensor))
        if tensor.numel() <= (1 if storage.floating else _MOST_KEPT):
            storage.kept = memory
        return self.view(tensor)


@contextmanager
def recording(tape: Tape, model: nn.Module | None = None) -> Iterator[None]:
    """A compiled model runs eagerly meanwhile, or its operations could not be seen.

    The calls of `model` are noted. A hook would end up in the script's copies of it.
    """

    def leaving(original: Any) -> Any:
        def leave(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tape.is_active:
                tape.note_exit(tensor)
            return original(tensor, *args, **kwargs)

        return leave

    def calling(original: Any) -> Any:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is model and tape.is_active:
                return tape.note_call(lambda: original(module, *args, **kwargs), (args, kwargs))
            return original(module, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("tolist", "numpy"):  # which make no operation
            stack.enter_context(_wrapped(Tensor, name, leaving))
        if model is not None:
            stack.enter_context(_wrapped(nn.Module, "_call_impl", calling))
        with torch.compiler.set_stance("force_eager"), tape:
            yield


@contextmanager
def _wrapped(owner: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)


def is_plain(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta)


def _is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@cache
def _traits(function: OpOverload) -> tuple[str, bool, list[tuple[int, str]]]:
    """Its name, whether it only makes a view, and the arguments that it changes."""
    is_view = function.is_view or torch.Tag.inplace_view in function.tags
    return function.overloadpacket.__name__, is_view, written_arguments(function)
