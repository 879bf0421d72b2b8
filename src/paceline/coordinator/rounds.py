"""What the coordinator and workers say to each other to run an allreduce.

A *group* is formed when a pass opens and after every loss:

    Regroup, Offer, Roster, (Publish)*, Formed

Then each round is

    (Reduce early)?, Grant, GradientReady, (Reduce)?, (Reduced)?, Apply

Workers that share one host and one flat optimizer read each other's gradients while they apply
them, and need no Reduce. Under a codec each worker is a host of its own, and an early Reduce
only moves payloads.

The routes of shared weights and of gossip borrow some of these. `Proposal` and `Stages` are for
split models, which always run by allreduce.
"""

from typing import NamedTuple

from msgspec import field

from paceline.coordinator.messages import Contribution, Message, Term


class Handle(NamedTuple):
    """How another process of the same host finds a shared memory segment."""

    pid: int
    fd: int
    token: bytes


class Regroup(Message):
    generation: int
    hosts: list[list[int]]  # the workers that share memory. The first of each leads it
    nccl: bool
    reconnect: bool  # whether the leaders need new connections


class Offer(Message):
    generation: int
    segment: Handle | None  # None for a worker that is alone in its host
    flat: bool  # its optimizer can be stepped in parts
    failure: str | None = None
    lasting: bool = False  # it stays in the group during a pause
    advances: bool = False  # it can send a codec's payloads ahead of the attempt that sums them


class Roster(Message):
    generation: int
    segments: dict[int, Handle]  # of the receiver's host
    flat: bool


class Publish(Message):
    """An entry in the store through which the leaders find each other."""

    generation: int
    key: str
    value: bytes


class Formed(Message):
    generation: int
    sharing_failure: str | None = None
    network_failure: str | None = None


class Cut(Message):
    """No packet has come from these leaders for the timeout."""

    generation: int  # in which the leaders connected
    leaders: list[int]


class GradientReady(Message):
    """A contribution whose tensors stay with its worker."""

    contribution: Contribution
    exact: dict[int, bytes]  # the integer buffers that it changed
    amended: bool  # the script changed a gradient that had already left
    sizes: list[int] = field(default_factory=list)  # of what a codec has made, for the others


class Reduce(Message):
    """Sum the gradients of `workers`, each times its unit over `divisor`, into scratch."""

    attempt: int
    workers: list[int]
    indices: list[int]
    divisor: float
    early: bool  # the gradients are yet to be computed
    # From each one's GradientReady, under a codec.
    sizes: list[list[int]] = field(default_factory=list)


class Reduced(Message):
    generation: int
    attempt: int
    failure: str | None = None
    traffic: tuple[int, int] | None = None  # bytes sent and received, if they were counted


class Apply(Message):
    """One entry of the log, as the members of a group apply it."""

    version: int
    batches: int
    terms: list[Term]  # one a worker. The factors give the mean gradient
    samples: list[int]  # for each term
    touched: list[int]
    partial: dict[int, float]  # the weight behind each tensor that not all terms touched
    exact: dict[int, bytes]
    divisor: float | None  # of the Reduce whose scratch holds the sum, if there was one


class Applied(Message):
    """A worker that steps shared weights by itself has finished a step."""


class Proposal(Message):
    """How to split the model. The coordinator sends the first that it gets to all workers."""

    arrangement: bytes
    summary: str


class Stages(Message):
    """What the processes of a split worker did in one `run.backward`, for the report."""

    steps: int
    seconds: float
    # For each process: kind, stage, micro-batch, start and stop, in seconds from the call's start.
    actions: list[list[tuple[str, int, int, float, float]]]
