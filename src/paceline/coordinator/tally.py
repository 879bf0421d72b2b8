"""For each epoch of a pass: what was committed, what was dropped, and the metrics."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from paceline.coordinator.messages import Contribution, Plan, Span
from paceline.coordinator.outbox import Outbox
from paceline.errors import RunFailed

# Why samples or gradients are dropped
NON_FINITE = "non-finite gradient"
OVERFLOW = "loss scale overflow"
SKIPPED = "left without run.step"
ENDED = "epoch ended early"
LOST = "worker lost with its local data"
TOO_STALE = "too stale"
DUPLICATE = "duplicate"
FILTERED = "dropped by collate_fn"

_MOST_REMEMBERED = 10_000  # spans, which is more than workers can have with gradients pending


@dataclass
class _Epoch:
    samples: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    sums: dict[str, list[float]] = field(default_factory=dict)  # name: [sum, weight]

    def means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items()}


class Tally:
    def __init__(self, plan: Plan, out: Outbox) -> None:
        self.trained = False  # some piece has had a gradient
        self._heard = False
        self._uncommitted: dict[str, float] = {}  # the latest value of each metric that has no mean
        self._plan = plan
        self._out = out
        self._epochs = [_Epoch() for _ in plan.epoch_ends]
        self._latest = 0
        self._recorded = 0
        self._uneven: dict[Span, tuple[int, int]] = {}  # samples and filtered, if not its size
        self._last_drops: list[tuple[Span, int, str]] = []  # all of one batch
        self.recount()

    def recount(self) -> None:
        """The plan's sizes have changed."""
        plan = self._plan
        starts = [0, *plan.epoch_ends]
        self._totals = [
            sum(plan.sizes[start:stop]) if plan.sizes is not None else None
            for start, stop in zip(starts, plan.epoch_ends, strict=False)
        ]

    @property
    def epoch(self) -> int:
        return self._plan.epoch + self._latest

    @property
    def samples(self) -> int:
        return sum(epoch.samples for epoch in self._epochs)

    @property
    def idle(self) -> bool:
        """Whether the pass only reads the model, as validation does. It is then no epoch."""
        return self._heard and not self.trained

    def state(self) -> dict[str, Any]:
        """Numbers that may not be finite are written as text, which JSON can hold."""
        epochs = [
            {
                "samples": epoch.samples,
                "dropped": dict(epoch.dropped),
                "sums": {name: [*map(repr, pair)] for name, pair in epoch.sums.items()},
            }
            for epoch in self._epochs
        ]
        state = {"epochs": epochs, "latest": self._latest, "recorded": self._recorded}
        return state | {"idle": True} if self.idle else state

    def restore(self, state: dict[str, Any]) -> None:
        self._latest, self._recorded = state["latest"], state["recorded"]
        for epoch, saved in zip(self._epochs, state["epochs"], strict=True):
            epoch.samples, epoch.dropped = saved["samples"], Counter(saved["dropped"])
            epoch.sums = {name: [*map(float, pair)] for name, pair in saved["sums"].items()}
        self._heard = state.get("idle", False)
        self.trained = bool(self.samples) and not self._heard

    def dropped(self, reason: str) -> int:
        return sum(epoch.dropped[reason] for epoch in self._epochs)

    def metrics(self) -> dict[str, float]:
        """The weighted means of the newest epoch that has a commit."""
        return self._epochs[self._latest].means()

    def metrics_for_scripts(self) -> dict[str, float]:
        """With every name that has been reported, since a script may read it after any step."""
        return self._uncommitted | self.metrics()

    def hear(self, contribution: Contribution) -> bool:
        """Before it is committed or dropped. Returns whether `metrics_for_scripts` has changed."""
        if contribution.samples or contribution.skipped:
            self._heard, self.trained = True, self.trained or contribution.made == "gradient"
        names = contribution.metrics.keys() - self._epochs[self._latest].sums.keys()
        for name in sorted(names) if contribution.weight else ():
            self._uncommitted[name] = contribution.metrics[name] / _weight_of(name, contribution)
        return bool(names)

    def fraction(self) -> float | None:
        """How much of the newest epoch is settled."""
        epoch, total = self._epochs[self._latest], self._totals[self._latest]
        return (epoch.samples + epoch.dropped.total()) / total if total else None

    def commit(self, span: Span, contribution: Contribution) -> None:
        index = self._index(span)
        self._latest = max(self._latest, index)
        epoch = self._epochs[index]
        epoch.samples += contribution.samples
        self.drop(span, contribution.filtered, FILTERED)
        if contribution.samples != span.size > 0:
            self._uneven[span] = contribution.samples, contribution.filtered
            if len(self._uneven) > _MOST_REMEMBERED:
                del self._uneven[next(iter(self._uneven))]
        if contribution.weight:
            for name, value in contribution.metrics.items():
                entry = epoch.sums.setdefault(name, [0.0, 0.0])
                entry[0] += value
                entry[1] += _weight_of(name, contribution)

    def withdraw(self, span: Span) -> None:
        """It has been committed, and its gradient was lost before any worker stepped with it."""
        samples, filtered = self._uneven.pop(span, (span.size, 0))
        self._epochs[self._index(span)].samples -= samples
        self.drop(span, -filtered, FILTERED)

    def drop(self, span: Span, samples: int, reason: str) -> None:
        if samples:
            self._epochs[self._index(span)].dropped[reason] += samples
            if self._last_drops and self._last_drops[0][0].batch != span.batch:
                self._last_drops = []
            self._last_drops.append((span, samples, reason))

    def forget_drops(self, batch: int) -> None:
        """The batch in hand is to be done again from its start."""
        drops, self._last_drops = self._last_drops, []
        for span, samples, reason in drops:
            if span.batch == batch:
                self._epochs[self._index(span)].dropped -= Counter({reason: samples})

    def explain_drops(self, spmd: bool, unpushed: int) -> None:
        """As the pass closes. `unpushed` samples were still with workers when it was ended."""
        if (skipped := self.dropped(SKIPPED)) and not self.idle:
            self._out.remark(
                f"{skipped} samples were dropped, because some worker left the loop's body early"
                if spmd
                else f"{skipped} samples were dropped, because their pieces were left without "
                "run.step or optimizer.step(). To accumulate gradients, use micro_batch=."
            )
        if unpushed > self.samples:
            self._out.remark(
                f"the loop was left before workers had pushed their work on {unpushed} "
                "samples, which is most of it. Let it run to its end, or have them push more often."
            )
        if late := self.dropped(TOO_STALE):
            self._out.remark(
                f"{late} samples were dropped, because their gradients came too late and no other "
                "worker has that data. To use a slow worker's local data, let gradients be staler."
            )
        if self.dropped(NON_FINITE) and not self.samples:
            raise RunFailed(
                f"every batch of epoch {self.epoch} gave a non-finite gradient. Lower the "
                "learning rate, set clip_norm= or look at the data."
            )

    def record_epochs(self, steps: int, closing: bool = False) -> None:
        """Record each epoch that is settled, in order; all of them when the pass is `closing`."""
        while self._recorded < len(self._epochs) and not (self.idle or self._plan.closing):
            epoch = self._epochs[self._recorded]
            settled = epoch.samples + (epoch.dropped.total() if epoch.dropped else 0)
            if not closing and settled != self._totals[self._recorded]:
                return
            self._out.record(
                "epoch",
                epoch=self._plan.epoch + self._recorded,
                steps=steps,
                samples=epoch.samples,
                dropped=dict(epoch.dropped),
                metrics=epoch.means(),
            )
            self._recorded += 1

    def _index(self, span: Span) -> int:
        return min(bisect_right(self._plan.epoch_ends, span.batch), len(self._epochs) - 1)


def _weight_of(metric: str, contribution: Contribution) -> float:
    return contribution.metric_weights.get(metric, contribution.weight)


def metrics_in(state: dict[str, Any]) -> dict[str, float]:
    """Those of a tally's `state`."""
    sums = state["epochs"][state["latest"]]["sums"]
    return {name: float(total) / float(weight) for name, (total, weight) in sums.items()}
