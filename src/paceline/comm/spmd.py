"""A worker's part in an SPMD window, in which every worker runs the loop's body for each batch.

The body may need the others at any time and any number of times: after each `backward()`, or for
`run.mean`. Each such *sync point* is an all-gather of headers, which may be followed by a sum. It
has the same result on all survivors of a loss:

    1. The coordinator asks each worker how many all-gathers it has finished.
    2. A worker that is one behind is given the headers that it lacks.
    3. The survivors form a new group, and begin the open sync point again.

The window goes on to the end of the batch in hand. Like `comm.protocol`, this is free of I/O.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec.structs import replace

from paceline.comm.protocol import Abandoned, GroupProtocol, Steps, WindowState, least_crossing
from paceline.coordinator.messages import Gone, Grant, Message, Proceed, Span
from paceline.coordinator.rounds import (
    GradientReady,
    Present,
    RollCall,
    RoundHeader,
    SpmdEnd,
    Stepped,
    Window,
    WindowTerms,
)


class SpmdProtocol(GroupProtocol):
    """`next_grant` returns a grant with `spmd` when such a window opens. Then call `next_round`."""

    main: int | None = None  # as the coordinator has last said in such a window
    root: int | None = None  # as in Reduce
    redo = False  # as in Proceed
    next_batch = 0  # after the last that was committed
    _serial = 0  # all-gathers, and sums that need no confirmation
    _latest: list[RoundHeader]  # of the last all-gather
    _regrouping = False

    @property
    def members(self) -> list[int]:
        return self._members

    @property
    def terms(self) -> WindowTerms:
        return self._open.terms

    @property
    def version(self) -> int:
        return self._open.version + len(self._open.put_off)

    @property
    def generation(self) -> int:
        return self._generation

    @property
    def steps(self) -> int:
        return self._open.steps

    @property
    def crossing(self) -> int:
        """As in `Reduce`, from the last all-gather."""
        return least_crossing(self._latest)

    @property
    def formed(self) -> bool:
        """Whether the group stands, as far as this worker has heard."""
        return not (self._regrouping or self._open.stopped)

    @property
    def spans(self) -> dict[int, Span]:
        """Of the round in hand. A worker that has been lost still has its span."""
        return self._open.rounds[0]

    def next_round(self) -> Steps[Grant | None]:
        """None if the window has no more. The grant has no span if this worker has no rows."""
        window = self._open
        while self.starves():
            if not self._hear_one():
                yield
        return self._grant(window) if window.rounds else None

    def starves(self) -> bool:
        """Whether the next round has yet to come. The coordinator will learn of that."""
        window = self._open
        window.starved |= (starves := not (window.rounds or window.final))
        return starves

    def hear_all(self) -> None:
        """While no sync point is open."""
        while self._hear_one():
            pass

    def put_off(self) -> None:
        """The round in hand has ended, and is committed later."""
        self._open.put_off.append(self._open.rounds.popleft())

    def forget_put_off(self) -> None:
        """They lie beyond the end of the loop."""
        self._open.put_off.clear()

    def ask_ahead(self, lag: int) -> None:
        """Up to so many rounds will be put off, and the window must reach beyond them."""
        self._send(Stepped(self._open.version, [], lag=lag))

    def await_group(self) -> Steps[None]:
        """Before each sync point."""
        while self._hear_one() or self._open.stopped or self._regrouping:
            if not self._inbox and (self._open.stopped or self._regrouping):
                yield

    def gather(self, ready: GradientReady | None, payload: bytes) -> Steps[list[RoundHeader]]:
        """Every member's header. Raises `Abandoned` if no survivor has them all."""
        window = self._open
        own = RoundHeader(ready, window.recalled, window.starved, None, payload)
        own.crossing = self._backend.crossing_bytes()
        window.starved &= not window.put_off
        yield from self._complete(self._gather(window, msgspec.msgpack.encode(own)))
        return self._latest

    def finish_sum(self, start: Callable[[], Future[Any] | None], confirms: bool) -> Steps[None]:
        """Wait for a sum and, if it `confirms`, until all members have it. Raises `Abandoned`."""

        def summing() -> Steps[list[RoundHeader]]:
            yield from self._wait(window, start())
            return (yield from self._gather(window, b"")) if confirms else []

        window = self._open
        if self._regrouping:
            raise Abandoned
        yield from self._complete(summing())

    def commit(self, ready: dict[int, GradientReady]) -> None:
        """The body has ended. All workers must pass the same."""
        window = self._open
        window.starved &= bool(window.put_off)
        spans = (window.put_off or window.rounds).popleft()
        starved = any(header.starved for header in self._latest)
        made = [each.contribution for each in ready.values()]
        window.version += 1
        window.steps += any(each.made == "gradient" for each in made)
        self.next_batch = 1 + max(span.batch for span in spans.values())
        headers = [RoundHeader(each, False, starved, None) for each in ready.values()]
        window.unconfirmed.append(headers)
        for contribution in made:
            window.tally.commit(spans[contribution.worker], contribution)
        if self._rank == self._members[0]:
            self._send(Stepped(window.version, [headers]))

    def standing(self) -> Grant:
        """Where the run is, as far as this worker has committed."""
        window = self._open
        metrics = window.terms.start.metrics | window.tally.metrics_for_scripts()
        return Grant(None, window.version, window.steps, metrics)

    def leave(self, end: SpmdEnd) -> None:
        window = self._open
        window.left = True
        self._send(Stepped(window.version, [], left=True, end=end))

    @property
    def _open(self) -> WindowState:
        assert self._window
        return self._window

    def _complete(self, steps: Steps[list[RoundHeader]]) -> Steps[None]:
        window = self._open
        try:
            self._latest = (yield from steps) or self._latest
            self._serial += 1
        finally:
            if settle := window.settle:
                window.settle, self._regrouping = None, True
        if settle and settle.version > self._serial:  # of two workers, only the other got the sum
            self._send(Gone(self._rank, "it has missed an update"))
            while True:
                yield

    def _hear_one(self) -> bool:
        """Between sync points, where no other worker can be ahead."""
        if not self._inbox:
            return False
        self._handle(self._inbox.popleft())
        if self._open.settle:
            self._open.settle, self._regrouping = None, True
        return True

    def _handle(self, message: Message) -> None:
        if isinstance(message, RollCall):
            self._send(Present(self.version))
            return
        if isinstance(message, Proceed):
            self.main, self.root, self._regrouping = message.main, message.root, False
            self.redo = message.redo
            return
        if isinstance(message, Window) and message.terms:
            self.next_batch = message.rounds[0][min(message.rounds[0])].batch
            self._serial, self._latest, self._regrouping = 0, [], False
            self.main, self.root = message.terms.start.main, message.terms.root
        super()._handle(message)

    def _go_on(self, window: WindowState) -> Steps[Grant | None]:
        if window.terms.spmd:
            return replace(window.terms.start, spmd=True)
        return (yield from super()._go_on(window))

    def _position(self, window: WindowState) -> int:
        return self._serial if window.terms.spmd else window.version

    def _report_position(self, window: WindowState, answers: bool) -> None:
        if not window.terms.spmd:
            super()._report_position(window, answers)
            return
        answer = Stepped(window.version, list(window.unconfirmed), answers=True)
        answer.serial, answer.latest = self._serial, self._latest
        self._send(answer)
