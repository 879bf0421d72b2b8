"""What a script changes after its `break` is an edit between epochs, and must outlast the pass."""

from collections.abc import Callable

from paceline.state.absent import is_absent
from paceline.state.frozen import without
from paceline.worker.worker import Worker


def postpone_edits(worker: Worker, model_when_left: str | None) -> Callable[[], None]:
    """Take them out, and return a function that puts them back once the pass has closed.

    Args:
        model_when_left: the model's digest at the `break`.
    """
    context, guards = worker.context, worker.guards
    guards.check_structure()
    options = context.optimizers.changes(guards.options)
    context.optimizers.set_options(
        [
            {k: old[k] for k in edits if k in old}
            for edits, old in zip(options, guards.options, strict=True)
        ]
    )
    model = states = None
    frozen = context.replica.frozen
    if model_when_left and model_when_left != context.replica.digest():
        named = without(context.replica.named(), frozen.parameters.keys() - frozen.changed)
        model = {name: tensor.clone() for name, tensor in named.items() if not is_absent(tensor)}
        for index in context.replica.present:
            context.replica.parameters[index].data = context.replica.committed[index]
    if context.remote_state.edited():
        states = [optimizer.state for optimizer in context.optimizers.members]

    def restore() -> None:
        context.optimizers.set_options(options)
        if model:
            context.replica.load(model)
        if parts := worker.session.parts:
            edits = {"model": model, "optimizer": states}
            parts.known_edits |= {n for n, v in edits.items() if v is not None}
        for optimizer, state in zip(context.optimizers.members, states or (), strict=False):
            optimizer.state = state

    return restore
