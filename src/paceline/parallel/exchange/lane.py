"""The allreduce among the processes that have the same position in their groups."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from paceline.comm.communicator import Communicator, when_all
from paceline.comm.group import link_to, report_formed, report_reduced
from paceline.coordinator.messages import Message
from paceline.coordinator.rounds import Reduced, Roster
from paceline.net.mesh import Mesh


class Lane:
    """It never waits, and has `tell` pass each outcome on to the coordinator."""

    def __init__(
        self,
        rank: int,
        position: int,
        mesh: Mesh,
        algorithm: str | None,
        tell: Callable[[Message], None],
    ) -> None:
        self.totals: dict[str, Tensor] = {}  # of the latest attempt, once that has been reported
        self._rank = rank
        self._position = position
        self._mesh = mesh
        self._algorithm = algorithm
        self._tell = tell
        self._generation = 0
        self._communicator = self.headers = Communicator(None, [None], 0)  # the latter is a lead's

    def regroup(self, roster: Roster) -> None:
        self._communicator.abort()
        self._generation, workers = roster.generation, sorted(roster.endpoints)
        peers = link_to(self._mesh, roster, workers, self._rank, self._position)
        members = [peers[worker] for worker in workers]
        self._communicator = Communicator(self._mesh, members, self._generation)
        self.headers = Communicator(self._mesh, members, self._generation, channel=1)
        report_formed(self._communicator, workers, self._generation, self._tell)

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
        sums = [self._communicator.all_reduce(flat, self._algorithm) for flat in flats]
        whole: Future[Any] = when_all(sums)
        report_reduced(whole, Reduced(self._generation, attempt), self._tell)
