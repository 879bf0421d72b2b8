"""`join` under `parallel=`: what can be split, and how a process takes its station in a group."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import torch
from torch import optim

from paceline.comm.base import Exchange, TrainContext
from paceline.coordinator.messages import Message
from paceline.coordinator.pauses import Notice, Saved
from paceline.errors import UsageError
from paceline.net.link import Link
from paceline.net.peers import host_towards
from paceline.parallel.base import LEAD, Runner, Station
from paceline.parallel.exchange.lane import Lane
from paceline.parallel.exchange.lead import Lead
from paceline.parallel.exchange.member import GroupMember, follow
from paceline.parallel.exchange.ties import Ties
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.splits import Hybrid, Pipeline, Split, TensorSplit
from paceline.recovery.checkpoint.parts import section_of_part
from paceline.strategies import Sync
from paceline.worker import endings
from paceline.worker.grouping import gather
from paceline.worker.pacing import Pacer
from paceline.worker.placement import Placement
from paceline.worker.resume.notice import NoticeHandler
from paceline.worker.resume.writer import Writer
from paceline.worker.split_losses import counts_of

# Those that step each element by itself, and so a shard as they would the whole.
_ELEMENTWISE: tuple[type, ...] = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam)
_ELEMENTWISE += (optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD)


def require_splittable(context: TrainContext, split: Split, scaled: bool, groups: int) -> list[str]:
    """Returns remarks."""
    kinds = [type(member) for member in context.optimizers.members]
    strategy, pipeline = context.strategy, isinstance(split, Pipeline)
    dreams = isinstance(split, Pipeline) and split.schedule == "pipedream"
    others = [kind.__name__ for kind in kinds if kind not in _ELEMENTWISE]
    embeddings = [each for each in context.replica.model.modules() if hasattr(each, "sparse")]
    reasons = {
        f"it needs the strategy sync over allreduce, not {strategy}. Leave out one of the two.": (
            not isinstance(strategy, Sync) or strategy.via == "server"
        ),
        "its groups exchange whole gradients. Leave out the codec.": context.codec,
        "it needs dense gradients. Use sparse=False, and another optimizer than SparseAdam.": (
            optim.SparseAdam in kinds or any(each.sparse is True for each in embeddings)
        ),
        "the model is on several devices. Put it on one: each process gets its own.": (
            len(context.replica.devices) > 1
        ),
        "LBFGS takes inner products over all parameters. Use another optimizer.": (
            optim.LBFGS in kinds
        ),
        f"{', '.join(others) or 'a step hook'} may not treat a shard as it does a whole tensor. "
        "Use one of torch's that step each element alone, such as SGD or AdamW, or a pipeline.": (
            not pipeline and (others or not context.optimizers.stock)
        ),
        "no stage sees the whole gradient of an update, for clip_norm= or scaler=. Leave those "
        "out, or use schedule=1f1b.": dreams and (scaled or context.clip_norm is not None),
        "its updates are not synchronous, so groups cannot share them. Launch one group, or use "
        "schedule=1f1b.": dreams and groups > 1,
    }
    for reason, applies in reasons.items():
        if applies:
            raise UsageError(f"parallel={split} cannot be used here: {reason}")
    if context.optimizers.stock:
        return []
    return [
        "each stage steps the optimizer with its own tensors alone. If this optimizer or its "
        "hooks combine several tensors, as in a global norm, it cannot be split."
    ]


class SplitGroup:
    """Only in a lead does the constructor return. A follower serves, and then exits."""

    def __init__(
        self, process: Placement, context: TrainContext, split: Split, traits: dict[str, str]
    ) -> None:
        size, cluster = split._processes, process.job.cluster
        rank, position = divmod(process.address, size)
        self._context = context
        links = gather(process, size, traits)
        host = host_towards(process.coordinator, process.secret)
        self._ties = ties = Ties(links, position, size, process.secret, process.job.timeout, host)
        self.release = ties.release
        self.place = replace(process, address=rank, workers=process.workers // size)
        """As the coordinator sees it, to which the group is one worker."""
        self._station = station = Station(
            context.replica.model,
            next(iter(context.replica.devices), torch.device("cpu")),
            ties.mail,
            state_factor(context.optimizers.members),
            count=counts_of,
        )
        if cluster:
            station.machines = cluster.workers[rank * size :][:size]
            if (slower := 1 / station.machines[position].speed - 1) > 0:
                station.pace = lambda seconds: time.sleep(seconds * slower)
        self._runner = runner_for(split, station)
        if position != LEAD:
            if lender := context.replica.lender:
                lender.available = lambda: False
            self._follow(process)
            raise SystemExit(0)

    def exchange(self, link: Link) -> Exchange:
        self._lead = lead = Lead(self._ties, link, self.place.address)
        lead.member = self._member(lead.tell)
        place = self.place
        if self._context.replica.lender:
            endings.after_script(lead.close)
        return SplitExchange(
            self._context, link, place.address, place.secret, place.job.timeout, lead
        )

    def heed_followers(self, give_notice: Callable[[], None]) -> None:
        """One that is told to leave takes its group with it."""
        self._lead.give_notice = give_notice

    def _follow(self, process: Placement) -> None:
        ties, lead = self._ties, self._ties.links[LEAD]

        def give_notice() -> None:
            process.launcher.send(Notice())
            lead.send(Notice())

        def begin() -> None:
            if process.checkpoint_dir:  # the checkpoint needs what this process holds
                exits.callback(NoticeHandler(give_notice).remove)
            if process.job.cluster:
                pacer = Pacer(process.job.cluster, process.job.seed, process.address, False)
                pacer.begin()
                exits.callback(pacer.end)

        with ExitStack() as exits:
            follow(self._member(lead.send), ties, cache(begin))

    def _member(self, tell: Callable[[Message], None]) -> GroupMember:
        place, algorithm = self.place, self._context.strategy._options().get("algorithm")
        lane = Lane(place.address, self._station.mail.position, self._ties.mesh, algorithm, tell)
        member, mail = (
            GroupMember(self._context, self._station, self._runner, lane),
            self._ties.mail,
        )

        def tell_lead(saved: Saved) -> None:
            mail.post(LEAD, ("saved", saved.token), [saved.files, saved.failure])

        if place.checkpoint_dir:
            writer, name = (
                Writer(place, place.checkpoint_dir, tell_lead),
                section_of_part(mail.position),
            )
            member.write_part = lambda token, part: writer.stream(token, name, part)
        return member


def state_factor(optimizers: list[optim.Optimizer]) -> float:
    """Roughly the bytes of state for each byte of a parameter."""

    def factor(optimizer: optim.Optimizer) -> float:
        options = optimizer.defaults
        if "betas" in options:
            return 2.0 + bool(options.get("amsgrad"))
        return bool(options.get("momentum")) + (not isinstance(optimizer, optim.SGD))

    return max(map(factor, optimizers))


def runner_for(split: Split, station: Station) -> Runner:
    """Each needs another part of torch that is slow to import."""
    match split:
        case Pipeline(schedule="pipedream"):
            from paceline.parallel.pipeline.dream import DreamRunner

            return DreamRunner(split, station)
        case Pipeline():
            from paceline.parallel.pipeline.runner import PipelineRunner

            return PipelineRunner(split, station)
        case TensorSplit():
            from paceline.parallel.tensor.runner import TensorRunner

            return TensorRunner(split, station)
    from paceline.parallel.tensor.hybrid import HybridRunner

    assert isinstance(split, Hybrid)
    return HybridRunner(split, station)
