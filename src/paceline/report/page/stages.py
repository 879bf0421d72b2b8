"""Draws one step of a split worker: a row for each process, and the bubbles between its bars."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from paceline.report.events import StageAction, StagesEvent
from paceline.report.page import units
from paceline.report.page.activity import ROWS
from paceline.report.page.axes import Axis, frame
from paceline.report.page.groups import RunGroup
from paceline.report.page.markup import Markup, figure, note, tag
from paceline.report.view import counted

_KINDS = ("forward", "backward", "loss")
_PITCH, _BAR = 28, 22  # pixels
_DIGIT = 0.012  # of the plot's width: what a bar needs for each character of its label
_MOST_BARS = 600  # beyond which they are too thin to be told apart


def stages_figure(group: RunGroup, step: StagesEvent) -> Markup:
    rows = step.actions[:ROWS]
    end = _end(step)
    scale, unit = (1000, "milliseconds") if end < 10 else (1, "seconds")
    x = Axis(f"{unit} from the call of run.backward").over(0, end * scale)
    plot = frame(
        "What each process did in one step",
        x,
        (_row(position, actions, x, scale) for position, actions in enumerate(rows)),
        height=_PITCH * len(rows),
    )
    labels = [_label(position, actions) for position, actions in enumerate(rows)]
    idle = ", ".join(units.percent(1 - _busy(actions) / end) for actions in rows)
    return figure(
        f"{group.name}: stages",
        [group.label],
        _key(step),
        tag("div", "timeline stages", plot, style=f"--label:{max(map(len, labels))}"),
        note(
            f"Step {step.steps + 1:,} on worker {step.worker}, the median of those on record.",
            "A bar's number is its micro-batch, after its stage if the process has several. A "
            f"bubble is time in which a process waits or sends. By process, they take {idle}.",
            f"{ROWS} of {len(step.actions):,} processes are shown."
            if step.actions[ROWS:]
            else None,
        ),
    )


def shares(step: StagesEvent) -> dict[str, float]:
    """Of the time of all processes, by kind of action and for bubbles."""
    total = _end(step) * len(step.actions)
    found: dict[str, float] = defaultdict(float)
    for actions in step.actions:
        for kind in {action.kind for action in actions}:
            found[kind] += _busy([action for action in actions if action.kind == kind]) / total
    return found | {"bubbles": 1 - sum(map(_busy, step.actions)) / total}


def _end(step: StagesEvent) -> float:
    """Clocks of different machines agree only roughly."""
    return max(step.seconds, *(action.stop for actions in step.actions for action in actions))


def _busy(actions: Sequence[StageAction]) -> float:
    seconds = reached = 0.0
    for action in sorted(actions, key=lambda action: action.start):
        seconds += max(0.0, action.stop - max(action.start, reached))
        reached = max(reached, action.stop)
    return seconds


def _key(step: StagesEvent) -> Markup:
    found = shares(step)
    items = (
        tag("li", "", tag("i", kind), f"{kind} {units.percent(found[kind])}")
        for kind in (*_KINDS, "bubbles")
        if kind in found
    )
    return tag("ul", "key", items)


def _label(position: int, actions: Sequence[StageAction]) -> str:
    stages = sorted({action.stage for action in actions if action.kind != "loss"})
    if len(stages) == 1:
        return f"process {position}, stage {stages[0]}"
    return f"process {position}, {counted(len(stages), 'stage')}"


def _row(position: int, actions: Sequence[StageAction], x: Axis, scale: int) -> Iterator[Markup]:
    top, middle = _PITCH * position + (_PITCH - _BAR) // 2, _PITCH * position + _PITCH // 2
    several = len({action.stage for action in actions if action.kind != "loss"}) > 1
    yield tag("text", "y", _label(position, actions), x=-7, y=middle)
    yield tag("rect", "bubbles", width="100%", y=top, height=_BAR)
    for kind, stage, micro_batch, start, stop in actions:
        left, right = (float(x.share(edge * scale)) for edge in (start, stop))
        if kind not in _KINDS or right <= left:
            continue
        about = f"{kind}, stage {stage}, micro-batch {micro_batch}: {units.seconds(stop - start)}"
        yield tag(
            "rect",
            f"{kind} action" if len(actions) <= _MOST_BARS else kind,
            tag("title", "", about),
            x=f"{100 * left:.5g}%",
            width=f"{100 * (right - left):.5g}%",
            y=top,
            height=_BAR,
        )
        text = f"s{stage}:{micro_batch}" if several else str(micro_batch)
        if right - left >= _DIGIT * len(text):
            yield tag("text", "number", text, x=f"{50 * (left + right):.5g}%", y=middle)
