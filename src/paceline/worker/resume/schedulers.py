"""The state of a script's schedulers, those included that it has not told paceline of."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from paceline.errors import UsageError
from paceline.state import tree
from paceline.state.optimizers import Optimizers, portable
from paceline.state.schedulers import adopt, adopted_states, loose


def batch_states(optimizers: Optimizers) -> dict[str, Any]:
    """The states are left out unless all are whole, and then the steps are taken again."""
    schedulers = optimizers.schedulers
    states = [each.state_dict() for each in schedulers if hasattr(each, "load_state_dict")]
    whole = len(states) == len(schedulers) and tree.encodable(states)
    return {
        "states": states if whole else None,
        "steps": optimizers.steps,
        "adopted": adopted_states(optimizers),
    }


def load_batch_states(optimizers: Optimizers, saved: Mapping[str, Any]) -> None:
    if saved["states"] is None:
        optimizers.schedule(saved["steps"])
    else:
        for scheduler, state in zip(optimizers.schedulers, saved["states"], strict=True):
            scheduler.load_state_dict(dict(state))
        optimizers.steps = saved["steps"]
    adopt(optimizers, saved.get("adopted", {}))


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
