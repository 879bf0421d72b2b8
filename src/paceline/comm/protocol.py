"""A worker's part in the protocol of an allreduce. It has no socket, clock, thread or tensor.

`next_grant` is a generator. It yields whenever it must wait for a message or a future, and its
driver resumes it when one may have come. `coordinator.rounds` has the order of the messages.

A round in a window goes like this on every worker:

    1. begin the sum, so that gradients can leave during backward
    2. compute the span, if the worker has one
    3. wait for the sum, unless the gradient is small enough to go with the header
    4. all-gather the headers, which have each worker's weight and say whether it was finite
    5. under a codec, exchange the payloads, and then confirm that with another all-gather
    6. make the update, and go on with the next round

If the headers show anything unusual, all workers leave the window at step 4, and the coordinator
leads that round. A worker reaches step 6 only when every other has all that it needs but the last
all-gather. So after a loss the survivors differ by at most one update, and the headers that one of
them has kept let the rest make it too.

Two workers do not wait for each other's sum, since a loss leaves nobody to catch up. If only their
link breaks at that moment, the one that is behind leaves and joins again.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from paceline.coordinator.messages import Gone, Grant, Message, Plan, Span, Term
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import (
    Apply,
    GradientReady,
    Recall,
    Reduce,
    Reduced,
    Regroup,
    Roster,
    RoundHeader,
    Settle,
    Stepped,
    Window,
    WindowTerms,
    apply_for,
)
from paceline.coordinator.tally import Tally

T = TypeVar("T")
Steps = Generator[None, None, T]

_decode = msgspec.msgpack.Decoder(RoundHeader).decode


class Backend(Protocol):
    """What the protocol asks of the side that has the tensors. No call but `apply` waits."""

    def offer(self, regroup: Regroup) -> None: ...

    def form(self, roster: Roster) -> None: ...

    def reduce(self, attempt: Reduce) -> None:
        """In a led round. The backend answers with `Reduced`."""

    def apply(self, update: Apply, led: bool) -> None: ...

    def dissolve(self) -> None:
        """A member has been lost."""

    def hear(self, message: Message) -> None:
        """Any other message."""

    def begin_round(self, attempt: Reduce, overlap: bool) -> None: ...

    def before_headers(self) -> Future[Any] | None:
        """The worker's gradient is whole, or never will be. Returns what its header waits for."""

    def payload(self) -> bytes: ...

    def crossing_bytes(self) -> int: ...

    def gather(self, data: bytes) -> Future[Sequence[Any]]:
        """Every worker's bytes, in the order of the ranks."""

    def after_headers(
        self, attempt: Reduce, payloads: list[bytes]
    ) -> tuple[Future[Any] | None, float | None]:
        """Returns what the update waits for, and its divisor. It changes nothing for good."""

    def traffic(self) -> tuple[int, int] | None:
        """Of the last update, if it was counted."""


class Abandoned(Exception):
    """No survivor has made this round's update."""


class WindowState:
    """What a worker knows of one, from its first message until the next window begins."""

    def __init__(self, terms: WindowTerms) -> None:
        self.terms = terms
        self.version, self.steps = terms.start.version, terms.start.steps
        self.rounds: deque[dict[int, Span]] = deque()  # the first is the present one
        self.put_off: deque[dict[int, Span]] = deque()  # earlier ones, that are not committed
        self.final = self.recalled = False
        self.begun = False  # the present round
        self.left = False
        self.stopped = False  # by an urgent recall, and no `Settle` has come
        self.settle: Settle | None = None
        self.unconfirmed: deque[list[RoundHeader]] = deque()  # rounds that the log may lack
        self.starved = False
        self.crossing = 0  # from the last round's headers
        self.traffic: tuple[int, int] | None = None
        self.tally = Tally(Plan(None, 0, terms.epoch_ends), Outbox())
        self.tally.restore(terms.tally)


class GroupProtocol:
    """Args:
    inbox: where the driver puts the coordinator's messages.
    """

    def __init__(
        self, rank: int, backend: Backend, inbox: deque[Message], send: Callable[[Message], None]
    ) -> None:
        self.gone: set[int] = set()  # members of this group that have been lost
        self.awaited: Future[Any] | None = None  # what it waits for, beside a message
        self._rank = rank
        self._backend = backend
        self._inbox = inbox
        self._send = send
        self._generation = 0
        self._members: list[int] = []
        self._window: WindowState | None = None
        self._ready: GradientReady | None = None  # for the window's present round

    @property
    def in_window(self) -> bool:
        return bool(self._window and not self._window.left)

    def submit(self, ready: GradientReady) -> None:
        if self.in_window:
            self._ready = ready
        else:
            self._send(ready)

    def recall(self) -> None:
        """This worker has asked for a pause, which is to come after the round in hand."""
        if self._window:
            self._window.recalled = True

    def wait_for(self, future: Future[Any], goes_on: Callable[[], Steps[bool]]) -> Steps[bool]:
        """True once it has succeeded, and False as soon as `goes_on` says so.

        If it fails then a link has, and the coordinator is asked to form a new group.
        """
        reported = False
        while (yield from goes_on()):
            done = future.done()  # only once, since it may change at any moment
            if done and not future.exception():
                return True
            if done and not reported:
                reported = True
                self._send(Reduced(self._generation, 0, str(future.exception())))
                continue
            self.awaited = None if done else future
            yield
            self.awaited = None
        return False

    def next_grant(self) -> Steps[Grant]:
        while True:
            if self._window and not self._window.left:
                if grant := (yield from self._go_on(self._window)):
                    return grant
            elif not self._inbox:
                yield
            elif isinstance(message := self._inbox.popleft(), Grant):
                return message
            else:
                self._handle(message)

    def overhear(self) -> set[int]:
        """While `apply` waits for a member of the host. Returns those that have been lost.

        That member may wait for a `Settle`, which the coordinator cannot send without this answer.
        During a led update it does not, and a recall is for a window that is still in the inbox.
        """
        if self.in_window:
            for recall in [each for each in self._inbox if isinstance(each, Recall)]:
                self._inbox.remove(recall)
                self._handle(recall)
        return self.gone | {each.address for each in self._inbox if isinstance(each, Gone)}

    def _handle(self, message: Message) -> None:
        window, backend = self._window, self._backend
        match message:
            case Window(rounds, final, version, terms):
                if terms:
                    self._window = window = WindowState(terms)
                assert window
                window.rounds += rounds
                window.final = final
                while len(window.unconfirmed) > max(window.version - version, 1):
                    window.unconfirmed.popleft()
            case Recall(urgent) if window:
                window.recalled = True
                if urgent:
                    window.stopped = True
                    self._report_position(window, answers=True)
            case Settle() if window:
                window.stopped, window.settle = False, message
            case Gone(address):
                self.gone.add(address)
                if not self.in_window:
                    backend.dissolve()
            case Regroup(generation, hosts):
                self._generation, self.gone = generation, set()
                self._members = sorted([worker for host in hosts for worker in host])
                backend.offer(message)
            case Roster():
                backend.form(message)
            case Reduce():
                backend.reduce(message)
            case Apply():
                backend.apply(message, led=True)
            case _:
                backend.hear(message)

    def _hear_all(self, window: WindowState) -> Steps[None]:
        """Up to any `Settle`, since what follows that is for a worker outside the window."""
        while not window.settle and (self._inbox or window.stopped):
            if self._inbox:
                self._handle(self._inbox.popleft())
            else:
                yield

    def _go_on(self, window: WindowState) -> Steps[Grant | None]:
        """Finish the round in hand and begin the next. Returns this worker's lease in that."""
        goes_on = not window.begun or (yield from self._finish_round(window))
        yield from self._hear_all(window)
        while goes_on and not (window.rounds or window.final or window.settle):
            window.starved = True
            yield
            yield from self._hear_all(window)
        if window.settle or not (goes_on and window.rounds):
            self._leave(window)
            return None
        window.begun = True
        terms, spans = window.terms, window.rounds[0]
        divisor = terms.weight * max(1, sum([span.size for span in spans.values()]))
        attempt = Reduce(0, sorted(spans), terms.indices, divisor, True, [], terms.root)
        attempt.crossing = window.crossing
        self._backend.begin_round(attempt, terms.overlap)
        return self._grant(window) if self._rank in spans else None

    def _grant(self, window: WindowState) -> Grant:
        rank, start = self._rank, window.terms.start
        metrics = start.metrics | window.tally.metrics_for_scripts()
        grant = Grant(window.rounds[0].get(rank), window.version, window.steps, metrics)
        grant.version += len(window.put_off)
        grant.workers = len(self._members)
        coming = range(1, min(window.terms.prefetch + 1, len(window.rounds)))
        grant.ahead = [span for n in coming if (span := window.rounds[n].get(rank))]
        grant.loss_scale, grant.main, grant.caution = start.loss_scale, start.main, start.caution
        grant.settled = min([span.batch for span in window.rounds[0].values()])
        return grant

    def _finish_round(self, window: WindowState) -> Steps[bool]:
        """Returns whether the workers go on with another."""
        backend, spans = self._backend, window.rounds[0]
        try:
            yield from self._wait(window, backend.before_headers())
            yield from self._hear_all(window)
            if window.settle:  # nobody can be ahead, for want of this worker's header
                return False
            own = RoundHeader(self._ready, window.recalled, window.starved, window.traffic)
            own.payload, own.crossing = backend.payload(), backend.crossing_bytes()
            headers = yield from self._gather(window, msgspec.msgpack.encode(own))
            ready = [header.ready for header in headers if header.ready]
            if len(ready) < len(spans) or not all(_is_usual(r, window.terms) for r in ready):
                return False
            attempt = _attempt_for(ready, window)
            sums, divisor = backend.after_headers(attempt, [h.payload for h in headers])
            yield from self._wait(window, sums)
            if sums and len(self._members) > 2:
                yield from self._gather(window, b"")
        except Abandoned:
            return False
        self._commit(window, headers, ready, divisor)
        return not any(header.last for header in headers)

    def _commit(
        self,
        window: WindowState,
        headers: list[RoundHeader],
        ready: list[GradientReady],
        divisor: float | None,
    ) -> None:
        spans, made = window.rounds.popleft(), [each.contribution for each in ready]
        batches = len({span.batch for span in spans.values()})
        window.version, window.steps = window.version + 1, window.steps + batches
        window.begun, window.starved, self._ready = False, False, None
        window.crossing = least_crossing(headers)
        if window.unconfirmed:
            window.unconfirmed[-1] = _without_payloads(window.unconfirmed[-1])
        window.unconfirmed.append(headers)
        for contribution in made:
            window.tally.commit(spans[contribution.worker], contribution)
        if self._rank == self._members[0] and not window.settle:
            self._send(Stepped(window.version, [_without_payloads(headers)]))
        scale = 1 / sum([each.weight for each in made])
        terms = [Term(each.worker, each.unit * scale, each.weight) for each in made]
        samples = [each.samples for each in made]
        update = apply_for(window.version, batches, terms, samples, ready, divisor)
        self._backend.apply(update, led=False)
        window.traffic = self._backend.traffic()

    def _gather(self, window: WindowState, data: bytes) -> Steps[list[RoundHeader]]:
        gathering = self._backend.gather(data)
        yield from self._wait(window, gathering, supplied=True)
        if window.settle:
            return window.settle.headers
        return [_decode(each) for each in gathering.result()] if data else []

    def _wait(
        self, window: WindowState, future: Future[Any] | None, supplied: bool = False
    ) -> Steps[None]:
        """Until it has succeeded or, if a `Settle` has `supplied` its result, until that comes."""

        def goes_on() -> Steps[bool]:
            yield from self._hear_all(window)
            if window.settle and window.settle.version == self._position(window):
                raise Abandoned
            if window.settle and supplied:
                return False
            if window.settle and future and future.done() and (error := future.exception()):
                # Of two workers, only the other got the sum.
                self._send(Gone(self._rank, f"it has missed an update: {error}"))
                while True:
                    yield
            return True

        if future:
            yield from self.wait_for(future, goes_on)

    def _position(self, window: WindowState) -> int:
        """What a `Settle` counts."""
        return window.version

    def _leave(self, window: WindowState) -> None:
        window.left = True
        if not window.settle:
            self._report_position(window, answers=False)
        ready, self._ready = self._ready, None
        if ready:
            self._send(ready)

    def _report_position(self, window: WindowState, answers: bool) -> None:
        holding = window.begun and self._rank in window.rounds[0]
        rounds = list(window.unconfirmed) if answers else []
        self._send(Stepped(window.version, rounds, True, holding, answers, window.traffic))


def least_crossing(headers: list[RoundHeader]) -> int:
    return min([header.crossing for header in headers if header.crossing], default=0)


def _is_usual(ready: GradientReady, terms: WindowTerms) -> bool:
    made = ready.contribution
    sound = made.finite and made.samples and made.weight and made.made == "gradient"
    expected = made.touched == terms.indices or set(made.touched).issubset(terms.indices)
    return bool(sound) and expected and not ready.amended


def _attempt_for(ready: list[GradientReady], window: WindowState) -> Reduce:
    """As the coordinator would order it in a led round."""
    made = [each.contribution for each in ready]
    indices = sorted({index for each in made for index in each.touched})
    weight, sizes = sum([each.weight for each in made]), [each.sizes for each in ready]
    workers = [each.worker for each in made]
    return Reduce(0, workers, indices, weight, False, sizes, window.terms.root, window.crossing)


def _without_payloads(headers: list[RoundHeader]) -> list[RoundHeader]:
    return [replace(header, payload=b"") if header.payload else header for header in headers]
