"""The state of a script's schedulers, those included that it has not told paceline of."""

import gc
import weakref
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.errors import UsageError
from paceline.state import tree
from paceline.state.optimizers import Optimizers, portable


def batch_states(optimizers: Optimizers) -> dict[str, Any]:
    """The states are left out unless all are whole, and then the steps are taken again."""
    schedulers = optimizers.schedulers
    states = [each.state_dict() for each in schedulers if hasattr(each, "load_state_dict")]
    whole = len(states) == len(schedulers) and tree.encodable(states)
    return {
        "states": states if whole else None,
        "steps": optimizers.steps,
    }


def load_batch_states(optimizers: Optimizers, saved: Mapping[str, Any]) -> None:
    if saved["states"] is None:
        optimizers.schedule(saved["steps"])
        return
    for scheduler, state in zip(optimizers.schedulers, saved["states"], strict=True):
        scheduler.load_state_dict(dict(state))
    optimizers.steps = saved["steps"]


def loose_states(optimizers: Optimizers, kept: Iterable[object]) -> dict[str, Any]:
    return states_of(loose(optimizers, kept))


def states_of(named: Mapping[str, list[LRScheduler]]) -> dict[str, Any]:
    """By a name that checkpoints store. None stands for several of one name."""
    return {
        name: portable([alike[0].state_dict()])[0] if len(alike) == 1 else None
        for name, alike in named.items()
    }


def load_loose_states(
    optimizers: Optimizers, kept: Iterable[object], saved: Mapping[str, Any]
) -> None:
    for name, alike in loose(optimizers, kept).items() if saved else ():
        for scheduler in alike if saved.get(name) else ():
            scheduler.load_state_dict(scheduler.state_dict() | saved[name])


def require_takers(
    optimizers: Optimizers, kept: Iterable[object], saved: Mapping[str, Any]
) -> None:
    if saved and (absent := saved.keys() - loose(optimizers, kept).keys()):
        raise UsageError(
            f"the run has a {min(absent)}, which the script has not made, perhaps because it does "
            "so in an epoch that is now skipped. Make it whenever it is due and is not there yet."
        )


def loose(optimizers: Optimizers, kept: Iterable[object]) -> dict[str, list[LRScheduler]]:
    """An optimizer has no list of its schedulers. Left behind, one would start over unnoticed."""
    seen = {id(each): each for each in _among(gc.get_objects())}
    if any(id(member) not in seen for member in optimizers.members):
        seen |= {id(each): each for each in (reference() for reference in _frozen())}
    found = [
        each
        for each in seen.values()
        if isinstance(each, LRScheduler) and getattr(each, "optimizer", None) in optimizers.members
    ]
    inner = [part for each in found for part in getattr(each, "_schedulers", ())]
    known = set(map(id, [*optimizers.schedulers, *kept, *inner]))
    named: dict[str, list[LRScheduler]] = {}
    for each in found:
        if id(each) not in known:
            name = f"{type(each).__name__} of optimizer {optimizers.members.index(each.optimizer)}"
            named.setdefault(name, []).append(each)
    return named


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
