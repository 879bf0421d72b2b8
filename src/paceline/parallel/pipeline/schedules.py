"""In which order each process of a pipeline works. It does not import torch.

Every step gets a time in an ideal pipeline, later than all that it waits for, and each process
takes its own by time. Sending never waits, so no such order can deadlock.

    1f1b, 3 stages   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
                        F0 F1 .. B0 F2 B1 F3 B2 .. B3
                           F0 B0 F1 B1 F2 B2 F3 B3

That leaves a letter no time to travel. A stage that runs *ahead* by n keeps n more micro-batches in
flight, as do all before it. So its letter and the answer may take as long as n micro-batches do.

While the pipeline drains, the later stages idle. A stage that is *behind* by n leaves the weights'
half of each backward pass until n micro-batches later, so that its last n fill that time.
"""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from paceline.parallel.placement.costs import LEAD

Holders = Sequence[tuple[int, ...]]


class PipelineStep(NamedTuple):
    kind: Literal["forward", "backward", "weights", "loss"]
    stage: int  # the loss counts as part of the last
    micro_batch: int


def holder(replicas: tuple[int, ...], micro_batch: int) -> int:
    """Replicas take micro-batches in turn."""
    return replicas[micro_batch % len(replicas)]


def schedule(
    kind: str,
    holders: Holders,
    needs: Sequence[Collection[int]],
    micro_batches: int,
    processes: int | None = None,
    ahead: Sequence[int] = (),
    behind: int = 0,
) -> list[list[PipelineStep]]:
    """Each process's steps. Within one batch, pipedream has the order of 1f1b.

    Args:
        kind: gpipe, 1f1b or pipedream.
        holders: for each stage, in topological order, the processes that hold it.
        needs: for each stage, the earlier ones whose values it reads.
        micro_batches: how many.
        processes: how many, if the last hold nothing.
        ahead: for each stage, by how many it runs ahead of its readers. The default is 0.
        behind: by how many a stage may be behind. None keeps more in flight than the first does.
    """
    before, after = _distances(holders, needs, ahead or [0] * len(holders))
    phase = int(kind == "gpipe")  # whose backward passes wait for all forward ones
    period = 2 - phase
    last = len(holders) - 1
    spans = [a + b for a, b in zip(before, after, strict=True)]
    lags = [min(behind, (max(spans) - span) // 2) for span in spans]
    timed = []
    for m in range(micro_batches):
        now = period * m
        timed.append(((phase, now, 1, 0), LEAD, PipelineStep("loss", last, m)))
        for s, replicas in enumerate(holders):
            process = holder(replicas, m)
            timed.append(((0, now - before[s], 0, s), process, PipelineStep("forward", s, m)))
            back = now + period - 1 + after[s]
            timed.append(((phase, back, 2, -s), process, PipelineStep("backward", s, m)))
            if lags[s]:
                late = back + period * lags[s]
                timed.append(((phase, late, 3, -s), process, PipelineStep("weights", s, m)))
    steps: list[list[PipelineStep]] = [[] for _ in range(processes or 1 + max(map(max, holders)))]
    for _, process, step in sorted(timed):
        steps[process].append(step)
    return steps


def halved(steps: Sequence[PipelineStep]) -> set[PipelineStep]:
    """The backward passes whose weights' half is a step of its own."""
    return {step._replace(kind="backward") for step in steps if step.kind == "weights"}


def in_flight(steps: Sequence[PipelineStep], stage: int) -> int:
    """The most micro-batches whose activations one process keeps for that stage."""
    held = most = 0
    for step in steps:
        if step.stage == stage:
            held += (step.kind == "forward") - (step.kind == "backward")
            most = max(most, held)
    return most


def _distances(
    holders: Holders, needs: Sequence[Collection[int]], ahead: Sequence[int]
) -> tuple[list[int], list[int]]:
    """How long before a loss each stage starts forward, and how long after it backward.

    A stage with r replicas takes r times as long. Neighbours on one process count as one stage.
    """
    away = [held != (LEAD,) for held in holders]
    before = [away[s] * (len(held) + ahead[s]) for s, held in enumerate(holders)]
    after = [away[s] * (1 + ahead[s]) for s in range(len(holders))]
    for reader in reversed(range(len(holders))):
        for s in needs[reader]:
            hop = holders[s] != holders[reader]
            before[s] = max(before[s], before[reader] + hop * (len(holders[s]) + ahead[s]))
            after[s] = max(after[s], after[reader] + hop * (len(holders[reader]) + ahead[s]))
    return before, after
