"""A worker's dealings with the coordinator outside of passes. It waits only for its channel."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from paceline.coordinator import messages as m
from paceline.coordinator.catchup import Catchup
from paceline.coordinator.pauses import DEPARTED, Handoff, Save, StateRequest
from paceline.errors import RunFailed, UsageError, WorkerSetAside, headline
from paceline.net.link import Channel, reject
from paceline.state import tree
from paceline.state.randomness import Streams
from paceline.worker.checks.watchdog import Watchdog
from paceline.worker.data.loader_signals import deaths_unreported
from paceline.worker.data.loading import is_loader_death
from paceline.worker.data.order import Order
from paceline.worker.parts import SharedParts

M = TypeVar("M", bound=m.Message)

# Left over from a pass or a join: the loss of a peer or of a catch-up source, and a request for
# state that has been given up. So is an inner step that was granted before the loop had ended.
_STALE = m.Gone | Catchup | StateRequest


class Session:
    """Without `parts`, the process is alone and has nothing to share."""

    def __init__(
        self,
        channel: Channel,
        rank: int,
        parts: SharedParts | None,
        on_leading: Callable[[], None] = lambda: None,
    ) -> None:
        self.channel = channel
        self.rank = rank
        self.parts = parts
        self.is_main = False
        self.stopped = False
        self.finished = False
        self.built_alike: str | None = None  # as the first barrier's Proceed has said
        self._on_leading = on_leading
        self.streams: Streams | None = None
        self.watchdog = Watchdog()
        self.save_at_exit: Callable[[Save], None] = lambda save: None
        self._failure: BaseException | None = None  # for which it has left the run
        self._resting = False  # a Rest is due

    def join(self) -> None:
        arrival = m.Arrive("join", self.parts.initial_digests() if self.parts else {})
        arrival.frozen = self.parts.frozen() if self.parts else ""
        self._meet(arrival)
        if self.parts:
            self.parts.settle()
        self._resting = True

    def receive(self, *kinds: type[M]) -> M:
        """The next message that is not stale, which must be of one of these kinds."""
        with self.watchdog.during("waiting"):
            while not isinstance(message := self.channel.receive(), kinds):
                ahead = isinstance(message, m.Grant) and message.span and not message.fetch
                reject(message, m.Grant if ahead else _STALE)
        return message

    def part_streams(self) -> None:
        """Give the loop body a random stream of its own, apart from the one that orders data."""
        self.streams = Streams(self.rank)
        self.streams.lead(self.is_main)

    def take_lead(self) -> None:
        """This worker is main from now on, in the middle of a pass."""
        if not self.is_main:
            self.is_main = True
            self._on_leading()

    def become(self, rank: int, is_main: bool) -> None:
        """The script now stands for another virtual worker."""
        self.rank, self.is_main = rank, is_main

    def rest(self) -> None:
        """Wait for leave to run the script's code between passes, and learn who is main."""
        if self._failure:
            raise self._failure
        while self._resting:
            if isinstance(message := self.receive(m.Rest, Handoff), m.Rest):
                self._resting = False
                self._learn(message)
            elif isinstance(message, Handoff) and self.parts:
                self.parts.load(message.parts)

    def begin_pass(self, plan: m.Plan, traits: dict[str, str], order: Order | None) -> Order | None:
        """Returns the main worker's order. Check `stopped`: there may be no pass."""
        arrival = self._arrival("pass")
        arrival.plan, arrival.traits = plan, traits
        if self.parts:
            arrival.digests["random"] = "main" if self.is_main else ""
            if order:
                arrival.digests["order"] = tree.digest(order.state())
            if self.is_main:
                arrival.parts["random"] = self.parts.encode("random")
                if order:
                    arrival.parts["order"] = tree.encode(order.state(), "the sampler's output")
        received = self._meet(arrival)
        if self.streams and not self.stopped:
            self.streams.lead(False)
        return Order(**tree.decode(received["order"])) if "order" in received else order

    def compare_data(
        self, own: dict[str, Any], plan: m.Plan | None = None
    ) -> dict[str, Any] | None:
        """The second barrier before a pass. Returns the main worker's record, unless it is this."""
        assert self.streams

        def encode(name: str) -> m.Blob:
            return tree.encode(own, "the sampler's output")

        parts = {"data": encode("data")} if self.is_main else {}
        arrival = m.Arrive("data", {"data": str(self.rank)}, parts=parts, plan=plan)
        received = self._meet(arrival, encode)
        self.streams.lead(False)  # it may have become main
        return tree.decode(received["data"]) if received else None

    def pass_closed(self) -> None:
        """The model is the committed one, and the script may edit it."""
        if self.parts:
            self.parts.settle()
        if self.streams:
            self.streams.lead(self.is_main)

    def end_pass(self) -> None:
        self.channel.send(m.End(self.stopped))
        self._resting = True

    def reach_exit(self, ending: m.Ending, unsure: bool = False, saves: bool = False) -> None:
        self.rest()
        arrival = self._arrival("exit")
        arrival.ending = "stopped" if self.stopped else ending
        arrival.unsure, arrival.saves = unsure, saves
        self._meet(arrival)

    def say_goodbye(self, message: m.Left | m.Raised | m.Gone) -> None:
        self.channel.send(message)
        while not isinstance(self.receive(m.Message), m.Dismiss):
            pass  # it was sent before the coordinator knew that this worker leaves
        self.finished = isinstance(message, m.Left)

    @deaths_unreported()
    def confess(
        self,
        error: BaseException,
        samples: str | None,
        batch: int | None = None,
        shortage: m.Shortage | None = None,
        advice: str | None = None,
    ) -> None:
        """Tell the coordinator why this worker leaves. `samples` are those of the piece in hand.

        Raises `WorkerSetAside` if it is to be started again with a lower limit.
        """
        self.is_main = False  # there may be a successor
        told, self._failure = self._failure, self._failure or error
        message: m.Raised | m.Gone
        if isinstance(error, SystemExit) and not error.code:
            message = m.Gone(self.rank, DEPARTED)
        elif is_loader_death(error) and not samples:  # it is not the script's fault
            message = m.Gone(self.rank, headline(error))
        else:
            text = f"{headline(error)}. {advice}" if advice else headline(error)
            message = m.Raised(text, isinstance(error, UsageError), samples, batch, shortage)
        if not (told or isinstance(error, RunFailed)):
            try:
                self.say_goodbye(message)
            except RunFailed as verdict:
                if shortage and isinstance(verdict, WorkerSetAside):
                    raise verdict from None

    def _arrival(self, point: m.Point) -> m.Arrive:
        if not self.parts:
            return m.Arrive(point, {})
        edited = self.parts.edited()
        arrival = m.Arrive(point, self.parts.digests(), edited, frozen=self.parts.frozen())
        if self.is_main:
            arrival.parts["groups"] = self.parts.encode("groups")
        return arrival

    def _meet(
        self, arrival: m.Arrive, encode: Callable[[str], m.Blob] | None = None
    ) -> dict[str, m.Blob]:
        """`encode` gives the parts that are asked for, unless they are the training state's."""
        self._send(arrival)
        received: dict[str, m.Blob] = {}
        # A Handoff is stale here: the barrier goes by the state that the workers have named.
        kinds = (m.Proceed, m.Share, m.Parts, Save, Handoff)
        while not isinstance(message := self.receive(*kinds), m.Proceed):
            if isinstance(message, m.Share) and self.parts:
                give = encode or partial(self.parts.encode, shared=message.frozen)
                self._send(m.Parts({name: give(name) for name in message.names}))
            elif isinstance(message, m.Parts) and self.parts:
                received = message.parts
                self.parts.load(received)
            elif isinstance(message, Save):
                self.save_at_exit(message)
        if "random" in received and self.streams:
            self.streams.inherit(tree.decode(received["random"]))
        if arrival.point == "join":
            self.built_alike = message.frozen
        self._learn(message)
        return received

    def _send(self, message: m.Message) -> None:
        with self.watchdog.during("waiting"):  # a model may be long on a slow link
            self.channel.send(message)

    def _learn(self, message: m.Rest | m.Proceed) -> None:
        self.stopped |= message.stopped
        if message.main == self.rank and not self.is_main:
            self.is_main = True
            self._on_leading()
            if self.streams:
                self.streams.lead(True)
