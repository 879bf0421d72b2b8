"""A coordinator's process, and the lines to it: the real journal, core and numbered messages,
driven as `worker.coordinating.succeeding` and `net.lasting` do."""

import errno

from core.network import BEAT, Node

from paceline.coordinator import messages as m
from paceline.recovery.journal.journaled import Deposed, Journaled
from paceline.recovery.journal.line import Numbered, NumberedChannel, Receipt, Reconnect, unpack


class Crash(Exception):
    pass


class Disk:
    def __init__(self):
        self.term = 0
        self.files = {}  # by term
        self.full = False


class JournalStorage:
    """`JournalFiles`, in memory."""

    def __init__(self, disk):
        disk.term += 1
        self.term = disk.term
        self.tear = None  # the part of the next write that is made before a crash
        self._disk = disk

    def read(self):
        files = self._disk.files
        return next((files[term] for term in range(self.term - 1, 0, -1) if term in files), None)

    def append(self, data):
        self._require_room()
        if self.tear is not None:
            data = data[: int(self.tear * len(data))]
        if self.term in self._disk.files:  # or a successor has unlinked it
            self._disk.files[self.term] += data
        if self.tear is not None:
            raise Crash

    def replace(self, data):
        self._require_room()
        if self.tear is not None:
            raise Crash
        self._disk.files[self.term] = data

    def discard(self):
        self._disk.files = {t: data for t, data in self._disk.files.items() if t > self.term}

    def fenced(self):
        return self._disk.term > self.term

    def _require_room(self):
        if self._disk.full:
            raise OSError(errno.ENOSPC, "No space left on device")


class Tapped(Journaled):
    """Where a worker steps by itself, an update counts even if that worker never gets it."""

    def __init__(self, *arguments):
        self.own_updates = []
        super().__init__(*arguments)

    def _post(self, address, message):
        if address >= 0 and isinstance(message, m.Update):
            self.own_updates.append(message)
        super()._post(address, message)


class Host(Node):
    def __init__(self, cluster):
        self.storage = JournalStorage(cluster.disk)
        super().__init__(f"coordinator {self.storage.term}")
        self.doom = None  # called with the stage of each commit, and may end or freeze the process
        self.journal = Tapped(self.storage, cluster.new_core(), cluster.scenario.most_inputs)
        self._cluster = cluster
        self._net = net = cluster.net
        self._connections = {}  # by address and life: the process, and its connection's number
        self.journal.begin(self.storage.term, net.now)
        self.journal.confirm_events(cluster.events_taken, net.now)
        net.after(0, self, self._tick)

    def received(self, process, connection, message):
        """A message of None is the end of the connection."""
        peer, journal, now = (process.address, process.nth), self.journal, self._net.now
        if isinstance(message, Reconnect):
            self._net.tell_of(process.name, self.name, message)
            self._connections[peer] = process, connection
            journal.reconnect(message, now)
        elif self._connections.get(peer) != (process, connection):
            return
        elif message is None:
            self._net.tell(f"* {self.name} sees the connection of {process.name} close")
            del self._connections[peer]
            journal.shut(*peer, "its connection closed", now)
        else:
            if self._net.transcript and isinstance(message, Numbered):
                said = unpack(message.data)
                self._net.tell_of(process.name, self.name, said, f"#{message.number} ")
            journal.hear(*peer, message, now)
        if self._cluster.rng.random() < 0.8:
            self._dispatch()
        else:  # several inputs make one record
            self._net.after(0.02, self, self._dispatch)

    def order(self, message):
        self._net.tell_of("launcher", self.name, message)
        sender = message.address if isinstance(message, m.Gone) else 0
        self.journal.tell(sender, message, self._net.now)
        self._dispatch()

    def exit(self):
        self.running = False
        self._cluster.host_ended(self)

    def _tick(self):
        self._net.after(BEAT / 2, self, self._tick)
        journal, cluster = self.journal, self._cluster
        journal.tick(self._net.now)
        if self._dispatch() and cluster.host is self:
            journal.core.status()
            cluster.report(journal.take_events(), journal.core.outcome)
            journal.confirm_events(cluster.events_taken, self._net.now)

    def _dispatch(self):
        """Whether the process goes on."""
        if not self._survives("before writing"):
            return False
        try:
            deliveries = self.journal.commit()
        except Crash:
            self._cluster.note("torn journal", f"{self.name} dies as it writes")
            self.exit()
            return False
        except Deposed:
            self._cluster.note("deposed coordinator", f"{self.name} finds itself fenced")
            self.exit()
            return False
        while self.journal.own_updates:
            self._cluster.committed(self.journal.own_updates.pop(0))
        for address, life, message in deliveries:
            self._survives("sending")
            if self.running and (known := self._connections.get((address, life))):
                process, connection = known
                self._cluster.faults.carry(self, process, process.line.arrive, connection, message)
        return self.running and not self.frozen

    def _survives(self, stage):
        if self.doom and self.running:
            self.doom(self, stage)
        return self.running and not self.frozen


class Line(NumberedChannel):
    """A process's end, which leads to whichever coordinator is the newest."""

    def __init__(self, process):
        super().__init__()
        self.host, self.connection = None, 0
        self._process, self._cluster, self._net = process, process.cluster, process.net

    def open(self):
        self.connect()
        self._net.after(BEAT * self._cluster.rng.random(), self._process, self._beat)

    def connect(self):
        """Whatever is still on its way over the last connection is lost."""
        self.host = self._cluster.host
        self.connection += 1
        for message in self.reconnect(self._process.address, self._process.nth):
            self._transmit(message)

    def send(self, message):
        self._transmit(self.post(message))

    def close(self):
        if self.host:
            self._transmit(None)

    def arrive(self, connection, message):
        if connection != self.connection:
            return
        if isinstance(message, Receipt):
            self.confirm(message.count)
        elif not isinstance(message, Numbered) or (message := self.take(message)) is not None:
            self._net.tell_of(self.host.name, self._process.name, message)
            self._process.heard(message)

    def _beat(self):
        self._net.after(BEAT, self._process, self._beat)
        if self.host is not self._cluster.host:
            self.connect()
        self._transmit(Receipt(self.received))

    def _transmit(self, message):
        process, host = self._process, self.host
        self._cluster.faults.carry(process, host, host.received, process, self.connection, message)
