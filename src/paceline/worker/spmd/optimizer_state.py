"""Gives all workers one worker's optimizer state, so that they can share gradients again."""

from paceline.state import tree
from paceline.worker.resume import schedulers
from paceline.worker.spmd.notes import Parcel
from paceline.worker.spmd.sync_points import CollectiveData
from paceline.worker.spmd.window import WorkerWindow
from paceline.worker.worker import Worker


def share_optimizer_state(worker: Worker, window: WorkerWindow) -> None:
    """With the schedulers, the scalers and any gradient that is half accumulated."""
    optimizers, keep = worker.context.optimizers, worker.keep.values()
    data = b""
    while not data:  # the sender has been lost
        own = b""
        if worker.session.rank == window.members[0]:
            state = {"optimizers": optimizers.dump(), "script": worker.script.state()}
            own = tree.pack(state | {"schedulers": schedulers.loose_states(optimizers, keep)})
        note = window.note("collective")
        note.line, note.parcel = "", Parcel("the optimizer's state")
        notes = window.meet(note, None, CollectiveData(memoryview(own), None)).notes.values()
        data = max([each.parcel.data for each in notes if each.parcel], key=len)
    state = tree.unpack(data)
    optimizers.load(state["optimizers"])
    schedulers.load_loose_states(optimizers, keep, state["schedulers"])
    worker.script.restore(state["script"])
    window.gradients.load(window.gradients.of())
