"""What workers that average in the background add to their notes at a sync point."""

import msgspec
from msgspec import Struct

from paceline.comm.background.transfers import Means
from paceline.coordinator.rounds import GradientReady
from paceline.strategies.background import Timings
from paceline.worker.spmd.sync_points import Meeting


class BatchAccount(Struct, array_like=True):
    ran: bool  # false once the script has left its loop, or the data has ended
    ready: GradientReady | None


class BackgroundNote(Struct, array_like=True):
    timings: Timings | None = None
    apart: bool = False  # as in `BackgroundExchange`
    untimed: bool = False  # it has not timed the links
    accounts: list[BatchAccount] = []
    left: bool = False  # the script has left its loop
    overflowed: float = 0.0  # as in `SpmdEnd`
    woken: list[int] = []  # parameters that are not averaged, and have had a gradient
    merged: int = 0  # as in `FragmentQueue`
    means: dict[int, Means] = {}  # that another worker lacks


_decode = msgspec.msgpack.Decoder(BackgroundNote).decode


def progress_of(meeting: Meeting) -> list[BackgroundNote]:
    return [_decode(note.progress) for note in meeting.notes.values()]


def batches_of(meeting: Meeting, told: list[BackgroundNote]) -> list[dict[int, GradientReady]]:
    """The workers' contributions to each batch that some worker has run the body for."""
    batches = []
    for accounts in zip(*[each.accounts for each in told], strict=True):
        if any(each.ran for each in accounts):  # or it lies beyond the end
            pairs = zip(meeting.notes, accounts, strict=True)
            batches.append(ready := {worker: each.ready for worker, each in pairs if each.ready})
            made = [each.contribution for each in ready.values()]
            if made and all(each.made != "gradient" for each in made):
                made[0].made = "gradient"  # `run.steps` has counted it, and must not fall
    return batches
