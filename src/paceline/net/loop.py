"""The event loop on which a process does its background I/O, and the waits of other threads.

A callback must not wait. One that works for long calls `send_heartbeats` between its steps.
"""

import heapq
import math
import os
import select
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from paceline import linux

T = TypeVar("T")
Callback = Callable[[], object]

_LONGEST_WAIT = 2e6  # seconds, beyond which the system calls overflow


@dataclass(order=True)
class Timer:
    due: float
    callback: Callback | None = field(compare=False)
    period: float = field(default=math.inf, compare=False)

    def cancel(self) -> None:
        self.callback = None


class Bell:
    """A descriptor that any thread can make readable. It lives as long as anything may ring it."""

    def __init__(self) -> None:
        self.fd = linux.counter()
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False

    def ring(self, _: object = None) -> None:
        linux.add_to_counter(self.fd)

    def hush(self) -> None:
        with suppress(BlockingIOError):
            linux.reset_counter(self.fd)


class Loop:
    """One thread calls `turn`, and any thread may call the other methods.

    A callback may find its descriptor not ready after all. If another thread removes a callback,
    that may still be called once.
    """

    def __init__(self) -> None:
        self.closed = False
        self._poller = linux.Poller()
        self.fd = self._poller.fileno()  # readable when a watched descriptor is ready
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._hangups: dict[int, Callback] = {}
        self._soon: deque[Callback] = deque()
        self._timers: list[Timer] = []  # a heap
        self._heartbeats: list[Timer] = []
        self._lock = threading.RLock()
        self._bell = Bell()
        self.on_readable(self._bell.fd, self._bell.hush)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def on_hangup(self, fd: int, callback: Callback) -> None:
        """Call back once when the socket's peer has gone, whether or not data is left to read."""
        self._watch(self._hangups, fd, callback)

    def forget(self, fd: int) -> None:
        """Call this before the descriptor is closed."""
        for table in self._writers, self._hangups, self._readers:
            self._watch(table, fd, None)

    def soon(self, callback: Callback) -> None:
        """It takes no lock, so a signal handler may call it."""
        if not self.closed:
            self._soon.append(callback)
            self._bell.ring()

    def call(self, work: Callable[[], T], timeout: float | None = None) -> T:
        """Have the loop's thread do it, and wait for the result. Only other threads may."""
        future: Future[T] = Future()
        self.soon(lambda: _settle(future, work))
        return future.result(timeout)

    def when_done(self, future: Future[T], callback: Callable[[Future[T]], object]) -> None:
        future.add_done_callback(lambda _: self.soon(lambda: callback(future)))

    def later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(monotonic() + seconds, callback)
        self.soon(lambda: heapq.heappush(self._timers, timer))
        return timer

    def heartbeat(self, period: float, callback: Callback) -> Timer:
        """A repeating timer that goes before all else, even in the middle of another callback."""
        timer = Timer(monotonic() + period, callback, period)

        def add() -> None:
            self._heartbeats = [each for each in self._heartbeats if each.callback] + [timer]

        self.soon(add)
        return timer

    def turn(self, timeout: float = math.inf) -> None:
        """Wait for something to happen, and deal with it."""
        timers = self._timers
        for timer in (*timers[:1], *self._heartbeats):
            timeout = min(timeout, timer.due - monotonic())
        for fd, events in self._poller.poll(max(0, min(timeout, _LONGEST_WAIT))):
            if events != linux.READABLE:
                self._call(self._writers.get(fd), fd)
            if fd in self._hangups and events & linux.ENDED:
                with self._lock:
                    callback = self._hangups.get(fd)
                    self._watch(self._hangups, fd, None)
                self._call(callback)
            if events != linux.WRITABLE:
                self._call(self._readers.get(fd), fd)
        for _ in range(len(self._soon)):
            self._call(self._soon.popleft())
        now = monotonic()
        while timers and timers[0].due <= now:
            self._call(heapq.heappop(timers).callback)
        self._beat()

    def close(self) -> None:
        self.closed = True
        self._poller.close()
        self._bell.close()

    def _watch(self, table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if self.closed:
            return
        with self._lock:
            before = self._events(fd)
            if callback:
                table[fd] = callback
            else:
                table.pop(fd, None)
            if (events := self._events(fd)) == before:
                return
            if events:
                (self._poller.modify if before else self._poller.register)(fd, events)
            else:
                self._poller.unregister(fd)

    def _events(self, fd: int) -> int:
        events = linux.READABLE * (fd in self._readers) | linux.WRITABLE * (fd in self._writers)
        return events | linux.HUNG_UP * (fd in self._hangups)

    def _call(self, callback: Callback | None, fd: int = -1) -> None:
        if callback:
            callback()

    def _beat(self) -> None:
        for timer in self._heartbeats:
            if timer.due <= (now := monotonic()):
                timer.due = now + timer.period
                self._call(timer.callback)


class _Background(Loop):
    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run, name="paceline-loop", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while True:
            self.turn()

    def _call(self, callback: Callback | None, fd: int = -1) -> None:
        """An error is printed as a thread's would be, and the other users of the loop go on."""
        try:
            super()._call(callback)
        except Exception:
            threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), self.thread)))
            with suppress(OSError):
                self.forget(fd)
        self._beat()


_background: _Background | None = None
_starting = threading.Lock()


def background() -> Loop:
    """The loop of this process, which has its own thread. A forked child gets a new one."""
    global _background
    with _starting:
        _background = _background or _Background()
        return _background


def on_loop() -> bool:
    """Whether the caller is a callback of the background loop, and so must not wait."""
    return _background is not None and _background.thread.ident == threading.get_ident()


def send_heartbeats() -> None:
    """Send those that are due, if the caller is what keeps the background loop from doing so."""
    if _background and on_loop():
        _background._beat()


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Make a blocking call, such as a dial, on a thread that nobody has to wait for."""
    future: Future[T] = Future()
    threading.Thread(target=_settle, args=(future, work), name="paceline-dial", daemon=True).start()
    return future


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def wait_for(
    readable: Iterable[int] = (), writable: Iterable[int] = (), timeout: float = math.inf
) -> list[int]:
    """Block this thread until some of the descriptors are ready, and return those."""
    poller, events = select.poll(), dict.fromkeys(readable, select.POLLIN)
    for fd in writable:
        events[fd] = events.get(fd, 0) | select.POLLOUT
    for fd, wanted in events.items():
        poller.register(fd, wanted)
    milliseconds = None if timeout == math.inf else max(0, min(timeout, _LONGEST_WAIT)) * 1000
    return [fd for fd, _ in poller.poll(milliseconds)]


def _drop_in_child() -> None:
    """The epoll is the parent's too, so the child must not change what it watches."""
    global _background, _starting
    if _background:
        _background.close()
    _background, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_drop_in_child)
