"""In which order each process of a pipeline works. It does not import torch.

Every step gets a time in an ideal pipeline, later than all that it waits for, and each process
takes its own by time. Sending never waits, so no such order can deadlock.

    1f1b, 3 stages   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
                        F0 F1 .. B0 F2 B1 F3 B2 .. B3
                           F0 B0 F1 B1 F2 B2 F3 B3

That leaves a letter no time to travel. A stage that runs *ahead* by n keeps n more micro-batches in
flight, as do all before it. So its letter and the answer may take as long as n micro-batches do.
"""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from paceline.parallel.placement.costs import LEAD

Holders = Sequence[tuple[int, ...]]


class PipelineStep(NamedTuple):
    kind: Literal["forward", "backward", "loss"]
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
) -> list[list[PipelineStep]]:
    """Each process's steps. Within one batch, pipedream has the order of 1f1b.

    Args:
        kind: gpipe, 1f1b or pipedream.
        holders: for each stage, in topological order, the processes that hold it.
        needs: for each stage, the earlier ones whose values it reads.
        micro_batches: how many.
        processes: how many, if the last hold nothing.
        ahead: for each stage, by how many it runs ahead of its readers. The default is 0.
    """
    before, after = _distances(holders, needs, ahead or [0] * len(holders))
    phase = int(kind == "gpipe")  # whose backward passes wait for all forward ones
    period = 2 - phase
    last = len(holders) - 1
    timed = []
    for m in range(micro_batches):
        now = period * m
        timed.append(((phase, now, 1, 0), LEAD, PipelineStep("loss", last, m)))
        for s, replicas in enumerate(holders):
            process = holder(replicas, m)
            timed.append(((0, now - before[s], 0, s), process, PipelineStep("forward", s, m)))
            back = now + period - 1 + after[s]
            timed.append(((phase, back, 2, -s), process, PipelineStep("backward", s, m)))
    steps: list[list[PipelineStep]] = [[] for _ in range(processes or 1 + max(map(max, holders)))]
    for _, process, step in sorted(timed):
        steps[process].append(step)
    return steps


def put_off(steps: Sequence[PipelineStep], ahead: Sequence[int]) -> list[PipelineStep]:
    """A process's last backward passes, which it first makes for their inputs alone.

    The whole passes then fill the time in which the last gradient goes back to the first stage.
    Each stage on its way takes half a pass, and each link as much for every micro-batch ahead.
    """
    if not steps or steps[-1].kind != "backward":
        return []
    stage = steps[-1].stage
    links = sum(ahead[:stage])
    count = (links + stage + 1) // 2 if links else 1
    return [step for step in steps if step[:2] == ("backward", stage)][-count:]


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
