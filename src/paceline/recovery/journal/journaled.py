"""The core behind a write-ahead journal of its inputs. It knows nothing of the run's phases.

The core is deterministic, so a successor that replays the inputs has the same state and the same
messages under the same numbers. Nothing leaves before `commit`, which writes and then checks the
fence. A successor fences and then reads, so it finds whatever anyone has been told.
"""

from collections import deque
from contextlib import suppress
from typing import Protocol

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.outbox import Event
from paceline.coordinator.packing import sliced
from paceline.errors import PacelineError
from paceline.recovery.journal import graph, records
from paceline.recovery.journal.line import (
    Numbered,
    NumberedChannel,
    Receipt,
    Reconnect,
    pack,
    unpack,
)
from paceline.recovery.journal.records import (
    Correspondent,
    Heard,
    Input,
    JournalSnapshot,
    Opened,
    RunEnded,
    Shut,
    Succeeded,
    Ticked,
    Told,
)

_MOST_INPUTS = 5000  # after a snapshot. They take a few tenths of a second to replay
_MOST_BYTES = 64 << 20

Delivery = tuple[int, int, m.Message]
"""A process's address and life, and what to send it. It may be lost if a `Reconnect` follows."""


class Deposed(PacelineError):
    """Another coordinator has taken over."""


class JournalStorage(Protocol):
    """One coordinator's hold on the journal. To make it is to fence all earlier ones."""

    def read(self) -> bytes | None: ...

    def append(self, data: bytes) -> None: ...

    def replace(self, data: bytes) -> None:
        """All at once, or not at all."""

    def discard(self) -> None: ...

    def fenced(self) -> bool: ...


class Journaled:
    """The core, behind a journal of its inputs.

    Args:
        fresh: the core to begin with, if nothing has been journaled.
        served: whether another coordinator is known to have led, so that `fresh` will not do.
    """

    def __init__(
        self,
        storage: JournalStorage,
        fresh: Coordinator,
        most_inputs: int = _MOST_INPUTS,
        served: bool = False,
    ) -> None:
        self.core = fresh  # a new object after each snapshot
        self.now = 0.0  # of the last input
        self._storage = storage
        self._most_inputs = most_inputs
        self._peers: dict[int, Correspondent] = {}
        self._lines: dict[int, NumberedChannel] = {}
        self._events: list[Event] = []
        self._events_before = 0
        self._unwritten: list[Input] = []
        self._unsent: list[Delivery] = []
        self._inputs = most_inputs  # since the snapshot, so the first commit makes one
        self._room = 0  # bytes that may yet follow the snapshot
        self._broken = False
        damage = self._recover(served)
        self._inherited: int | None = len(self._events)  # until the launcher has been heard
        self._reported = 0  # of `_events`
        if damage:
            self.end(f"the coordinator's journal cannot be read: {damage}", self.now, True)

    @property
    def awaited(self) -> bool:
        """Whether any process still waits for the coordinator's last word."""
        return any(peer.parting and self._lines[a].kept for a, peer in self._peers.items())

    def begin(self, term: int, now: float) -> None:
        """Record a succession, and give every process a whole timeout to come back."""
        if term > 1 and self.core.outcome is None:
            self._enter(Succeeded(now, term))
        for address, peer in self._peers.items():
            if peer.shut is None and self._lines[address].received:
                self.tell(address, m.Heartbeat(), now)

    def notice(self, address: int, life: int, now: float) -> None:
        """A process has shown that it is alive."""
        if (line := self._open_line(address, life)) and line.received:
            self.tell(address, m.Heartbeat(), now)

    def reconnect(self, claim: Reconnect, now: float) -> bool:
        """A process has connected. False if it is turned away, which `commit` will tell it."""
        address, life, name = claim.address, claim.life, m.name_of(claim.address)
        peer = self._peers.get(address)
        if peer and life < peer.life:
            refusal = f"{name} was dropped from the run, and has been replaced"
        elif peer and life == peer.life and peer.shut is not None:
            refusal = f"{name} was dropped from the run: {peer.shut}"
        elif not self._explains(claim):
            self.end(refusal := _lapse(name), now, recoverable=True)
        else:
            if peer and life > peer.life:
                self.shut(address, peer.life, "it has been replaced", now)
            self._enter(Opened(now, address, life, claim.received))
            self._unsent += [(address, life, each) for each in self._lines[address].unconfirmed()]
            return True
        self._unsent.append((address, life, m.Dismiss(refusal)))
        return False

    def hear(self, address: int, life: int, message: m.Message, now: float) -> None:
        """What a process says after its `Reconnect`."""
        if (line := self._open_line(address, life)) is None:
            return
        if isinstance(message, Numbered) and message.number == line.received + 1:
            self._enter(Heard(now, address, message.data))
        elif isinstance(message, Receipt):
            line.confirm(message.count)
            self.notice(address, life, now)
            self._unsent.append((address, life, Receipt(line.received)))

    def shut(self, address: int, life: int, reason: str, now: float) -> None:
        """A process's connection has closed."""
        peer = self._peers.get(address)
        if peer and peer.life == life and peer.shut is None:
            self._enter(Shut(now, address, reason))

    def tell(self, sender: int, message: m.Message, now: float) -> None:
        """A message from the launcher or the driver. To repeat it must do no harm."""
        self._enter(Told(now, sender, pack(message)))
        if isinstance(message, m.Gone) and message.life is not None:
            self.shut(message.address, message.life, message.reason, now)

    def tick(self, now: float) -> None:
        self._enter(Ticked(now))

    def end(self, failure: str | None, now: float, recoverable: bool = False) -> None:
        self._enter(RunEnded(now, failure, recoverable))

    def commit(self) -> list[Delivery]:
        """Write the inputs so far, and return what may now be sent. Raises `Deposed`."""
        inputs, self._unwritten = self._unwritten, []
        if inputs or self._inputs >= self._most_inputs:
            self._write(inputs)
        if self._storage.fenced():
            raise Deposed("another coordinator has taken over")
        unsent, self._unsent = self._unsent, []
        return unsent

    def confirm_events(self, count: int, now: float) -> None:
        """The launcher has so many. It must say so once before any is taken."""
        inherited, self._inherited = self._inherited, None
        if inherited is not None and count > self._events_before + inherited:
            del self._events[:inherited]
            self._events_before, self._inputs = count, self._most_inputs
            self.end(_lapse("the launcher"), now, recoverable=True)
        elif (confirmed := count - self._events_before) > 0:
            del self._events[:confirmed]
            self._events_before, self._reported = count, max(0, self._reported - confirmed)

    def take_events(self) -> list[Event]:
        """Those that the launcher has not had. Only straight after `commit`."""
        assert self._inherited is None and not self._unwritten
        events, self._reported = self._events[self._reported :], len(self._events)
        return events

    def _open_line(self, address: int, life: int) -> NumberedChannel | None:
        peer = self._peers.get(address)
        is_open = peer and peer.life == life and peer.shut is None and peer.ceiling is None
        return self._lines[address] if is_open else None

    def _explains(self, claim: Reconnect) -> bool:
        """Whether the journal holds all that the process has been told, and been told to forget."""
        peer = self._peers.get(claim.address)
        if peer is None or peer.life != claim.life:
            return not (claim.received or claim.confirmed)
        line = self._lines[claim.address]
        sent = line.sent if peer.ceiling is None else peer.ceiling
        return claim.received <= sent and claim.confirmed <= line.received

    def _enter(self, entry: Input) -> None:
        self._apply(entry)
        self._unwritten.append(entry)

    def _apply(self, entry: Input) -> None:
        core, now = self.core, entry.now
        self.now = now
        match entry:
            case Heard():
                message = unpack(entry.data)
                self._lines[entry.address].received += 1
                core.receive(entry.address, message, now)
            case Told():
                core.receive(entry.sender, unpack(entry.data), now)
            case Opened():
                known = self._peers.get(entry.address)
                if known and known.life == entry.life:
                    known.ceiling = None
                    self._lines[entry.address].confirm(entry.received)
                else:
                    self._peers[entry.address] = Correspondent(entry.life)
                    self._lines[entry.address] = NumberedChannel()
            case Shut():
                peer, line = self._peers[entry.address], self._lines[entry.address]
                peer.shut = entry.reason
                line.confirm(line.sent)
                if line.received:
                    core.receive(entry.address, m.Gone(entry.address, entry.reason, peer.life), now)
            case Succeeded():
                core.out.now = now
                core.out.record("succession", term=entry.term)
            case Ticked():
                core.tick(now)
            case RunEnded():
                core.out.now = now
                core.end(entry.failure, entry.recoverable)
        self._events += core.out.take_events()
        for address, message in core.out.take_messages():
            self._post(address, message)

    def _post(self, address: int, message: m.Message) -> None:
        peer = self._peers.get(address)
        # Until its Hello has been heard, the core means the life before.
        if peer and peer.shut is None and (line := self._lines[address]).received:
            numbered = line.post(message)
            if isinstance(message, m.Dismiss):
                peer.parting = message.reason is None or self.core.outcome is not None
            if peer.ceiling is None:
                self._unsent.append((address, peer.life, numbered))

    def _write(self, inputs: list[Input]) -> None:
        self._inputs += len(inputs)
        try:
            if self._inputs >= self._most_inputs or (self._room < 0 and self._settled()):
                self._compact()
            elif not self._broken:
                self._storage.append(data := records.record(inputs))
                self._room -= len(data)
        except OSError as error:
            if not (self._broken or self._storage.fenced()):
                with suppress(OSError):
                    self._storage.discard()
                self.core.out.remark(
                    f"the coordinator's journal cannot be written ({error.strerror}). The run goes "
                    "on, but until there is room no other coordinator can take over"
                )
                self._events += self.core.out.take_events()
            self._broken = True

    def _settled(self) -> bool:
        """Whether a snapshot would be spared copies of a model that is on its way."""
        kept = (data for line in self._lines.values() for data in line.kept)
        return sum(len(part) for data in kept for part in data) < _MOST_BYTES

    def _compact(self) -> None:
        core = graph.encode(self.core)
        self.core = graph.decode(core)  # as a successor would have it, down to the order of sets
        lines = {
            address: (line.received, line.sent, line.confirmed, list(line.kept))
            for address, line in self._lines.items()
        }
        snapshot = JournalSnapshot(
            self.now, sliced(core), self._peers, lines, self._events, self._events_before
        )
        data = records.begin(snapshot)
        self._inputs, self._room = 0, _MOST_BYTES + len(data)
        self._storage.replace(data)
        self._broken = False

    def _recover(self, served: bool) -> str | None:
        """Returns what is wrong with the journal, if anything."""
        if (data := self._storage.read()) is None:
            return "it is gone, or its disk was full" if served else None
        try:
            snapshot, inputs = records.read(data)
            self.core = graph.decode(b"".join(snapshot.core))
        except ValueError as error:
            return str(error)
        self.now, self._peers = snapshot.now, snapshot.peers
        self._events, self._events_before = snapshot.events, snapshot.events_before
        for address, (received, sent, confirmed, kept) in snapshot.lines.items():
            self._lines[address] = NumberedChannel(received, sent, confirmed, deque(kept))
        for entry in inputs:
            self._apply(entry)
        self._unsent.clear()
        for address, peer in self._peers.items():
            if peer.ceiling is None:
                peer.ceiling = self._lines[address].sent
        return None


def _lapse(who: str) -> str:
    return (
        f"the coordinator's journal lacks what {who} has already been told, so no new coordinator "
        "can carry on. Its disk was full, or lost what had not yet been written"
    )
