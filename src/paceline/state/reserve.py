"""Undoes what a script does to frozen parameters, with a copy of only those that it writes to."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

from paceline.errors import UsageError
from paceline.state.absent import lender_of
from paceline.state.frozen import LARGE, Frozen, is_dense, without
from paceline.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    current_modes,
    in_backward,
    pop_mode,
    push_mode,
)


class Reserve:
    """Keeps these parameters as they were at `frozen`'s latest digests, until `close`."""

    def __init__(self, frozen: Frozen, names: Iterable[str]) -> None:
        self._frozen = frozen
        self._digests = {name: frozen.latest[name] for name in names}
        lenders = {name: lender_of(frozen.parameters[name]) for name in self._digests}
        # Those of a model that is whole nowhere are still in their files.
        self._undo = {name: lender.undoing(name) for name, lender in lenders.items() if lender}
        tensors = {name: frozen.parameters[name].data for name in without(lenders, self._undo)}
        self._kept = {name: tensor for name, tensor in tensors.items() if is_dense(tensor)}
        self.close: Callable[[], object] = lambda: None
        # A backward pass would forget the mode.
        if in_backward() or sum(tensor.nbytes for tensor in self._kept.values()) < LARGE:
            self._kept = {name: _copy(tensor) for name, tensor in self._kept.items()}
        else:
            mode = _CopyOnWrite(self._kept)
            _restack(lambda modes: [mode, *modes])
            self.close = weakref.finalize(self, mode.end)

    def restore(self) -> None:
        if not (changed := self._changed()):
            return
        for name in self._undo.keys() & changed:
            self._undo[name]()
        for name in self._kept.keys() & changed:
            self._frozen.parameters[name].data.copy_(self._kept[name])
        if changed := self._changed():
            raise UsageError(
                f"the script has changed the frozen {changed[0]} in code that had to be undone, "
                "as code that runs again after a resume is. It did so through NumPy or in compiled "
                "code, so no copy had been made. Change it with torch's in-place operations."
            )

    def _changed(self) -> list[str]:
        present = self._frozen.digests() if self._digests else {}
        return [name for name, digest in self._digests.items() if present[name] != digest]


class _CopyOnWrite(TorchDispatchMode):
    """Replaces each of the tensors by a copy, just before an operation writes to its memory."""

    supports_higher_order_operators = True

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._names: dict[int, list[str]] = {}  # by storage
        for name, tensor in tensors.items():
            self._names.setdefault(tensor.untyped_storage()._cdata, []).append(name)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or nothing would be compiled meanwhile, which `fullgraph=True` takes for an error."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(func, args, kwargs):
            if is_dense(tensor.data):
                for name in self._names.pop(tensor.untyped_storage()._cdata, ()):
                    self._tensors[name] = _copy(self._tensors[name])
        return func(*args, **kwargs)

    def end(self) -> None:
        self._names, self._tensors = {}, {}
        _restack(lambda modes: [mode for mode in modes if mode is not self])


@cache
def written_arguments(function: OpOverload) -> list[tuple[int, str]]:
    """The positions and names of those that it changes in place."""
    return [(n, each.name) for n, each in enumerate(function._schema.arguments) if each.is_write]


def written_tensors(function: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for place, key in written_arguments(function) if isinstance(function, OpOverload) else ():
        value = args[place] if place < len(args) else kwargs.get(key)
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, Tensor):
                yield each


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _restack(change: Callable[[list[Any]], list[Any]]) -> None:
    """The script's own modes may begin and end meanwhile, so this one lies at the bottom."""
    modes = [pop_mode() for _ in current_modes()]
    for mode in change(modes[::-1]):
        push_mode(mode)


def _leave_modes() -> None:
    """A loader's processes may outlast the reserve."""
    _restack(lambda modes: [mode for mode in modes if not isinstance(mode, _CopyOnWrite)])


os.register_at_fork(after_in_child=_leave_modes)
