"""A joiner's side of `catchup_source`. Whatever goes wrong with that, it can still take the whole
state."""

import math
import select
from collections.abc import Callable, Iterator
from contextlib import closing
from time import monotonic

from paceline.coordinator.catchup import Catchup, CatchupRequest
from paceline.coordinator.messages import Blob, Message
from paceline.coordinator.pauses import Invite, JoinRequest
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import PacelineError, ProtocolError
from paceline.net import dial_peer
from paceline.net.addresses import Endpoint
from paceline.net.connection import poll_milliseconds
from paceline.net.link import Link
from paceline.net.messages import ChunkAck, ChunkRequest, StateChunk
from paceline.net.secret import Secret
from paceline.recovery.catchup.replay import Held, Replay, digest
from paceline.recovery.catchup.source import LITTLE, SLICE
from paceline.state import tree

_CLOSE = 2  # updates
_PATIENCE = 4  # answers that bring it no closer
_IDLE = 0.02  # seconds before it asks again, if there was nothing new


class _Trouble(Exception):
    pass


class CatchupClient:
    """`link` leads to the coordinator, and is listened to in every wait."""

    def __init__(self, replay: Replay, link: Link, secret: Secret, timeout: float) -> None:
        self._replay = replay
        self._link = link
        self._secret = secret
        self._timeout = timeout
        self._received = 0  # bytes
        self._knocked = False
        self._invite: Invite | None = None

    def catch_up(self, fixed: str) -> tuple[Invite, Held] | JoinRequest:
        """The invitation and the state that it lacks, or else the request that asks for it all."""
        self._link.send(CatchupRequest(fixed))
        while not isinstance(offer := self._link.receive(), Catchup):
            pass
        if offer.endpoint is None:
            return JoinRequest(fixed, trouble=offer.trouble)
        try:
            with closing(self._replay), closing(self._dial(offer.endpoint)) as catchup_source:
                invite = self._follow(catchup_source, fixed)
            held = self._replay.result()
            if digest(*held) != tree.decode(invite.parts["digest"]):
                raise _Trouble(
                    "its replay did not lead to the run's weights and optimizer state, as after an "
                    "edit between epochs"
                )
        except _Trouble as trouble:
            # One request at a time, so that each invitation is known to answer the last.
            while self._knocked and not self._invite:
                self._hear(self._link.receive())
            return JoinRequest(fixed, trouble=str(trouble))
        return invite, held

    def _dial(self, endpoint: Endpoint) -> Link:
        try:
            catchup_source = Link(dial_peer(endpoint, self._secret, self._timeout))
        except (OSError, ProtocolError) as error:
            raise _Trouble(f"its catch-up source cannot be reached: {error}") from None
        catchup_source.keep_alive(heartbeat_period(self._timeout))
        return catchup_source

    def _follow(self, catchup_source: Link, fixed: str) -> Invite:
        for state in self._chunks(catchup_source):
            _attempt(self._replay.load, state)
        # It asks to join when it is close, or as close as it will get. The others wait for the
        # rest.
        closest, tries = math.inf, 0
        while tries < _PATIENCE:
            before, behind = self._received, self._study(catchup_source)
            if behind <= _CLOSE and self._received - before <= LITTLE:
                break
            closest, tries = (behind, 0) if behind < closest else (closest, tries + 1)
        self._link.send(JoinRequest(fixed, by_catchup=True))
        self._knocked = True
        while not self._invite:
            if not (self._study(catchup_source) or self._invite):
                self._wait(catchup_source, _IDLE)
        self._study(catchup_source)  # the catch-up source has paused, so these are the last
        return self._invite

    def _study(self, catchup_source: Link) -> int:
        """Replay all that the catch-up source has now. Returns how many updates that was."""
        count = 0
        for record in self._chunks(catchup_source):
            _attempt(self._replay.apply, record)
            count += 1
        return count

    def _chunks(self, catchup_source: Link) -> Iterator[Blob]:
        catchup_source.send(ChunkRequest())
        told, blob, slices = self._received, [], []
        while isinstance(chunk := self._receive(catchup_source), StateChunk):
            # The last of an answer is told by the next ChunkRequest.
            if self._received - told >= SLICE:
                catchup_source.send(ChunkAck(told := self._received))
            self._received += len(chunk.data)
            slices.append(chunk.data)
            if chunk.ends_leaf:
                blob.append(b"".join(slices))
                slices = []
            if chunk.ends_blob:
                yield blob
                blob = []

    def _receive(self, catchup_source: Link) -> Message:
        heard = monotonic()
        while not catchup_source.inbox:
            if self._wait(catchup_source, max(0.0, heard + self._timeout - monotonic())):
                heard = monotonic()
            elif monotonic() - heard >= self._timeout:
                raise _Trouble(f"its catch-up source was silent for {self._timeout:g} s")
        return catchup_source.inbox.popleft()

    def _wait(self, catchup_source: Link, seconds: float) -> bool:
        """Until either has said something. True if the catch-up source has."""
        link, poller = self._link, select.poll()
        poller.register(link.fd, select.POLLIN)
        poller.register(catchup_source.fd, select.POLLIN)
        ready = dict(poller.poll(0 if link.inbox else poll_milliseconds(seconds)))
        if link.fd in ready:
            link.pump()
        while link.inbox:
            if trouble := self._hear(link.inbox.popleft()):
                raise _Trouble(trouble)
        if catchup_source.fd in ready:
            try:
                catchup_source.pump()
            except PacelineError:
                raise _Trouble("the connection to its catch-up source was lost") from None
        return catchup_source.fd in ready

    def _hear(self, message: Message) -> str | None:
        if isinstance(message, Invite):
            self._invite = message
        return message.trouble if isinstance(message, Catchup) else None


def _attempt(action: Callable[[Blob], None], blob: Blob) -> None:
    """A step runs the script's optimizer and hooks, which may count on a loop that has not run."""
    try:
        action(blob)
    except Exception as error:
        raise _Trouble(f"its replay raised {error!r}") from None
