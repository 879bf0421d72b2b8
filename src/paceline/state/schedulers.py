"""Finds the schedulers that `join` was not given, and adopts those that the loop's body steps.

A worker of a relaxed strategy runs the body for only some of the batches. So paceline steps an
*adopted* scheduler for every batch of the run, in every process, as it does a `batch_scheduler=`.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.state import tree
from paceline.state.optimizers import Optimizers, portable


def loose(optimizers: Optimizers, kept: Iterable[object]) -> dict[str, list[LRScheduler]]:
    """An optimizer has no list of its schedulers. Left behind, one would start over unnoticed."""
    seen = {id(each): each for each in _among(gc.get_objects())}
    if any(id(member) not in seen for member in optimizers.members):
        seen |= {id(each): each for each in (reference() for reference in _frozen())}
    found = [
        each
        for each in seen.values()
        if isinstance(each, LRScheduler) and _place_of(each, optimizers) is not None
    ]
    inner = [part for each in found for part in getattr(each, "_schedulers", ())]
    known = set(map(id, [*optimizers.schedulers, *kept, *inner]))
    named: dict[str, list[LRScheduler]] = {}
    for each in found:
        if id(each) not in known:
            name = f"{type(each).__name__} of optimizer {_place_of(each, optimizers)}"
            named.setdefault(name, []).append(each)
    return named


@contextmanager
def held_still(optimizers: Optimizers) -> Iterator[None]:
    """The script's schedulers ignore `step`. It is replaced in their classes, since their own
    attributes are their `state_dict()`."""
    with ExitStack() as patches:
        for alike in loose(optimizers, ()).values():
            patches.enter_context(mock.patch.object(type(alike[0]), "step", lambda *_, **__: None))
        yield


def adopted_states(optimizers: Optimizers) -> dict[str, Any]:
    return {name: portable([each.state_dict()])[0] for name, each in optimizers.adopted.items()}


def adopt(optimizers: Optimizers, states: Mapping[str, Any]) -> None:
    """Adopt this process's schedulers of these names, and give them these states."""
    found = loose(optimizers, ()) if states else {}
    optimizers.adopted = {name: found[name][0] for name in states if len(found.get(name, ())) == 1}
    optimizers.unfound = sorted(states.keys() - optimizers.adopted.keys())
    for name, scheduler in optimizers.adopted.items():
        scheduler.load_state_dict(scheduler.state_dict() | states[name])


def announce(optimizers: Optimizers) -> list[bytes]:
    """What another process needs to adopt the schedulers that this worker has just adopted."""
    return tree.encode([adopted_states(optimizers), optimizers.steps])


def follow(optimizers: Optimizers, announcement: list[bytes] | None) -> None:
    """Adopt the announced schedulers, and step them for the batches since the announcement."""
    if announcement and not (optimizers.adopted or optimizers.unfound):
        states, steps = tree.decode(announcement)
        adopt(optimizers, states)
        optimizers.advance(optimizers.adopted.values(), optimizers.steps - steps)


def _place_of(scheduler: object, optimizers: Optimizers) -> int | None:
    """That of its optimizer, which it may know only through a wrapper such as Accelerate's."""
    optimizer = scheduler
    while optimizer := getattr(optimizer, "optimizer", None):
        if optimizer in optimizers.members:
            return optimizers.members.index(optimizer)
    return None


def _among(objects: list[Any]) -> list[object]:
    """The schedulers and optimizers. `isinstance` would wake lazy proxies."""
    return [each for each in objects if issubclass(type(each), (LRScheduler, Optimizer))]


@cache
def _frozen() -> list[weakref.ref[object]]:
    """`gc.freeze` hides objects from `get_objects`, and `launch` freezes all its caller's."""
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return [weakref.ref(each) for each in _among(objects)]
