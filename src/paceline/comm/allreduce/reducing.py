"""What a worker of an allreduce does alike, whether or not it has a codec."""

import torch

from paceline.comm.allreduce.leftovers import Leftovers
from paceline.comm.allreduce.wire import Rendezvous, Wire
from paceline.comm.base import Exchange, TrainContext
from paceline.coordinator.rounds import Cut, Formed, Publish
from paceline.errors import UsageError
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.recovery.catchup.source import CatchupSource


class ReducingExchange(Exchange):
    def __init__(
        self,
        context: TrainContext,
        link: Link,
        rank: int,
        algorithm: str | None,
        secret: Secret,
        timeout: float,
    ) -> None:
        super().__init__(context)
        self._link = link
        self._rank = rank
        self._algorithm = algorithm
        self._secret = secret
        self._timeout = timeout
        self._catchup_source = CatchupSource(context, link, secret, timeout)
        self._wire: Wire | None = None
        self._leftovers = Leftovers()

    def _require_dense(self) -> None:
        for index, gradient in self._context.gradients.held.items():
            if gradient.is_sparse:
                raise UsageError(
                    f"{self._context.replica.layout.entries[index].name} has a sparse gradient, "
                    "which allreduce cannot carry. Use the strategy sync:via=server."
                )

    def _lay_wire(
        self, generation: int, ranks: list[int], where: torch.device | str, algorithm: str | None
    ) -> None:
        """The coordinator is told when it has formed, or has failed to."""
        link = self._link
        self._wire = wire = Wire(
            Rendezvous(lambda key, value: link.send(Publish(generation, key, value))),
            ranks.index(self._rank),
            len(ranks),
            where,
            algorithm,
            self._timeout,
            lambda why: link.send(Formed(generation, network_failure=why)),
        )
        wire.watch(link.local_host, self._rank, ranks, lambda far: link.send(Cut(generation, far)))
        self._leftovers.keep(wire.thread)

    def _retire_wire(self) -> None:
        wire, self._wire = self._wire, None
        self._leftovers.retire(wire)
