"""Finds the script's variables that have a value from earlier batches or epochs.

A loop's own are in its bytecode. What other code assigns, such as `self.step` in a method or a
`global` in a helper, is found by watching the values.
"""

import argparse
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from paceline.worker.variables import stack
from paceline.worker.variables.bytecode import CodeLoop, Flow, assigned_outside, flow_of
from paceline.worker.variables.logging_only import affects_training

UNBOUND = object()

Kind = Literal["state", "result", "watched", "kept"]
"""state: its value may outlast another turn of the loop, like a counter or the best weights so far.
result: every turn assigns it first, and code after the loop reads it. Only a number is carried.
watched: an attribute, an entry of a dict, or a variable that another function assigns.
kept: an entry of a dict in `keep=`. It is restored with that, but it may be state by row.
"""

_OWN_WORDS = frozenset({"is_main", "rank", "every"})  # what follows from these is one worker's own
_OWN_NAMES = ("main", "master", "rank")
_MOST_ENTRIES = 200  # of a dict or an object that may hold a counter


@dataclass(frozen=True, eq=False)
class Variable:
    key: str  # its function and its name, such as "train:self.step". Checkpoints store it
    name: str  # in its holder
    holder: dict[str, Any] | CodeType  # for a local variable, the code of its function
    kind: Kind
    flow: Flow | None = None
    loop: CodeLoop | None = None
    by_batch: bool = False  # that loop is the one over batches

    def __str__(self) -> str:
        return f"`{self.key.partition(':')[2]}`"

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, UNBOUND)
        frame, transient = stack.frame_of(self.holder), self.loop.assigned if self.loop else ()
        return stack.read(frame, self.name, UNBOUND, transient) if frame else UNBOUND

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif frame := stack.frame_of(self.holder):
            stack.write(frame, self.name, value)

    @property
    def feeds_next_batch(self) -> bool:
        return bool(self.by_batch and self.loop and self.name in self.loop.carried)

    @property
    def matters(self) -> bool:
        """Whether training may depend on it."""
        loop = self.loop if self.feeds_next_batch else None
        return not self.flow or affects_training(self.flow, self.name, loop)


def is_number(value: object) -> bool:
    scalar = isinstance(value, Tensor) and not value.ndim and not isinstance(value, nn.Parameter)
    return scalar or isinstance(value, int | float | np.number | np.bool_)


def find(kept: Mapping[str, object], in_batches: bool) -> list[Variable]:
    """Those of the loops in which the script now stands, and of the objects that it names there.

    Args:
        kept: `keep=`, whose objects are restored in another way.
        in_batches: the script is asking for a batch, and not for an epoch.
    """
    found: dict[str, Variable] = {}
    seen = set(map(id, kept.values()))
    innermost = True  # no loop has come yet, but for those of generators that pass the items on
    for frame in stack.script_frames():
        flow = flow_of(frame.f_code)
        loops = flow.loops_around(flow.at(frame.f_lasti))
        for loop in loops:
            inner = innermost and loop is loops[0]
            for variable in _of_loop(frame, flow, loop, inner, inner and in_batches):
                found.setdefault(variable.key, variable)
        renewed = loops[0].assigned if loops and innermost else frozenset()
        for variable in _watched(frame, renewed, seen):
            found.setdefault(variable.key, variable)
        innermost &= not loops or stack.is_generator(frame.f_code)
    for name, each in kept.items() if in_batches else ():
        for entry in _inside(f"keep:keep[{name!r}]", each, set(), depth=type(each) is dict):
            found[entry.key] = replace(entry, kind="kept")
    return list(found.values())


def named(frame: FrameType, name: str, kind: Kind = "watched", **more: Any) -> Variable:
    code = frame.f_code
    if stack.is_local(code, name):
        return Variable(f"{code.co_name}:{name}", name, code, kind, **more)
    module = frame.f_globals.get("__name__")
    return Variable(f"{module}:{name}", name, stack.namespace_of(frame), kind, **more)


def _of_loop(
    frame: FrameType, flow: Flow, loop: CodeLoop, inner: bool, by_batch: bool
) -> Iterator[Variable]:
    """An `inner` loop is between two turns, and may have had its last."""
    own = {name for each in flow.statements if each.words & _OWN_WORDS for name in each.writes}
    for name in sorted(loop.lasting | (loop.results if inner else frozenset())):
        if name in loop.carried or name not in own:
            kind: Kind = "state" if name in loop.lasting else "result"
            yield named(frame, name, kind, flow=flow, loop=loop, by_batch=by_batch)


def _watched(frame: FrameType, renewed: Collection[str], seen: set[int]) -> Iterator[Variable]:
    """The objects in the `renewed` variables last only for one turn."""
    code = frame.f_code
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    shared = {name for each in inner for name in assigned_outside(each) if name in code.co_cellvars}
    if id(frame.f_globals) not in seen:
        seen.add(id(frame.f_globals))
        for function in _functions(frame.f_globals):
            shared |= assigned_outside(function.__code__) - set(function.__code__.co_freevars)
    yield from (named(frame, name) for name in sorted(shared) if not _is_own(name))
    flow = flow_of(code)
    for name in sorted(set().union(*(each.reads for each in flow.statements)).difference(renewed)):
        variable = named(frame, name)
        local = isinstance(variable.holder, CodeType)
        value = stack.read(frame, name, None, code.co_varnames) if local else variable.get()
        yield from _inside(variable.key, value, seen, depth=2)


def _inside(key: str, value: object, seen: set[int], depth: int) -> Iterator[Variable]:
    kind = type(value)  # `isinstance` would wake lazy proxies
    if id(value) in seen or not depth or not (kind is dict or is_record(kind)):
        return
    seen.add(id(value))
    holders = {key: value if kind is dict else getattr(value, "__dict__", {})}
    if issubclass(kind, nn.Module):
        assert isinstance(value, nn.Module)
        parts = [(name, part) for name, part in value.named_modules() if id(part) not in seen]
        holders |= {f"{key}.{n}": vars(part) for n, part in parts if stack.is_scripts(type(part))}
        seen.update(id(part) for _, part in parts)
    for path, holder in holders.items():
        if not isinstance(holder, dict) or len(holder) > _MOST_ENTRIES:
            continue
        for name, entry in list(holder.items()):
            if not isinstance(name, str) or name in _OF_EVERY_MODULE or _is_own(name):
                continue
            entry_key = f"{path}[{name!r}]" if kind is dict else f"{path}.{name}"
            if entry is None or issubclass(type(entry), int | float | np.generic | Tensor | tuple):
                yield Variable(entry_key, name, holder, "watched")
            else:
                yield from _inside(entry_key, entry, seen, depth - 1)


def is_record(kind: type) -> bool:
    """Data is left alone, since a resumed run reads it again up to its position."""
    if issubclass(kind, nn.Module | argparse.Namespace | SimpleNamespace):
        return True
    return stack.is_scripts(kind) and not issubclass(kind, Iterable | Dataset | type)


def _is_own(name: str) -> bool:
    return not set(name.lower().split("_")).isdisjoint(_OWN_NAMES)


def _functions(variables: Mapping[str, Any]) -> Iterator[FunctionType]:
    """Those that a module defines, with its classes' methods."""
    for value in list(variables.values()):
        is_class = issubclass(type(value), type) and value.__module__ == variables.get("__name__")
        for each in vars(value).values() if is_class else [value]:
            while type(each) is FunctionType and each.__globals__ is not variables:
                each = getattr(each, "__wrapped__", None)
            if type(each) is FunctionType:
                yield each


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
