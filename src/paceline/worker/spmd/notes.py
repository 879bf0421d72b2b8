"""What workers tell each other at a sync point, and what follows if their ways have differed."""

import math
import sys
from pathlib import Path
from types import FrameType
from typing import Literal

import torch
from msgspec import Struct, field

from paceline.comm.averaging import Part
from paceline.errors import UsageError
from paceline.worker.variables.undoing import Changes

Form = Literal["unknown", "script", "run"]
"""Who steps the optimizers: the script itself, or `run.step`."""

Kind = Literal[
    "gradient",
    "no_sync",
    "weigh",
    "terms",
    "value",
    "collective",
    "step",
    "end",
    "left",
    "open",
    "close",
    "accounts",
]

_DOINGS: dict[Kind, str] = {
    "gradient": "is in backward()",
    "no_sync": "is in backward() under run.no_sync()",
    "weigh": "is in backward()",
    "terms": "is in backward()",
    "value": "is in run.mean or run.sum",
    "collective": "is in",
    "step": "is in optimizer.step()",
    "end": "has ended the body",
    "left": "has left the loop",
    "open": "is about to begin a batch",
    "close": "has ended the body",
    "accounts": "has ended the body",
}
_COLLECTIVES = (
    "That also holds for run.gather, whose tensors may differ only in their number of rows, and "
    "for a SyncBatchNorm in training mode. Pad other dimensions to one size, and validate with "
    "run.evaluate."
)
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


class StepCall(Struct, array_like=True):
    """A call of `optimizer.step()`."""

    optimizer: int
    rates: list[float]
    line: str


class Parcel(Struct, array_like=True):
    """A worker's part in a collective."""

    name: str  # which must be the same on all
    rows: int | None = None  # of its tensor, if it has one
    data: bytes = b""
    follows: bool = False  # the data is too large for a header
    differentiable: bool = False
    factor: float = 0.0  # by which its cotangent counts
    reached: list[int] = field(default_factory=list)  # by the backward pass that is to begin


class Note(Struct, array_like=True):
    kind: Kind
    version: int  # of the run, which tells the batch
    line: str = ""
    steps: list[StepCall] = field(default_factory=list)  # since the last sync point
    part: Part = field(default_factory=Part)
    exact: dict[int, bytes] = field(default_factory=dict)  # buffers that are not averaged
    values: list[float] = field(default_factory=list)
    finite: bool = True  # its loss
    more: bool | None = None  # whether it has another batch of data, unless the coordinator knows
    form: Form = "unknown"
    # Of a backward pass whose sum is put off, or as `SharedGradients.nonzero` at the body's end.
    gradients: list[int] | None = None
    idle: bool = False  # it has no data, and has never had any
    assigned: Changes = field(default_factory=dict)  # by the body that has ended
    rows: bytes = b""  # of state by row, as `RowState.payload` gives them
    terms: bytes = b""  # of its loss, as `cutting.losses.Report`
    initial: dict[str, bytes] = field(default_factory=dict)  # what the first batch has set
    parcel: Parcel | None = None
    pooled: dict[int, int] = field(default_factory=dict)  # as `RunningVariances.prepare` gives
    must_meet: bool = False  # as in `Worker`
    redo: bool = False  # as in `Proceed`
    alike: dict[int, str] = field(default_factory=dict)  # digests of buffers that need no mean
    progress: bytes = b""  # as `spmd.progress.BackgroundNote`

    @property
    def accounts(self) -> bool:
        """Whether the batch's contributions go with it, if they have not gone before."""
        return self.kind not in ("value", "collective", "terms", "step")


def skippers(notes: dict[int, Note], steps: int) -> list[int]:
    """The workers that have left the body while others have not, so that the batch is dropped.

    Raises `UsageError` if the workers are apart in any other way.
    """
    first, *others = notes.values()
    gone = [worker for worker, note in notes.items() if note.kind in ("end", "left")]
    if all(_same_past(first, note) and (gone or _same_call(first, note)) for note in others):
        return gone if len(gone) < len(notes) else []
    raise UsageError(_disagreement(notes, steps))


def script_line(frame: FrameType | None = None) -> str:
    """The innermost line that is neither torch's nor paceline's."""
    frame = frame or sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


def _same_past(one: Note, other: Note) -> bool:
    as_many = (one.version, len(one.steps)) == (other.version, len(other.steps))
    return as_many and all(map(_same_step, one.steps, other.steps))


def _same_call(one: Note, other: Note) -> bool:
    if "terms" in (one.kind, other.kind):  # the other joins in, whether it has asked or not
        return {one.kind, other.kind} <= {"terms", "gradient", "no_sync", "weigh"}
    if one.parcel and other.parcel:
        return one.parcel.name == other.parcel.name
    same_value = (one.line, len(one.values)) == (other.line, len(other.values))
    return one.kind == other.kind and (one.kind != "value" or same_value)


def _same_step(one: StepCall, other: StepCall) -> bool:
    """Machines may round a schedule's cosine differently."""
    close = one.rates == other.rates or all(map(math.isclose, one.rates, other.rates))
    return one.optimizer == other.optimizer and close


def _disagreement(notes: dict[int, Note], steps: int) -> str:
    earliest = min(note.version for note in notes.values())
    ways: dict[str, list[int]] = {}
    for worker, note in notes.items():
        done = [f"stepped at {step.line} with lr {step.rates[0]:.6g}" for step in note.steps]
        way = f"{' and '.join(done) or 'stepped no optimizer'}, and {_DOINGS[note.kind]}"
        way += f" {note.parcel.name}" if note.parcel else ""
        way += f" at {note.line}" if note.line else ""
        ways.setdefault(way + " in a later batch" * (note.version > earliest), []).append(worker)
    lines = [
        f"  worker{'s' * (len(workers) > 1)} {', '.join(map(str, workers))}: {way}"
        for way, workers in ways.items()
    ]
    return "\n".join(
        [
            f"the workers have taken different ways through the loop's body near step {steps}, "
            "and their models would differ:",
            *lines,
            "All must make the same calls of backward(), optimizer.step() and run.mean. Decide by "
            "run.steps or run.mean(loss), which are the same on all, and not by a worker's own "
            "rows, random numbers or run.is_main. To drop a batch, `continue` before backward(). "
            "A counter or a schedule that a late worker needs belongs in keep=.",
            *[_COLLECTIVES] * any(note.parcel for note in notes.values()),
        ]
    )
