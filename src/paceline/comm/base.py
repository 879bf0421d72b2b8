"""The worker's half of an exchange. The coordinator's half is a route."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.codecs.base import Codec
from paceline.comm.held import HeldState
from paceline.coordinator.messages import Contribution, Grant, Welcome
from paceline.coordinator.pauses import StateRequest
from paceline.coordinator.policy import Strategy
from paceline.optim.rule import Rule
from paceline.state.departures import Listener
from paceline.state.free_memory import headroom
from paceline.state.gradients import Gradients
from paceline.state.optimizers import Optimizers, clip_
from paceline.state.remote_state import RemoteOptimizerState
from paceline.state.replica import Replica


@dataclass
class Clocks:
    """Seconds that a worker has yet to report, in the fields of a contribution."""

    computing: float = 0.0
    coding: float = 0.0
    aside: float = 0.0
    stalled: float = 0.0

    def empty_into(self, made: Contribution) -> None:
        made.computing, made.coding = self.computing, self.coding
        made.aside, made.stalled = self.aside, self.stalled
        self.computing = self.coding = self.aside = self.stalled = 0.0


@dataclass(frozen=True)
class TrainContext:
    """What a process trains with."""

    replica: Replica
    optimizers: Optimizers
    gradients: Gradients
    remote_state: RemoteOptimizerState
    clip_norm: float | None
    overlap: bool
    strategy: Strategy
    codec: Codec | None = None
    coded_replies: bool = False  # servers answer through the codec
    paced: bool = False  # the real link is not the one that matters
    outer: Rule | None = None  # the outer optimizer, if this worker has a copy of it
    clocks: Clocks = field(default_factory=Clocks)

    @property
    def deviates(self) -> bool:
        """Whether workers compute on other weights than the committed ones."""
        return self.strategy._deviates or self.coded_replies

    @property
    def update_clip(self) -> float | None:
        """The largest norm of an update, unless the workers clip before their own momentum."""
        return None if self.codec and self.codec._takes_momentum else self.clip_norm

    def step(self, gradients: Mapping[int, Tensor]) -> None:
        start = perf_counter()
        by_parameter = {self.replica.parameters[i]: value for i, value in gradients.items()}
        if self.codec and self.codec._takes_momentum:
            self.optimizers.step_without_momentum(by_parameter)
        else:
            self.optimizers.step(by_parameter)
        self.clocks.computing += perf_counter() - start


class Exchange(ABC):
    """Each pass is `open`, `next_grant`, (`submit`, `next_grant`)*, `close`.

    Weights change only inside `next_grant`. Between passes no other process writes them.
    """

    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self.held = HeldState(context.optimizers, context.remote_state)
        self.updated_buffers: set[int] = set()  # whose committed value is newer than the model's
        self.parted = False  # all workers run the body, on weights that differ a little
        self.received = 0  # bytes of tensors that came with the last grant
        # That came before it, and are yet to be answered.
        self.state_requests: list[StateRequest] = []

    def connect(self, welcome: Welcome, fresh: bool) -> None:  # noqa: B027
        """Once, before any pass. A `fresh` worker has joined late, and lacks every tensor."""

    def directions(self) -> Any:
        """Within a pass: where a joiner finds the weights, as plain data. Servers need none."""
        return None

    def follow(self, directions: Any) -> None:
        """In that joiner, just before it comes in. Raises `OSError` or `ProtocolError`."""
        raise NotImplementedError

    def open(self) -> None:  # noqa: B027
        """A pass begins."""

    def listener(self, unit: float, weight: float) -> Listener | None:
        """Who should hear of each gradient, when a whole contribution is about to be one piece."""
        return None

    def headroom(self, due: bool) -> float:
        """How many times the last piece would fit on the GPUs. 0 unless it has been measured."""
        return headroom(self._context.replica.devices) if due else 0.0

    @property
    def bandwidth(self) -> float:
        """Bytes a second at which tensors have arrived from other hosts, or 0 if unknown."""
        return 0.0

    def read_ahead(self) -> None:  # noqa: B027
        """The lease's last piece has ended. Ask the GPU for whatever `submit` will need of it."""

    def count_bytes(self, contribution: Contribution) -> None:
        """Note what a lease will have cost in tensors, once it has been submitted."""
        held, entries = self._context.gradients.held, self._context.replica.layout.entries
        contribution.received = self.received
        contribution.sent = sum(
            [
                value._values().nbytes + value._indices().nbytes
                if (value := held.get(index)) is not None and value.is_sparse
                else entries[index].size
                for index in contribution.touched
            ]
        )

    @abstractmethod
    def submit(self, contribution: Contribution) -> None:
        """Hand over the held gradients, and the buffers that the contribution has touched."""

    @abstractmethod
    def next_grant(self) -> Grant:
        """Wait for a grant, and bring the weights to its version."""

    def hurry(self) -> None:  # noqa: B027
        """This worker has asked for a pause, which should not wait for its whole window."""

    def fetch_committed(self) -> None:
        """Overwrite the parameters with the committed ones, under a strategy that deviates."""
        raise NotImplementedError

    @property
    def stays_open(self) -> bool:
        """Whether it has `carry_on` after a pause, and no `close` and `open` around it."""
        return False

    def carry_on(self) -> None:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """The pass is over."""

    def own_state(self) -> dict[str, Any]:
        """Between passes: what only this worker has. It may share the exchange's memory."""
        return {}

    def restore_own(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Copies what it needs. The state is empty, or of the same codec and strategy."""

    def common_state(self) -> dict[str, Any]:
        """The same for what all workers must agree on, which a new one takes from any other."""
        return {}

    def restore_common(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Before or after `restore_own`, or without it."""

    def keep_state(self) -> None:
        """The run ends, and the script is to have the optimizers' state afterwards."""
        self._context.remote_state.end()

    def leave(self) -> None:  # noqa: B027
        """Release everything, whatever state the run is in."""

    def _touched_buffers(self, contribution: Contribution) -> dict[int, Tensor]:
        replica = self._context.replica
        indices = [index for index in contribution.touched if index >= replica.buffers.start]
        for index in indices:
            replica.require_fit(index)
        return {index: replica.live(index) for index in indices}


def step_whole(context: TrainContext, gradients: Mapping[int, Tensor]) -> None:
    """Clip a mean gradient in place, and step this process's own optimizers with it."""
    if context.update_clip is not None:
        clip_(list(gradients.values()), context.update_clip)
    context.step(gradients)
