"""The worker's half of every allreduce: plain, under a codec, or of a split model.

It drives `GroupProtocol` with the link to the coordinator, and makes each group's communicators.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from paceline.comm import nccl
from paceline.comm.allreduce.host import Host, SharedGather
from paceline.comm.averaging import Averager
from paceline.comm.base import Exchange, TrainContext
from paceline.comm.catchup.source import CatchupSource
from paceline.comm.communicator import Communicator
from paceline.comm.protocol import Steps
from paceline.comm.spmd import SpmdProtocol
from paceline.coordinator.catchup import Catchup, ServeCatchup
from paceline.coordinator.messages import Dismiss, Gone, Grant, Message
from paceline.coordinator.rounds import (
    Apply,
    Formed,
    Publish,
    Recall,
    Reduce,
    Reduced,
    Regroup,
    Roster,
)
from paceline.errors import UsageError
from paceline.net.link import Link, reject
from paceline.net.mesh import Mesh
from paceline.net.peer_state import LinkFailed, Peer
from paceline.net.secret import Secret
from paceline.state import schedulers

T = TypeVar("T")


class GroupExchange(Exchange):
    """A subclass supplies the rest of `protocol.Backend`."""

    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        super().__init__(context)
        self._link = link
        self._rank = rank
        self._secret = secret
        self._timeout = timeout
        self._algorithm: str | None = context.strategy._options().get("algorithm")
        self._catchup_source = CatchupSource(context, link, self._listen, timeout)
        self.protocol = SpmdProtocol(rank, self, link.inbox, link.send)  # type: ignore[arg-type]
        self._regroup = Regroup(0, [[rank]], False, False)
        self._mesh: Mesh | None = None
        self._headers = Communicator(None, [None], 0)  # of all workers
        self._tensors = Communicator(None, [None], 0)  # of the hosts' leaders
        self._sole_host: Host | None = None  # in place of both, if all workers share memory
        self._nccl: nccl.Nccl | None = None  # it lasts for as long as the leaders are the same
        self._retired: list[Communicator] = []

    def next_grant(self) -> Grant:
        grant = self.drive(self.protocol.next_grant())
        if grant.span and self._catchup_source.courses:
            self._catchup_source.keep_pace()
        if not grant.append:
            self.forget()
        return grant

    def averager(self) -> Averager:
        """For an SPMD window that has just opened."""
        raise NotImplementedError

    def drive(self, steps: Steps[T]) -> T:
        """Run a part of the protocol to its end."""
        protocol = self.protocol
        if protocol.in_window:  # it may not wait at all, and must still hear of a recall
            self._link.pump()
        try:
            while True:
                next(steps)
                if isinstance(protocol.awaited, SharedGather):
                    protocol.awaited.wait(self._has_news, self._link.fd)
                else:
                    self._link.wait(protocol.awaited)
        except StopIteration as end:
            result: T = end.value
        return result

    def hurry(self) -> None:
        self.protocol.recall()

    def leave(self) -> None:
        self._retire_communicators()
        self._catchup_source.leave()
        if self._nccl:
            self._nccl.abort()
            self._nccl.join()
        if self._mesh:
            self._mesh.close()
        for communicator in self._retired:
            communicator.join()

    def hear(self, message: Message) -> None:
        if isinstance(message, ServeCatchup):
            self._catchup_source.serve(message)
        elif isinstance(message, Publish) and self._nccl:
            self._nccl.store.deliver(message.key, message.value)
        else:
            reject(message, Publish | Catchup)  # of an earlier group, or from when it joined

    def dissolve(self) -> None:
        self._retire_communicators()

    def begin_round(self, attempt: Reduce, overlap: bool) -> None:
        pass

    def before_headers(self) -> Future[Any] | None:
        return None

    def gather(self, data: bytes) -> Future[Any]:
        return (self._sole_host or self._headers).all_gather(data)

    def scatter(self, data: memoryview, cuts: list[slice]) -> Future[Any]:
        """Each member gets its cut of every member's bytes. All must pass the same cuts."""
        if self._sole_host:
            return self._sole_host.all_gather(data, cuts[self.protocol.members.index(self._rank)])
        return self._headers.all_to_all([data[cut] for cut in cuts])

    def payload(self) -> bytes:
        return b""

    @property
    def bandwidth(self) -> float:
        return self._mesh.bandwidth if self._mesh else 0.0

    def crossing_bytes(self) -> int:
        return self._mesh.crossing_bytes() if self._mesh and self._tensors.size > 2 else 0

    def traffic(self) -> tuple[int, int] | None:
        return None

    def _has_news(self) -> bool:
        self._link.pump()
        return bool(self._link.inbox)

    def forget(self) -> None:
        """What has been submitted has been applied, or never will be."""
        self._context.gradients.reset()

    def _applied(self, update: Apply) -> None:
        self.forget()
        schedulers.follow(self._context.optimizers, update.schedulers)
        self._context.optimizers.schedule(self._context.optimizers.steps + update.batches)

    def _endpoints(self, regroup: Regroup) -> list[tuple[str, int]]:
        """For the offer. A worker listens only once it has peers that it needs links to."""
        self._regroup = regroup
        if regroup.reconnect and self._nccl:
            self._nccl.abort()
            self._nccl = None
            self._link.overhear(None)
        return [self._listen().endpoint] if self._needs_mesh(regroup) else []

    def _needs_mesh(self, regroup: Regroup) -> bool:
        return len(regroup.hosts) > 1

    def _listen(self) -> Mesh:
        self._mesh = self._mesh or Mesh(self._link.local_host, self._secret, self._timeout)
        return self._mesh

    def _connect(self, roster: Roster) -> None:
        """Make the group's communicators. The coordinator is told when they are ready."""
        workers, regroup = sorted(roster.endpoints), self._regroup
        mesh, generation = self._mesh, roster.generation
        if not (mesh and roster.endpoints[self._rank]):
            workers, mesh = [self._rank], None
        peers = link_to(mesh, roster, workers, self._rank, 0)
        self._headers = Communicator(mesh, [peers[worker] for worker in workers], generation)
        leaders = self._leaders if self._rank in self._leaders else [self._rank]
        self._tensors = Communicator(mesh, [peers[worker] for worker in leaders], generation, 1)
        gpus = leaders if regroup.nccl else regroup.gpus
        started = self._use_nccl(gpus) if self._rank in gpus and len(gpus) > 1 else None
        report_formed(self._headers, workers, generation, self._link.send, started)

    @property
    def _leaders(self) -> list[int]:
        """Those who sum between the hosts. One stands for all that use NCCL, if not all do."""
        return [host[0] for host in self._regroup.hosts if host[0] not in self._regroup.gpus[1:]]

    def _use_nccl(self, gpus: list[int]) -> Future[None]:
        """NCCL itself waits for ever on a dead peer of its machine, or on a silent one, and the
        script's thread may be waiting for the GPU. So the event loop aborts it."""
        generation, send = self._regroup.generation, self._link.send
        if self._nccl:  # its calls must have one order, so the last group's go first
            for retired in self._retired:
                self._tensors.submit(partial(retired.join, None))
        else:
            (device,) = self._context.replica.devices
            store = nccl.Rendezvous(lambda key, value: send(Publish(generation, key, value)))
            form = partial(nccl.form_group, store, gpus.index(self._rank), len(gpus), device)
            self._nccl = nccl.Nccl(store, form, self._timeout, device)
        group, members = self._nccl, self.protocol.members
        self._tensors.nccl = group if self._regroup.nccl else None

        def give_up(why: str) -> None:
            group.abort()
            send(Reduced(generation, 0, why))

        def overhear(message: Message) -> None:
            match message:  # after any of these the group is formed anew, or is left
                case Gone(address) if address in members:
                    group.abort()
                case Recall(urgent=True) | Dismiss(reason=str()):
                    group.abort()

        self._headers.on_failure(give_up)
        self._link.overhear(overhear)
        return group.connected

    def _route(self, root: int | None) -> None:
        """Have the sums go through the head, if `root` names a worker there."""
        root = self._regroup.gpus[0] if root in self._regroup.gpus else root
        self._tensors.root = None if root is None else self._leaders.index(root)

    def _retire_communicators(self) -> None:
        self._headers.abort()
        self._tensors.abort()
        self._retired = [each for each in {*self._retired, self._tensors} if each.working]

    def _require_dense(self) -> None:
        for index, gradient in self._context.gradients.held.items():
            if gradient.is_sparse:
                raise UsageError(
                    f"{self._context.replica.layout.entries[index].name} has a sparse gradient, "
                    "which allreduce cannot carry. Use the strategy sync:via=server."
                )


def link_to(
    mesh: Mesh | None, roster: Roster, workers: Sequence[int], rank: int, position: int
) -> dict[int, Peer | None]:
    """Each worker's process at that position, and None for this worker's."""
    others = [worker for worker in workers if worker != rank]
    endpoints = [roster.endpoints[worker][position] for worker in others]
    peers = mesh.connect(roster.generation, endpoints, roster.redial) if mesh else []
    return {rank: None, **dict(zip(others, peers, strict=True))}


def report_formed(
    communicator: Communicator,
    workers: Sequence[int],
    generation: int,
    tell: Callable[[Message], None],
    nccl_started: Future[None] | None = None,
) -> None:
    """Tell the coordinator when every link works and any NCCL group has started, or why not."""

    def linked(connected: Future[dict[int, str]]) -> None:
        if failures := connected.result():
            far = [workers[position] for position in failures]
            tell(Formed(generation, None, next(iter(failures.values())), far))
        elif nccl_started:
            nccl_started.add_done_callback(finished)
        else:
            finished(connected)

    def finished(future: Future[Any]) -> None:
        failure = str(error) if (error := future.exception()) else None
        tell(Formed(generation, relayed=communicator.relayed, nccl_failure=failure))

    communicator.connected().add_done_callback(linked)


def report_reduced(
    attempt: Future[tuple[int, int] | None], answer: Reduced, tell: Callable[[Message], None]
) -> None:
    """Tell the coordinator when a led attempt has ended, and its traffic if that is counted."""

    def finished(_: object) -> None:
        if error := attempt.exception():
            answer.failure = str(error) if isinstance(error, LinkFailed) else repr(error)
        else:
            answer.traffic = attempt.result()
        tell(answer)

    attempt.add_done_callback(finished)
