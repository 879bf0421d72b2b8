"""The outer step of local SGD and DiLoCo by allreduce, with no server.

Every worker keeps a copy of the committed weights and of the outer optimizer's state. At the end of
a round it hands its pseudo-gradient to the usual allreduce, with or without a codec, in the place
of a gradient. All get the same sum and make the same outer step, and the next round begins from
that copy. `coordinator.routes.allreduce` is the coordinator's half.

The coordinator leads that round, since only it knows when the round has ended and who took part. A
far link is then crossed five times and not twice, which is why servers are the default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from paceline.comm.allreduce.worker import AllreduceExchange
from paceline.comm.base import TrainContext
from paceline.comm.coded.worker import CodedExchange
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Contribution, Grant
from paceline.coordinator.rounds import Apply
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.state.devices import copy_all


@dataclass(frozen=True)
class _OuterContext(TrainContext):
    """What the allreduce sees: its step moves the committed weights, and not the model's."""

    weights: dict[int, Tensor] = field(default_factory=dict)

    def step(self, gradients: Mapping[int, Tensor]) -> None:
        assert self.outer
        self.outer.step(gradients, self.weights)


class _OuterSteps(GroupExchange):
    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        # Only inner steps are clipped, and nothing can leave before the last of them has ended.
        fields: dict[str, Any] = vars(context) | {"clip_norm": None, "overlap": False}
        outer = _OuterContext(**fields)
        super().__init__(outer, link, rank, secret, timeout)
        self._committed = outer.weights
        self._push: Contribution | None = None

    def open(self) -> None:
        super().open()
        self._copy_weights()

    def carry_on(self) -> None:
        super().carry_on()
        self._copy_weights()  # in a pause the worker may have taken the main worker's

    def close(self) -> None:
        super().close()
        self._committed.clear()

    def count_bytes(self, contribution: Contribution) -> None:
        """A push stands for all of the round's batches, even if its own lease had no good data."""
        if not contribution.kept:
            self._context.gradients.unit = weight = contribution.unit
            self._push = push = replace(contribution, samples=1, weight=weight, finite=True)
            super().count_bytes(push)
            contribution.sent, contribution.received = push.sent, push.received

    def submit(self, contribution: Contribution) -> None:
        push, self._push = self._push, None
        if push:
            super().submit(push)  # type: ignore[safe-super]
        self._link.send(contribution)

    def next_grant(self) -> Grant:
        if (grant := super().next_grant()).fetch:
            self.fetch_committed()
        return grant

    def fetch_committed(self) -> None:
        live = self._context.replica.live
        copy_all([live(index) for index in self._committed], list(self._committed.values()))

    def _applied(self, update: Apply) -> None:
        self.forget()  # the batch schedulers have followed the inner steps

    def _copy_weights(self) -> None:
        parameters = self._context.replica.parameters
        self._committed.update({index: p.data.clone() for index, p in enumerate(parameters)})


class OuterAllreduceExchange(_OuterSteps, AllreduceExchange):
    pass


class OuterCodedExchange(_OuterSteps, CodedExchange):
    pass
