"""The live coordinator that keeps a journal: it may have a predecessor, and a successor."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from paceline.coordinator.messages import Heartbeat, Message
from paceline.errors import RunFailed
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.messages import Appoint, Inquiry, Report, Serving
from paceline.recovery.journal.etcd import Candidate, Etcd, Leader
from paceline.recovery.journal.files import JournalFiles
from paceline.recovery.journal.journaled import Deposed, Journaled
from paceline.recovery.journal.line import Receipt, Reconnect, Succession
from paceline.worker.coordinating.hosting import LAST_WORDS, TICK, new_core, sender_of
from paceline.worker.placement import Placement


def coordinate(place: Placement, succession: Succession) -> None:
    """Lead, once it is this process's turn, until the run has ended or another leads."""
    assert place.listener is not None
    candidate = _stand_by(place, succession) if succession.etcd else None
    try:
        files = JournalFiles(Path(succession.folder))
        if candidate:
            candidate.publish(Leader(files.term, place.coordinator))
        journal = Journaled(files, new_core(place), served=place.life > 0)
    except OSError as error:
        raise RunFailed(
            f"the journal in {succession.folder} cannot be opened: {error.strerror}"
        ) from None
    with suppress(Deposed):
        _JournaledHost(place, journal, files.term, files.age).run()


def _stand_by(place: Placement, succession: Succession) -> Candidate:
    candidate = Candidate(Etcd(succession.etcd, succession.key), os.urandom(8).hex())
    launcher = place.launcher
    while not candidate.elected.wait(TICK):
        launcher.send(Heartbeat())
        if launcher.wait(timeout=0) and launcher.take(Appoint):
            break
    return candidate


class _JournaledHost:
    def __init__(self, place: Placement, journal: Journaled, term: int, now: float) -> None:
        assert place.listener is not None
        self._journal = journal
        self._term = term
        self._hub = Hub(place.listener, place.secret, self._received)
        self._launcher = Connection(socket.socket(fileno=os.dup(place.launcher.fd)))
        self._hub.add(self._launcher)
        self._reporting = False  # the launcher has said which events it has
        self._reported_outcome = False
        self._connections: dict[tuple[int, int], Connection] = {}  # by address and life
        self._peers: dict[Connection, tuple[int, int]] = {}
        self._received_before: dict[Connection, int] = {}
        self._started = time.monotonic() - max(now, journal.now)

    def run(self) -> None:
        """The launcher hears of success only when nobody needs a coordinator any more."""
        journal, hub = self._journal, self._hub
        journal.begin(self._term, self._now())
        self._dispatch()
        hub.send(self._launcher, Serving(self._term))
        tick_at = 0.0
        while journal.core.outcome is None or not self._reporting:
            hub.serve(TICK)
            if time.monotonic() >= tick_at:
                self._tick()
                tick_at = time.monotonic() + TICK
            self._dispatch()
        deadline = time.monotonic() + LAST_WORDS
        while journal.awaited and time.monotonic() < deadline:
            self._report(final=journal.core.outcome.failure is not None)
            hub.serve(TICK)
            self._dispatch()
        self._report(final=True)
        hub.flush()
        deadline = time.monotonic() + LAST_WORDS
        while hub.backlogged and time.monotonic() < deadline:
            hub.serve(TICK)
        hub.close()

    def _now(self) -> float:
        return time.monotonic() - self._started

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        journal, now = self._journal, self._now()
        if peer := self._peers.get(connection):
            if isinstance(message, Closed):
                del self._peers[connection], self._connections[peer]
                journal.shut(*peer, message.reason, now)
            else:
                journal.hear(*peer, message, now)
        elif connection is self._launcher:
            self._from_launcher(message, now)
        elif isinstance(message, Inquiry):
            self._hub.send(connection, Serving(self._term))
        elif isinstance(message, Reconnect):
            peer = (message.address, message.life)
            if earlier := self._connections.get(peer):
                del self._peers[earlier]
                self._hub.drop(earlier)
            self._connections[peer], self._peers[connection] = connection, peer
            journal.reconnect(message, now)
        else:  # it has not said who it is, or its connection has been replaced
            self._hub.drop(connection)

    def _from_launcher(self, message: Message | Closed, now: float) -> None:
        if isinstance(message, Closed):
            self._reporting = True
            self._journal.confirm_events(0, now)
            self._journal.end("the launcher is gone", now)
        elif isinstance(message, Receipt):
            self._reporting = True
            self._journal.confirm_events(message.count, now)
        elif not isinstance(message, Appoint):  # which is stale once this coordinator leads
            self._journal.tell(sender_of(message), message, now)

    def _dispatch(self) -> None:
        for address, life, message in self._journal.commit():
            if connection := self._connections.get((address, life)):
                self._hub.send(connection, message)

    def _tick(self) -> None:
        # A long message on a slow link holds up its sender's heartbeats.
        for connection, peer in self._peers.items():
            if self._received_before.get(connection) != connection.received:
                self._journal.notice(*peer, self._now())
        self._received_before = {c: c.received for c in self._peers}
        self._journal.tick(self._now())
        self._dispatch()
        self._report(final=False)

    def _report(self, final: bool) -> None:
        core = self._journal.core
        if not self._reporting or self._reported_outcome or (core.outcome and not final):
            self._hub.send(self._launcher, Heartbeat())
        else:
            events = self._journal.take_events()
            self._hub.send(self._launcher, Report(core.status(), events, core.outcome))
            self._reported_outcome = final
