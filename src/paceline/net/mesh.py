"""Links between the processes that exchange tensors.

A process sends without waiting for its peer to be ready, and the peer keeps what arrives until it
is asked for. So a message crosses a far link once, and any number can be in flight.

Work on the links is written as coroutines. One starts on its caller's thread and goes on on the
event loop's, always under one lock.

A group's links are made from both ends by `connect`. A *call* is a link that one end makes to a
process that does not expect it, as a joiner does. It has its own socket and outlasts generations.

If neither end gets through, they meet at the head. Where the kernel reports that a socket's buffers
hold a far link back, the links to that peer are doubled. The mesh times how fast the rest of a
frame arrives once its first bytes have come, which leaves out the delay and a late sender.
"""

import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeVar

from paceline.coordinator.exchange_time import Wire
from paceline.coordinator.messages import Message
from paceline.coordinator.rounds import PeerFrame, PeerHello
from paceline.errors import ProtocolError
from paceline.linux import tcp_info
from paceline.net import keepalive
from paceline.net.addresses import Endpoint
from paceline.net.connection import FAR, Connection, is_paced
from paceline.net.hub import Closed, Hub
from paceline.net.loop import background, in_thread, send_heartbeats
from paceline.net.peer_state import Key, LinkFailed, Meter, Peer, PeerLink, Pending
from paceline.net.peers import dial_peer, has_relay, listen_for_peers, on_head
from paceline.net.secret import Secret
from paceline.net.shared import host_identity

T = TypeVar("T")
PERMANENT = 0
"""The generation of calls, and of the links within a split worker, which no group gives up."""

_CALL = -1  # in place of a generation, in the greeting of a call
_GLANCE = 0.02  # seconds for which the loop waits for the lock before it sends heartbeats
_SECOND_DIAL = 1.0  # seconds after which the other end dials too, as the first may be kept out
_RELAY_DIAL = 2.5  # seconds after which they meet at the head

_FILLER = 1 << 20  # bytes, for all peers together
_NOBODYS = (-1, 0, 0, 0)
_LONGEST_WAIT = 1e6  # seconds, which every system call accepts
_EVIDENCE = 0.2  # seconds of sending, before a link is judged
_RAMP = 4  # or so many round trips
_WIDEST = 16  # links to one peer
_UNSENT = 256 << 10  # bytes that a far link may queue, so that frames go to whichever is free

_log = logging.getLogger(__name__)


class Mesh:
    """Args:
    host: where to listen.
    timeout: the run's. A link fails a little later, so that the coordinator's verdict comes first.
    """

    def __init__(self, host: str, secret: Secret, timeout: float) -> None:
        self.on_call: Callable[[Peer], None] | None = None  # without it, calls are refused
        listener, self.endpoint = listen_for_peers(host, secret)
        self._secret = secret
        self._host = host_identity()
        self._patience = min(timeout + keepalive.SLACK, _LONGEST_WAIT)
        self._generation = PERMANENT
        self._peers: dict[Endpoint, Peer] = {}
        self._calls: set[Peer] = set()
        self._lock = threading.RLock()
        self._depth = 0  # of the lock
        self._ready: deque[Callable[[], None]] = deque()
        self._closed = False
        self._meter = Meter()
        self._loop = background()
        self._hub = Hub(listener, secret, self._greet, loop=self._loop)

    @property
    def bandwidth(self) -> float:
        """Bytes a second at which tensors arrive on all links together, or 0 if unknown."""
        return self._meter.rate

    def crossing_bytes(self) -> int:
        """How many bytes take as long as one crossing of the longest link, or 0 if unknown."""
        with self._locked():
            links = [link for peer in self._peers.values() for link in peer.links]
            trip = max([link.info.round_trip * (1 + link.relayed) for link in links], default=0.0)
            return Wire(self.bandwidth, trip / 2).crossing_bytes

    def connect(self, generation: int, endpoints: Sequence[Endpoint], redial: bool) -> list[Peer]:
        """Begin a generation with these peers, and give up all that belongs to earlier ones.

        Links that work are kept, unless `redial` is set.
        """
        with self._locked():
            self._generation = generation
            for peer in list(self._peers.values()):
                unwanted = redial or not peer.linked.done or peer.endpoint not in endpoints
                if PERMANENT < peer.since < generation and unwanted:
                    self._fail(peer, "it has been given up")
                self._forget(peer, lambda key: PERMANENT < key[0] < generation)
            peers = [self._peer(endpoint, generation) for endpoint in endpoints]
            for peer in peers:
                if not peer.linked.done:
                    self._reach(peer)
        return peers

    def call(self, endpoint: Endpoint, relayed: bool = False) -> Peer:
        """Link to a mesh that has `on_call`. Its communicators have the generation `PERMANENT`."""
        with self._locked():
            self._calls.add(peer := Peer(endpoint, _CALL))
            self._dial(peer, relayed)
        return peer

    def hang_up(self, peer: Peer) -> None:
        """End a call, from either end."""
        with self._locked():
            self._fail(peer, "the call has ended")

    def run(self, work: Coroutine[Pending, None, T]) -> Future[T]:
        """Any thread may call this. Callbacks of the future must not wait."""
        future: Future[T] = Future()

        def resume() -> None:
            try:
                work.send(None).resume = resume
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:
                future.set_exception(error)

        with self._locked():
            self._ready.append(resume)
        return future

    def send(self, peer: Peer, key: Key, views: Sequence[memoryview]) -> Pending:
        """From a coroutine. The memory must stay as it is until the pending is done."""
        sent = Pending()
        if peer.failure:
            self._settle(sent, error=LinkFailed(peer.failure))
        else:
            peer.unsent.append((PeerFrame(key, [*map(len, views)]), views, sent))
            self._flush(peer)
        return sent

    def receive(self, peer: Peer, key: Key) -> Pending:
        """From a coroutine. It gives a writable buffer for each view that was sent."""
        if pending := peer.messages.pop(key, None):
            return pending
        pending = Pending()
        if peer.failure:
            self._settle(pending, error=LinkFailed(peer.failure))
        else:
            peer.messages[key] = pending
        return pending

    def cancel(self, peers: Sequence[Peer], generation: int, channel: int) -> None:
        """Fail whatever a channel awaits, and send no more of what it has queued."""
        with self._locked():
            for peer in peers:
                self._forget(peer, lambda key: key[:2] == (generation, channel))

    def close(self) -> None:
        with self._locked():
            if self._closed:
                return
            self._closed = True
            for peer in [*self._peers.values(), *self._calls]:
                peer.on_failure = None
                self._fail(peer, "this process has left the run")
        self._loop.soon(self._hub.close)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Coroutines that have become ready run at its end, so none is entered twice."""
        while not self._lock.acquire(timeout=_GLANCE):
            send_heartbeats()
        self._depth += 1
        try:
            yield
            while self._ready and self._depth == 1:
                self._ready.popleft()()
                send_heartbeats()
        finally:
            self._depth -= 1
            self._lock.release()

    def _settle(self, pending: Pending, value: Any = None, error: Exception | None = None) -> None:
        if not pending.done:
            pending.done, pending.value, pending.error = True, value, error
            if pending.resume:
                self._ready.append(pending.resume)
                pending.resume = None

    def _peer(self, endpoint: Endpoint, generation: int) -> Peer:
        if endpoint not in self._peers:
            self._peers[endpoint] = Peer(endpoint, generation)
        return self._peers[endpoint]

    def _forget(self, peer: Peer, unwanted: Callable[[Key], bool]) -> None:
        pendings = [peer.messages.pop(key) for key in list(peer.messages) if unwanted(key)]
        pendings += [sent for frame, _, sent in peer.unsent if unwanted(frame.key)]
        peer.unsent = deque(entry for entry in peer.unsent if not unwanted(entry[0].key))
        for pending in pendings:
            self._settle(pending, error=LinkFailed("the group has been given up"))

    def _fail(self, peer: Peer, reason: str) -> None:
        """What has arrived from the peer can still be received."""
        if peer.failure:
            return
        _log.debug("the link to %s has ended: %s", peer.endpoint, reason)
        peer.failure = reason
        if peer.since == _CALL:
            self._calls.remove(peer)
        else:
            del self._peers[peer.endpoint]
        pendings = [peer.linked, *peer.messages.values(), *(sent for *_, sent in peer.unsent)]
        peer.unsent.clear()
        for link in list(peer.links):
            pendings += [link.sending] if link.sending else []
            self._unlink(link)
        for pending in pendings:
            self._settle(pending, error=LinkFailed(reason))
        if peer.on_failure:
            peer.on_failure(reason)

    def _flush(self, peer: Peer) -> None:
        """A link takes one frame at a time, so that the others can still be dropped."""
        relayed = peer.relayed
        for link in peer.links:
            stalled, connection = link.sending is not None, link.connection
            try:
                while link.sending or (peer.unsent and link.usable and link.relayed == relayed):
                    if not link.sending:
                        frame, views, link.sending = peer.unsent.popleft()
                        connection.queue(frame, peer.arenas.send(frame, views))
                    if not connection.flush():
                        break
                    self._settle(link.sending)
                    link.sending = None
            except OSError:
                pass  # reading finds the end, after whatever the peer has sent
            if stalled != (link.sending is not None):
                resume = None if stalled else partial(self._serve, link, self._write)
                self._loop.on_writable(connection.fd, resume)

    def _serve(self, link: PeerLink, action: Callable[[PeerLink], None]) -> None:
        with self._locked():
            if link in link.peer.links:  # another thread may have ended it since it became ready
                action(link)

    def _write(self, link: PeerLink) -> None:
        self._flush(link.peer)
        if link.peer.dialled:
            self._widen(link)

    def _read(self, link: PeerLink) -> None:
        peer, connection = link.peer, link.connection
        before = connection.received
        try:
            messages = connection.pump()
        except (OSError, ProtocolError, MemoryError) as error:
            if link.usable or peer.since == _CALL:
                self._fail(peer, f"the link to a peer broke: {error}")
            else:
                self._unlink(link)
            return
        unfinished = len(link.arriving) > len(messages)
        self._meter.read(link, connection.received - before, unfinished, monotonic())
        for message in messages:
            if isinstance(message, PeerHello):  # the answer to this end's
                self._use(link, message)
            elif isinstance(message, PeerFrame):
                views, key = link.arriving.popleft(), message.key
                if pending := peer.messages.pop(key, None):
                    self._settle(pending, views)
                elif key[0] == PERMANENT or key[0] >= self._generation:
                    self._settle(peer.messages.setdefault(key, Pending()), views)
                # Any other frame is filler, or is stale: its generation has been given up.
            else:
                self._fail(peer, f"a peer has sent {type(message).__name__} on a link for tensors")
            if peer.failure:
                return

    def _reach(self, peer: Peer) -> None:
        """Either end may be behind a router that lets nothing in."""

        def unless_linked(seconds: float, action: Callable[[], None]) -> None:
            def act() -> None:
                with self._locked():
                    if not peer.linked.done:
                        action()

            self._loop.later(seconds, act)

        own, theirs = ((on_head(at, self._secret), at) for at in (self.endpoint, peer.endpoint))
        unless_linked(0 if own < theirs else _SECOND_DIAL, lambda: self._dial(peer, False))
        if own < theirs and has_relay(self._secret) and not theirs[0]:
            unless_linked(min(_RELAY_DIAL, self._patience / 3), lambda: self._dial(peer, True))
        silence = f"no link in {self._patience:g} s"
        unless_linked(self._patience, lambda: self._fail(peer, [*peer.errors, silence][0]))

    def _dial(self, peer: Peer, relayed: bool) -> None:
        """A call has no other end that dials, so it may fall back on the relay at once."""
        call = peer.since == _CALL
        way: Literal["relay", "any", "direct"] = "relay" if relayed else "any" if call else "direct"

        def dial() -> None:
            try:
                connection = Connection(dial_peer(peer.endpoint, self._secret, self._patience, way))
                connection.queue(PeerHello(self.endpoint, peer.since, relayed, self._host))
                connection.drain()
            except (OSError, ProtocolError) as error:
                with self._locked():
                    (partial(self._fail, peer) if call else peer.errors.append)(str(error))
                return
            with self._locked():
                if peer.failure:
                    connection.close()
                else:
                    peer.dialled = not call  # a call is never widened at a group's expense
                    self._watch(PeerLink(peer, connection, relayed))

        in_thread(dial)

    def _widen(self, link: PeerLink) -> None:
        """Add a link beside one that cannot keep enough bytes in flight.

        The kernel grows a socket's buffers to the bandwidth times the delay, but only up to a limit
        that takes root to raise. It is usually 4 MB, which at 200 ms is 160 Mbit/s.
        """
        peer, info = link.peer, tcp_info(link.connection.socket)
        busy, limited = info.busy - link.info.busy, info.limited - link.info.limited
        if busy < max(_EVIDENCE, _RAMP * info.round_trip):
            return
        link.info, links = info, sum([each.relayed == link.relayed for each in peer.links])
        if limited > busy / 2 and info.round_trip > FAR and peer.width < 2 * links <= _WIDEST:
            _log.debug("the buffers of %d links to %s are too small", links, peer.endpoint)
            peer.width = 2 * links
            for _ in range(links):
                self._dial(peer, link.relayed)

    def _greet(self, connection: Connection, hello: Message | Closed) -> None:
        """A peer dials in a later generation only if its links have failed."""
        if not isinstance(hello, PeerHello):
            self._hub.drop(connection)
            return
        with self._locked():
            call = hello.generation == _CALL
            known = None if call else self._peers.get(hello.endpoint)
            if known and known.since < hello.generation:
                if known.linked.done:
                    self._fail(known, "the peer has lost its link")
                known.since = hello.generation
            stale = known and known.since > hello.generation
            if self._closed or stale or (call and not self.on_call):
                self._hub.drop(connection)
                return
            self._hub.release(connection)
            peer = (Peer if call else self._peer)(hello.endpoint, hello.generation)
            link = PeerLink(peer, connection, hello.relayed)
            connection.queue(PeerHello(self.endpoint, hello.generation, hello.relayed, self._host))
            with suppress(OSError):
                connection.flush()  # a new socket has room for so little
            self._watch(link)
            self._use(link, hello)
            if call and self.on_call:
                self._calls.add(peer)
                self.on_call(peer)

    def _watch(self, link: PeerLink) -> None:
        sock = link.connection.socket
        keepalive.watch(sock, self._patience)  # a peer's mesh always reads, unless it is frozen
        if link.info.round_trip > FAR:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
        link.peer.links.append(link)
        self._loop.on_readable(link.connection.fd, partial(self._serve, link, self._read))

    def _unlink(self, link: PeerLink) -> None:
        link.peer.links.remove(link)
        self._meter.forget(link)
        self._loop.forget(link.connection.fd)
        link.connection.close()

    def _use(self, link: PeerLink, hello: PeerHello) -> None:
        _log.debug("linked to %s%s", link.peer.endpoint, " through the head" * link.relayed)
        link.usable = True
        link.peer.arenas.wanted = hello.host == self._host and link.peer.since != _CALL
        if (
            not link.peer.linked.done
            and link.peer.since != _CALL
            and is_paced(link.connection.socket)
        ):
            filler = memoryview(bytes(_FILLER // len(self._peers)))
            link.peer.unsent.append((PeerFrame(_NOBODYS, [len(filler)]), [filler], Pending()))
        self._settle(link.peer.linked)
        self._flush(link.peer)
