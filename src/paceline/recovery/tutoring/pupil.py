"""A joiner's side of `tutor`. Whatever goes wrong with that, it can still take the whole state."""

import math
import select
from collections.abc import Callable, Iterator
from contextlib import closing
from time import monotonic

from paceline.coordinator.messages import Blob, Message
from paceline.coordinator.pauses import Invite, Knock
from paceline.coordinator.tutoring import Enrol, Tutoring
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import PacelineError, ProtocolError
from paceline.net.addresses import Endpoint
from paceline.net.handshake import dial
from paceline.net.link import Link
from paceline.net.messages import Learnt, Lesson, Study
from paceline.net.polling import poll_milliseconds
from paceline.net.secret import Secret
from paceline.recovery.tutoring.replay import Held, Replay, digest
from paceline.recovery.tutoring.tutor import LITTLE, SLICE
from paceline.state import tree

_CLOSE = 2  # updates
_PATIENCE = 4  # answers that bring it no closer
_IDLE = 0.02  # seconds before it asks again, if there was nothing new


class _Trouble(Exception):
    pass


class Pupil:
    """`link` leads to the coordinator, and is listened to in every wait."""

    def __init__(self, replay: Replay, link: Link, secret: Secret, timeout: float) -> None:
        self._replay = replay
        self._link = link
        self._secret = secret
        self._timeout = timeout
        self._learnt = 0  # bytes
        self._knocked = False
        self._invite: Invite | None = None

    def catch_up(self, fixed: str) -> tuple[Invite, Held] | Knock:
        """The invitation and the state that it lacks, or else the knock that asks for it all."""
        self._link.send(Enrol(fixed))
        while not isinstance(offer := self._link.receive(), Tutoring):
            pass
        if offer.endpoint is None:
            return Knock(fixed, trouble=offer.trouble)
        try:
            with closing(self._replay), closing(self._dial(offer.endpoint)) as tutor:
                invite = self._follow(tutor, fixed)
            held = self._replay.result()
            if digest(*held) != tree.decode(invite.parts["digest"]):
                raise _Trouble(
                    "its replay did not lead to the run's weights and optimizer state, as after an "
                    "edit between epochs"
                )
        except _Trouble as trouble:
            # One knock at a time, so that each invitation is known to answer the last.
            while self._knocked and not self._invite:
                self._hear(self._link.receive())
            return Knock(fixed, trouble=str(trouble))
        return invite, held

    def _dial(self, endpoint: Endpoint) -> Link:
        try:
            tutor = Link(dial(endpoint, self._secret, self._timeout))
        except (OSError, ProtocolError) as error:
            raise _Trouble(f"its tutor cannot be reached: {error}") from None
        tutor.keep_alive(heartbeat_period(self._timeout))
        return tutor

    def _follow(self, tutor: Link, fixed: str) -> Invite:
        for state in self._lessons(tutor):
            _attempt(self._replay.load, state)
        # It knocks when it is close, or as close as it will get. The others wait for the rest.
        closest, tries = math.inf, 0
        while tries < _PATIENCE:
            before, behind = self._learnt, self._study(tutor)
            if behind <= _CLOSE and self._learnt - before <= LITTLE:
                break
            closest, tries = (behind, 0) if behind < closest else (closest, tries + 1)
        self._link.send(Knock(fixed, tutored=True))
        self._knocked = True
        while not self._invite:
            if not (self._study(tutor) or self._invite):
                self._wait(tutor, _IDLE)
        self._study(tutor)  # the tutor has paused, so these are the last
        return self._invite

    def _study(self, tutor: Link) -> int:
        """Replay all that the tutor has now. Returns how many updates that was."""
        count = 0
        for record in self._lessons(tutor):
            _attempt(self._replay.apply, record)
            count += 1
        return count

    def _lessons(self, tutor: Link) -> Iterator[Blob]:
        tutor.send(Study())
        told, blob, slices = self._learnt, [], []
        while isinstance(lesson := self._receive(tutor), Lesson):
            if self._learnt - told >= SLICE:  # the last of an answer is told by the next Study
                tutor.send(Learnt(told := self._learnt))
            self._learnt += len(lesson.data)
            slices.append(lesson.data)
            if lesson.ends_leaf:
                blob.append(b"".join(slices))
                slices = []
            if lesson.ends_blob:
                yield blob
                blob = []

    def _receive(self, tutor: Link) -> Message:
        heard = monotonic()
        while not tutor.inbox:
            if self._wait(tutor, max(0.0, heard + self._timeout - monotonic())):
                heard = monotonic()
            elif monotonic() - heard >= self._timeout:
                raise _Trouble(f"its tutor was silent for {self._timeout:g} s")
        return tutor.inbox.popleft()

    def _wait(self, tutor: Link, seconds: float) -> bool:
        """Until either has said something. True if the tutor has."""
        link, poller = self._link, select.poll()
        poller.register(link.fd, select.POLLIN)
        poller.register(tutor.fd, select.POLLIN)
        ready = dict(poller.poll(0 if link.inbox else poll_milliseconds(seconds)))
        if link.fd in ready:
            link.pump()
        while link.inbox:
            if trouble := self._hear(link.inbox.popleft()):
                raise _Trouble(trouble)
        if tutor.fd in ready:
            try:
                tutor.pump()
            except PacelineError:
                raise _Trouble("the connection to its tutor was lost") from None
        return tutor.fd in ready

    def _hear(self, message: Message) -> str | None:
        if isinstance(message, Invite):
            self._invite = message
        return message.trouble if isinstance(message, Tutoring) else None


def _attempt(action: Callable[[Blob], None], blob: Blob) -> None:
    """A step runs the script's optimizer and hooks, which may count on a loop that has not run."""
    try:
        action(blob)
    except Exception as error:
        raise _Trouble(f"its replay raised {error!r}") from None
