"""The allreduce among the processes that have the same position in their groups."""

import threading
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from paceline.comm.allreduce.leftovers import Leftovers
from paceline.comm.allreduce.wire import Rendezvous, Wire
from paceline.coordinator.messages import Message
from paceline.coordinator.rounds import Cut, Formed, Publish, Reduced
from paceline.errors import PacelineError


class Lane:
    """It waits on threads only, and has `tell` pass each outcome on to the coordinator."""

    def __init__(
        self,
        rank: int,
        position: int,
        interface: str,
        algorithm: str | None,
        timeout: float,
        tell: Callable[[Message], None],
    ) -> None:
        self.totals: dict[str, Tensor] = {}  # of the latest attempt, once that has been reported
        self._rank = rank
        self._position = position
        self._interface = interface
        self._algorithm = algorithm
        self._timeout = timeout
        self._tell = tell
        self._generation = 0
        self._wire: Wire | None = None
        self._thread: threading.Thread | None = None
        self._leftovers = Leftovers()

    def regroup(self, generation: int, workers: list[int], reconnect: bool) -> None:
        self._generation, tell = generation, self._tell
        if reconnect:
            self._retire()
        if not reconnect or len(workers) == 1:
            tell(Formed(generation))
            return
        self._wire = wire = Wire(
            Rendezvous(lambda k, value: tell(Publish(generation, f"{self._position}/{k}", value))),
            workers.index(self._rank),
            len(workers),
            self._interface,
            self._algorithm,
            self._timeout,
            lambda why: tell(Formed(generation, network_failure=why)),
        )
        wire.watch(self._interface, self._rank, workers, lambda far: tell(Cut(generation, far)))
        self._leftovers.keep(wire.thread)

    def deliver(self, key: str, value: bytes) -> None:
        if self._wire:
            self._wire.store.deliver(key, value)

    def reduce(
        self,
        attempt: int,
        shapes: Mapping[str, tuple[Hashable, Tensor]],
        terms: Mapping[str, tuple[Tensor, float]],
    ) -> None:
        """Sum each term times its factor, or zeros for those that are missing.

        `shapes` has a kind, and a tensor like each. A kind is summed by itself, so that tensors
        that several lanes hold come out with the same bits in all.
        """
        kinds: dict[Hashable, dict[str, Tensor]] = {}
        for name, (kind, like) in shapes.items():
            kinds.setdefault((kind, like.dtype), {})[name] = like
        self.totals, flats = {}, []
        for likes in kinds.values():
            sizes = [like.numel() for like in likes.values()]
            flats.append(torch.empty(sum(sizes), dtype=next(iter(likes.values())).dtype))
            for (name, like), memory in zip(likes.items(), flats[-1].split(sizes), strict=True):
                stride = torch.empty_like(like, device="meta").stride()
                self.totals[name] = total = memory.as_strided(like.shape, stride)
                if name in terms:
                    torch.mul(terms[name][0].cpu(), terms[name][1], out=total)
                else:
                    total.zero_()
        wire, earlier, answer = self._wire, self._thread, Reduced(self._generation, attempt)

        def travel() -> None:
            if earlier:
                earlier.join()
            try:
                while wire and flats:
                    wire.allreduce(flats.pop())
            except PacelineError as error:
                answer.failure = str(error)
            self._tell(answer)

        self._thread = threading.Thread(target=travel, name="paceline-lane", daemon=True)
        self._thread.start()
        self._leftovers.keep(self._thread)

    def close(self) -> None:
        self._retire()
        self._leftovers.join()

    def _retire(self) -> None:
        wire, self._wire, self._thread = self._wire, None, None
        self._leftovers.retire(wire)
