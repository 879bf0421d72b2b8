"""Serves a joiner a copy of the state and then the records of later updates, from a thread.

A record may be as large as the model, and a catch-up client on a slow link would then never catch
up. So the worker lets records come more slowly than the catch-up client takes bytes, and what that
lacks only shrinks.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic

from paceline.comm.base import TrainContext
from paceline.coordinator.catchup import Catchup, ServeCatchup
from paceline.coordinator.messages import Blob, Heartbeat, Message, Remark
from paceline.errors import PacelineError
from paceline.net import listen_for_peers
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.hub import Closed, Hub
from paceline.net.link import Link
from paceline.net.messages import ChunkAck, ChunkRequest, EndOfChunks, StateChunk
from paceline.net.secret import Secret
from paceline.recovery.catchup import replay

SLICE = 256 << 10
"""Bytes. The most in a chunk, and how much a catch-up client takes before it says so."""

LITTLE = 1 << 20
"""Bytes of records that neither slow the run nor keep a catch-up client from asking to join."""

_SHARE = 2 / 3  # bytes of new records for each byte that the catch-up client has taken
_LEAD = 0.5  # models of records before that applies, which spares a strong codec altogether
_LOOK_EVERY = 0.1  # seconds
_MISHAPS = (OSError, MemoryError, RuntimeError, PacelineError)


class CatchupSource:
    def __init__(self, context: TrainContext, link: Link, secret: Secret, timeout: float) -> None:
        self.courses: list[Course] = []
        self._context = context
        self._link = link
        self._secret = secret
        self._timeout = timeout

    def serve(self, request: ServeCatchup) -> None:
        """Between two updates."""
        answer = Catchup(request.joiner, request.life, None)
        lead = _LEAD * self._context.replica.layout.size
        try:
            state, host = replay.copy_state(self._context, request.fixed), self._link.local_host
            course = Course(request.joiner, state, lead, host, self._secret, self._timeout)
        except _MISHAPS as error:
            answer.trouble = f"its catch-up source could not serve a copy of the state: {error!r}"
        else:
            self.courses.append(course)
            answer.endpoint = course.endpoint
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
        self.courses = [course for course in self.courses if course.thread.is_alive()]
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
            course.over = True
        while self.courses:
            self.courses.pop().thread.join()


class Course:
    """For one catch-up client. It ends when that hangs up or is silent for the timeout, or is made
    `over`."""

    def __init__(
        self, joiner: int, state: Blob, lead: float, host: str, secret: Secret, timeout: float
    ) -> None:
        self.joiner = joiner
        self.over = self.awaited = False
        self._state = deque(state)
        self._records: deque[deque[bytes]] = deque()
        self._answer: Iterator[StateChunk | EndOfChunks] | None = None  # what is left of it
        self._timeout = timeout
        self._heard = self._progressed = monotonic()
        self._progress = threading.Condition()
        self._catchup_client: Connection | None = None
        # Bytes. Each count is written by one thread only.
        self._lead, self._copied = lead, sum(map(len, state))
        self._appended = 0
        self._sent = self._acknowledged = 0  # of the copy and the records together
        listener, self.endpoint = listen_for_peers(host, secret)
        keep_from_forks(listener)
        self._hub = Hub(listener, secret, self._received)
        self.thread = threading.Thread(
            target=self._serve, name="paceline-catchup_source", daemon=True
        )
        self.thread.start()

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
                    self.over = True
                    return False
                self._progress.wait(left)
        return True

    def _serve(self) -> None:
        hub = self._hub
        try:
            with suppress(*_MISHAPS):  # the catch-up client finds the connection closed
                while not self.over and monotonic() - self._heard < self._timeout:
                    if not hub.backlogged:
                        self._send_some()
                    hub.serve(0 if self._answer and not hub.backlogged else _LOOK_EVERY)
        finally:
            with self._progress:
                self.over = True
                self._progress.notify()
            hub.close()
            self._answer = None
            self._state.clear()
            self._records.clear()

    def _send_some(self) -> None:
        enough = self._sent + SLICE
        while self._answer and self._catchup_client and self._sent < enough:
            self._hub.send(self._catchup_client, message := next(self._answer))
            if isinstance(message, StateChunk):
                self._sent += len(message.data)
            else:
                self._answer = None
        self._hub.flush()

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        self._catchup_client = self._catchup_client or connection
        if connection is not self._catchup_client:
            self._hub.drop(connection)
            return
        self._heard = monotonic()
        if isinstance(message, ChunkRequest):
            # Before the worker is let go, so that a catch-up client that has caught up finds
            # nothing new.
            self._answer = self._chunks(len(self._records))
            self._credit(self._sent)
        elif isinstance(message, ChunkAck):
            self._credit(message.count)
        elif not isinstance(message, Heartbeat):
            self.over = True

    def _credit(self, learnt: int) -> None:
        if learnt > self._acknowledged:
            with self._progress:
                self._acknowledged, self._progressed = learnt, monotonic()
                self._progress.notify()

    def _chunks(self, records: int) -> Iterator[StateChunk | EndOfChunks]:
        """Each leaf is let go once it is sent."""
        blobs = [self._state] if self._state else [self._records.popleft() for _ in range(records)]
        for blob in blobs:
            while blob:
                leaf = blob.popleft()
                for start in range(0, len(leaf) or 1, SLICE):
                    ends = start + SLICE >= len(leaf)
                    yield StateChunk(leaf[start : start + SLICE], ends, ends and not blob)
        yield EndOfChunks()
