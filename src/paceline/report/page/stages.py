"""Works out where the time of one step of a split worker went."""

from collections import defaultdict
from collections.abc import Sequence

from paceline.report.events import StageAction, StagesEvent
from paceline.report.view import counted

KINDS = ("forward", "backward", "loss")


def shares(step: StagesEvent) -> dict[str, float]:
    """Of the time of all processes, by kind of action and for bubbles."""
    total = end(step) * len(step.actions)
    found: dict[str, float] = defaultdict(float)
    for actions in step.actions:
        for kind in {action.kind for action in actions}:
            found[kind] += busy([action for action in actions if action.kind == kind]) / total
    known = {kind: found[kind] for kind in KINDS if kind in found}
    return known | {"bubbles": 1 - sum(map(busy, step.actions)) / total}


def end(step: StagesEvent) -> float:
    """Clocks of different machines agree only roughly."""
    return max(step.seconds, *(action.stop for actions in step.actions for action in actions))


def busy(actions: Sequence[StageAction]) -> float:
    seconds = reached = 0.0
    for action in sorted(actions, key=lambda action: action.start):
        seconds += max(0.0, action.stop - max(action.start, reached))
        reached = max(reached, action.stop)
    return seconds


def held(actions: Sequence[StageAction]) -> list[int]:
    """The stages of the process."""
    return sorted({action.stage for action in actions if action.kind != "loss"})


def label(position: int, actions: Sequence[StageAction]) -> str:
    stages = held(actions)
    if len(stages) == 1:
        return f"process {position}, stage {stages[0]}"
    return f"process {position}, {counted(len(stages), 'stage')}"
