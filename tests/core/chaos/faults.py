"""Faults strike as a process reaches a position, and the more readily the rarer that is.

A seed allows only some kinds, so that they meet each other, and only so many, so that the run ends.
"""

import math
from collections import Counter

from core.network import HARMLESS, TIMEOUT

from paceline.coordinator.messages import Raised
from paceline.recovery.journal.line import Numbered

_KINDS = {  # the chance that a seed allows each
    "kill": 0.7,
    "kill_server": 0.5,
    "freeze": 0.5,
    "partition": 0.4,
    "delay": 0.6,
    "join": 0.5,
    "crash": 0.4,
    "stall": 0.3,
    "reconnect": 0.2,
    "sever": 0.2,
    "notice": 0.3,
    "halt": 0.25,
    "fail_write": 0.2,
    "fill_journal": 0.08,
    "spoil": 0.25,
    "new_best": 0.15,
}
FOR_EVER = 1e9


class Faults:
    def __init__(self, rng, net):
        self.cluster = None
        self._rng = rng
        self._net = net
        self._kinds = [kind for kind, chance in _KINDS.items() if rng.random() < chance] or ["kill"]
        self._left = rng.randint(2, 14)
        self._calm = rng.choice([0, 30, 60, 120])  # positions that pass before the first
        self._rate, self._bias = rng.choice([(0.02, 0), (0.06, 0.5), (0.12, 0.7), (0.25, 1)])
        self._visits = Counter()

    def note(self, kind, text):
        self.cluster.note(kind, text)

    def strike(self, process, position):
        self._calm -= 1
        if self._calm > 0 or not self._left or self.cluster.outcome:
            return
        rng, key = self._rng, (process.address < 0, position)
        self._visits[key] += 1
        if rng.random() * self._visits[key] ** self._bias < self._rate:
            kind = rng.choice(self._kinds)
            victim = process if rng.random() < 0.6 else rng.choice(self.cluster.running)
            self._net.tell(f"* {process.name} is at '{position}'")
            self._left -= getattr(self, f"_{kind}")(victim) is not False

    def carry(self, sender, receiver, action, *arguments):
        """Send on a line. A second copy comes after some later messages, as in a resend."""
        net, rng = self._net, self._rng
        net.send(sender, receiver, action, *arguments)
        share = self.cluster.scenario.duplicates
        if share and isinstance(arguments[-1], Numbered) and rng.random() < share:
            self.cluster.fired["duplicate"] += 1
            net.after(rng.random(), sender, net.send, sender, receiver, action, *arguments)

    def _kill(self, victim):
        return victim.address >= 0 and self._end(victim, "killed worker")

    def _kill_server(self, victim):
        if not (servers := [each for each in self.cluster.running if each.address < 0]):
            return False
        victim = victim if victim in servers else self._rng.choice(servers)
        return self._end(victim, "killed server")

    def _end(self, victim, kind):
        if self._spared(victim):
            return False
        if victim.line.sent and self._rng.random() < 0.1:
            self.note("raise", f"{victim.name} raises")
            victim.line.send(Raised("OSError: bad", False, None))
        else:
            self.note(kind, f"{victim.name} is killed")
        victim.kill()

    def _spared(self, victim):
        """Mostly, if its loss would end the attempt: a seed has few faults to spend."""
        shard = getattr(victim, "shard", None)
        kin = [each for each in self.cluster.running if (each.address < 0) == (victim.address < 0)]
        sound = [each for each in kin if not each.blamed and getattr(each, "shard", None) == shard]
        return sound == [victim] and self._rng.random() < 0.7

    def _freeze(self, victim):
        if self._spared(victim):
            return False
        length, seconds = self._outage([victim])
        self.note(f"{length} freeze", f"{victim.name} freezes for {seconds:.3g} s")
        self._net.freeze(victim, seconds)

    def _partition(self, victim):
        if self._spared(victim):
            return False
        cluster, rng = self.cluster, self._rng
        side = [each for each in cluster.running if each is victim or rng.random() < 0.15]
        if rng.random() < 0.15:  # the coordinator is on the smaller side
            seconds = rng.uniform(0.5, 3) * TIMEOUT
            side.append(cluster.host)
            cluster.disrupted = True
            cluster.succeed(cluster.host, rng.uniform(0.3, 2) * TIMEOUT)
            length = "coordinator's"
        else:
            length, seconds = self._outage(side)
            if len(side) > 1 and seconds > HARMLESS:  # workers and servers may accuse each other
                cluster.disrupted |= len({each.address < 0 for each in side}) > 1
        names = ", ".join(each.name for each in side)
        self.note(f"{length} partition", f"{names}: cut off for {seconds:.3g} s")
        self._net.cut(side, seconds)

    def _outage(self, victims):
        rng = self._rng
        length = rng.choice(["short", "middling", "long", "long", "endless"])
        if length == "endless" and not all(each.line.received for each in victims):
            length = "long"  # a run waits for its founders, however long they take to start
        seconds = {
            "short": rng.uniform(0.1, HARMLESS),
            "middling": rng.uniform(0.5, 1.3) * TIMEOUT,
            "long": rng.uniform(1.3, 3) * TIMEOUT,
            "endless": FOR_EVER,
        }[length]
        for victim in victims:
            victim.outage += seconds
            if seconds > TIMEOUT and rng.random() < 0.3:  # a scheduler may take it for dead
                self.cluster.restart(victim, rng.uniform(0.2, 2) * TIMEOUT)
        return length, seconds

    def _delay(self, victim):
        """Only a link to the coordinator carries heartbeats that count."""
        rng, host = self._rng, self.cluster.host
        others = [
            each for each in self.cluster.running if (each.address < 0) != (victim.address < 0)
        ]
        link = rng.choice([(host, victim), (victim, host), (rng.choice([*others, host]), victim)])
        if others and rng.random() < 0.5:
            link = (
                (host, rng.choice(others)) if rng.random() < 0.5 else (victim, rng.choice(others))
            )
        seconds = rng.uniform(0.2, 0.8 if link[1] is host else 2) * TIMEOUT
        victim.outage += seconds if link[1] is host else 0
        self.note("delay", f"from {link[0].name} to {link[1].name} takes {seconds:.3g} s")
        self._net.delay(*link, seconds)

    def _join(self, victim):
        return self.cluster.hire()

    def _crash(self, victim):
        rng, host = self._rng, self.cluster.host
        if rng.random() < 0.35:
            host.storage.tear = rng.random()
            return
        fatal = rng.choice(["before writing", "sending"])

        def doom(host, stage):
            if stage == fatal and rng.random() < 0.5:
                self.note("killed coordinator", f"{host.name} is killed, {stage}")
                host.exit()

        host.doom = doom

    def _stall(self, victim):
        rng, cluster = self._rng, self.cluster
        fatal, seconds = rng.choice(["before writing", "sending"]), rng.uniform(0.1, 2) * TIMEOUT

        def doom(host, stage):
            if stage == fatal:
                host.doom = None
                self.note("frozen coordinator", f"{host.name} freezes for {seconds:.3g} s, {stage}")
                self._net.freeze(host, seconds)
                if rng.random() < 0.7:  # mostly so that it wakes while some still listen to it
                    cluster.succeed(host, max(0.0, seconds - rng.expovariate(2)))

        cluster.host.doom = doom

    def _reconnect(self, victim):
        if victim.line.host is None:
            return False
        self.note("reconnection", f"{victim.name} connects again")
        victim.line.connect()

    def _sever(self, victim):
        """One connection is reset, while both its ends live."""
        rng = self._rng
        if victim.address < 0 and (sockets := [s for s in victim.sockets if not s.closed]):
            sock = rng.choice(sockets)
            worker = sock.peer.owner
            self.note("reset", f"the connection of {worker.name} to {victim.name} is reset")
            victim.outage = worker.outage = math.inf
            sock.transmit(None)
            sock.peer.transmit(None)
        elif self.cluster.settings.exchange == "allreduce" and rng.random() < 0.7:
            self.note("broken link", f"a link of {victim.name} to a peer breaks")
            victim.exchange.severed, victim.outage = True, math.inf
        elif host := victim.line.host:
            self.note("reset", f"the connection of {victim.name} to {host.name} is reset")
            victim.outage = math.inf
            self._net.send(victim, host, host.received, victim, victim.line.connection, None)
            victim.line.connect()
        else:
            return False

    def _notice(self, victim):
        if not (self.cluster.scenario.saves and victim.address >= 0 and victim.inside):
            return False
        self.note("notice", f"{victim.name} gets SIGTERM")
        victim.outage, victim.unsaved = math.inf, True
        victim.inside = False  # it gets only one
        victim.pauses.give_notice()

    def _halt(self, victim):
        return self.cluster.halt("the launcher was told to stop")

    def _fail_write(self, victim):
        victim.write_fails = True
        return self.cluster.scenario.saves

    def _fill_journal(self, victim):
        self.note("full journal", "the journal's disk is full for a while")
        self.cluster.disk.full = True
        self._net.after(self._rng.uniform(0, 5), None, setattr, self.cluster.disk, "full", False)

    def _spoil(self, victim):
        if victim.address < 0:
            return False
        victim.exit_status = self._rng.choice(["nan", "skip", "half", "break", "raise"])

    def _new_best(self, victim):
        """The main worker has a new best score in keep=, which it hands to the coordinator."""
        if not (mains := [w for w in self.cluster.running if w.address >= 0 and w.is_main]):
            return False
        mains[-1].exit_status = "new best"
