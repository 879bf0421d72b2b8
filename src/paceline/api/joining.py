"""`join`: check what the script has built, and take this process's place in the run."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.api import capabilities, splitting
from paceline.api.run import Run
from paceline.codecs import as_codec
from paceline.codecs.base import Codec
from paceline.codecs.kernels import compile_for
from paceline.comm.allreduce.worker import AllreduceExchange
from paceline.comm.background.exchange import BackgroundExchange
from paceline.comm.base import Exchange, TrainContext
from paceline.comm.coded.worker import CodedExchange
from paceline.comm.gossip.worker import GossipExchange
from paceline.comm.local import LocalExchange
from paceline.comm.outer import OuterAllreduceExchange, OuterCodedExchange
from paceline.comm.server.client import ServerExchange
from paceline.comm.shared import CentreExchange, SharedExchange
from paceline.comm.virtual.background import VirtualBackground, stays_with_sync
from paceline.comm.virtual.exchange import VirtualExchange
from paceline.comm.virtual.gossip import VirtualGossip
from paceline.comm.virtual.world import World
from paceline.coordinator import messages as m
from paceline.coordinator.policy import Strategy
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import RunFailed, UsageError
from paceline.net.link import Link
from paceline.net.messages import Announce, Leading
from paceline.net.secret import HEAD
from paceline.net.shared import host_identity, host_name
from paceline.optim.rules import rule_for
from paceline.parallel.exchange.borrowing import Lender
from paceline.parallel.exchange.gradients import GroupGradients
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.splits import Split, as_split
from paceline.state.devices import capacity
from paceline.state.frozen import LARGE
from paceline.state.gradients import Gradients
from paceline.state.layout import keep_freed_memory
from paceline.state.optimizers import Optimizers
from paceline.state.origin import ModelOrigin
from paceline.state.remote_state import RemoteOptimizerState
from paceline.state.replica import Replica
from paceline.state.saving import require_savable
from paceline.state.weight_files import Paths
from paceline.strategies import Sync, as_strategy
from paceline.strategies.background import Background
from paceline.version import __version__
from paceline.worker import placement
from paceline.worker.checks.drift import DriftCheck, SketchCheck
from paceline.worker.checks.guards import Guards
from paceline.worker.connecting import connect
from paceline.worker.evaluation import Evaluate, Evaluator
from paceline.worker.memory import RowLimit
from paceline.worker.pacing import Pacer
from paceline.worker.parts import SharedParts
from paceline.worker.placement import Placement, Simulation
from paceline.worker.resume.kept import require_keepable
from paceline.worker.resume.recovery import Recovery
from paceline.worker.serving import serve
from paceline.worker.session import Session
from paceline.worker.solo import SoloChannel, SoloWorld
from paceline.worker.spmd.collectives import refusal
from paceline.worker.worker import Worker


def join(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    strategy: str | Strategy | None = None,
    compress: str | Codec | None = None,
    parallel: str | Split | None = None,
    weights: Paths | None = None,
    batch_scheduler: Any = None,
    keep: Mapping[str, Any] | None = None,
    clip_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    micro_batch: int | None = None,
    evaluate: Evaluate | None = None,
) -> Run:
    """Join the run of the launcher, torchrun or srun. Without any, be a run of one worker.

    All workers take the main worker's weights and optimizer state, and then get random streams of
    their own. In a server, and in all but the first process of a split model, this call serves and
    then raises `SystemExit(0)`.

    Args:
        model: the plain model, on its device, or a list of them. One that was built on the meta
            device gets its values here, or under `parallel=` each process gets only its share.
        optimizer: one, or a list.
        strategy: a spec such as "smooth-switch:step=500", or an object such as `Async()`. The
            default is "sync". The launcher's `--strategy` wins over it.
        compress: a spec such as "top-k:ratio=0.01", or an object such as `PowerSGD()`. The
            launcher's `--compress` wins over it. It has no effect without a launcher.
        parallel: how to split the model among a group of processes: "pipeline:stages=2", say, or
            `Pipeline(stages=2)`. The loop must then use `run.backward`. The launcher's `--parallel`
            wins over it. It has no effect without a launcher.
        weights: for a model on the meta device, a safetensors file, a Hugging Face folder, or a
            list of those. Without it, the modules' own methods initialise them.
        batch_scheduler: one, or a list, stepped for every committed loader batch.
        keep: dicts, or objects with `state_dict()`, that every worker takes from the main one
            between epochs, so that a successor can carry on. Containers and tensors in a dict are
            restored in place, so put a copy of a constant there.
        clip_norm: the largest norm of an update's whole gradient.
        scaler: the `GradScaler` whose `scale(loss)` the script calls.
        micro_batch: the most samples in one piece.
        evaluate: from the committed model to numbers by name, for the launcher's view and log.
    """
    place = placement.current
    if place and place.joined:
        raise UsageError(
            "paceline.join was called a second time, and a launch is one run. Train the phases "
            "inside one block, or launch the script once for each."
        )
    if isinstance(model, list | tuple) and all(isinstance(each, nn.Module) for each in model):
        model = nn.ModuleList(model)
    _check_arguments(model, clip_norm, scaler, micro_batch, evaluate)
    assert isinstance(model, nn.Module)
    keep = {} if keep is None else keep
    require_keepable(keep)
    scaler = scaler if scaler and scaler.is_enabled() else None
    optimizers = Optimizers(optimizer, batch_scheduler)
    replica = Replica(model, optimizers.groups)
    origin = ModelOrigin.of(model, weights)
    place = place or placement.seek()

    own = as_strategy("sync" if strategy is None else strategy)
    chosen = as_strategy(place.job.strategy) if place and place.job.strategy else own
    remarks = []
    if strategy is not None and chosen != own:
        remarks.append(f"--strategy {chosen} takes the place of the script's {own}")
    own_codec = as_codec(compress)
    codec = as_codec(place.job.compress or compress) if place else None
    if place and own_codec and codec != own_codec:
        remarks.append(
            f"--compress {place.job.compress} takes the place of the script's {own_codec}"
        )
    split = _split_of(parallel, place, remarks)
    if origin:
        remarks += origin.remarks
        origin.install(optimizers, whole=not (split or placement.rehearsal))
        if split or placement.rehearsal:
            replica.defer(Lender(origin, model))
    chosen = chosen._resolved(_learning_rate(optimizers))
    obstacle = capabilities.obstacle_to_background(replica, optimizers, split, micro_batch)
    chosen = capabilities.choose_strategy(chosen, obstacle, place, remarks)
    options = chosen._options()
    clip_norm = None if clip_norm is None else float(clip_norm)
    remote_state, overlap = (
        RemoteOptimizerState(optimizers.members),
        options.get("overlap") is not False,
    )
    gradients = GroupGradients(replica) if split or replica.lender else Gradients(replica)
    context = TrainContext(
        replica, optimizers, gradients, remote_state, clip_norm, overlap, chosen, codec
    )
    exchange: m.ExchangeName = "local"
    if split and isinstance(place, Placement):
        if any(isinstance(each, nn.SyncBatchNorm) and each.training for each in model.modules()):
            raise refusal("SyncBatchNorm", f"parallel={split}")
        groups = place.workers // split._processes
        remarks += splitting.require_splittable(context, split, scaler is not None, groups)
    if place or chosen._needs_server:
        servers = place.servers if isinstance(place, Placement) else 1
        exchange = capabilities.choose_exchange(context, servers, remarks)
    if isinstance(place, Placement):
        capabilities.require_known_policy(chosen, exchange, place)
    if place and place.job.model_file:
        require_savable(model)
    if isinstance(place, Placement) and exchange == "server":
        capabilities.require_returnable(context, place.servers)
    if isinstance(place, Placement) and place.job.replicas > 1 and exchange != "server":
        hint = capabilities.way_to_servers(chosen) if exchange == "allreduce" else ""
        remarks.append(f"--replicas has no effect, since {chosen} uses no server here.{hint}")
    if isinstance(place, Placement) and replica.mostly_dormant and replica.layout.size >= LARGE:
        remarks.append(
            "most of the optimizer's parameters are frozen, and buffers for gradients have room "
            "for them all. Unless they are trained later, give it only those with requires_grad"
        )
    paced = isinstance(place, Placement) and place.job.cluster is not None
    outer = rule_for(chosen) if exchange == "allreduce" and chosen._steps_locally else None
    context = dataclasses.replace(
        context, coded_replies=bool(codec) and exchange == "server", paced=paced, outer=outer
    )
    if codec:
        compile_for(codec)
    if placement.role() == "worker":
        keep_freed_memory()
    scale = scaler.state_dict() if scaler else None
    coding, parting = (str(each) if each else None for each in (codec, split))
    settings = m.Settings(
        chosen.name,
        options,
        exchange,
        clip_norm,
        scale,
        coding,
        parting,
        replica.trained_bytes,
        bool(obstacle),
    )
    if place:
        place.joined = True
    if isinstance(place, Placement):
        worker = _launched(place, context, settings, keep, scaler, evaluate)
    elif place:
        worker = _simulated(place.world, context, settings, scaler, evaluate)
        worker.session.part_streams()
        if place.on_join:
            splits = as_split(parallel) is not None
            place.on_join(worker, ["compress"] * bool(own_codec) + ["parallel"] * splits)
    elif chosen._needs_server:
        worker = _simulated(SoloWorld(), context, settings, scaler, None)
    else:
        worker = _alone(context, settings, scaler)
    worker.micro_batch, worker.keep, worker.setting = micro_batch, keep, _setting(chosen, settings)
    if isinstance(worker.exchange, VirtualBackground):
        worker.setting = f"a simulation of {chosen}"  # which refuses more than a live run does
    if isinstance(place, Placement):
        worker.workers = place.workers // (split._processes if split else 1)
    if micro_batch:
        why = "micro_batch= needs run.step. Call that, or accumulate by counting batches"
        worker.choose_form("run", why)
    worker.attends = bool(keep)  # the main worker's loop may be what updates it
    if worker.session.is_main:
        for remark in remarks:
            worker.session.channel.send(m.Remark(remark))
    if placement.rehearsal:
        return placement.rehearsal(worker, str(parallel) if parallel else None)
    return Run(worker, place.job.model_file if place else None, isinstance(place, Simulation))


def _setting(strategy: Strategy, settings: m.Settings) -> str:
    """As a user would write it, with the servers that sparse gradients have brought."""
    if isinstance(strategy, Sync) and settings.exchange == "server":
        strategy = dataclasses.replace(strategy, via="server")
    return " with ".join(filter(None, [str(strategy), settings.codec, settings.parallel]))


def _split_of(
    parallel: str | Split | None, place: Placement | Simulation | None, remarks: list[str]
) -> Split | None:
    own = as_split(parallel)
    if not isinstance(place, Placement):
        remarks += [f"parallel={own} is not simulated: the model is whole"] if own and place else []
        return None
    split = as_split(place.job.parallel or parallel)
    if own and split != own:
        remarks.append(f"--parallel {place.job.parallel} takes the place of the script's {own}")
    return split


def _alone(context: TrainContext, settings: m.Settings, scaler: Any) -> Worker:
    channel = SoloChannel()
    channel.send(m.Hello(0, {}, settings, m.Site("")))
    session = Session(channel, 0, None)
    session.receive(m.Welcome)
    session.join()
    return Worker(
        context, session, LocalExchange(context, channel), Guards(context, scaler, True), scaler
    )


def _simulated(
    world: World,
    context: TrainContext,
    settings: m.Settings,
    scaler: Any,
    evaluate: Evaluate | None,
) -> Worker:
    world.send(m.Hello(0, {}, settings, m.Site("")))
    session = Session(world, 0, None)
    session.join()
    kind = VirtualGossip if settings.exchange == "gossip" else VirtualExchange
    if isinstance(context.strategy, Background) and not stays_with_sync(context, world):
        kind = VirtualBackground
    exchange = kind(context, world, settings.exchange, session.become)
    worker = Worker(
        context, session, exchange, Guards(context, scaler, False), scaler, pace=world.pace
    )
    if evaluate:
        worker.evaluator = evaluator = Evaluator(
            evaluate, context.replica.model, world, timed=False
        )

        def evaluate_committed() -> None:
            exchange.settle()
            context.replica.restore_buffers(context.replica.buffers)
            evaluator.now(world.coordinator.steps)

        world.evaluate = evaluate_committed
    return worker


def _launched(
    place: Placement,
    context: TrainContext,
    settings: m.Settings,
    keep: Mapping[str, Any],
    scaler: Any,
    evaluate: Evaluate | None,
) -> Worker:
    shared = settings.exchange == "shared"
    guards = Guards(context, scaler, False, shared and not context.strategy._steps_locally)
    process, traits, split = place, _traits(context, settings, keep), as_split(settings.parallel)
    if split:
        group = splitting.SplitGroup(process, context, split, traits)
        place = group.place
    elif place.address >= 0:
        place.launcher.send(Announce(settings.exchange))
    site = _site(context.replica, place.trusted and not split)._replace(machine=_machine(process))
    if (context.codec or split) and place.address >= 0:  # its gradients are not summed in place
        site = site._replace(host=str(place.address))
    hello = m.Hello(place.address, traits, settings, site, life=place.life)
    hello.process, hello.memory = (host_name(), os.getpid()), capacity(context.replica.devices)
    hello.away = bool(place.secret.head and place.secret.head.machine != HEAD)
    if place.address < 0:
        serve(place, context, hello)
        raise SystemExit(0)
    link, welcome = _connect(place, hello, group.release if split else None)
    exchange = group.exchange(link) if split else _exchange(place, context, settings, link)
    drift = DriftCheck(context) if settings.exchange == "allreduce" else None
    if isinstance(exchange, SplitExchange) and context.replica.lender:
        drift = SketchCheck(context)
        exchange.on_placed = drift.begin
    parts = SharedParts(context, keep, drift)
    session = Session(link, place.address, parts, lambda: place.launcher.send(Leading()))
    process.is_main = lambda: session.is_main
    process.finished = lambda: session.finished
    if not welcome.late:
        exchange.connect(welcome, fresh=False)
        session.join()
    session.part_streams()
    context.optimizers.streams = session.streams
    context.optimizers.around_step = lambda: session.watchdog.during("script")
    context.remote_state.watch()
    guards.note_settings()
    worker = Worker(context, session, exchange, guards, scaler)
    pinned = "group" if split and place.job.engine else hello.pinned
    worker.memory = RowLimit(
        welcome.limit, welcome.in_pieces, guarded=True, pinned=pinned, split=bool(split)
    )
    late = welcome if welcome.late else None
    try:
        worker.recovery = Recovery(worker, parts, place, settings.exchange, late)
    except UsageError as error:  # or it would pass for a lost worker, and be started again
        session.confess(error, None)
        raise
    worker.timeout = place.job.timeout
    if split:
        group.heed_followers(worker.recovery.give_notice)
    if evaluate:
        worker.evaluator = Evaluator(evaluate, context.replica.model, link)
    if place.job.cluster:
        pacer = Pacer(place.job.cluster, place.job.seed, process.address, linked=not shared)
        worker.pace = None if split else pacer  # each process of a group sleeps for itself
        worker.on_lease, worker.on_exit = pacer.begin, pacer.end
    return worker


def _connect(
    place: Placement, hello: m.Hello, release: Callable[[], None] | None
) -> tuple[Link, m.Welcome]:
    link = connect(place, hello)
    hello.site = hello.site._replace(near=not link.round_trip)
    link.send(hello)
    link.keep_alive(heartbeat_period(place.job.timeout))
    try:
        return link, link.expect(m.Welcome)
    except RunFailed:
        if m.Dismiss(None) in link.inbox:  # the run has finished while this worker was set aside
            if release:
                release()
            raise SystemExit(0) from None
        raise


def _exchange(
    place: Placement, context: TrainContext, settings: m.Settings, link: Link
) -> Exchange:
    if settings.exchange == "server":
        return ServerExchange(
            context, link, place.address, place.secret, place.job.timeout, place.life
        )
    if settings.exchange == "shared":
        kind = CentreExchange if context.strategy._steps_locally else SharedExchange
        return kind(context, link, place.address)
    if settings.exchange == "gossip":
        return GossipExchange(context, link, place.address, place.secret, place.job.timeout)
    if isinstance(context.strategy, Background):
        return BackgroundExchange(context, link, place.address, place.secret, place.job.timeout)
    group = CodedExchange if context.codec else AllreduceExchange
    if context.outer:
        group = OuterCodedExchange if context.codec else OuterAllreduceExchange
    return group(context, link, place.address, place.secret, place.job.timeout)


def _check_arguments(
    model: object, clip_norm: Any, scaler: object, micro_batch: object, evaluate: object
) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"join's first argument must be an nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise UsageError(
            "the model is wrapped in DistributedDataParallel, whose work paceline does. Pass the "
            "plain model, and remove init_process_group and any DistributedSampler."
        )
    if clip_norm is not None and not (
        isinstance(clip_norm, int | float) and 0 < clip_norm <= math.inf
    ):
        raise UsageError(f"clip_norm= is {clip_norm!r}, but must be a number above 0, or None.")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise UsageError(f"scaler= must be a torch.amp.GradScaler, not {type(scaler).__name__}.")
    if micro_batch is not None and not (type(micro_batch) is int and micro_batch > 0):
        raise UsageError(f"micro_batch= is {micro_batch!r}, but must be a whole number above 0.")
    if evaluate is not None and not callable(evaluate):
        raise UsageError("evaluate= must be a function from the model to numbers by name.")


def _learning_rate(optimizers: Optimizers) -> float | None:
    """The first group's, before any warm-up has lowered it."""
    group = optimizers.groups[0]
    rate = group.get("max_lr") or group.get("initial_lr") or group.get("lr")
    return float(rate) if rate else None


def _traits(context: TrainContext, settings: m.Settings, keep: Mapping[str, Any]) -> dict[str, str]:
    optimizers = context.optimizers
    traits = {
        "paceline's version": __version__,
        "strategy": f"{settings.strategy} {settings.options} through {settings.exchange}",
        "codec": str(settings.codec),
        "parallel": str(settings.parallel),
        "clip_norm": str(settings.clip_norm),
        "scaler": str(settings.scaler),
        "keep": str(sorted(map(str, keep))),
        "optimizer": ", ".join(type(member).__name__ for member in optimizers.members),
        "the optimizer's step hooks": str(optimizers.hooks),
        "batch_scheduler": ", ".join(type(s).__name__ for s in optimizers.schedulers) or "none",
    }
    for entry in context.replica.layout.entries:
        kind = "buffer" if entry.group is None else f"in group {entry.group}"
        traits[f"the model's {entry.name}"] = (
            f"{entry.dtype} {list(entry.shape)} (number {entry.index}, {kind}, strides "
            f"{list(entry.stride)})"
        )
    for name, parameter in context.replica.fixed.items():
        traits[f"the model's {name}"] = f"{parameter.dtype} {list(parameter.shape)} (not stepped)"
    if lender := context.replica.lender:
        traits["weights"] = lender.origin.trait()
    return traits


def _machine(place: Placement) -> str:
    """In a paced run, each process is behind the link that it has in the cluster file."""
    return str(place.address) if place.job.cluster and place.job.cluster.linked else host_identity()


def _site(replica: Replica, trusted: bool) -> m.Site:
    """NCCL's ports are neither authenticated nor encrypted, so it needs a `trusted` network."""
    devices = list(replica.devices)
    on_gpu = len(devices) == 1 and devices[0].type == "cuda"
    if trusted and on_gpu and torch.distributed.is_nccl_available():
        return m.Site(host_identity(), str(torch.cuda.get_device_properties(devices[0]).uuid))
    return m.Site(host_identity())
