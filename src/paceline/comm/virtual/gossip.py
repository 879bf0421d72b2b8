"""Gossip among virtual workers. The store holds the mean of their models, whenever it is needed."""

from collections.abc import Callable

from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.comm.virtual.exchange import VirtualExchange
from paceline.comm.virtual.network import PeerNetwork
from paceline.comm.virtual.world import World
from paceline.coordinator import messages as m
from paceline.optim.mixing import Mixing, Model
from paceline.optim.rule import Tensors
from paceline.state.devices import copy_all


class VirtualGossip(VirtualExchange):
    def __init__(
        self,
        context: TrainContext,
        world: World,
        modelled: m.ExchangeName,
        become: Callable[[int, bool], None],
    ) -> None:
        super().__init__(context, world, modelled, become)
        self._network = self._links = PeerNetwork(world.topology)
        self._paired = context.strategy._options()["mode"] == "pair"
        self._mixing = Mixing(context.replica.buffers.start)
        self._models: dict[int, list[Tensor]] = {}
        self._snapshots: dict[int, list[Tensor]] = {}  # that the script computes on
        self._met: set[int] = set()  # workers whose meeting is yet to be counted in bytes

    def open(self) -> None:
        super().open()
        committed = [*self._store.weights.values()]
        self._models = {worker: _cloned(committed) for worker in self.world.team.live}

    def count_bytes(self, contribution: m.Contribution) -> None:
        if contribution.worker in self._met:
            self._met.remove(contribution.worker)
            contribution.received = self._size
            contribution.sent = self._size if self._paired else 0

    def fetch_committed(self) -> None:
        self.settle()
        super().fetch_committed()

    def settle(self) -> None:
        models = [self._models[w] for w in self.world.team.live if w in self._models]
        if models:
            mean = [*self._store.weights.values()]
            copy_all(mean, models[0])
            for count, model in enumerate(models[1:], 2):
                self._mixing.approach(mean, model, 1 / count)

    def _model(self, worker: int) -> Model:
        if worker not in self._models:  # it has joined
            self.settle()
            self._models[worker] = _cloned([*self._store.weights.values()])
        return self._models[worker]

    def _update(self, update: m.Update) -> None:
        worker, peer, mixing = update.terms[0].worker, update.peer, self._mixing
        model, pushed = self._model(worker), self._store.staged.pop(worker)
        mixing.replace(model, pushed)
        given = None
        if peer is not None:
            self._met.add(worker)
            self._links.meet(worker, peer, self._size, self._paired, self.world.now)
            if self._paired:
                mixing.give(self._model(peer), given := _cloned(model))
        mixing.step(model, pushed)
        if given:
            mixing.take(model, given)
        elif peer is not None:
            mixing.approach(model, self._model(peer), 0.5)

    def _release(self, release: m.Release) -> bool:
        if release.grant.span is None and self._models:
            self.settle()
            self._links.gather(list(self.world.team.live), self._size, self.world.now)
            self._models, self._snapshots = {}, {}
        return super()._release(release)

    def _swap_in(self, worker: int, offered: Tensors | None) -> None:
        replica = self._context.replica
        if offered is not None:  # it fetches, but its own model and not the store's
            self._snapshots[worker] = _cloned(self._model(worker))
        snapshot, first = self._snapshots[worker], replica.buffers.start
        copy_all(replica.committed[first:], snapshot[first:])
        self._use_state_of(worker)
        self._point_at(dict(enumerate(snapshot[:first])))
        self._swapped = True


def _cloned(model: Model) -> list[Tensor]:
    return [value.clone() for value in model]
