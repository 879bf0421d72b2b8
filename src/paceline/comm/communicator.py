"""The collectives of a fixed set of processes. Allreduce and split models run on these.

Bytes go through shared memory inside a host, and over the mesh's links or NCCL between hosts.

Each call returns a future at once, and any number may be in flight. All members must make the same
collective calls in the same order. A sum has a fixed order, and every member gets the same bits.

Gloo is not used, since it waits a round trip for a receive to be announced, cannot be interrupted
or encrypted, and needs open ports.
"""

import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from itertools import count, pairwise
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from paceline.comm.nccl import Nccl
from paceline.comm.schedules import SCHEDULES, schedule_for
from paceline.coordinator.exchange_time import algorithm_for
from paceline.net.mesh import Mesh
from paceline.net.peer_state import Key, LinkFailed, Peer, Pending
from paceline.state.layout import bytes_of

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

_SEGMENT_BYTES = 512 << 10  # the first is summed and passed on while the others are on their way
_POINT_TO_POINT = -1  # in place of the number of a collective
_LAST_WAIT = 2.0  # seconds


class Communicator:
    """Args:
    peers: by position, with None for this process. A process that is alone needs no `mesh`.
    channel: tells apart the communicators of one generation.
    root: the position of the member that sums under "star".
    """

    def __init__(
        self,
        mesh: Mesh | None,
        peers: Sequence[Peer | None],
        generation: int,
        channel: int = 0,
        root: int | None = None,
    ) -> None:
        self.position, self.size = peers.index(None), len(peers)
        self.others = [*range(self.position + 1, self.size), *range(self.position)]
        self.root = root
        self.nccl: Nccl | None = None  # in place of the mesh, for the jobs of `submit`
        self.sent = self.received = 0  # bytes of payloads
        self._mesh = mesh
        self._peers = {position: peer for position, peer in enumerate(peers) if peer}
        self._scope = generation, channel
        self._operations = count()
        self._sends: Counter[int] = Counter()
        self._receives: Counter[int] = Counter()
        self._aborted = False
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def connected(self) -> Future[dict[int, str]]:
        """It gives the members that cannot be reached, and why."""

        async def wait() -> dict[int, str]:
            failures = {}
            for position, peer in self._peers.items():
                try:
                    await peer.linked
                except LinkFailed as error:
                    failures[position] = str(error)
            return failures

        return self._run(wait())

    @property
    def relayed(self) -> bool:
        """Whether the head relays some link of this member's."""
        return any(peer.relayed for peer in self._peers.values())

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Have it called when a link fails, even if no call is using that link."""
        for peer in self._peers.values():
            peer.on_failure = callback

    def on_channel(self, channel: int) -> "Communicator":
        """Of the same members, for calls that need no common order with this one's."""
        peers = [self._peers.get(position) for position in range(self.size)]
        return Communicator(self._mesh, peers, self._scope[0], channel)

    @property
    def owners(self) -> list[int]:
        """The members that combine the parcels of `reduce_with`."""
        return list(range(self.size)) if self.root is None else [self.root]

    def algorithm_for(self, nbytes: int, crossing: int = 0) -> str:
        return algorithm_for(nbytes, self.size, self.root is not None, crossing)

    def all_reduce(
        self, flat: Tensor, algorithm: str | None = None, crossing: int = 0
    ) -> Future[None]:
        """Replace a contiguous vector with its sum. Partial sums are rounded to its type.

        Leave it alone until the future is done. After a failure its contents mean nothing.
        """
        flat = flat.detach()
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        if self.nccl and not flat.is_cpu:
            return self.nccl.all_reduce(flat, algorithm)
        if self.nccl:
            self.nccl.all_reduce_from_host(flat, algorithm)
            self.sent += (moved := 2 * flat.nbytes * len(self.others) // self.size)
            self.received += moved
            return when_all([])
        algorithm = algorithm or self.algorithm_for(flat.nbytes, crossing)
        length = _SEGMENT_BYTES * (1 if algorithm in ("direct", "star") else self.size)
        segments = flat.split(length // flat.itemsize) if len(flat) and self.others else ()
        return when_all(
            [self._run(self._sum(next(self._operations), s, algorithm)) for s in segments]
        )

    def reduce_scatter(self, pieces: Sequence[Tensor]) -> Future[None]:
        """Each member has a piece for each. Its own becomes the sum of all those for it."""
        return self._run(self._reduce_scatter(next(self._operations), pieces))

    def reduce_with(
        self, parcels: Sequence[Buffer], combine: Callable[[list[memoryview]], bytes]
    ) -> Future[list[memoryview]]:
        """Each member has a parcel for each of the `owners`, and gets what each makes of its own.

        `combine` runs on the event loop, so it must be brief.
        """
        views = dict(zip(self.owners, [memoryview(each) for each in parcels], strict=True))
        return self._run(self._reduce_with(next(self._operations), views, combine))

    def all_gather(self, data: Buffer) -> Future[list[memoryview]]:
        """Every member's bytes, which may differ in length."""
        return self.all_to_all([data] * self.size)

    def all_to_all(self, parcels: Sequence[Buffer]) -> Future[list[memoryview]]:
        """Give each member its parcel, and get one from each."""
        views = [memoryview(parcel) for parcel in parcels]
        if self.nccl:
            received = self.nccl.all_to_all(views)
            self.sent += sum([len(views[other]) for other in self.others])
            self.received += sum([len(received[other]) for other in self.others])
            done: Future[list[memoryview]] = Future()
            done.set_result(received)
            return done
        return self._run(self._all_to_all(next(self._operations), 0, views))

    def broadcast(self, flat: Tensor, root: int) -> Future[None]:
        return self._run(self._broadcast(next(self._operations), flat, root))

    def send(self, member: int, buffers: Sequence[Buffer]) -> Future[None]:
        """It is done once the memory may change. Messages to one member keep their order."""

        async def send() -> None:
            self._sends[member] += 1
            views = [memoryview(buffer) for buffer in buffers]
            await self._send(member, _POINT_TO_POINT, self._sends[member], views)

        return self._run(send())

    def recv(self, member: int) -> Future[list[memoryview]]:
        async def recv() -> list[memoryview]:
            self._receives[member] += 1
            return await self._receive(member, _POINT_TO_POINT, self._receives[member])

        return self._run(recv())

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Run a job that waits for collectives on the communicator's thread, after earlier ones."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="paceline-comm", daemon=True)
            self._thread.start()
        self._jobs.put((job, future := Future[T]()))
        return future

    def abort(self) -> None:
        """Fail all calls in flight and all later ones. Any thread may call it, at any time."""
        self._aborted = True
        self._jobs.put(None)
        if self._mesh:
            self._mesh.cancel(list(self._peers.values()), *self._scope)

    @property
    def working(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def join(self, timeout: float | None = _LAST_WAIT) -> None:
        """After `abort`. A thread that leaves torch while Python exits would abort the process."""
        if self._thread:
            self._thread.join(timeout)

    @torch.no_grad()
    def _work(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            del entry, job, future

    def _run(self, work: Coroutine[Pending, None, T]) -> Future[T]:
        if self._mesh:
            return self._mesh.run(work)
        future: Future[T] = Future()
        try:
            work.send(None)
        except StopIteration as end:
            future.set_result(end.value)
        return future

    def _key(self, operation: int, part: int) -> Key:
        if self._aborted:
            raise LinkFailed("the group has been given up")
        return *self._scope, operation, part

    def _send(self, member: int, operation: int, part: int, views: list[memoryview]) -> Pending:
        assert self._mesh
        self.sent += sum(map(len, views))
        return self._mesh.send(self._peers[member], self._key(operation, part), views)

    async def _receive(self, member: int, operation: int, part: int) -> list[memoryview]:
        assert self._mesh
        views: list[memoryview]
        views = await self._mesh.receive(self._peers[member], self._key(operation, part))
        self.received += sum(map(len, views))
        return views

    async def _all_to_all(
        self, operation: int, part: int, views: Sequence[memoryview]
    ) -> list[memoryview]:
        sending = [self._send(other, operation, part, [views[other]]) for other in self.others]
        received = list(views)
        for other in self.others:
            (received[other],) = await self._receive(other, operation, part)
        for sent in sending:
            await sent
        return received

    async def _reduce_scatter(self, operation: int, pieces: Sequence[Tensor]) -> None:
        own = pieces[self.position]
        views = await self._all_to_all(operation, 0, [bytes_of(piece) for piece in pieces])
        add_in_order(own, views, self.position)

    async def _reduce_with(
        self,
        operation: int,
        views: dict[int, memoryview],
        combine: Callable[[list[memoryview]], bytes],
    ) -> list[memoryview]:
        owners = [other for other in self.others if other in views]
        sending = [self._send(owner, operation, 0, [views[owner]]) for owner in owners]
        if self.position in views:
            terms = [views[self.position]] * self.size
            for other in self.others:
                (terms[other],) = await self._receive(other, operation, 0)
            views[self.position] = own = memoryview(combine(terms))
            sending += [self._send(other, operation, 1, [own]) for other in self.others]
        for owner in owners:
            (views[owner],) = await self._receive(owner, operation, 1)
        for sent in sending:
            await sent
        return list(views.values())

    async def _broadcast(self, operation: int, flat: Tensor, root: int) -> None:
        if self.position != root:
            _land(flat, *await self._receive(root, operation, 1))
            return
        for sent in [self._send(other, operation, 1, [bytes_of(flat)]) for other in self.others]:
            await sent

    async def _sum(self, operation: int, flat: Tensor, algorithm: str) -> None:
        if algorithm in SCHEDULES:
            await self._follow(operation, flat, algorithm)
        elif algorithm == "direct":
            await self._reduce_scatter(operation, [flat] * self.size)
        elif algorithm == "star":
            await self._reduce(operation, flat, self.root or 0)
            await self._broadcast(operation, flat, self.root or 0)
        else:
            edges = [len(flat) * edge // self.size for edge in range(self.size + 1)]
            pieces = [flat[start:stop] for start, stop in pairwise(edges)]
            await self._reduce_scatter(operation, pieces)
            own = bytes_of(pieces[self.position])
            sums = await self._all_to_all(operation, 1, [own] * self.size)
            for other in self.others:
                _land(pieces[other], sums[other])

    async def _reduce(self, operation: int, flat: Tensor, root: int) -> None:
        views = [bytes_of(flat)] * self.size
        if self.position != root:
            await self._send(root, operation, 0, views[:1])
            return
        for other in self.others:
            (views[other],) = await self._receive(other, operation, 0)
        add_in_order(flat, views, root)

    async def _follow(self, operation: int, flat: Tensor, algorithm: str) -> None:
        sends: Counter[int] = Counter()
        receives: Counter[int] = Counter()
        for step in schedule_for(algorithm, self.position, self.size, len(flat)):
            sending = []
            for transfer in step.sends:
                sends[transfer.peer] += 1
                view = bytes_of(flat[transfer.start : transfer.stop])
                sending.append(self._send(transfer.peer, operation, sends[transfer.peer], [view]))
            for sent in sending:
                await sent
            for transfer in step.receives:
                receives[transfer.peer] += 1
                (view,) = await self._receive(transfer.peer, operation, receives[transfer.peer])
                own = flat[transfer.start : transfer.stop]
                if transfer.add:
                    add_in_order(own, [bytes_of(own), view], 0)
                else:
                    _land(own, view)


def add_in_order(own: Tensor, terms: Sequence[memoryview], position: int) -> None:
    """Replace `own`, which is the term at `position`, with the sum of all from first to last.

    It spoils the first term.
    """
    if not len(own) or len(terms) == 1:
        return
    tensors = [torch.frombuffer(term, dtype=own.dtype) for term in terms]
    tensors[position] = out = torch.frombuffer(bytes_of(own), dtype=own.dtype)
    total, *middle, last = tensors
    for term in middle:
        total.add_(term)
    torch.add(total, last, out=out)


def _land(flat: Tensor, view: memoryview) -> None:
    if len(view):
        torch.frombuffer(bytes_of(flat), dtype=torch.uint8).copy_(
            torch.frombuffer(view, dtype=torch.uint8)
        )


def when_all(futures: list[Future[None]]) -> Future[None]:
    """Done when all are, so that none still uses its memory."""
    if len(futures) == 1:
        return futures[0]
    whole: Future[None] = Future()
    finished = count(1)

    def finish(_: object) -> None:
        if next(finished) < len(futures):
            return
        if error := next(filter(None, (future.exception() for future in futures)), None):
            whole.set_exception(error)
        else:
            whole.set_result(None)

    for future in futures:
        future.add_done_callback(finish)
    if not futures:
        finish(None)
    return whole
