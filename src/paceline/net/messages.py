"""Messages that never reach the coordinator's core."""

from typing import Any

from msgspec import field, msgpack

import paceline.recovery.journal.line  # noqa: F401
from paceline.coordinator.messages import Blob, Contribution, Dismiss, Grant, Message
from paceline.coordinator.rounds import Handle
from paceline.coordinator.status import Outcome, Status

# Between a worker and a server


class Attach(Message):
    worker: int
    segment: Handle | None
    life: int = 0
    fresh: bool = False  # it has joined late, and its weights are worthless
    standby: bool = False  # it gets the weights from another replica
    quiet: bool = False  # it wants no answer


class Attached(Message):
    host: str
    shared: bool  # the server has mapped the worker's segment


class Push(Message):
    """Gradients and buffers, as the payload. The last one of a lease has the contribution."""

    indices: list[int]
    contribution: Contribution | None = None
    sparse: Blob = field(default_factory=list)
    coded: dict[int, bytes] = field(default_factory=dict)


class Pull(Message):
    """Weights, as the payload or already in shared memory. The last one has the grant."""

    indices: list[int]
    grant: Grant | None = None
    deltas: list[list[tuple[int, bytes]]] = field(default_factory=list)  # to add to the weights
    withheld: bool = False  # it stands for a standby's whole reply


class Again(Message):
    """Asks a standby for the reply that it has withheld, and for all later ones."""


class BandwidthProbe(Message):
    """Filler, to time the link. The answer is an empty one, unless it is to be an `echo`."""

    filler: bytes = b""
    echo: bool = False


# With a coordinator that keeps a journal, besides those of journal/line.py


class Inquiry(Message):
    """The first word on a connection. The answer is `Serving`, or a head's `StatusReply`."""


class Serving(Message):
    """This coordinator leads. It tells its launcher unasked."""

    term: int


class Appoint(Message):
    """From the launcher to a standby that etcd has failed to elect."""


# Between a process and its launcher


class Announce(Message):
    """A worker has reached `join`, and so knows what else must be started."""

    exchange: str
    size: int = 1  # the processes of a worker. With more, it awaits an Introduction
    traits: dict[str, str] = field(default_factory=dict)  # what must be the same in all of those
    endpoint: tuple[str, int] | None = None  # where their lead listens


class Introduction(Message):
    """The receiver's group is whole."""

    lead: tuple[str, int]
    life: int  # how many groups have been this worker before


class Enter(Message):
    """The first word between a follower and its lead, each way."""

    address: int
    life: int


class Leading(Message):
    """This worker is now the main one."""


class Crashed(Message):
    text: str
    consequence: bool  # it only reports the coordinator's decision
    set_aside: bool = False  # as in Dismiss. The text is then one sentence, and no traceback


class Report(Message):
    status: Status
    events: list[dict[str, Any]]
    outcome: Outcome | None


decode_order = msgpack.Decoder(Introduction | Dismiss).decode
"""What a head says to a process on another machine."""
