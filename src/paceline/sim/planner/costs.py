"""Times the real optimizer, codecs and server's arithmetic on a few of the script's gradients.

It spoils the weights, so the process must end afterwards.
"""

import dataclasses
import socket
import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import cycle, islice
from time import perf_counter

import msgspec
import torch
from torch import Tensor

from paceline.api.capabilities import choose_exchange, obstacle_to_background
from paceline.codecs import as_codec, decoding
from paceline.codecs.base import Codec
from paceline.codecs.collective import Factors, PowerSGD
from paceline.codecs.dgc import DGC
from paceline.codecs.kernels import compile_for
from paceline.codecs.quantize import Quantize
from paceline.comm.allreduce.flat import flat_steppers
from paceline.comm.background.weights import CommonWeights, OuterState, mean_of
from paceline.comm.base import TrainContext, step_whole
from paceline.comm.coded.factors import FactorFinder, product
from paceline.comm.coded.taps import pays
from paceline.comm.compression import Compressor
from paceline.comm.server.ownership import largest_share
from paceline.comm.server.replies import replies_for
from paceline.comm.server.store import Store
from paceline.comm.virtual.coding import factor_traffic, low_rank_traffic, payload_traffic
from paceline.coordinator import messages as m
from paceline.coordinator.exchange_time import Traffic, outgrows
from paceline.errors import UsageError
from paceline.optim.low_rank import LowRank, orthonormal
from paceline.sim.planner.profile import Basics, Option, ProfileRequest, ServerCosts, Travel
from paceline.state.devices import current_gpu
from paceline.state.gradients import all_finite
from paceline.strategies import Sync, as_strategy
from paceline.strategies.background import AveragingPlan, Background

_KEPT_BYTES = 256 << 20  # of gradients, beyond which one is enough
_CACHE_BYTES = 64 << 20
_TRIES = 6  # of each measurement. The first is cold
_TRIED_BYTES = 160 << 20  # after so many, two tries are enough
_OWNERS = 16  # of a fragment's slices, beyond which its arithmetic hardly grows

Gradient = dict[int, Tensor]


class Costs:
    def __init__(self, context: TrainContext, order: ProfileRequest) -> None:
        self._context = context
        self._order = order
        self._gradients: list[Gradient] = []
        self._travels: dict[Codec | None, Travel] = {}
        self._tries = max(2, min(_TRIES, _TRIED_BYTES // max(1, context.replica.layout.size)))
        self._filler = torch.empty(
            min(_CACHE_BYTES, 2 * context.replica.layout.size) // 4, device="cpu"
        )
        self._factors = (0.0, Traffic(0))  # the time to find them, and their bytes
        self._blocks: dict[int, Tensor] = {}

    def sample(self, finder: FactorFinder) -> None:
        """Keep the gradient that is held, which is that of an equal share of a batch."""
        held = self._context.gradients.held
        if self._context.replica.layout.size * len(self._gradients) > _KEPT_BYTES:
            self._gradients.pop(0)
        self._gradients.append(_cloned(held))
        start = _now()
        traffic = factor_traffic(finder, held, 0, self._order.workers)
        self._factors, self._blocks = (_now() - start, traffic), finder.blocks
        finder.clear()

    def basics(self) -> Basics:
        context, layout = self._context, self._context.replica.layout
        dense = _dense(self._gradients[-1])
        near = {i: torch.zeros_like(value) for i, value in dense.items()}
        far = {i: value.cpu() for i, value in near.items()}

        def each(work: Callable[[int, Tensor], object]) -> float:
            return self._time(lambda g: [work(i, v) for i, v in _dense(g).items() if i in near])

        return Basics(
            size=layout.size,
            check=self._time(lambda gradient: all_finite(gradient.values())),
            copy=each(lambda index, value: far[index].copy_(value)),
            add=each(lambda index, value: near[index].add_(value, alpha=0.5)),
            step=self._time(partial(step_whole, context)),
            socket=_loopback(),
            flat=flat_steppers(context) is not None,
            share=largest_share(layout, self._order.servers),
            gpu=any(device.type != "cpu" for device in context.replica.devices),
        )

    def options(
        self, gathers: bool, micro_batch: int | None, sized: bool
    ) -> tuple[list[Option], dict[str, str]]:
        """The choices that a run would allow, and why it would refuse the others.

        Args:
            gathers: the body needs all rows of a batch.
            sized: the batches are a loader's, and not a stream or a worker's own.
        """
        options: list[Option] = []
        refused = {}
        for choice in self._order.choices:
            strategy, codec = as_strategy(choice.strategy), as_codec(choice.codec)
            context = dataclasses.replace(self._context, strategy=strategy, codec=codec)
            try:
                exchange = choose_exchange(context, self._order.servers, [])
            except UsageError as error:
                refused[str(choice)] = str(error)
                continue
            cuts = isinstance(strategy, Sync) and strategy.split
            if gathers and cuts and (exchange == "server" or (codec and codec._takes_momentum)):
                refused[str(choice)] = "run.gather and SyncBatchNorm need all rows of a batch"
                continue
            if any(option.stands_for(choice) for option in options):
                continue
            if isinstance(strategy, Background):
                if why := self._why_not_background(gathers, micro_batch, sized):
                    refused[str(choice)] = why
                else:
                    options.append(Option(choice, exchange, self._in_background))
                continue
            if codec not in self._travels:
                self._travels[codec] = self._travel(codec)
            serving = self._serving(context) if exchange == "server" else None
            options.append(Option(choice, exchange, self._travels[codec], serving))
        return options, refused

    def _why_not_background(
        self, gathers: bool, micro_batch: int | None, sized: bool
    ) -> str | None:
        replica, optimizers = self._context.replica, self._context.optimizers
        if obstacle := obstacle_to_background(replica, optimizers, None, micro_batch):
            return f"averaging in the background does not go with {obstacle}"
        if gathers:
            return "run.gather and SyncBatchNorm would wait for the link in every batch"
        return None if sized else "they are predicted only for a loader that all workers share"

    @cached_property
    def _in_background(self) -> Travel:
        """The bits change its arithmetic little, so it is timed with the usual four."""
        replica, plan, workers = self._context.replica, AveragingPlan(1, 0, 4), self._order.workers
        compile_for(Quantize())
        indices = [index for index, each in enumerate(replica.parameters) if each.requires_grad]
        weights = CommonWeights(replica.live, indices, OuterState())
        owners = min(workers, _OWNERS)

        def average(_: object) -> None:
            for fragment in weights.next_fragment(plan, owners):
                mean_of(fragment.parcels[:1] * owners, plan.bits)  # its own slice, of all workers
                weights.merge(fragment, fragment.parcels)

        plain = self._travel(None)
        return msgspec.structs.replace(
            plain, entries=weights.entries, averaging=self._time(average)
        )

    def _tried(self) -> list[Gradient]:
        return list(islice(cycle(self._gradients), self._tries))

    def _time(self, work: Callable[[Gradient], object]) -> float:
        """The work may write to the gradient."""
        return _typical([self._cold(partial(work, _cloned(each))) for each in self._tried()])

    def _cold(self, work: Callable[[], object]) -> float:
        """In a run, the rest of a step has passed through the processor's cache meanwhile."""
        self._filler.zero_()
        return _timed(work)

    def _travel(self, codec: Codec | None) -> Travel:
        layout, order, gradient = self._context.replica.layout, self._order, self._gradients[-1]
        workers, dense = order.workers, _bytes(_dense(gradient))
        whole = _bytes(gradient) + sum(
            [layout.entries[i].size for i in self._context.replica.buffers]
        )
        rest = whole - dense
        if codec is None:
            return Travel(whole, Traffic(whole))
        if isinstance(codec, PowerSGD):
            thin = low_rank_traffic(codec, gradient, rest)
            return Travel(thin.size + thin.rest, thin, self._time(partial(_power, LowRank(codec))))
        if isinstance(codec, Factors):
            seconds, traffic = self._factors
            blocks = {
                index: block.repeat(workers, 1)
                for index, block in self._blocks.items()
                if pays(len(block) * workers, *gradient[index].shape)
            }
            combine = self._time(
                lambda g: [product(blocks[i], g[i]) if i in blocks else g[i].clone() for i in g]
            )
            traffic = traffic._replace(rest=traffic.rest + rest)
            return Travel(traffic.size + traffic.rest, traffic, seconds, combine=combine)
        return self._payloads(codec, dense, rest)

    def _payloads(self, codec: Codec, dense: int, rest: int) -> Travel:
        workers = self._order.workers
        codec = dataclasses.replace(codec, warmup=0) if isinstance(codec, DGC) else codec
        compile_for(codec)
        context = dataclasses.replace(self._context, strategy=as_strategy("sync"), codec=codec)
        compressor, parcels, encoding = Compressor(context, 0), [b""], []

        def pack(lease: m.Contribution) -> None:
            parcels[0] = msgspec.msgpack.encode(compressor.encode(lease))

        def unpack(_: object = None) -> dict[int, bytes]:
            return msgspec.msgpack.decode(bytearray(parcels[0]), type=dict[int, bytes])

        for gradient in self._tried():
            context.gradients.held = dict(gradient)
            lease = m.Contribution(0, 1, 1.0, 1.0, sorted(gradient), {}, share=1 / workers)
            encoding.append(self._cold(partial(pack, lease)))
        payloads, unpacking = unpack(), self._time(unpack)
        out = {index: torch.empty_like(context.replica.live(index)) for index in payloads}
        clear = self._time(lambda _: [value.zero_() for value in out.values()])
        decode = self._time(lambda _: _add_all(list(payloads.items()), out))
        decode += unpacking
        encode, size = _typical(encoding), sum(map(len, payloads.values()))
        traffic = payload_traffic(codec, size, dense, rest, workers)
        if traffic.summing == "sliced":  # a slice of each payload, and then all the sums
            combine = 2 * (clear + decode) + encode / workers
        else:
            combine = clear + decode * (1 if outgrows(size, dense, workers) else workers)
        return Travel(size + rest, traffic, encode, clear + decode, combine)

    def _serving(self, context: TrainContext) -> ServerCosts:
        context = dataclasses.replace(context, coded_replies=bool(context.codec))
        layout, replica = context.replica.layout, context.replica
        store = Store(context, range(len(replica.parameters)), replica.live, lambda message: None)
        store.reload(edited=True)
        replies, term = replies_for(context), m.Term(0, 1e-3, 1.0)  # small, so that none diverges
        mirror = _cloned(dict(store.parameters)) if replies else {}
        times: dict[str, list[float]] = {key: [] for key in ServerCosts.__struct_fields__}
        size = layout.size

        def timed(key: str, work: Callable[[], object]) -> None:
            times[key].append(self._cold(work))

        for version, gradient in enumerate(self._tried()[:4]):
            release = m.Release(0, m.Grant(m.Span(0, 0, 1), version, version, {}), lag=1.0)
            timed("offer", partial(store.offer, release))
            if replies:
                start, offered = _now(), store.offer(release)
                deltas = replies.reply(0, 0, store.parameters, release.grant, offered, 1).deltas
                times["reply"].append(_now() - start)
                payloads = [pair for delta in deltas or () for pair in delta]
                timed("read", partial(_add_all, payloads, mirror))
                size = sum([len(payload) for _, payload in payloads]) or layout.size
            store.staged[0] = _cloned(gradient)
            timed("arrival", partial(store.probe, m.Contribution(0, 1, 1.0, 1.0, [], {})))
            timed("fold", partial(store.fold, term))
            store.discard()
            timed("update", partial(list, store.apply(m.Update(version + 1, [term], 1.0, 0))))
        typical = {key: _typical(values) for key, values in times.items() if key != "reply_size"}
        return ServerCosts(reply_size=size, **typical)


def _power(low_rank: LowRank, gradient: Gradient) -> None:
    for index, value in gradient.items():
        if matrix := low_rank.matrix(index, value):
            q = matrix.right(p := orthonormal(matrix.left(value, 1.0)))
            matrix.commit(p, q, q)


def _add_all(payloads: list[tuple[int, bytes]], tensors: Gradient) -> None:
    for index, payload in payloads:
        decoding.add(payload, tensors[index], 1.0)


def _loopback() -> float:
    """Bytes a second. Without a loopback interface, nothing is known of it."""
    with (
        suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        near.setblocking(False)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        source, target = (memoryview(bytearray(b"1") * (16 << 20)) for _ in range(2))

        def send() -> None:
            sent = received = 0
            while received < len(source):
                with suppress(BlockingIOError):
                    sent += near.send(source[sent : sent + (1 << 20)])
                received += far.recv_into(target[received:])

        return len(source) / _typical([_timed(send) for _ in range(4)])
    return 1e12


def _now() -> float:
    if current_gpu():
        torch.accelerator.synchronize()
    return perf_counter()


def _timed(work: Callable[[], object]) -> float:
    start = _now()
    work()
    return _now() - start


def _typical(times: list[float]) -> float:
    return statistics.median(times[1:] or times or [0.0])


def _cloned(gradient: Gradient) -> Gradient:
    return {index: value.clone() for index, value in gradient.items()}


def _dense(gradient: Gradient) -> Gradient:
    return {index: value for index, value in gradient.items() if not value.is_sparse}


def _bytes(gradient: Gradient) -> int:
    parts = [(v._values(), v._indices()) if v.is_sparse else (v,) for v in gradient.values()]
    return sum([part.nbytes for each in parts for part in each])
