"""The commit log: the one order in which contributions become updates."""

from dataclasses import dataclass
from typing import Any

from paceline.coordinator.ledger import Lease
from paceline.coordinator.messages import Blob, Contribution, Term, Update


@dataclass(slots=True)
class Staged:
    """A contribution that has arrived whole and waits for its update."""

    lease: Lease
    contribution: Contribution
    term: Term
    arrived: float

    def record(self, version: int) -> dict[str, Any]:
        """For the event log, as it meets the weights of `version`."""
        lease, contribution = self.lease, self.contribution
        rescaled = {  # an event has one weight for all its metrics
            name: contribution.metrics[name] * contribution.weight / weight
            for name, weight in contribution.metric_weights.items()
        }
        return {
            "worker": lease.worker,
            "span": lease.span,
            "samples": contribution.samples,
            "weight": contribution.weight,
            "staleness": version - lease.version,
            "granted": round(lease.granted, 6),
            "arrived": round(self.arrived, 6),
            "fetching": round(contribution.fetching, 6),
            "busy": round(contribution.busy, 6),
            "waited": round(contribution.waited, 6),
            "sent": contribution.sent,
            "received": contribution.received,
            "sums": contribution.metrics | rescaled,
            "lr": contribution.lr,
            **({"tokens": contribution.tokens} if contribution.tokens else {}),
            **contribution.notes,
        }


class Log:
    """The head of the log, and the buffer that will be its next entry. It keeps no history."""

    def __init__(self, averaged: bool) -> None:
        self.version = 0
        self.steps = 0
        self.tokens: dict[int, int] = {}  # by worker
        self.lr: float | None = None  # of the latest update
        self.buffer: list[Staged] = []
        self.unfolded: dict[int, Staged] = {}  # by worker
        self.schedulers: Blob | None = None  # those of the loop's body, once they are announced
        self.schedulers_sent = False  # with an update
        self._averaged = averaged

    def enter(self, lease: Lease, contribution: Contribution, now: float) -> Staged:
        """The entry for a contribution, which has yet to be staged."""
        weight = contribution.weight
        factor = contribution.unit
        if not self._averaged and weight:
            factor /= weight
        return Staged(lease, contribution, Term(lease.worker, factor, weight), now)

    def stage(self, staged: Staged, factor: float) -> None:
        if factor != 1:
            staged.term = staged.term._replace(factor=staged.term.factor * factor)
        self.buffer.append(staged)
        self.unfolded[staged.lease.worker] = staged

    def fold(self, worker: int) -> Term | None:
        """Note that the worker's staged contribution, if any, moves into the running sum."""
        staged = self.unfolded.pop(worker, None)
        return staged.term if staged else None

    def withdraw(self, worker: int) -> list[Staged]:
        """Take one worker's contributions out of the buffer."""
        withdrawn = [staged for staged in self.buffer if staged.lease.worker == worker]
        self.buffer = [staged for staged in self.buffer if staged.lease.worker != worker]
        self.unfolded.pop(worker, None)
        return withdrawn

    def clear(self) -> list[Staged]:
        buffer, self.buffer = self.buffer, []
        self.unfolded.clear()
        return buffer

    def commit(self) -> tuple[Update, list[Staged]]:
        """Turn the buffer into the next update."""
        # In rank order, so that the sum does not depend on who was first.
        terms = sorted([staged.term for staged in self.unfolded.values()])
        buffer = self.clear()
        weight = sum([staged.contribution.weight for staged in buffer])
        batches = len({s.lease.span.batch for s in buffer if s.contribution.made == "gradient"})
        self.version += 1
        self.steps += batches
        for staged in buffer if batches else ():
            worker, self.lr = staged.lease.worker, staged.contribution.lr
            self.tokens[worker] = self.tokens.get(worker, 0) + staged.contribution.tokens
        scale = 1 / weight if self._averaged and weight else 1.0
        return Update(self.version, terms, scale, batches), buffer
