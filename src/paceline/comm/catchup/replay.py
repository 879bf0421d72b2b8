"""A copy of the state, a record of each later update, and a replay that ends at the same bits.

Nothing here is trusted to have worked: a joiner keeps the result only if its `digest` is the run's.

Without a codec a record has the mean gradient in the chunks that the host stepped, so that it
rounds alike. Inside a host a direct copy would be quicker than a replay, but it would be a second
mechanism, and the copy would lie inside the pause.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.comm.server.ownership import merge_parts, optimizer_part
from paceline.coordinator.messages import Blob
from paceline.state import tree
from paceline.state.free_memory import has_room
from paceline.state.stored import Slice, Stored
from paceline.torch_internals import tree_leaves

Held = tuple[dict[str, Stored], list[dict[str, Any]]]
"""The model by name, and the optimizers' states."""

Delivery = dict[str, Any]
"""What a round has brought to every worker, as compact as it came. `state.tree` can encode it."""


class Repeater(Protocol):
    def repeat(self, delivery: Delivery) -> None:
        """Step the parameters and the optimizers as the run did."""

    def close(self) -> None:
        """Leave them as the script has them between passes."""


def digest(model: dict[str, Tensor], optimizers: list[dict[str, Any]]) -> str:
    """Without the groups' settings, which a briefing has in full."""
    return tree.digest([model, [state | {"param_groups": None} for state in optimizers]])


def copy_state(context: TrainContext, frozen: str) -> Blob:
    """Within a pass. `frozen` is the summary of the frozen parameters that the reader has."""
    replica = context.replica
    # A step may have rebound a parameter, and forward may have changed a buffer.
    values = [p.data for p in replica.parameters] + replica.committed[replica.buffers.start :]
    model = {entry.name: values[entry.index] for entry in replica.layout.entries}
    model = replica.frozen.lacking(replica.named() | model, frozen)
    state = {"model": model, "optimizers": optimizer_part(context.optimizers, set())}
    size = sum([leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor)])
    if not has_room(size, torch.device("cpu")):  # in a pause the state is sent without a copy
        raise MemoryError(f"too little memory is free for {size:,} bytes")
    return tree.encode(state)


def record(context: TrainContext, delivery: Delivery, touched: Iterable[int]) -> Blob:
    """After the update's buffers have been committed, and before its step."""
    replica = context.replica
    buffers = {index: replica.committed[index] for index in touched if index in replica.buffers}
    streams = None if context.optimizers.stock else context.optimizers.streams
    return tree.encode([delivery, buffers, context.optimizers.settings(), streams and streams.run])


class Replay:
    """Works on the script's own model and optimizers."""

    def __init__(self, context: TrainContext, steps: Repeater) -> None:
        self._context = context
        self._steps = steps

    def load(self, blob: list[Slice]) -> None:
        context, state = self._context, tree.decode(blob, lazy=True)
        blob.clear()
        context.replica.load(state["model"])
        context.remote_state.cancel()
        merge_parts(context.optimizers, [state["optimizers"]])
        context.replica.open()
        context.replica.conform()

    def apply(self, blob: list[Slice]) -> None:
        context = self._context
        delivery, buffers, settings, stream = tree.decode(blob)
        blob.clear()
        if stream and context.optimizers.streams:
            context.optimizers.streams.inherit(stream)
        context.optimizers.set_options(settings)
        try:
            self._steps.repeat(delivery)
        finally:
            context.gradients.discard()
        for index, value in buffers.items():
            context.replica.live(index).copy_(value)

    def close(self) -> None:
        self._steps.close()

    def result(self, frozen: str, expected: str) -> Held | None:
        """After `close`, if it has that digest. It is a copy, since the script runs on."""
        replica = self._context.replica
        state = replica.frozen.lacking(replica.named(), frozen), self._context.optimizers.dump()
        return tree.spooled(state) if digest(*state) == expected else None
