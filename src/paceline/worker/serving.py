"""What `join` does in a server process."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.comm.server.protocol import ServerProtocol
from paceline.comm.server.shard import Shard
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Notice, Pause, Paused, Save, Saved
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import RunFailed, UsageError, headline
from paceline.net import listen_for_peers
from paceline.net.hub import Hub
from paceline.recovery.checkpoint.files import section_of
from paceline.recovery.checkpoint.manifest import cursor_of
from paceline.state import randomness, tree
from paceline.state.devices import current_gpu
from paceline.state.fingerprint import Fingerprint
from paceline.worker.connecting import connect
from paceline.worker.coordinating.hosting import CoordinatorHost
from paceline.worker.parts import SharedParts
from paceline.worker.placement import Placement
from paceline.worker.resume import snapshots
from paceline.worker.resume.notice import NoticeHandler
from paceline.worker.resume.snapshots import Snapshot
from paceline.worker.resume.writer import Writer


def serve(place: Placement, context: TrainContext, hello: m.Hello) -> None:
    """Hold a shard until the run has ended, well or not."""
    if place.on_notice:  # again, since the script may have installed a handler that exits
        NoticeHandler(place.on_notice)
    if place.listener:
        _serve_with_coordinator(place, context, hello)
    else:
        _serve_apart(place, context, hello)


class Server(ServerProtocol):
    def __init__(
        self, place: Placement, context: TrainContext, hub: Hub, tell: Callable[[m.Message], None]
    ) -> None:
        self._parts = SharedParts(context, keep={})
        digests = self._parts.initial_digests()
        self._optimizers = context.optimizers
        _move_to_cpu(context)
        shard, frozen = Shard(context, hub, tell), self._parts.frozen()
        super().__init__(place.address, shard, place.servers, digests, tell, frozen)
        self._replicated = place.job.replicas > 1
        self._context = context
        self._seed = randomness.seed_of(randomness.capture())
        context.optimizers.around_step = self._stepping
        self._section = section_of(place.address)
        self._written: deque[Saved] = deque()  # from the writer's thread
        checkpoint_dir = place.checkpoint_dir
        self._writer = (
            Writer(place, checkpoint_dir, self._written.append) if checkpoint_dir else None
        )
        self._open_checkpoint = place.open_checkpoint
        # A later life needs it only if the run has yet to begin, and otherwise it may be gone.
        self._resumed = self._read() if place.checkpoint and not place.life else None

    def work(self) -> None:
        super().work()
        if self._written:
            self._tell(self._written.popleft())

    def _load(self, parts: dict[str, m.Blob]) -> None:
        self._parts.load(parts, on_server=True)
        self._optimizers.adapt_to_cpu()

    def _paused(self) -> Paused:
        if remark := self._optimizers.attributes.remark():
            self._tell(m.Remark(remark, once=True))
        return Paused(self._shard.digest() if self._replicated else None)

    def _save(self, token: str) -> None:
        assert self._writer
        self._writer.start(token, lambda: {self._section: self._shard.state()})

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Replicas draw the same random numbers. Other shards and other steps draw others."""
        randomness.seed_cpu(randomness.derive(self._seed, self._number, self._optimizers.steps))
        fixed = {name: p for name, p in self._context.replica.fixed.items() if _is_plain(p.data)}
        before = {name: Fingerprint([tensor.data]).take() for name, tensor in fixed.items()}
        yield
        for name, tensor in fixed.items():
            if Fingerprint([tensor.data]).take() != before[name]:
                raise UsageError(
                    f"the optimizer's step or a hook has changed {name}, which it does not step. "
                    "That change stays on the server, and would never reach the workers. Use the "
                    "strategy sync without servers, or make the change between epochs."
                )

    def _copy(self) -> m.Blob:
        """In a pause. An optimizer may draw random numbers, which a replica must draw too."""
        copy = {
            "settings": snapshots.settings_of(self._context),
            "weights": self._shard.weights,
            "shard": self._shard.state(),
            "seed": self._seed,
        }
        return tree.encode(copy, "the optimizer's state")

    def _inherit(self, number: int, state: m.Blob) -> None:
        copy = tree.decode(state, lazy=True)
        run = copy["settings"] | {"optimizers": None}
        snapshots.load_training_state(self._context, Snapshot(run, None))
        self._hold(number)
        for index, weight in self._shard.weights.items():
            copy["weights"][index].copy_to(weight)
        self._shard.restore([copy["shard"]])
        self._seed = copy["seed"]

    def _read(self) -> Snapshot:
        with self._open_checkpoint() as folder:
            snapshot, cursor = Snapshot.read(folder, self._address), cursor_of(folder)
        # The workers refuse another base model, and the first barrier has given this one theirs.
        snapshot.model = {**self._context.replica.named(), **(snapshot.model or {})}
        if cursor.strategy != self._context.strategy.name:
            snapshot.shards = [shard | {"rule": {}} for shard in snapshot.shards]
        elif rule := snapshot.run.get("rule"):  # the workers have made the outer steps so far
            snapshot.shards = [{"rule": rule, "version": cursor.version}]
        return snapshot

    def _restore(self) -> None:
        snapshot, self._resumed = self._resumed or self._read(), None
        snapshots.load_training_state(self._context, snapshot, self._shard.foreign)
        self._optimizers.adapt_to_cpu()
        self._shard.reload(edited=True)
        if snapshot.shards:
            stepped = snapshot.optimizer_parts[0] if snapshot.run["optimizers"] else {}
            self._shard.restore([shard | stepped for shard in snapshot.shards])


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return plain and tensor.is_contiguous()


def _move_to_cpu(context: TrainContext) -> None:
    """A server only adds and steps, and all that it receives and sends is in host memory."""
    if any(device.type != "cpu" for device in context.replica.devices):
        context.replica.move_to_cpu()
        context.optimizers.adapt_to_cpu()
        context.optimizers.load(context.optimizers.dump())  # moves the state to its parameters
        if current_gpu():  # the GPU is a worker's
            torch.accelerator.empty_cache()


def _serve_with_coordinator(place: Placement, context: TrainContext, hello: m.Hello) -> None:
    host = CoordinatorHost(place)
    host.resident = Server(place, context, host.hub, host.tell)
    hello.endpoint = place.coordinator
    host.tell(hello)
    try:
        host.run()
    except Exception as error:
        host.tell(_raised(error))
        host.finish()
        raise


def _serve_apart(place: Placement, context: TrainContext, hello: m.Hello) -> None:
    link = connect(place, hello)
    listener, hello.endpoint = listen_for_peers(link.local_host, place.secret)

    def from_coordinator() -> None:
        link.pump()
        while link.inbox:
            if isinstance(message := link.inbox.popleft(), Pause | Save | m.Copy | m.Inherit):
                server.work()  # a step that never ends must still be silence
                with link.kept_alive(period):  # these take as long as the shard is large
                    server.from_coordinator(message)
            else:
                server.from_coordinator(message)

    hub = Hub(listener, place.secret, lambda *arrival: server.from_worker(*arrival))
    hub.watch(link.fd, from_coordinator)
    server = Server(place, context, hub, link.send)
    link.send(hello)
    if place.job.replicas > 1 and place.checkpoint_dir:  # the run can go on without it
        NoticeHandler(lambda: link.send(Notice()))
    period, beat_at = heartbeat_period(place.job.timeout), 0.0
    try:
        while not server.dismissed:
            hub.serve(period)
            server.work()
            if time.monotonic() >= beat_at:
                link.send(m.Heartbeat())
                beat_at = time.monotonic() + period
    except Exception as error:
        if not (link.dismissed and isinstance(error, RunFailed)):
            link.send(_raised(error))
            raise
    finally:
        hub.close()
        link.close()


def _raised(error: Exception) -> m.Raised:
    return m.Raised(headline(error), isinstance(error, UsageError), None)
