"""Bugs to plant in the core, the journal, workers and servers, which the checks must notice.

Each one wraps a real method, and names no identifier in a string, so that a rename carries over.
They patch classes and not instances, because the journal snapshots all that an instance holds.
"""

import functools
import sys

from msgspec import structs

from paceline.comm.protocol import GroupProtocol
from paceline.comm.server.shard import Shard
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.ledger import Ledger
from paceline.coordinator.messages import Gone
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.routes.gossip import GossipRoute
from paceline.coordinator.routes.server import ServerRoute, _Roll
from paceline.coordinator.saving import Saving
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training
from paceline.coordinator.watch import Watch
from paceline.coordinator.window import OpenWindow
from paceline.recovery.journal import records
from paceline.recovery.journal.journaled import Deposed, Journaled
from paceline.recovery.journal.line import Numbered
from paceline.strategies.ssp import SSPPolicy
from paceline.strategies.sync import SyncPolicy
from paceline.worker.session import Session

BUGS = {}
"""By title, the function that plants the bug, and a pattern for the strategies concerned."""


def bug(title, strategies=""):
    def register(plant):
        BUGS[title] = plant, strategies
        return plant

    return register


def wrap(monkeypatch, target):
    """Put the decorated function in the place of a method, a property or a module's function.

    It is called with the real function, and then with the arguments.
    """
    is_property = isinstance(target, property)
    real = target.fget if is_property else target
    owner = functools.reduce(
        getattr, real.__qualname__.split(".")[:-1], sys.modules[real.__module__]
    )

    def install(wrapper):
        @functools.wraps(real)  # The journal finds a bound method by its name and its module.
        def broken(*arguments, **keywords):
            return wrapper(real, *arguments, **keywords)

        monkeypatch.setattr(owner, real.__name__, property(broken) if is_property else broken)

    return install


def do_nothing(*_):
    pass


@bug("a lost worker's lease is forgotten")
def forget_the_lease(monkeypatch):
    @wrap(monkeypatch, Ledger.lose)
    def _(real, ledger, worker):
        ledger.leases.pop(worker, None)
        real(ledger, worker)


@bug("a lost worker's gradient stays in the round", "^sync(?!.*server)")
def keep_the_gradient(monkeypatch):
    @wrap(monkeypatch, Training.lose)
    def _(real, training, worker):
        with monkeypatch.context() as meanwhile:
            wrap(meanwhile, Training.withdraw)(do_nothing)
            real(training, worker)


@bug("a window ends where its slowest survivor is", "^sync(?!.*server)")
def forget_the_last_update(monkeypatch):
    @wrap(monkeypatch, OpenWindow._furthest)
    def _(real, window):
        positions = [window._positions[worker] for worker in window._run_state.team.live]
        return min(positions, key=lambda position: position.version)


@bug("a worker goes on after it has said where it is", "^sync(?!.*server)")
def ignore_the_recall(monkeypatch):
    @wrap(monkeypatch, GroupProtocol._report_position)
    def _(real, protocol, window, answers):
        real(protocol, window, answers)
        window.stopped = False


@bug("the staleness bound is one too high", "max_staleness")
def raise_the_staleness_bound(monkeypatch):
    @wrap(monkeypatch, Training._stage)
    def _(real, training, pushed):
        policy = training._run_state.policy
        if (bound := policy.max_staleness) is not None:
            policy.max_staleness = bound + 1
        real(training, pushed)
        policy.max_staleness = bound


@bug("ssp's bound is one too high", "ssp")
def raise_the_bound_on_leads(monkeypatch):
    @wrap(monkeypatch, SSPPolicy._held)
    def _(real, policy, worker):
        policy._bound += 1
        held = real(policy, worker)
        policy._bound -= 1
        return held


@bug("a round of sync shrinks with the team", "split=false")
def shrink_the_round(monkeypatch):
    @wrap(monkeypatch, SyncPolicy._round_at)
    def _(real, policy, batch, scene):
        founders, scene.team.founders = scene.team.founders, len(policy._live)
        spans = real(policy, batch, scene)
        scene.team.founders = founders
        return spans


@bug("a resumed pass begins again")
def rewind_the_cursor(monkeypatch):
    @wrap(monkeypatch, Training.__init__)
    def _(real, training, plan, run_state, cursor=None):
        real(training, plan, run_state, cursor and structs.replace(cursor, batches=0))


@bug("a checkpoint does without a lost writer")
def do_without_the_writer(monkeypatch):
    @wrap(monkeypatch, Saving.lose)
    def _(real, saving, address):
        saving._needed.discard(address)
        real(saving, address)


@bug("a failed write is overlooked")
def overlook_the_failure(monkeypatch):
    @wrap(monkeypatch, Saving.hear)
    def _(real, saving, sender, saved):
        real(saving, sender, structs.replace(saved, failure=None))


@bug("a pass pauses with spans in the queue")
def pause_before_the_queue_is_empty(monkeypatch):
    @wrap(monkeypatch, Ledger.drained)
    def _(real, ledger):
        return ledger.halted or real(ledger)


@bug("a pause waits for the dead")
def wait_for_the_dead(monkeypatch):
    @wrap(monkeypatch, PauseControl.lose)
    def _(real, pause_control, address):
        missing = pause_control.missing.copy()
        real(pause_control, address)
        pause_control.missing = missing


@bug("a join unseats the main worker")
def make_the_joiner_main(monkeypatch):
    @wrap(monkeypatch, Team.admit)
    def _(real, team, rank, life=0):
        real(team, rank, life)
        team.main = rank


@bug("nobody hears of a peer that has stepped in", "gossip")
def ignore_the_new_peer(monkeypatch):
    wrap(monkeypatch, GossipRoute.step_in)(do_nothing)


@bug("a late Gone hits the next life")
def ignore_which_life_is_gone(monkeypatch):
    @wrap(monkeypatch, Coordinator._from_anyone)
    def _(real, coordinator, sender, message):
        if isinstance(message, Gone):
            message = structs.replace(message, life=None)
        real(coordinator, sender, message)


@bug("one replica's word is enough")
def wait_only_for_the_seniors(monkeypatch):
    @wrap(monkeypatch, ServerRoute._enter)
    def _(real, route, key, server, report):
        route._rolls.setdefault(key, _Roll(set(route._server_set.seniors), {}))
        return real(route, key, server, report)


@bug("a new replica copies the wrong shard", "server|async|adaptive")
def copy_the_first_shard(monkeypatch):
    def all_the_first(real, server_set):
        return [real(server_set)[0]] * server_set.shards

    @wrap(monkeypatch, ServerSet.replace)
    def _(real, server_set):
        with monkeypatch.context() as meanwhile:
            wrap(meanwhile, ServerSet.seniors)(all_the_first)
            return real(server_set)


@bug("a coordinator blames others for its own freeze")
def overlook_the_gap_between_ticks(monkeypatch):
    @wrap(monkeypatch, Watch.silent)
    def _(real, watch, now):
        watch._last_tick = now
        return real(watch, now)


@bug("a duplicate is heard")
def take_a_duplicate_for_the_next(monkeypatch):
    @wrap(monkeypatch, Journaled.hear)
    def _(real, journaled, address, life, message, now):
        line = journaled._open_line(address, life)
        if line and isinstance(message, Numbered) and message.number <= line.received:
            message = structs.replace(message, number=line.received + 1)
        real(journaled, address, life, message, now)


@bug("a deposed coordinator goes on")
def ignore_the_fence(monkeypatch):
    @wrap(monkeypatch, Journaled.commit)
    def _(real, journaled):
        try:
            return real(journaled)
        except Deposed:
            unsent, journaled._unsent = journaled._unsent, []
            return unsent


@bug("the last input is not replayed")
def drop_the_last_input(monkeypatch):
    @wrap(monkeypatch, records.read)
    def _(real, data):
        snapshot, inputs = real(data)
        return snapshot, inputs[:-1]


@bug("a server takes a joiner to have the weights", "server|async")
def send_a_joiner_only_what_is_new(monkeypatch):
    @wrap(monkeypatch, Shard._attach)
    def _(real, shard, connection, attach):
        real(shard, connection, attach)
        for peer in shard._peers.values():
            peer.lacks_all, peer.version = False, max(peer.version, 10**6 * attach.fresh)


@bug("a standby's kept reply changes with the weights", "async|smooth|softsync|adaptive")
def keep_no_copy_of_a_reply(monkeypatch):
    wrap(monkeypatch, Shard._copy_withheld)(do_nothing)


@bug("a worker names no edit at a barrier", "server|async")
def hide_the_edits(monkeypatch):
    @wrap(monkeypatch, Session._arrival)
    def _(real, session, point):
        return structs.replace(real(session, point), edited=[])
