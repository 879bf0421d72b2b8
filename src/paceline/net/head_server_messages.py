"""What is said at a head server. The first message of a connection shows what it is for.

an agent:  Register, Enrolled, (Start, Kill, Said, Printed, Ended, CallBack, CopyCheckpoint,
           Leaving, Heartbeat)*, Shutdown
files:     (Deposit or Withdraw, FileChunk)*
a folder:  Listing, FileChunk, (Deliver, FileChunk)*
a viewer:  Inquiry, StatusReply
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from paceline.coordinator.messages import Message
from paceline.coordinator.status import Status


class Script(Struct, frozen=True):
    """What tells one job from another."""

    name: str  # a module's, or a file's without its folder
    digest: str | None  # of the file
    arguments: list[str]
    engine: str | None = None  # torchrun's or Slurm's name for the job


class Register(Message):
    name: str  # for people
    host: str  # the same for agents that would die together
    workers: int  # that it has room for
    servers: int = 0
    script: Script | None = None  # unless it runs whatever the head does
    address: int | None = None  # of a process that is running already, and is its own agent
    returns: bool = False  # it enrols again by itself after it has lost its link
    copies: Literal["no", "if needed", "always"] = "no"  # checkpoints, in case the head is lost


class Enrolled(Message):
    timeout: float


class Start(Message):
    number: int  # of the process, in the whole launch
    process_spec: bytes  # without its secret, which is derived with the salt
    salt: bytes


class Kill(Message):
    number: int
    signal: int


class Said(Message):
    """A process's message to its launcher, or the other way."""

    number: int
    message: bytes


class Printed(Message):
    number: int
    line: str
    is_error: bool


class Ended(Message):
    number: int
    status: int


class CallBack(Message):
    """The agent is to connect to the head's relay, for a peer of one of its listeners."""

    ticket: str
    listener: str  # its name


class CopyCheckpoint(Message):
    """The agent is to copy this checkpoint."""

    name: str
    steps: int
    size: int  # bytes
    settings: bytes  # the run's settings.json


class Leaving(Message):
    """The agent has told its processes to leave, and takes no more."""


class Shutdown(Message):
    """The agent is to end, with this exit status."""

    status: int
    reason: str | None
    final: bool = False  # the head does not want it back
    temporary: bool = False  # the link is lost or the head is preempted, so the run may go on


class Deposit(Message):
    """Part of a file of the draft `token` or, without one, of the final model."""

    number: int  # of the sender
    token: str | None
    name: str
    offset: int
    data: bytes  # none at the end


class Withdraw(Message):
    checkpoint: str
    name: str
    offset: int


class Stamp(NamedTuple):
    """Files that have the same are taken to be equal."""

    size: int
    modified: int  # nanoseconds


class Listing(Message):
    """A folder that a script has written. The answer has the names of the files to deliver."""

    number: int  # of the sender
    machine: str
    folder: str  # relative, if it is inside the sender's working directory
    files: dict[str, Stamp]


class Deliver(Message):
    """Part of a file of the sender's latest listing."""

    number: int
    name: str
    offset: int
    data: bytes  # none at the end


FileRequest = Deposit | Withdraw | Listing | Deliver


class FileChunk(Message):
    data: bytes = b""  # none at the end
    failure: str | None = None


class StatusReply(Message):
    statuses: list[Status]  # enough to derive rates from
    machines: dict[str, list[str]]  # the processes of each
    waiting: str | None  # for room
