"""What workers, servers and the coordinator say to each other. No message holds code.

A run is a row of *passes* over data, one for each call of `run.batches`, with a *barrier* of all
workers before the first, between two, and after the last:

    Hello, Welcome    Arrive(join), Proceed
    for each pass:    Rest, Arrive(pass), Proceed, (Arrive(data), Proceed)?,
                      (Grant, Contribution)*, Grant(no lease), End
    at the end:       Rest, Arrive(exit), Proceed, Left

`coordinator.pauses` has the messages of a pause within a pass.
"""

from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

Blob = list[bytes]
"""Encoded state. The coordinator passes it on and never looks inside."""

Field = tuple[str, str, float]
"""The digest of what must be equal, a sketch of what must be close, and how close. The sketch is
little-endian doubles in hexadecimal."""

Summary = dict[str, Field]
"""Of a batch, by each field's place in it, such as `batch[1]` or `batch['labels']`."""

Point = Literal["join", "pass", "data", "exit"]

Ending = Literal["complete", "stopped", "left", "open"]
"""How a script has come to the end of its block.

complete: its loop over `run.epochs`, or over `run.batches(epochs=N)`, has run to the end.
stopped: `run.stop()` was called.
left: the script has ended training at a point that no checkpoint can hold, such as in mid-pass.
open: it has ended after a whole pass. Only the script can tell whether it would want another.
"""

ExchangeName = Literal["local", "server", "allreduce", "shared", "gossip"]


def server_address(index: int) -> int:
    """Workers are addressed by rank and servers by negative numbers. Its own inverse."""
    return -1 - index


def name_of(address: int) -> str:
    return f"worker {address}" if address >= 0 else f"server {server_address(address)}"


def names_of(addresses: list[int]) -> str:
    more = f" and {len(addresses) - 4} more" if len(addresses) > 4 else ""
    return ", ".join(map(name_of, addresses[:4])) + more


class Span(NamedTuple):
    """Positions `start` to `stop` of one loader batch. Both are 0 for a worker's local batch."""

    batch: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


FLUSH = Span(-1, 0, 0)
"""A lease of no data, on which a worker pushes the gradients that it has kept."""


class Term(NamedTuple):
    """One contribution's part in an update."""

    worker: int
    factor: float  # multiplies the gradient as the worker staged it
    weight: float  # weighs the worker's float buffers


class Site(NamedTuple):
    """Where a process runs."""

    host: str  # the same for processes that can share memory
    gpu: str | None = None  # the one device that holds its model
    machine: str = ""  # the same as far as no link lies between, even if no memory is shared
    near: bool = False  # it is the coordinator's machine


class ServerInfo(NamedTuple):
    """A server that holds a replica of a shard."""

    address: int
    life: int
    shard: int
    endpoint: tuple[str, int]


class Settings(Struct, frozen=True):
    """The arguments of `join` that the coordinator acts on."""

    strategy: str
    options: dict[str, Any]
    exchange: ExchangeName
    clip_norm: float | None = None
    scaler: dict[str, float] | None = None
    codec: str | None = None
    parallel: str | None = None
    # For advice:
    size: int = 0  # bytes of the parameters that are trained
    only_sync: bool = False  # something in the script would keep `auto` to `sync`


class Plan(Struct):
    """The shape of a pass."""

    sizes: list[int] | None  # samples in each batch; None for a stream and for local data
    epoch: int  # the number of the first epoch
    epoch_ends: list[int]  # for each epoch of the pass, the batch after its last
    last_epoch: int | None = None  # of the whole run, if known
    prefetch: int = 0  # spans that a worker wants to know ahead
    place: list[int] = field(default_factory=list)  # which of the script's loops it is
    last: bool = False  # no pass is likely to follow, other than a closing one
    first_epoch: int = 0  # of the loop that `last_epoch` ends
    in_epochs: bool = False  # it is inside a loop over `run.epochs`, which has a closing pass
    closing: bool = False  # it has no batches, and is only for the checkpoint at that loop's end
    checks_data: bool = False  # the workers compare their data before it begins
    rows: int = 0  # for a stream: the size that each of its batches is taken to have
    spmd: bool = False  # every worker is to run the loop's body for each batch
    least_rows: int = 0  # that the model needs in a share, for its batch norm


class Message(Struct, tag=True, array_like=True):
    pass


# Joining

Obstacle = Literal["rank 0", "process group", "memory"]


class Hello(Message):
    address: int
    traits: dict[str, str]  # what must be the same in every process
    settings: Settings
    site: Site
    endpoint: tuple[str, int] | None = None  # where a server listens
    life: int = 0  # how many processes have had this address before
    process: tuple[str, int] | None = None  # the name of its machine, and its id there
    pinned: Obstacle | None = None  # why it must not be set aside
    away: bool = False  # it is not on the head's machine
    memory: int = 0  # bytes of its GPUs, or else of its machine


class Welcome(Message):
    servers: list[ServerInfo]  # a shard's senior replica comes first
    late: bool = False  # the run has begun without this worker
    replicated: bool = False
    limit: int | None = None  # the most rows that the worker is to compute at once
    in_pieces: bool = False  # batches fit only under `run.step`, so the first cannot show the form


class Heartbeat(Message):
    pass


# Barriers


class Arrive(Message):
    """A process waits at a barrier. It names the *parts* of its state by their digests."""

    point: Point
    digests: dict[str, str]
    edited: list[str] = field(default_factory=list)  # by the script, since the last pass
    parts: dict[str, Blob] = field(default_factory=dict)  # small ones, sent by the main worker
    plan: Plan | None = None
    traits: dict[str, str] = field(default_factory=dict)
    ending: Ending = "stopped"  # at the exit, like the next two
    unsure: bool = False  # as far as this worker knows, the others may want to train on
    saves: bool = False  # it can still write the checkpoint of the last pass's end
    frozen: str = ""  # the summary of its frozen parameters, which has a word for each


class Share(Message):
    """Asks the main worker for parts that another process lacks, or a shard for its own."""

    names: list[str]
    frozen: str = ""  # the words that all summaries at the barrier have


class Parts(Message):
    parts: dict[str, Blob]


class Proceed(Message):
    main: int | None  # None only in an SPMD window, as in `Grant`
    stopped: bool
    frozen: str | None = None  # as in Share, at the first barrier of several processes
    root: int | None = None  # in an SPMD window, as in `rounds.Reduce`
    redo: bool = False  # in an SPMD window: a lost worker's rows must not enlarge a later batch


class Rest(Message):
    """A worker may run its code between passes. The main worker is told first."""

    main: int
    stopped: bool


# A pass


class Caution(NamedTuple):
    """A worker is missing, so the others' shares are larger than they are known to hold."""

    since: int | None  # the steps at the loss, unless memory has been short, or may have been
    batch: int  # on which one has, or -1
    rows: int  # that may fit of that batch


class Grant(Message):
    """Where the run stands, and a worker's next lease. Without a span, the pass is over."""

    span: Span | None
    version: int
    steps: int
    metrics: dict[str, float]
    ahead: list[Span] = field(default_factory=list)  # revocable reservations, for prefetching
    loss_scale: float | None = None
    append: bool = False  # add to the gradient that the worker still holds
    cut: bool = False  # the pass was ended early by some worker
    keep: bool = False  # report on the lease, but keep its gradient for a later push
    fetch: bool = True  # weights come with this grant
    scheduled: int | None = None  # where the batch schedulers stand, if not at `steps`
    workers: int = 1  # that are live
    pause: bool = False  # without a span: a pause follows, and the pass may go on after it
    idle: bool = False  # without a span: no piece of the pass has had a gradient
    number: int = 0  # among its worker's leases, since one that is granted ahead may overtake
    settled: int = 0  # no batch of a stream before this one will be lent again
    spmd: bool = False  # without a span: an SPMD window is open, as in `comm.spmd`
    main: int | None = None  # unless the successor to a lost one has yet to be named
    must_meet: bool = False  # a contribution has said so, and the body now runs once a batch
    schedulers: Blob | None = None  # the first time after a contribution has announced them
    lr_scale: float = 1.0  # multiplies the rate of a worker that steps an optimizer of its own
    caution: Caution | None = None


class DataReport(Struct, array_like=True):
    """What a worker has seen of a stream or of its local data, for `coordinator.data_agreement`."""

    summaries: dict[int, Summary]  # of the batches that have had one since its last report
    read: int = 0  # batches of a stream
    ended: bool = False  # and it has no more


class Contribution(Message):
    """What a worker made of its lease. The tensors travel beside it."""

    worker: int
    samples: int  # that reached `run.step`
    weight: float  # the loss's denominator over those samples
    unit: float  # the staged gradient times this is the gradient of the summed loss
    touched: list[int]  # indices of the tensors that it has values for
    metrics: dict[str, float]  # sums, weighted like the loss
    finite: bool = True
    made: Literal["gradient", "buffers", "nothing"] = "gradient"  # validation makes nothing
    metric_weights: dict[str, float] = field(default_factory=dict)  # where less than `weight`
    # Now and then, for `coordinator.agreement`:
    weights: list[float] = field(default_factory=list)  # a number for each tensor, before the step
    draws: dict[str, str] = field(default_factory=dict)  # by each state drawn from, the piece
    teachers: tuple[int, bool] | None = None  # a step, and whether any has changed since then
    skipped: int = 0  # samples of pieces that were left without `run.step`
    filtered: int = 0  # samples that the loader's `collate_fn` has dropped
    data: DataReport | None = None
    exhausted: bool = False  # the stream or the worker's local data had ended
    must_meet: bool = False  # its batch is to be done again, by workers that meet in the body
    attends: bool = False  # the loop body asks for the main worker, so it must keep running
    busy: float = 0.0  # seconds
    waited: float = 0.0  # seconds, before this lease
    fetching: float = 0.0  # seconds from the grant to the start of the work, if that is known
    batches: float = 0.0  # the lease's size, in whole loader batches
    share: float = 1.0  # and as a part of its own batch
    sent: int = 0  # bytes
    received: int = 0
    # Inner products of the staged gradient, for a strategy that probes:
    squared: float = 0.0  # with itself
    read: float = 0.0  # with the weights that it was computed on
    present: float = 0.0  # with those that a worker would read as it arrives. The shards add it
    notes: dict[str, int | float] = field(default_factory=dict)  # further fields for the event log
    life: int | None = None  # its worker's, if a server passes it on
    # Seconds that a live worker has spent since its last contribution, for `coordinator.status`:
    computing: float = 0.0  # beyond `busy`, as in the optimizer
    coding: float = 0.0
    aside: float = 0.0  # in the script, between two pieces
    stalled: float = 0.0  # within `busy`, while the processes of its group waited for each other
    round_trip: float = 0.0  # seconds to the coordinator and back, or 0 on the same machine
    bandwidth: float = 0.0  # bytes a second at which tensors reach it, or 0 if that is not known
    room: float = 0.0  # now and then, about the most samples that its GPU could take in a piece
    kept: bool = False  # it answers a lease whose gradient the worker keeps
    schedulers: Blob | None = None  # that the loop's body steps, as in `state.schedulers`
    indivisible: bool = False  # if another piece of its batch is skipped, the batch is dropped
    tokens: int = 0  # this and the next are for the view
    lr: float | None = None


class Peek(Message):
    """The worker computes on other weights, and its script needs the committed ones."""

    worker: int
    life: int = 0  # the coordinator adds it, as to a Release


class Hold(Message):
    """The worker's loop has been left, by `break` or by an exception; it does not know which."""


class End(Message):
    """The worker's loop has ended. If the pass has not, this ends it for all."""

    stop: bool


class Evaluated(Message):
    steps: int
    metrics: dict[str, float]


class Remark(Message):
    """Something that the user should read."""

    text: str
    once: bool = False  # other processes may say the same


# The log, as servers apply it


class Fold(Message):
    """Move a staged contribution into the running sum, so that its worker can stage another."""

    term: Term


class Discard(Message):
    """Forget the running sum."""


class RateScale(NamedTuple):
    """What the script's learning rate is multiplied by for one step."""

    plain: float
    normalizing: float  # under an optimizer that divides by the size of its gradients, like Adam


class Update(Message):
    """One entry of the log. Its gradient is `scale` times (the running sum plus the terms)."""

    version: int
    terms: list[Term]
    scale: float
    batches: int
    measure: bool = False  # the policy wants the rule's measure afterwards
    peer: int | None = None  # whom its worker is to average with, if workers gossip
    schedulers: Blob | None = None  # the first time after a contribution has announced them
    lr_scale: RateScale | None = None


class Norm(Message):
    """A squared gradient norm: one shard's on the way in, the total on the way out."""

    version: int
    squared: float


class Measure(Message):
    """What an update rule has found on one shard. The policy gets the sums over all shards."""

    version: int
    values: list[float]


class Ruling(Message):
    """The policy's answer to a measure, if the update waits for one."""

    version: int
    values: list[float]


class Release(Message):
    """Send a worker the weights as they are now, with its grant."""

    worker: int
    grant: Grant
    lag: float = 0.0  # updates that will probably pass before its gradient is applied
    life: int = 0  # the worker's. A server that lags may have met the next one already


# Replicas


class ServerList(Message):
    """The servers have changed."""

    servers: list[ServerInfo]


class Copy(Message):
    """Asks a server for all that another needs to become its replica."""


class Copied(Message):
    state: Blob
    failure: str | None = None  # why there is none


class Inherit(Message):
    shard: int
    state: Blob


class Inherited(Message):
    pass


# Leaving


InPieces = Literal["yes", "maybe", "no"]
"""Whether a script's shares can be cut into pieces, as they can under `run.step`."""


class Shortage(NamedTuple):
    """A worker has run out of memory, and might not have with fewer rows."""

    rows: int
    held: int  # the most that it has computed without running out
    unit: str  # what a row is, for the user
    late: bool  # the others have gone too far with the batch to do it again
    in_pieces: InPieces = "no"


class Raised(Message):
    """The worker's script raised an exception."""

    error: str
    refusal: bool  # a UsageError, which every worker would meet
    samples: str | None  # those of the piece that it was working on
    batch: int | None = None  # of that piece
    shortage: Shortage | None = None


class Stuck(Message):
    """The worker's script has not moved for a long time, although its heartbeats go on."""

    seconds: float
    overdue: float  # as a multiple of the time that it is allowed
    stack: str


class Gone(Message):
    """A process is no longer part of the run."""

    address: int
    reason: str
    life: int | None = None  # if it may be an earlier one than the present


class Left(Message):
    """The worker has everything that it needs from the run."""


class Dismiss(Message):
    """The coordinator's last word to a process: why it must go, or None if all is well."""

    reason: str | None
    set_aside: bool = False  # nothing has failed, and the worker is to be started again
