"""What the coordinator and workers say to each other to run an allreduce.

A *group* is formed when a pass opens and after every loss:

    Regroup, Offer, Roster, (Publish)*, Formed

In a *window* the workers make one update after another among themselves. Each round ends with an
all-gather of their `RoundHeader`s, and the coordinator hears of it afterwards:

    Window, (Stepped | Window)*, Recall?, Stepped(left) from each worker, Settle?

Any other round is *led* by the coordinator. That is the first of a pass, and any that is unusual:

    Grant, GradientReady, (Reduce, Reduced)?, Apply

Workers that share one host and one flat optimizer read each other's gradients while they apply
them, and need no Reduce. Under a codec each worker is a host of its own.

The routes of shared weights and of gossip borrow some of these. `Proposal`, `Stages` and
`FollowerError` are for split models, which always run by allreduce.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field

from paceline.coordinator.messages import Contribution, Grant, Message, Span, Term


class Handle(NamedTuple):
    """How another process of the same host finds a shared memory segment."""

    pid: int
    fd: int
    token: bytes


class Regroup(Message):
    generation: int
    hosts: list[list[int]]  # the workers that share memory. The first of each leads it
    nccl: bool
    reconnect: bool  # whether the leaders need a new NCCL group
    spmd: bool = False  # the script may step its optimizers by itself
    # If only these workers use NCCL. The first carries their sum to the other leaders and back.
    gpus: list[int] = field(default_factory=list)


class Offer(Message):
    generation: int
    segment: Handle | None  # None for a worker that is alone in its host
    flat: bool  # its optimizer can be stepped in parts
    failure: str | None = None
    lasting: bool = False  # it stays in the group during a pause
    advances: bool = False  # it can send a codec's payloads ahead of the attempt that sums them
    endpoints: list[tuple[str, int]] = field(default_factory=list)  # one for each of its processes
    spent: bool = False  # a sum that made no update has overwritten its gradient


class Roster(Message):
    generation: int
    segments: dict[int, Handle]  # of the receiver's host
    flat: bool
    endpoints: dict[int, list[tuple[str, int]]] = field(default_factory=dict)
    redial: bool = False  # some link has failed, so none is to be kept


class Publish(Message):
    """An entry in the store through which the members of an NCCL group find each other."""

    generation: int
    key: str
    value: bytes


class Formed(Message):
    generation: int
    sharing_failure: str | None = None
    network_failure: str | None = None
    unreachable: list[int] = field(default_factory=list)  # workers, to which it could make no link
    relayed: bool = False  # it reaches some peer only through the head
    nccl_failure: str | None = None  # its links work, and NCCL could not start


class PeerHello(Message):
    """The first word on a link between two workers, each way."""

    endpoint: tuple[str, int]
    generation: int
    relayed: bool
    host: str = ""  # as in Site


class PeerFrame(Message):
    """Any later one. Its payload has buffers of these sizes."""

    key: tuple[int, int, int, int]
    sizes: list[int]
    offset: int | None = None  # of the payload, if that is in the sender's arena instead
    arena: Handle | None = None  # shared memory, which the receiver is to open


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
    root: int | None = None  # the worker on the head that sums for all, if links are relayed
    crossing: int = 0  # as in RoundHeader, and the same on all workers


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
    schedulers: list[bytes] | None = None  # as in `Update`


class WindowTerms(Struct, frozen=True):
    """What holds for all the rounds of a window."""

    start: Grant  # where the run stands before the first
    epoch_ends: list[int]
    tally: dict[str, Any]  # its state, so that workers can go on with the epoch's metrics
    indices: list[int]  # the tensors that are summed
    weight: float  # what a sample is expected to weigh, or a round of local batches
    overlap: bool
    prefetch: int
    root: int | None  # as in Reduce
    spmd: bool = False


class Window(Message):
    """More rounds, in each of which every worker has one span or none. The first has `terms`."""

    rounds: list[dict[int, Span]]
    final: bool  # no more will follow
    version: int  # that the coordinator has committed
    terms: WindowTerms | None = None


class RoundHeader(Struct, array_like=True):
    """What a worker tells all the others at the end of its part in a window's round."""

    ready: GradientReady | None  # None without a span, or if the script has left its loop
    last: bool  # it has been recalled, so nobody begins another round
    starved: bool  # it has had to wait for the coordinator
    traffic: tuple[int, int] | None  # of the round before, as in Reduced
    payload: bytes = b""  # its gradient, if that is small
    crossing: int = 0  # the bytes that take it as long as a crossing of its links, if it knows


class SpmdEnd(Struct, array_like=True):
    """How an SPMD window has ended. All its workers say the same."""

    lost: list[Span] = field(default_factory=list)  # rows that are to join a later batch
    counted: list[Span] = field(default_factory=list)  # more such, which the log has already
    cut: bool = False  # a script has left its loop
    exhausted: bool = False  # the workers' local data has ended
    driven: bool = False  # the script calls `run.step`, so it needs no more such windows
    overflowed: float = 0.0  # the loss scale of `run.step` at which the last batch has
    spread: bool = False  # lost rows may be of many batches, and are too many to join one

    def moves(self) -> list[list[Span]]:
        """The rows that join the next batch, those that join the one after, and so on."""
        groups: dict[int, list[Span]] = {}
        for span in self.lost + self.counted:
            groups.setdefault(span.batch if self.spread else 0, []).append(span)
        return list(groups.values())


class Stepped(Message):
    """The sender has made the updates up to `version`.

    One worker says so after each. Every worker says so when it has `left` the window, and again
    when it answers an urgent `Recall`.
    """

    version: int
    rounds: list[list[RoundHeader]]  # the newest, up to that version
    left: bool = False
    holding: bool = False  # it has begun its span of the next round
    answers: bool = False
    traffic: tuple[int, int] | None = None
    # In an SPMD window:
    serial: int = 0  # the all-gathers that it has finished
    latest: list[RoundHeader] = field(default_factory=list)  # of the last of those
    end: SpmdEnd | None = None
    lag: int = 0  # from now on it may be so many rounds beyond the last that it has reported


class Recall(Message):
    """End the window after this round or, if `urgent`, stop now and wait for `Settle`."""

    urgent: bool


class RollCall(Message):
    """Asks whether the script's thread still moves, as `coordinator.grace` describes."""


class Present(Message):
    """The answer."""

    version: int  # that the worker has reached, with the rounds that it has put off


class Settle(Message):
    """The window ends at `version`. A worker that is one update behind gets the missing headers.

    An SPMD window goes on, and `version` counts its all-gathers.
    """

    version: int
    headers: list[RoundHeader]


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


class FollowerError(Message):
    """A follower tells its lead what it has raised. The lead tells the coordinator."""

    text: str
    refusal: bool  # as in `Raised`
    out_of_memory: bool
    on_rows: bool  # it was computing on a piece, and not loading, stepping or saving


def apply_for(
    version: int,
    batches: int,
    terms: list[Term],
    samples: list[int],
    ready: list[GradientReady],
    divisor: float | None,
) -> Apply:
    """The lists are by worker, in the order of their ranks."""
    weights = {term.worker: term.weight for term in terms}
    touched, partial = _coverage([each.contribution for each in ready], weights)
    exact = {index: value for each in reversed(ready) for index, value in each.exact.items()}
    return Apply(version, batches, terms, samples, touched, partial, exact, divisor)


def _coverage(
    contributions: list[Contribution], weights: Mapping[int, float]
) -> tuple[list[int], dict[int, float]]:
    """The tensors that anyone touched, and the weight behind each that not everyone did."""
    first = contributions[0].touched
    if all(contribution.touched == first for contribution in contributions):
        return first, {}
    counts = Counter(index for contribution in contributions for index in contribution.touched)
    partial = {index: 0.0 for index, count in counts.items() if count < len(contributions)}
    for contribution in contributions:
        for index in partial.keys() & contribution.touched:
            partial[index] += weights[contribution.worker]
    return sorted(counts), partial
