"""The allreduce among the processes that have the same position in their groups."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.comm.communicator import Communicator, when_all
from paceline.comm.group import link_to, report_formed, report_reduced
from paceline.coordinator.messages import Message
from paceline.coordinator.rounds import Reduced, Roster
from paceline.net.mesh import Mesh
from paceline.state.layout import flattened

_LARGE = 256 << 10  # bytes of a tensor that is summed by itself
_CHUNK = 4 << 20  # bytes
_IN_FLIGHT = 16 << 20  # bytes, or one in so many if that is more:
_PART_IN_FLIGHT = 32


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
        self.totals = {}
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
        terms: dict[str, Tensor],
    ) -> None:
        """Sum the terms, which it takes over and may overwrite. A missing one counts as zeros.

        `shapes` has a kind, and a tensor like each. A kind is summed by itself, so that tensors
        that several lanes hold come out with the same bits in all.
        """
        buckets: dict[Hashable, dict[str, Tensor]] = {}
        for name, (kind, like) in shapes.items():
            key = name if like.nbytes >= _LARGE else (kind, like.dtype)
            buckets.setdefault(key, {})[name] = like
        self.totals = {}
        flats = [self._fill(likes, terms) for likes in buckets.values()]
        chunks = [chunk for flat in flats for chunk in flat.split(_CHUNK // flat.itemsize)]
        summing: Future[Any] = self._communicator.submit(
            partial(_sum, self._communicator, chunks, self._algorithm)
        )
        report_reduced(summing, Reduced(self._generation, attempt), self._tell)

    def _fill(self, likes: Mapping[str, Tensor], terms: dict[str, Tensor]) -> Tensor:
        """One vector with their totals. It is a lone term's own memory, if that has their order."""
        strides = {n: torch.empty_like(like, device="meta").stride() for n, like in likes.items()}
        (name, like), *others = likes.items()
        if not others and name in terms and terms[name].stride() == strides[name]:
            self.totals[name] = terms.pop(name)
            return flattened(self.totals[name])
        sizes = [like.numel() for like in likes.values()]
        flat = torch.zeros(sum(sizes), dtype=like.dtype, device="cpu")
        for (name, like), memory in zip(likes.items(), flat.split(sizes), strict=True):
            self.totals[name] = memory.as_strided(like.shape, strides[name])
            if name in terms:
                self.totals[name].copy_(terms.pop(name))
        return flat


def _sum(communicator: Communicator, chunks: list[Tensor], algorithm: str | None) -> None:
    """A peer keeps all that it is sent, so only a small part is on its way at a time."""
    most = max(_IN_FLIGHT, sum([chunk.nbytes for chunk in chunks]) // _PART_IN_FLIGHT)
    flying: deque[tuple[Future[None], int]] = deque()
    for chunk in chunks:
        while sum([nbytes for _, nbytes in flying]) + chunk.nbytes > most:
            flying.popleft()[0].result()
        flying.append((communicator.all_reduce(chunk, algorithm), chunk.nbytes))
    when_all([future for future, _ in flying]).result()
