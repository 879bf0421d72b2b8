"""One life of a model process, and its end of a real `NumberedChannel` to whichever coordinator
leads."""

import math

from core.chaos.network import BEAT, Node
from core.models import COORDINATOR, Died, Process

from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Saved
from paceline.recovery.journal.line import Numbered, NumberedChannel, Receipt


class Linked(Node, Process):
    def __init__(self, cluster, address, nth):
        Node.__init__(self, m.name_of(address) + (f".{nth}" if nth else ""))
        Process.__init__(self, cluster, address)
        self.nth = nth  # its life
        self.net = cluster.net
        self.line = NumberedChannel()
        self.host, self.connection = None, 0
        self.traits = {}
        self.calling = None  # the passes that had begun when it asked to join, until it is in
        self.writing = False
        self.write_fails = False

    def start(self):
        self.connect()
        self.net.after(BEAT * self.cluster.rng.random(), self, self._beat)
        self.resume()

    def connect(self):
        """Whatever is still on its way over the last connection is lost."""
        self.host = self.cluster.host
        self.connection += 1
        for message in self.line.reconnect(self.address, self.nth):
            self._transmit(message)

    def send(self, message):
        self._transmit(self.line.post(message))

    def hello(self, host):
        site, settings = m.Site(host, machine=host), self.cluster.settings
        self.send(m.Hello(self.address, self.traits, settings, site, ("", self.address), self.nth))

    def received(self, connection, message):
        if connection != self.connection:
            return
        if isinstance(message, Receipt):
            self.line.confirm(message.count)
            return
        if isinstance(message, Numbered) and (message := self.line.take(message)) is None:
            return
        self.net.tell_of(self.host.name, self.name, message)
        self.heard(message)

    def heard(self, message):
        if isinstance(message, m.Dismiss):
            self.dismissed = message
            self.cluster.oracle.dismissed(self, message.reason)
        self.deliver(COORDINATOR, message)

    def deliver(self, sender, message):
        self.cluster.moved_at = self.net.now
        self.inbox.append((sender, message))
        if self.listening:
            self.resume()

    def take(self, wanted):
        """As with a real link, a dismissal is only noticed by a process that waits."""
        while not self.dismissed:
            for index, (sender, message) in enumerate(self.inbox):
                if wanted(sender, message):
                    del self.inbox[index]
                    return message
            yield None
        raise Died("dismissed")

    def reach(self, position):
        self.cluster.faults.strike(self, position)
        if not self.running:
            raise Died(position)

    def resume(self):
        self.listening = False
        try:
            seconds = next(self.life)
        except Died:
            self.exit()
            return
        self.listening = seconds is None
        if seconds is not None:
            self.net.after(seconds, self, self.resume)

    def kill(self):
        self.outage = math.inf
        self.exit()

    def exit(self):
        if self.running:
            self.running = False
            self.net.tell(f"* {self.name} has ended")
            self.hang_up()
            self.cluster.ended(self)

    def hang_up(self):
        if self.host:
            self._transmit(None)

    def apply(self, version, gradient):
        super().apply(version, gradient)
        self.cluster.oracle.applied(self, version, gradient)

    def write(self, token, sections):
        """Write copies in the background, while the process goes on."""
        assert not self.writing, f"{self.name} is asked for two checkpoints at once"
        self.writing = True
        seconds = self.cluster.rng.expovariate(1 / self.scenario.write_time)
        self.net.after(seconds, self, self._written, token, sections)

    def _written(self, token, sections):
        cluster, self.writing = self.cluster, False
        if self.write_fails:
            self.write_fails = False
            cluster.faults.note("failed write", f"{self.name} cannot write its section")
            self.send(Saved(token, failure="No space left on device"))
        else:
            self.send(
                Saved(token, {name: cluster.store(section) for name, section in sections.items()})
            )

    def _beat(self):
        self.net.after(BEAT, self, self._beat)
        if self.host is not self.cluster.host:
            self.connect()
        self._transmit(Receipt(self.line.received))

    def _transmit(self, message):
        host = self.host
        self.cluster.faults.carry(self, host, host.received, self, self.connection, message)
