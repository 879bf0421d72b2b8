"""A joiner's side of `source`. Whatever goes wrong there, it can still take the whole state."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from time import monotonic
from typing import Any, TypeVar

from msgspec import msgpack

from paceline.comm.catchup.arrival import Arrival
from paceline.comm.catchup.replay import Held, Replay
from paceline.comm.catchup.source import ENDS_BLOB, ENDS_NOTHING, LITTLE, SLICE, SOURCE
from paceline.comm.communicator import Communicator
from paceline.coordinator.catchup import Catchup, CatchupRequest
from paceline.coordinator.messages import Message
from paceline.coordinator.pauses import Cursor, Invite, JoinRequest
from paceline.coordinator.watch import heartbeat_period
from paceline.net.link import Link, reject
from paceline.net.loop import background
from paceline.net.mesh import PERMANENT, Mesh
from paceline.net.secret import Secret
from paceline.state.stored import Slice, Spool

T = TypeVar("T")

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

    def catch_up(
        self, frozen: str, arrival: Arrival
    ) -> tuple[Cursor, dict[str, Any], Held] | JoinRequest:
        """The briefing and the state that it lacks, or else the request that asks for it all."""
        self._link.send(CatchupRequest(frozen))
        offer = self._link.expect(Catchup, reject)
        if offer.endpoint is None:
            return JoinRequest(frozen, trouble=offer.trouble)
        try:
            with closing(self._replay), closing(self._call(offer)):
                invite = self._follow(
                    JoinRequest(frozen, by_catchup=True, endpoint=arrival.endpoint)
                )
            parts = arrival.parts(invite)
            if not (held := self._replay.result(frozen, parts["digest"])):
                raise _Trouble(
                    "its replay did not lead to the run's weights and optimizer state, as after an "
                    "edit between epochs"
                )
        except _Trouble as trouble:
            # One request at a time, so that each invitation is known to answer the last.
            while self._knocked and not self._invite:
                self._hear(self._link.receive())
            return JoinRequest(frozen, trouble=str(trouble))
        return invite.cursor, parts["run"], held

    def _call(self, offer: Catchup) -> Mesh:
        """The mesh is not the one with which this worker will be in the group."""
        assert offer.endpoint
        mesh = Mesh(self._link.local_host, self._secret, self._timeout)
        self._source = Communicator(mesh, [None, mesh.call(offer.endpoint)], PERMANENT)
        self._keep_alive(self._source.send(SOURCE, [msgpack.encode([offer.joiner, offer.life])]))
        return mesh

    def _keep_alive(self, last: Future[None]) -> None:
        """Until the call has ended."""

        def beat() -> None:
            if not (last.done() and last.exception()):
                self._keep_alive(self._source.send(SOURCE, []))

        background().later(heartbeat_period(self._timeout), beat)

    def _follow(self, request: JoinRequest) -> Invite:
        for failure in self._await(self._source.connected()).values():
            raise _Trouble(f"its catch-up source cannot be reached: {failure}")
        for state in self._blobs(Spool().keep):
            _attempt(self._replay.load, state)
        # It asks to join when it is close, or as close as it will get. The others wait for the
        # rest.
        closest, tries = math.inf, 0
        while tries < _PATIENCE:
            before, behind = self._received, self._study()
            if behind <= _CLOSE and self._received - before <= LITTLE:
                break
            closest, tries = (behind, 0) if behind < closest else (closest, tries + 1)
        self._link.send(request)
        self._knocked = True
        while not self._invite:
            if not (self._study() or self._invite):
                self._wait(None, _IDLE)
        self._study()  # the catch-up source has paused, so these are the last
        return self._invite

    def _study(self) -> int:
        """Replay all that the catch-up source has now. Returns how many updates that was."""
        count = 0
        for record in self._blobs(bytes):
            _attempt(self._replay.apply, record)
            count += 1
        return count

    def _blobs(self, keep: Callable[[bytes], Slice]) -> Iterator[list[Slice]]:
        self._report(True)
        told, blob, slices = self._received, [], []
        while buffers := self._await(self._source.recv(SOURCE)):
            if self._received - told >= SLICE:  # the last of an answer is told by the next request
                told = self._received
                self._report(False)
            ends, data = buffers
            self._received += len(data)
            slices.append(data)
            if ends != ENDS_NOTHING:
                blob.append(keep(b"".join(slices)))
                slices = []
            if ends == ENDS_BLOB:
                yield blob
                blob = []

    def _report(self, wants_more: bool) -> None:
        self._source.send(SOURCE, [msgpack.encode([self._received, wants_more])])

    def _await(self, work: Future[T]) -> T:
        deadline = monotonic() + self._timeout
        self._wait(None, 0)
        while not work.done():
            if (left := deadline - monotonic()) <= 0:
                raise _Trouble(f"its catch-up source was silent for {self._timeout:g} s")
            self._wait(work, left)
        if work.exception():
            raise _Trouble("the connection to its catch-up source was lost")
        return work.result()

    def _wait(self, work: Future[Any] | None, seconds: float) -> None:
        self._link.wait(work, 0 if self._link.inbox else seconds)
        while self._link.inbox:
            if trouble := self._hear(self._link.inbox.popleft()):
                raise _Trouble(trouble)

    def _hear(self, message: Message) -> str | None:
        if isinstance(message, Catchup):
            return message.trouble
        if isinstance(message, Invite):
            self._invite = message
        else:
            reject(message)
        return None


def _attempt(action: Callable[[list[Slice]], None], blob: list[Slice]) -> None:
    """A step runs the script's optimizer and hooks, which may count on a loop that has not run."""
    try:
        action(blob)
    except Exception as error:
        raise _Trouble(f"its replay raised {error!r}") from None
