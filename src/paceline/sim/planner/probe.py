"""Runs the script's loop on pieces of several sizes, and ends it before it can save anything."""

import os
import statistics
import sys
from collections import defaultdict
from functools import partial
from itertools import cycle, islice
from time import perf_counter

import msgspec
import torch
from torch import Tensor, nn

from paceline.cluster.description import Cluster
from paceline.comm.coded.factors import FactorFinder
from paceline.comm.virtual.world import World
from paceline.coordinator import messages as m
from paceline.sim.measure import be_apart
from paceline.sim.planner.costs import Costs
from paceline.sim.planner.profile import Profile, ProfileRequest
from paceline.state.schedulers import loose
from paceline.worker.worker import Worker

_SAMPLED = 3  # the first leases, which are cold. They give gradients, and no times
_MOST_ROUNDS = 12  # over all the sizes
_LEAST_ROUNDS = 2
_ENOUGH_SECONDS = 4.0
_BY_PIECE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class _MeasuringWorld(World):
    """One worker, whose pass is made long enough by lending the same batches again."""

    measures = True

    def __init__(self, order: ProfileRequest, result: int) -> None:
        super().__init__(Cluster.equal(1))
        self._wanted = order
        self._result = result
        self._sizes: list[int] | None = None  # of the script's batches, but for a short last one
        self._batches: int | None = None
        self._parts: list[float] = []  # of a batch, for each lease
        self._round = 1  # leases
        self._count = 0
        self._cold = True  # the only time so far is that of a first lease
        self._times: defaultdict[float, list[float]] = defaultdict(list)
        self._made: dict[int, float] = {}  # when each gradient of this lease was
        self._left: defaultdict[int, list[float]] = defaultdict(list)

    def joined(self, worker: Worker, own: list[str]) -> None:
        if "parallel" in own and not self._wanted.whole:
            self._leave(None)
        self._worker, self._own = worker, own
        self._costs = Costs(worker.context, self._wanted)
        self._finder = FactorFinder(worker.context)

    def send(self, message: m.Message) -> None:
        if isinstance(message, m.Hold):  # the script is on its way out of the loop
            self._finish()
        if isinstance(message, m.Arrive) and message.plan and message.plan.sizes != []:
            message.plan = self._replan(message.plan)
        super().send(message)

    def tell(self, sender: int, message: m.Message) -> None:
        super().tell(sender, message)
        for release in self.for_server:
            if isinstance(release, m.Release) and self._sizes and (span := release.grant.span):
                release.grant.span = self._again(span)
                release.grant.ahead = list(map(self._again, release.grant.ahead))

    def happened(self) -> None:
        if any(event["event"] == "epoch" for event in self.coordinator.out.take_events()):
            self._finish()

    def pace(self, contribution: m.Contribution) -> None:
        if not (contribution.samples and contribution.finite and contribution.touched):
            return
        part = contribution.share
        self._count += 1
        if self._count <= _SAMPLED:
            self._costs.sample(self._finder)
            self._times = defaultdict(list, {part: [contribution.busy]})  # until there are better
            if self._count == _SAMPLED:
                self._finder.taps.remove()
            return
        if self._cold:
            self._times, self._cold = defaultdict(list), False
        part = min(set(self._parts), key=lambda planned: abs(planned - part))
        self._times[part].append(contribution.busy)
        if part == self._parts[0] and self._made:
            end = max(self._made.values())
            for index, made in self._made.items():
                self._left[index].append((end - made) / contribution.busy)
        self._made = {}
        rounds = (self._count - _SAMPLED) / self._round
        spent = sum(map(sum, self._times.values()))
        enough = spent > _ENOUGH_SECONDS * (1 if rounds >= _LEAST_ROUNDS else 2)
        if self._count == len(self._parts) or (enough and rounds.is_integer()):
            self._finish()

    def _replan(self, plan: m.Plan) -> m.Plan:
        parts, most = [1.0], _SAMPLED + 4 * _MOST_ROUNDS
        if sizes := plan.sizes:
            self._batches, largest = len(sizes), max(sizes)
            self._sizes = sizes = sizes[:-1] if sizes[-1] < largest else sizes
            equal = largest / self._wanted.workers
            pieces = [min(largest, max(2, round(equal * k))) for k in (1, largest, 1 / 3, 2)]
            parts = [piece / largest for piece in dict.fromkeys(pieces)]
            # A scheduler may refuse to go beyond the script's last step.
            epochs = max(1, ((plan.last_epoch or 0) + 1) // len(plan.epoch_ends))
            most = min(most, self._batches * epochs) if self._scheduled else most
        self._round = len(parts)
        self._parts = [*parts[:1] * _SAMPLED, *parts * _MOST_ROUNDS][:most]
        self._watch()
        if not sizes:
            return plan
        # One more, so that the pass cannot end first.
        again = zip([*self._parts, 1.0], islice(cycle(sizes), most + 1), strict=False)
        cut = [min(size, max(2, round(size * part))) for part, size in again]
        return msgspec.structs.replace(plan, sizes=cut, epoch_ends=[len(cut)])

    @property
    def _scheduled(self) -> bool:
        optimizers = self._worker.context.optimizers
        return bool(optimizers.schedulers or (self._worker.form != "run" and loose(optimizers, ())))

    def _again(self, span: m.Span) -> m.Span:
        assert self._sizes
        return span._replace(batch=span.batch % len(self._sizes))

    def _watch(self) -> None:
        def note(index: int, parameter: Tensor) -> None:
            self._made[index] = perf_counter()

        self._finder.taps.install()
        for index, parameter in enumerate(self._worker.context.replica.parameters):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(note, index))

    def _finish(self) -> None:
        if not self._times:
            return
        replica = self._worker.context.replica
        entries = replica.layout.entries
        leaving = [(statistics.median(left), entries[i].size) for i, left in self._left.items()]
        with torch.no_grad():
            basics = self._costs.basics()
            options, refused = self._costs.options(
                self._worker.must_meet, self._worker.micro_batch, bool(self._sizes)
            )
        profile = Profile(
            batch=max(self._sizes) if self._sizes else None,
            batches=self._batches,
            curve=_rising({part: statistics.median(each) for part, each in self._times.items()}),
            leaving=sorted(leaving, reverse=True),
            basics=basics,
            options=options,
            refused=refused,
            micro_batch=self._worker.micro_batch,
            spmd=self._worker.runs_every_batch,
            by_piece=any(
                isinstance(module, _BY_PIECE) and module.training and getattr(module, "p", 1)
                for module in replica.model.modules()
            ),
            own=self._own,
        )
        self._leave(profile)

    def _leave(self, profile: Profile | None) -> None:
        with open(self._result, "wb") as result:
            result.write(msgspec.json.encode(profile))
        os._exit(0)


def _rising(times: dict[float, float]) -> list[tuple[float, float]]:
    """A smaller piece that seems the slower has met noise."""
    return [(part, min(t for p, t in times.items() if p >= part)) for part in sorted(times)]


if __name__ == "__main__":
    _probe = _MeasuringWorld(
        msgspec.json.decode(sys.argv[2], type=ProfileRequest), int(sys.argv[1])
    )
    be_apart(_probe, _probe.joined)
