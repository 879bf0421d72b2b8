"""What the strategies have in common that average weights in the background.

Batches are cut as under `sync`, but each worker steps its own optimizer with the gradient of its
share. After each batch it sends what one *fragment* of its weights has changed by, and goes on. A
few batches later it has the mean of the workers' changes, and puts that in the place of its own.

A lost worker's last fragments die with it. So for any one weight, its steps on at most
`steps + delay` batches are missing. Or else those on at most `delay - 1` batches, or on one if that
is more, have arrived although their rows are trained on again.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Policy
from paceline.errors import UsageError
from paceline.strategies.base import Balanced, Via
from paceline.strategies.sync import Sync, SyncPolicy

LONGEST_DELAY = 64  # batches

Exchanges = list[tuple[int, float]]
"""The bytes that a worker has put into each, and the seconds until it had the result."""


class AveragingPlan(NamedTuple):
    steps: int  # the batches in which every weight is sent once, and so the number of fragments
    delay: int  # the batches from sending a fragment to using its mean
    bits: int
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    mix: float = 0.0  # as in `StreamingDiLoCo`


class Timings(Struct, array_like=True):
    """What one worker has measured since it last told the others."""

    work: list[float] = field(default_factory=list)  # seconds of each batch, without waiting
    waits: list[float] = field(default_factory=list)  # and for exchanges
    latency: float = 0.0  # seconds of an exchange of nothing, if it has just been measured
    exchanges: Exchanges = field(default_factory=list)


class Workload(NamedTuple):
    """What holds for as long as the workers are the same."""

    entries: int  # that are trained
    dense: int  # their bytes
    hosts: list[int]  # how many workers each has
    relayed: bool  # one worker takes all means, so what it receives and sends can overlap


class Chooser(ABC):
    """Every worker has one and tells it the same, so that all come to the same plan."""

    measures = False
    """Whether it needs the links to be timed before its first choice."""

    plan: AveragingPlan | None = None
    """None stands for exact `sync`."""

    @abstractmethod
    def observe(self, timings: list[Timings], load: Workload) -> None: ...

    def forget(self) -> None:  # noqa: B027
        """A worker is new, and all must begin alike."""

    def links(self) -> Timings | None:
        """What it knows of slow links, in the form of a probe, for a worker that returns."""
        return None

    def mildest(self) -> AveragingPlan:
        """For workers that cannot go back to `sync` at once, since their optimizers differ."""
        return self.plan or AveragingPlan(1, 1, 8)

    def news(self, closing: bool) -> str | None:
        """What the user has yet to be told. If it is `closing`, there may be no later chance."""
        return None


class FixedChooser(Chooser):
    def __init__(self, plan: AveragingPlan) -> None:
        self.plan = plan

    def observe(self, timings: list[Timings], load: Workload) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Background(Balanced):
    """A strategy under which workers step by themselves, and average in the background.

    Args:
        balance: whether shares follow each worker's measured speed, a machine that slows the
            run is set aside, and the others go on without a worker that is late.
        match_rate: an optimizer like Adam divides by the size of its gradients, so its steps
            on a share get less far. If true, the run measures that and makes up for it.
        via: under "server" all fragments go to one worker, on the head if that has any, which
            sends back their means. By default each worker takes the means of one slice.
    """

    _lockstep = True

    match_rate: bool = True
    via: Via | None = None

    @property
    def _cuts(self) -> bool:
        return True

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return ("allreduce",)  # the worker that stands in for a server is one of the group

    def _policy(self) -> Policy:
        policy = SyncPolicy(Sync(balance=self.balance))
        policy.drops_late = True
        return policy

    @abstractmethod
    def _chooser(self) -> Chooser: ...


def encoded_bytes(entries: int, bits: int) -> int:
    """About, with the scale of each block."""
    return math.ceil(entries * (bits + 1 / 8) / 8)


def require_usable(name: str, delay: int, bits: int) -> None:
    if not 0 <= delay <= LONGEST_DELAY:
        raise UsageError(f"{name}:delay is {delay}, but must be from 0 to {LONGEST_DELAY}.")
    if bits not in (2, 4, 8, 32):
        raise UsageError(f"{name}:bits is {bits}, but must be 2, 4, 8 or 32.")
