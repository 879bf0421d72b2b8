"""One life of a process, on a greenlet. So the real code can wait in it, and time stays virtual."""

import math
import socket
from collections import deque
from concurrent.futures import Future
from contextlib import nullcontext
from unittest import mock

from core.network import Node
from core.tensors import Parts
from greenlet import getcurrent, greenlet

from paceline.comm.server import lines
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Saved
from paceline.errors import RunFailed
from paceline.net.link import Link


class Died(BaseException):
    """No handler in the real code catches it, as none would catch a SIGKILL."""


class Process(Node):
    def __init__(self, cluster, address, nth):
        super().__init__(m.name_of(address) + (f".{nth}" if nth else ""))
        self.cluster, self.scenario, self.net = cluster, cluster.scenario, cluster.net
        self.address, self.nth = address, nth  # the second is its life
        self.link = VirtualLink(self)
        self.line = cluster.line_for(self)  # which carries the link's messages
        self.sockets = []
        self.log = []  # the gradient of each update
        self.state = {"model": f"initial {address}", "groups": "initial"}
        self.parts = Parts(self.state)
        self.traits = {}
        self.dismissed = None
        self.calling = None  # the passes that had begun when it asked to join, until it is in
        self.writing = False
        self.write_fails = False
        self._greenlet = None
        self._blocked = False

    def start(self):
        self.line.open()
        self._greenlet = greenlet(self.live)
        self._greenlet.process = self
        self._resume()

    def block(self):
        """Until anything arrives. The coordinator hangs up after it has dismissed a process."""
        if self.link.dismissed:
            raise RunFailed("the connection to the coordinator was lost")
        self._blocked = True
        self._greenlet.parent.switch()

    def wake(self):
        self.cluster.moved_at = self.net.now
        if self._blocked:
            self._resume()

    def sleep(self, seconds):
        self.net.after(seconds, self, self._resume)
        self._greenlet.parent.switch()

    def dawdle(self, longest=None):
        self.sleep(self.cluster.rng.random() * (longest or self.scenario.latency))

    def reach(self, position):
        self.cluster.strike(self, position)
        if not self.running:
            raise Died(position)

    def sending(self, message):
        """Called just before a message leaves, and `sent` just after."""

    def sent(self, message):
        pass

    def wrote(self):
        """Bytes have left on a socket."""

    def heard(self, message):
        """From the coordinator. The process reads it when it next waits."""
        if isinstance(message, m.Dismiss):
            self.dismissed = message
            self.cluster.oracle.dismissed(self, message.reason)
        self.link.readable.append(message)
        self.wake()

    def hello(self, hosts):
        host, settings = hosts[self.address % len(hosts)], self.cluster.settings
        site, endpoint = m.Site(host, machine=host), ("", self.address)
        self.link.send(m.Hello(self.address, self.traits, settings, site, endpoint, self.nth))

    def dial(self, server_info):
        """Returns the future of a socket, which stays open for as long as the server is frozen."""
        server, call = self.cluster.processes[server_info.address, server_info.life], Future()
        own, other = VirtualSocket(self), VirtualSocket(server)
        own.peer, other.peer = other, own
        own.call = call
        if server.running:
            server.sockets.append(other)
            self.net.send(self, server, server.accept, other)
        else:
            other.close()
        self.sockets.append(own)
        return call

    def write(self, token, sections):
        """Write copies in the background, while the process goes on."""
        assert not self.writing, f"{self.name} is asked for two checkpoints at once"
        self.writing = True
        seconds = self.cluster.rng.expovariate(1 / self.scenario.write_time)
        self.net.after(seconds, self, self._written, token, sections)

    def kill(self):
        self.outage = math.inf
        self.exit()

    def exit(self):
        if self.running:
            self.running = False
            self.net.tell(f"* {self.name} has ended")
            self.line.close()
            for sock in self.sockets:
                sock.close()
            self.cluster.ended(self)

    def discard(self):
        """The simulation is over. A greenlet that waits would never be collected."""
        self.running = False
        if self._greenlet:
            self._greenlet.throw()

    def _resume(self):
        self._blocked = False
        try:
            self._greenlet.switch()
        except (Died, RunFailed):
            assert self.dismissed or not self.running, f"{self.name} fails for no cause"
        if self._greenlet.dead:
            self.exit()

    def _written(self, token, sections):
        cluster, self.writing = self.cluster, False
        if self.write_fails:
            self.write_fails = False
            cluster.note("failed write", f"{self.name} cannot write its section")
            self.line.send(Saved(token, failure="No space left on device"))
        else:
            self.line.send(Saved(token, {n: cluster.store(each) for n, each in sections.items()}))


class VirtualLink(Link):
    """The real inbox, without a socket."""

    local_host = ""
    round_trip = 0.0

    def __init__(self, process):
        self.inbox, self.dismissed = deque(), False
        self.fd, self.readable = self, []
        self.process, self._to = process, "the coordinator"
        self._receiving, self._observer, self._overheard = nullcontext(), None, []

    def send(self, message):
        process = self.process
        inside = getattr(getcurrent(), "process", None) is process  # and not as if on a thread
        if inside:
            process.sending(message)
        process.line.send(message)
        if inside:
            process.sent(message)

    def wait(self, work=None):
        if not (self.readable or (work and work.done())):
            self.process.block()
        self.pump()
        return True

    def _read(self):
        messages, self.readable = self.readable, []
        for message in messages:
            if not isinstance(message, m.Dismiss):  # after which a fault could change nothing
                self.process.reach(f"got {type(message).__name__}")
        return messages


class VirtualSocket:
    """One end of a stream, under a real `Connection`. Now and then a write is only partial."""

    family = socket.AF_UNIX

    def __init__(self, owner):
        self.owner, self.peer = owner, None
        self.call = None  # the future of the end that has dialled
        self.closed = self._ended = False
        self._unread = bytearray()

    @property
    def readable(self):
        return self._unread or self._ended

    def setblocking(self, blocking):
        pass

    def fileno(self):
        return self

    def sendmsg(self, views, *_):
        if self.closed:
            raise BrokenPipeError("the connection was closed")
        data, rng = b"".join(views), self.owner.cluster.rng
        if rng.random() < 0.1:
            data = data[: rng.randint(1, len(data))]
        self.transmit(data)
        self.owner.wrote()
        return len(data)

    def recv(self, size):
        if not self.readable:
            raise BlockingIOError
        data = self._unread[:size]
        del self._unread[:size]
        return data

    def recvmsg_into(self, views):
        view = next(iter(views))
        data = self.recv(len(view))
        view[: len(data)] = data
        return (len(data),)

    def close(self):
        if not self.closed:
            self.closed = True
            self.transmit(None)

    def transmit(self, data):
        """No bytes are the handshake, and None is the end of the stream."""
        self.owner.net.send(self.owner, self.peer.owner, self.peer._arrive, data)

    def _arrive(self, data):
        if self.call and not self.call.done():
            if data is None:
                self.call.set_exception(ConnectionRefusedError("the connection was refused"))
            else:
                self.call.set_result(self)
        if data is None:
            self._ended = True
        elif not self._ended:
            self._unread += data
        self.owner.wake()


def wait_for(readable, writable=()):
    """In the place of `poll`. Links and sockets are their own descriptors."""
    while not (ready := [each for each in readable if each.readable]):
        getcurrent().process.block()
    return ready


def virtual_waits():
    """A context in which a worker's lines to its servers use no `poll` and no thread."""
    return mock.patch.multiple(lines, wait_for=wait_for, in_thread=lambda dial: dial())
