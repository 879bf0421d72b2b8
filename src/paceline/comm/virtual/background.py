"""Virtual workers that step by themselves, and average their weights in the background.

Each has its own weights, buffers and optimizer state, and the `CommonWeights` of a live worker. Its
gradient is held until all have ended the batch. Then each steps, sends a fragment, and merges the
means that are due. The store has the main worker's model whenever it is needed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.codecs.kernels import compile_for
from paceline.codecs.quantize import Quantize
from paceline.comm.background.weights import CommonWeights, Fragment, OuterState, mean_of
from paceline.comm.base import TrainContext, step_whole
from paceline.comm.virtual.background_network import BackgroundNetwork
from paceline.comm.virtual.exchange import VirtualExchange
from paceline.comm.virtual.world import World
from paceline.coordinator import messages as m
from paceline.coordinator.exchange_time import ring_bytes
from paceline.optim.rates import matched_rate
from paceline.optim.rule import Tensors
from paceline.state.devices import copy_all
from paceline.state.optimizers import scale_all_
from paceline.strategies.background import Background


@dataclass
class _Pending:
    """A worker's leases of the batch in hand. It has several if another has died."""

    sums: dict[int, Tensor] = field(default_factory=dict)  # gradients of the summed loss
    weight: float = 0.0
    rows: int = 0


def network_for(context: TrainContext, world: World) -> BackgroundNetwork:
    assert isinstance(context.strategy, Background)
    replica = context.replica
    entries = sum([each.numel() for each in replica.parameters if each.requires_grad])
    return BackgroundNetwork(world.topology, context.strategy, entries, replica.trained_bytes)


def stays_with_sync(context: TrainContext, world: World) -> bool:
    """Whether `auto` would, with all workers of the cluster. If so, it says why."""
    network, everyone = network_for(context, world), range(len(world.cluster.workers))
    network.begin(everyone, world.share_seconds(everyone))
    if not network.chooser.plan and (news := network.chooser.news(closing=True)):
        world.send(m.Remark(news))
    return not network.chooser.plan


class VirtualBackground(VirtualExchange):
    def __init__(
        self,
        context: TrainContext,
        world: World,
        modelled: m.ExchangeName,
        become: Callable[[int, bool], None],
    ) -> None:
        super().__init__(context, world, modelled, become)
        assert isinstance(context.strategy, Background)
        compile_for(Quantize())
        self._network = self._links = network_for(context, world)
        self._own_states, self._matches_rate = True, context.strategy.match_rate
        self._served = context.strategy.via == "server"
        self._models: dict[int, list[Tensor]] = {}  # parameters and buffers, by worker
        self._outer: defaultdict[int, OuterState] = defaultdict(OuterState)
        self._pending: defaultdict[int, _Pending] = defaultdict(_Pending)
        self._known = list(world.team.live)  # workers that have had the run's state
        # While the workers are apart:
        self._weights: dict[int, CommonWeights] = {}
        self._dormant: set[int] = set()
        self._travelling: deque[list[dict[int, Fragment]]] = deque()  # by batch, part and worker
        self._sent = 0  # bytes, by each worker after the last batch

    def open(self) -> None:
        super().open()
        self._pending.clear()
        self._add_newcomers()

    def count_bytes(self, contribution: m.Contribution) -> None:
        contribution.sent = contribution.received = self._sent

    def submit(self, contribution: m.Contribution) -> None:
        worker, held = self.world.rank, self._context.gradients.held
        if contribution.touched:
            pending = self._pending[worker]
            pending.weight += contribution.weight
            pending.rows += contribution.samples
            for index, gradient in held.items():
                term = gradient * contribution.unit
                pending.sums[index] = term.add_(pending.sums.get(index, 0.0))
            for index, value in self._touched_buffers(contribution).items():
                self._models[worker][index].copy_(value)
        contribution.touched = []  # nothing is left for the store
        self._links.worked(worker, self._started, self._started + contribution.busy)
        super().submit(contribution)

    def settle(self) -> None:
        if self._models:
            shown = self._models.get(self.world.team.state_source()) or next(
                iter(self._models.values())
            )
            copy_all(list(self._store.weights.values()), shown)

    def leave(self) -> None:
        self.settle()
        super().leave()

    def _discard(self) -> None:
        self._pending.clear()

    def _update(self, update: m.Update) -> None:
        self._follow_team()
        if self._weights and self._dormant != self._context.replica.dormant():
            self._bring_together()
        if not self._weights and len(self._models) > 1:
            self._part()
        plan = self._links.plan
        pending, self._pending = self._pending, defaultdict(_Pending)
        for worker in self._models:
            self._step(worker, pending[worker])
        self._point_at(self._store.parameters)
        for worker, weights in self._weights.items():
            weights.note_rows(pending[worker].rows, plan)
        if not self._weights:
            return
        size = self._send(lambda each: each.next_fragment(plan, len(self._weights)))
        self._sent = size if self._served else ring_bytes(size, len(self._weights))
        self._merge(keeping=plan.delay)
        self._links.send(size)
        self._tell_user(closing=False)

    def _release(self, release: m.Release) -> bool:
        if release.grant.span:
            self._follow_team()
        elif self._models:
            self._bring_together()
            self.settle()
            self._add_newcomers()
            self._models = {}
            self._tell_user(closing=True)
        return super()._release(release)

    def _swap_in(self, worker: int, offered: Tensors | None) -> None:
        replica, model = self._context.replica, self._models[worker]
        copy_all(replica.committed[replica.buffers.start :], model[replica.buffers.start :])
        self._take_place_of(worker)
        self._swapped = True

    def _take_place_of(self, worker: int) -> None:
        self._use_state_of(worker)
        self._point_at({index: self._models[worker][index] for index in self._store.parameters})

    def _step(self, worker: int, pending: _Pending) -> None:
        if not pending.weight:
            return
        self._take_place_of(worker)
        scale_all_(list(pending.sums.values()), 1 / pending.weight)
        members, spread = self._context.optimizers.members, self._outer[worker].spread
        matches = self._matches_rate and self._weights
        with matched_rate(members, spread, len(self._models)) if matches else nullcontext():
            step_whole(self._context, pending.sums)

    def _part(self) -> None:
        self._dormant = self._context.replica.dormant()
        indices = [index for index in self._store.parameters if index not in self._dormant]
        self._weights = {
            worker: CommonWeights(model.__getitem__, indices, self._outer[worker])
            for worker, model in self._models.items()
        }

    def _send(self, changes: Callable[[CommonWeights], Iterable[Fragment]]) -> int:
        """Returns the bytes of one worker's."""
        parts = list(zip(*map(changes, self._weights.values()), strict=True))
        self._travelling.append([dict(zip(self._weights, part, strict=True)) for part in parts])
        return sum([part[0].size for part in parts])

    def _merge(self, keeping: int) -> None:
        """All but the fragments of the last so many batches."""
        while len(self._travelling) > keeping:
            for part in self._travelling.popleft():
                bits = next(iter(part.values())).plan.bits
                slices = zip(*[fragment.parcels for fragment in part.values()], strict=True)
                means = [mean_of(parcels, bits) for parcels in slices]
                for worker, fragment in part.items():
                    self._weights[worker].merge(fragment, means)

    def _follow_team(self) -> None:
        if self._models.keys() != self.world.team.live.keys():
            self._bring_together()
            self.settle()
            self._add_newcomers()

    def _bring_together(self) -> None:
        """The survivors exchange all that is left, and then have the same model."""
        live, size = self.world.team.live, 0
        if survivors := [worker for worker in self._models if worker in live]:
            self._models = {worker: self._models[worker] for worker in survivors}
        if self._weights.keys() - self._models.keys():  # no mean that is on its way will arrive
            self._travelling.clear()
            self._weights = {worker: self._weights[worker] for worker in self._models}
            for weights in self._weights.values():
                weights.forget_sent()
        if self._weights:
            size = self._send(lambda each: each.all_changes(self._links.plan, len(self._weights)))
            self._merge(keeping=0)
        for weights in self._weights.values():
            weights.end()
        self._weights, self._sent = {}, 0
        for entry in self._context.replica.layout.entries:  # buffers, and what has been unfrozen
            _make_alike([model[entry.index] for model in self._models.values()], entry.averaged)
        self._links.bring_together(live, size, self.world.now)

    def _add_newcomers(self) -> None:
        """Each gets the store's model, and a joiner also the state of a worker that was there."""
        live, model = self.world.team.live, self._store.weights.values()
        source = next((worker for worker in self._known if worker in live), self._known[0])
        for worker in [worker for worker in live if worker not in self._known]:
            self._outer[worker].restore_common(self._outer[source].common())
            self._copy_state(source, worker)
        self._models = {w: self._models.get(w) or [each.clone() for each in model] for w in live}
        self._known = list(live)
        self._links.begin(live, self.world.share_seconds(live))

    def _tell_user(self, closing: bool) -> None:
        chooser = self._links.chooser
        if chooser.plan and (news := chooser.news(closing)):
            self.world.send(m.Remark(news))


def _make_alike(values: Sequence[Tensor], averaged: bool) -> None:
    first, *others = values
    if not all(torch.equal(first, other) for other in others):
        mean = torch.stack(list(values)).mean(0) if averaged else first.clone()
        copy_all(list(values), [mean] * len(values))
