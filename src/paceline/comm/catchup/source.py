"""Serves a joiner a copy of the state and then the records of later updates.

A record may be as large as the model, and a catch-up client on a slow link would then never catch
up. So the worker lets records come more slowly than the catch-up client takes bytes, and what that
lacks only shrinks.

The joiner calls the worker's mesh and sends its rank and life. It then sends the count of bytes
that it has taken and whether it wants more, or nothing as a heartbeat. An answer is all that the
source has by then, in slices that each say what they end, and then a message with no buffers.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from time import monotonic

from msgspec import msgpack

from paceline.comm.base import TrainContext
from paceline.comm.catchup import replay
from paceline.comm.communicator import Buffer, Communicator
from paceline.coordinator.catchup import Catchup, ServeCatchup
from paceline.coordinator.messages import Blob, Remark
from paceline.errors import PacelineError
from paceline.net.link import Link
from paceline.net.loop import background
from paceline.net.mesh import PERMANENT, Mesh
from paceline.net.peer_state import Peer

SLICE = 256 << 10
"""Bytes. The most in a slice, and how much a catch-up client takes before it says so."""

LITTLE = 1 << 20
"""Bytes of records that neither slow the run nor keep a catch-up client from asking to join."""

JOINER, SOURCE = range(2)
"""Their positions in the communicator."""

ENDS_NOTHING, ENDS_LEAF, ENDS_BLOB = b"0", b"1", b"2"

_SHARE = 2 / 3  # bytes of new records for each byte that the catch-up client has taken
_LEAD = 0.5  # models of records before that applies, which spares a strong codec altogether
_MISHAPS = (OSError, MemoryError, RuntimeError, PacelineError)


class CatchupSource:
    """`listen` gives the worker's mesh, which need not exist before a joiner comes."""

    def __init__(
        self, context: TrainContext, link: Link, listen: Callable[[], Mesh], timeout: float
    ) -> None:
        self.courses: list[Course] = []
        self._context = context
        self._link = link
        self._listen = listen
        self._timeout = timeout

    def serve(self, request: ServeCatchup) -> None:
        """Between two updates."""
        answer = Catchup(request.joiner, request.life, None)
        lead = _LEAD * self._context.replica.layout.size
        try:
            state, mesh = replay.copy_state(self._context, request.frozen), self._listen()
        except _MISHAPS as error:
            answer.trouble = f"its catch-up source could not serve a copy of the state: {error!r}"
        else:
            self.courses.append(Course(request.joiner, request.life, state, lead, self._timeout))
            mesh.on_call, answer.endpoint = partial(self._take_call, mesh), mesh.endpoint
        self._link.send(answer)

    def note(self, delivery: replay.Delivery, touched: Iterable[int]) -> None:
        """For each update, while there are `courses`."""
        self.keep_pace()  # the worker may have had no lease since the last
        if not (courses := [course for course in self.courses if not course.over]):
            return
        try:
            record = replay.record(self._context, delivery, touched)
        except _MISHAPS as error:
            self.leave()
            self._link.send(Remark(f"a catch-up source could not record an update: {error!r}"))
            return
        for course in courses:
            course.append(record)

    def keep_pace(self) -> None:
        """Before a lease: wait for catch-up clients, but for none that takes nothing for the
        timeout."""
        start = monotonic()
        self.courses = [course for course in self.courses if not course.over]
        for course in self.courses:
            if not course.outrun:
                continue
            name = f"worker {course.joiner}"
            if not course.awaited:
                self._link.send(Remark(f"the run slows down until {name} has caught up"))
            if not course.await_catchup_client(start):
                text = f"{name} has taken nothing from its catch-up source for {self._timeout:g} s"
                self._link.send(Remark(f"{text}, and the run goes on without it"))

    def leave(self) -> None:
        for course in self.courses:
            course.end()
        self.courses = []

    def _take_call(self, mesh: Mesh, peer: Peer) -> None:
        communicator = Communicator(mesh, [peer, None], PERMANENT)

        def introduced(receiving: Future[list[memoryview]]) -> None:
            name = None if receiving.exception() else msgpack.decode(receiving.result()[0])
            for course in self.courses:
                if [course.joiner, course.life] == name and not course.over:
                    course.begin(communicator, partial(mesh.hang_up, peer))
                    return
            mesh.hang_up(peer)  # the call is stale, as its course has ended

        background().when_done(communicator.recv(JOINER), introduced)


class Course:
    """For one catch-up client. It ends when that hangs up or is silent for the timeout.

    The event loop serves it, one slice in a turn, so that the group's links come in between.
    """

    def __init__(self, joiner: int, life: int, state: Blob, lead: float, timeout: float) -> None:
        self.joiner, self.life = joiner, life
        self.over = self.awaited = False
        self._state = deque(state)
        self._records: deque[deque[bytes]] = deque()
        self._timeout = timeout
        self._heard = self._progressed = monotonic()
        self._progress = threading.Condition()
        self._hang_up: Callable[[], None] = lambda: None
        # Bytes. Each count is written by one thread only.
        self._lead, self._copied = lead, sum(map(len, state))
        self._appended = 0
        self._acknowledged = 0  # of the copy and the records together
        self._loop = background()
        self._loop.soon(self._check)

    @property
    def outrun(self) -> bool:
        """Whether the next update must wait for the catch-up client."""
        backlog = self._appended - max(0, self._acknowledged - self._copied)
        ahead = self._appended > self._lead + _SHARE * self._acknowledged
        return ahead and backlog > LITTLE and not self.over

    def append(self, record: Blob) -> None:
        self._appended += sum(map(len, record))
        self._records.append(deque(record))

    def await_catchup_client(self, since: float) -> bool:
        """False if it has stalled, which ends the course."""
        self.awaited = True
        with self._progress:
            while self.outrun:
                if (left := max(since, self._progressed) + self._timeout - monotonic()) <= 0:
                    self.end()
                    return False
                self._progress.wait(left)
        return True

    def begin(self, communicator: Communicator, hang_up: Callable[[], None]) -> None:
        self._communicator, self._hang_up = communicator, hang_up
        self._loop.when_done(communicator.recv(JOINER), self._received)

    def end(self) -> None:
        """Any thread may call this."""
        with self._progress:
            self.over = True
            self._progress.notify()
        self._loop.soon(self._release)

    def _release(self) -> None:
        self._hang_up()
        self._state.clear()
        self._records.clear()

    def _check(self) -> None:
        if (left := self._heard + self._timeout - monotonic()) > 0 and not self.over:
            self._loop.later(left, self._check)
        else:
            self.end()

    def _received(self, receiving: Future[list[memoryview]]) -> None:
        if self.over or receiving.exception():
            self.end()
            return
        self._heard = monotonic()
        for report in receiving.result():
            self._hear(*msgpack.decode(report))
        self._loop.when_done(self._communicator.recv(JOINER), self._received)

    def _hear(self, taken: int, wants_more: bool) -> None:
        if wants_more:
            # Before the worker is let go, so that a catch-up client that has caught up finds
            # nothing new.
            self._send(self._slices(len(self._records)))
        self._credit(taken)

    def _send(self, answer: Iterator[list[Buffer]]) -> None:
        if not self.over and (buffers := next(answer, None)) is not None:
            sending = self._communicator.send(JOINER, buffers)
            self._loop.when_done(sending, lambda _: self._send(answer))

    def _credit(self, learnt: int) -> None:
        if learnt > self._acknowledged:
            with self._progress:
                self._acknowledged, self._progressed = learnt, monotonic()
                self._progress.notify()

    def _slices(self, records: int) -> Iterator[list[Buffer]]:
        """Each leaf is let go once it is sent."""
        blobs = [self._state] if self._state else [self._records.popleft() for _ in range(records)]
        for blob in blobs:
            while blob:
                leaf = memoryview(blob.popleft())
                while len(leaf) > SLICE:
                    yield [ENDS_NOTHING, leaf[:SLICE]]
                    leaf = leaf[SLICE:]
                yield [ENDS_LEAF if blob else ENDS_BLOB, leaf]
        yield []
