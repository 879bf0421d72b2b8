"""Serves a joiner a copy of the state and then the records of later updates, from a thread.

A record may be as large as the model, and a pupil on a slow link would then never catch up. So the
worker lets records come more slowly than the pupil takes bytes, and what that lacks only shrinks.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic

from paceline.comm.base import Kit
from paceline.coordinator.messages import Blob, Heartbeat, Message, Remark
from paceline.coordinator.tutoring import Teach, Tutoring
from paceline.errors import PacelineError
from paceline.net.addresses import listen
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.hub import Closed, Hub
from paceline.net.link import Link
from paceline.net.messages import Learnt, Lesson, Recess, Study
from paceline.net.secret import Secret
from paceline.recovery.tutoring import replay

SLICE = 256 << 10
"""Bytes. The most in a lesson, and how much a pupil takes before it says so."""

LITTLE = 1 << 20
"""Bytes of records that neither slow the run nor keep a pupil from knocking."""

_SHARE = 2 / 3  # bytes of new records for each byte that the pupil has taken
_LEAD = 0.5  # models of records before that applies, which spares a strong codec altogether
_LOOK_EVERY = 0.1  # seconds
_MISHAPS = (OSError, MemoryError, RuntimeError, PacelineError)


class Tutor:
    def __init__(self, kit: Kit, link: Link, secret: Secret, timeout: float) -> None:
        self.courses: list[Course] = []
        self._kit = kit
        self._link = link
        self._secret = secret
        self._timeout = timeout

    def teach(self, teach: Teach) -> None:
        """Between two updates."""
        answer = Tutoring(teach.joiner, teach.life, None)
        lead = _LEAD * self._kit.replica.layout.size
        try:
            state, host = replay.copy_state(self._kit, teach.fixed), self._link.local_host
            course = Course(teach.joiner, state, lead, host, self._secret, self._timeout)
        except _MISHAPS as error:
            answer.trouble = f"its tutor could not serve a copy of the state: {error!r}"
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
            record = replay.record(self._kit, delivery, touched)
        except _MISHAPS as error:
            self.leave()
            self._link.send(Remark(f"a tutor could not record an update: {error!r}"))
            return
        for course in courses:
            course.append(record)

    def keep_pace(self) -> None:
        """Before a lease: wait for pupils, but for none that takes nothing for the timeout."""
        start = monotonic()
        self.courses = [course for course in self.courses if course.thread.is_alive()]
        for course in self.courses:
            if not course.outrun:
                continue
            name = f"worker {course.joiner}"
            if not course.awaited:
                self._link.send(Remark(f"the run slows down until {name} has caught up"))
            if not course.await_pupil(start):
                text = f"{name} has taken nothing from its tutor for {self._timeout:g} s"
                self._link.send(Remark(f"{text}, and the run goes on without it"))

    def leave(self) -> None:
        for course in self.courses:
            course.over = True
        while self.courses:
            self.courses.pop().thread.join()


class Course:
    """For one pupil. It ends when that hangs up or is silent for the timeout, or is made `over`."""

    def __init__(
        self, joiner: int, state: Blob, lead: float, host: str, secret: Secret, timeout: float
    ) -> None:
        self.joiner = joiner
        self.over = self.awaited = False
        self._state = deque(state)
        self._records: deque[deque[bytes]] = deque()
        self._answer: Iterator[Lesson | Recess] | None = None  # what is left of it
        self._timeout = timeout
        self._heard = self._progressed = monotonic()
        self._progress = threading.Condition()
        self._pupil: Connection | None = None
        # Bytes. Each count is written by one thread only.
        self._lead, self._copied = lead, sum(map(len, state))
        self._appended = 0
        self._sent = self._learnt = 0  # of the copy and the records together
        listener = listen(host)
        keep_from_forks(listener)
        self.endpoint: tuple[str, int] = listener.getsockname()[:2]
        self._hub = Hub(listener, secret, self._received)
        self.thread = threading.Thread(target=self._serve, name="paceline-tutor", daemon=True)
        self.thread.start()

    @property
    def outrun(self) -> bool:
        """Whether the next update must wait for the pupil."""
        backlog = self._appended - max(0, self._learnt - self._copied)
        ahead = self._appended > self._lead + _SHARE * self._learnt
        return ahead and backlog > LITTLE and not self.over

    def append(self, record: Blob) -> None:
        self._appended += sum(map(len, record))
        self._records.append(deque(record))

    def await_pupil(self, since: float) -> bool:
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
            with suppress(*_MISHAPS):  # the pupil finds the connection closed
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
        while self._answer and self._pupil and self._sent < enough:
            self._hub.send(self._pupil, message := next(self._answer))
            if isinstance(message, Lesson):
                self._sent += len(message.data)
            else:
                self._answer = None
        self._hub.flush()

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        self._pupil = self._pupil or connection
        if connection is not self._pupil:
            self._hub.drop(connection)
            return
        self._heard = monotonic()
        if isinstance(message, Study):
            # Before the worker is let go, so that a pupil that has caught up finds nothing new.
            self._answer = self._lessons(len(self._records))
            self._credit(self._sent)
        elif isinstance(message, Learnt):
            self._credit(message.count)
        elif not isinstance(message, Heartbeat):
            self.over = True

    def _credit(self, learnt: int) -> None:
        if learnt > self._learnt:
            with self._progress:
                self._learnt, self._progressed = learnt, monotonic()
                self._progress.notify()

    def _lessons(self, records: int) -> Iterator[Lesson | Recess]:
        """Each leaf is let go once it is sent."""
        blobs = [self._state] if self._state else [self._records.popleft() for _ in range(records)]
        for blob in blobs:
            while blob:
                leaf = blob.popleft()
                for start in range(0, len(leaf) or 1, SLICE):
                    ends = start + SLICE >= len(leaf)
                    yield Lesson(leaf[start : start + SLICE], ends, ends and not blob)
        yield Recess()
