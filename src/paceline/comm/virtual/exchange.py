"""The tensors of all virtual workers and of their server, around the script's one model.

A worker's gradient is computed at the moment of its grant, when the model *is* the weights that it
would have fetched, and is then held until its virtual arrival. So weights are swapped only under
strategies whose workers compute on others than the committed ones.

Workers share one random stream, whose draws are as independent as they would be apart. Every
exchange but gossip is computed as if through one server, and only its times are those of the
exchange that a live run would choose.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.comm.base import Exchange, TrainContext
from paceline.comm.server.ownership import largest_share
from paceline.comm.server.replies import replies_for
from paceline.comm.server.store import Store
from paceline.comm.virtual.coding import Coding
from paceline.comm.virtual.network import AllreduceNetwork, Network, ServerNetwork
from paceline.comm.virtual.world import SERVER, World
from paceline.coordinator import messages as m
from paceline.coordinator.exchange_time import Lead, Traffic, allreduce_time
from paceline.optim.rule import Tensors
from paceline.state import tree


class VirtualExchange(Exchange):
    """The exchange of a simulated run.

    Args:
        modelled: the exchange whose timing it has.
        become: told which worker the script is now, and whether that is the main one.
    """

    def __init__(
        self,
        context: TrainContext,
        world: World,
        modelled: m.ExchangeName,
        become: Callable[[int, bool], None],
    ) -> None:
        super().__init__(context)
        self.world = world
        self.modelled = modelled
        self.spmd = False  # every worker would be running the loop's body for this batch
        self._become = become
        layout = context.replica.layout
        self._store = Store(
            context,
            range(len(layout.entries)),
            self._committed,
            lambda said: world.tell(SERVER, said),
        )
        self._coding = Coding(context, world.team)
        if modelled == "allreduce":
            self._store.rule.correct = self._coding.correct  # type: ignore[method-assign]
        world.on_answer = self._store.hear
        self._size = sum(entry.size for entry in layout.entries)
        self._network = self._choose_network()
        self._digest: str | None = None  # of the model, when the last pass ended
        self._swapped = False
        self._copies: dict[int, dict[int, Tensor]] = {}  # of workers that step their own
        self._states: dict[int, list[Any]] = {}  # of their optimizers, if each has its own
        self._own_states = modelled == "shared" or context.strategy._own_optimizer
        self._state_digest: str | None = None  # of the main worker's, when the last pass ended
        self._versions: defaultdict[int, int] = defaultdict(int)  # that each last fetched
        self._rested: defaultdict[int, float] = defaultdict(float)  # since when each has waited
        self._granted = self._started = 0.0  # of the lease in hand
        self._last_grant: m.Grant | None = None
        self._replies = replies_for(context)
        self._traffic = Traffic(0)  # the most that a worker has for this round's allreduce
        self._keeps = False  # the lease in hand is an inner step

    def open(self) -> None:
        self._coding.open()
        if self._digest:
            self._network.reopen(self.world.team.live, self.world.now)
        self._store.reload(edited=self._digest != self._context.replica.digest())
        if self._states and self._state_digest != self._digest_state():
            self._states.clear()  # all take the script's edit
        elif self._states:  # the script may have loaded the same again
            self._states[self.world.rank] = [
                each.state for each in self._context.optimizers.members
            ]

    def count_bytes(self, contribution: m.Contribution) -> None:
        if self.modelled != "shared":
            super().count_bytes(contribution)
        if self.modelled != "allreduce":
            contribution.sent -= self._coding.push(contribution)
            return
        workers = len(self.world.team.live)
        traffic = self._coding.allreduce(contribution, workers)
        self._traffic = max(self._traffic, traffic, key=lambda each: each.size + each.rest)
        if self._context.codec:
            contribution.sent = traffic.sent(workers)
        contribution.received = contribution.sent

    def submit(self, contribution: m.Contribution) -> None:
        world, held = self.world, self._context.gradients.held
        tensors = {i: value.clone() for i, value in self._touched_buffers(contribution).items()}
        tensors |= {index: held[index] for index in contribution.touched if index in held}
        self._store.staged[world.rank] = tensors
        contribution.fetching = max(0.0, self._started - self._granted)
        contribution.waited = self._started - self._rested[world.rank]
        done = self._rested[world.rank] = self._started + contribution.busy
        world.at(done, self._push, contribution, self._keeps)

    def next_grant(self) -> m.Grant:
        world, store = self.world, self._store
        if self._swapped:
            self._point_at(store.parameters)
            self._swapped = False
        while world.for_server or not world.pass_over:
            if not world.for_server:
                world.step()
                continue
            match message := world.for_server.popleft():
                case m.Release() if self._release(message):
                    return message.grant
                case m.Update():
                    self._update(message)
                case m.Fold():
                    store.fold(message.term)
                case m.Discard():
                    self._discard()
                case m.Gone():
                    store.forget(message.address)
                    self._copies.pop(message.address, None)
                    self._coding.forget(message.address)
                    if self._replies:
                        self._replies.forget(message.address)
        assert self._last_grant
        self._enter(world.team.elect())
        self._use_state_of(world.rank)
        if world.cut:
            world.end_for_all(stop=False)
        return self._last_grant

    def fetch_committed(self) -> None:
        for index, value in self._store.parameters.items():
            self._context.replica.live(index).copy_(value)

    def settle(self) -> None:
        """Bring the store up to date, for `evaluate=`. With a server it always is."""

    def close(self) -> None:
        self._coding.close()
        self._copies.clear()
        self._digest = self._context.replica.digest()
        if self._states:
            self._state_digest = self._digest_state()

    def leave(self) -> None:
        self._coding.close()
        if self._swapped:
            self._point_at(self._store.parameters)

    def _committed(self, index: int) -> Tensor:
        replica = self._context.replica
        return replica.committed[index] if index in replica.buffers else replica.live(index)

    def _digest_state(self) -> str:
        return tree.digest([state["state"] for state in self._context.optimizers.dump()])

    def _choose_network(self) -> Network:
        world, layout = self.world, self._context.replica.layout
        if self.modelled == "shared":
            return Network(world.topology)
        if self.modelled == "allreduce":
            return AllreduceNetwork(world.topology, led=self._context.strategy._steps_locally)
        return ServerNetwork(world.topology, largest_share(layout, world.servers))

    def _push(self, contribution: m.Contribution, kept: bool) -> None:
        world = self.world
        if contribution.worker in world.team.live:
            arrival = self._network.push(contribution.worker, contribution.sent, world.now, kept)
            if arrival > world.now:
                world.at(arrival, self._arrive, contribution)
            else:
                self._arrive(contribution)

    def _arrive(self, contribution: m.Contribution) -> None:
        if contribution.worker in self.world.team.live:
            self._store.probe(contribution)
            self.world.tell(SERVER, contribution)

    def _discard(self) -> None:
        self._store.discard()

    def _update(self, update: m.Update) -> None:
        if self.modelled == "shared":
            self._use_state_of(update.terms[0].worker)
        ready = self._store.ready(update)
        assert ready, "the coordinator answers at once"
        for _ in self._store.apply(update):
            pass
        self._context.optimizers.own_keys |= self._store.own_keys
        if isinstance(self._network, AllreduceNetwork):
            self._network.reduce(self.world.team.live, self._allreduce_seconds(), self.world.now)

    def _allreduce_seconds(self) -> float:
        context, topology, live = self._context, self.world.topology, self.world.team.live
        traffic, self._traffic = self._traffic, Traffic(0)
        lead: Lead = "spmd" if self.spmd else "pieces"
        return allreduce_time(
            traffic,
            topology.counts(live),
            topology.wire(live),
            "coordinator" if context.strategy._steps_locally else lead,
            context.overlap,
            context.strategy._options().get("algorithm"),
        ).seconds

    def _release(self, release: m.Release) -> bool:
        """Start a worker's download. Returns whether the script has a lease to work on."""
        world, worker, grant = self.world, release.worker, release.grant
        stale = self._versions[worker] != grant.version or self._context.deviates
        self.received = self._size if grant.fetch and stale else 0
        offered = self._fetch(release) if grant.fetch else None
        if grant.fetch:
            self._versions[worker] = grant.version
        arrival = self._network.pull(worker, self.received, world.now, grant)
        if worker not in self._rested:
            self._rested[worker] = world.now
        if grant.span is None:
            self._last_grant = grant
            world.at(arrival, world.finish_pass, worker)
            return False
        if world.cut:  # the lease has been revoked
            world.at(arrival, world.tell, SERVER, m.Contribution(worker, 0, 0.0, 0.0, [], {}))
            return False
        if len(world.team.live) > 1:  # the script's next lease will be another worker's
            grant.ahead = []
        self._granted, self._started, self._keeps = world.now, arrival, grant.keep
        self._enter(worker)
        self._swap_in(worker, offered)
        return True

    def _enter(self, worker: int) -> None:
        self.world.rank = worker
        self._become(worker, worker == self.world.team.main)
        self.updated_buffers.update(self._context.replica.buffers)

    def _fetch(self, release: m.Release) -> Tensors:
        """The parameters that a worker gets. Through a codec, they take fewer bytes."""
        store, worker = self._store, release.worker
        offered = store.offer(release)
        if self._replies and release.grant.span is None:
            self._replies.clear()
        elif self._replies:
            senders, held = len(self.world.team.live), self._versions[worker]
            offered, deltas = self._replies.reply(
                worker, held, store.parameters, release.grant, offered, senders
            )
            if deltas is not None:
                self.received -= sum([value.nbytes for value in offered.values()])
                self.received += sum([len(data) for delta in deltas for _, data in delta])
        return offered

    def _swap_in(self, worker: int, offered: Tensors | None) -> None:
        if not self._context.deviates:
            return
        # Always the same memory, which the script may overwrite, unless the worker keeps it.
        holder = worker if self._context.strategy._steps_locally else SERVER
        if offered is not None and holder not in self._copies:
            self._copies[holder] = {index: value.clone() for index, value in offered.items()}
        elif offered is not None:
            for index, value in self._copies[holder].items():
                value.copy_(offered[index])
        if self._context.strategy._own_optimizer:
            self._use_state_of(worker)
        self._point_at(self._copies[holder])
        self._swapped = True

    def _point_at(self, values: Tensors) -> None:
        replica = self._context.replica
        for index, value in values.items():
            replica.parameters[index].data = replica.committed[index] = value

    def _use_state_of(self, worker: int) -> None:
        if not self._own_states:
            return
        members = self._context.optimizers.members
        if not self._states:  # all begin with the state that the script has built
            own = [member.state for member in members]
            self._states = {
                rank: self._copied(own) for rank in range(len(self.world.cluster.workers))
            }
        for member, state in zip(members, self._states[worker], strict=True):
            member.state = state

    def _copy_state(self, source: int, target: int) -> None:
        if self._states:
            self._states[target] = self._copied(self._states[source])

    def _copied(self, states: list[Any]) -> list[Any]:
        same = {id(parameter): parameter for parameter in self._context.replica.parameters}
        return [copy.deepcopy(state, same.copy()) for state in states]
