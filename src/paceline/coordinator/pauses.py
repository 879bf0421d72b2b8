"""What is said in a *pause*, during which a pass has nothing leased, staged or buffered.

Grant(pause), Paused                  each worker
Pause, Paused                         then each server
Share, Weights                        if the workers' weights have drifted apart
Save, and later Saved                 every process, if a checkpoint is due
Brief, Parts, Invite, Arrive(pass)    for each joiner that has said Hello and JoinRequest
Resume                                each worker

If the state is large, most of it goes ahead of Parts, in Slices, and straight to the joiner.

The pass drains as it does at its end, by the same code under every policy. A pause makes all
workers wait. A snapshot at a point of the log would not, but would need its own code in each
exchange.
"""

from typing import Any

from msgspec import Struct, field

from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Blob, Message

PREEMPTED = "it was told to leave, by SIGTERM"
DEPARTED = "its script has left the run. To end the run for all workers, call run.stop()"
STUCK = "it has been stuck for"
OVERDUE = "the others waited, and its script did not reach their loop"


class Cursor(Struct, frozen=True, kw_only=True):
    """Where a run stands in a pause. Checkpoints store it, so fields can only be added."""

    version: int
    steps: int
    place: list[int]  # of the pass, in the script
    epoch: int
    batches: int  # of the pass, that are settled
    taken: dict[int, int]  # by worker, the batches of its local data that are
    tally: dict[str, Any]
    strategy: str  # its name
    policy: dict[str, Any]
    loss_scale: list[float] | None
    limits: dict[int, Limit] = field(default_factory=dict)


class RecoverySettings(Struct, frozen=True, kw_only=True):
    """How a run guards against losses. With neither interval it has no checkpoints."""

    seconds: float | None = None
    steps: int | None = None
    thrifty: bool = False  # the seconds are more if a pause takes long, as on a slow link
    min_workers: int = 1
    cursor: Cursor | None = None  # to go on from
    limits: dict[int, Limit] = field(default_factory=dict)  # that earlier attempts have found


class Pause(Message):
    pass


class Paused(Message):
    weights: tuple[int, str] | None = None  # a replicated server's version, and their digest


class Save(Message):
    """Copy your part of the state now, and write it meanwhile. The `state_source` has the common
    part."""

    token: str
    state_source: int


class Saved(Message):
    token: str
    files: dict[str, str] = field(default_factory=dict)  # with their checksums
    failure: str | None = None


class SaveSoon(Message):
    """Asks for a checkpoint before the next one is due."""

    score: bool = False  # a score in `keep=` has changed, and the run is to wait for the writers


class Weights(Message):
    """The state source's, which every other worker compares with its own, and then takes."""

    state: Blob


class Restore(Message):
    """The first pass of a resumed run begins. A server is to load the checkpoint."""


class JoinRequest(Message):
    """A joiner's script has got as far as its first loop."""

    frozen: str  # the summary of its frozen parameters, as in `state.frozen`
    early: bool = False  # it would come in by `coordinator.live_join`
    by_catchup: bool = False  # it has the model and the optimizers' state, and needs their digest
    trouble: str | None = None  # why not, if it has tried
    endpoint: tuple[str, int] | None = None  # at which it takes Slices


class Brief(Message):
    """Asks a worker for the state that a joiner needs."""

    frozen: str
    by_catchup: bool = False
    endpoint: tuple[str, int] | None = None


class StateRequest(Message):
    """The same in the middle of a pass."""

    number: int
    frozen: str


class Answer(Message):
    number: int
    parts: dict[str, Blob]


class Missed(Message):
    pass


class Slices(Message):
    """More of a joiner's state, so that no message holds it whole."""

    ticket: str  # the same in all that belong together
    parts: dict[str, Blob]


class Invite(Message):
    cursor: Cursor
    parts: dict[str, Blob]


class Resume(Message):
    over: bool  # nothing is left of the pass


class Notice(Message):
    """The worker is about to be preempted. It leaves once there is a checkpoint."""


class Handoff(Message):
    """The `keep=` of a main worker that has had notice or has a new best score, in mid-pass.

    The others get it if that worker is lost before the next barrier.
    """

    keep: Blob
    aging: bool = False  # all workers may go on changing theirs, since each runs every batch

    @property
    def parts(self) -> dict[str, Blob]:
        return {"earlier keep" if self.aging else "keep": self.keep}


class Halt(Message):
    """The launcher wants a checkpoint, and then the end of the run."""

    reason: str
