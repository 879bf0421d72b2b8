"""A worker's messages in a pause, and on its way into a running job. It has no socket or tensor.

`coordinator.pauses` and `coordinator.live_join` have the order of the messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

from paceline.comm.base import Exchange
from paceline.comm.catchup.arrival import Arrival, send_ahead
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import (
    Answer,
    Brief,
    Cursor,
    Handoff,
    Invite,
    JoinRequest,
    Missed,
    Notice,
    Paused,
    Resume,
    Save,
    StateRequest,
    Weights,
)
from paceline.errors import ProtocolError
from paceline.net.call import HeadCall
from paceline.net.link import Link
from paceline.state import tree
from paceline.state.stored import loaded
from paceline.worker.session import Session

# By exchange. Without servers a pause carries the whole state, so a miss is worth another try.
_LIVE_JOIN_TRIES = {"server": 1, "gossip": 2, "shared": 2}


class PauseProtocol(ABC):
    """A subclass has the training state, which it writes to checkpoints and gives to joiners."""

    def __init__(self, session: Session, exchange: Exchange, name: m.ExchangeName) -> None:
        assert session.parts
        self._session, self._parts, self._exchange = session, session.parts, exchange
        self._served = name == "server"
        self._tries = _LIVE_JOIN_TRIES.get(name, 0)  # to join without a pause
        self._directions: Any = None  # to the weights, if they are with a peer or in shared memory
        self._trouble: str | None = None  # with those
        self._leaving = False
        session.save_at_exit = lambda save: self._save(save, at_exit=True)

    def enter(self, traits: dict[str, str]) -> bool:
        """A joiner's way in, in place of a barrier. Returns whether it has a pass to train in."""
        if self._directions:
            try:  # as late as can be, since a peer's weights grow stale
                with self._session.watchdog.during("waiting"):
                    self._exchange.follow(self._directions)
            except (OSError, ProtocolError) as error:
                self._miss(f"it could not get the weights from a worker that trains: {error}")
                return False
        self._session.channel.send(m.Arrive("pass", {}, traits=traits))
        return self._serve()

    def attend(self) -> bool:
        """The exchange is closed, and a pause begins. Returns whether the pass goes on."""
        if self._leaving and self._session.is_main and self._parts.keep:
            self.hand_off()
        self._session.channel.send(Paused())
        return self._serve()

    def answer(self) -> None:
        """Between two leases, tell any joiner all that it needs but the weights."""
        channel, exchange = self._session.channel, self._exchange
        if self._served and isinstance(channel, Link):
            while channel.inbox and (state_request := channel.take(StateRequest)):
                exchange.state_requests.append(state_request)
        while exchange.state_requests:
            state_request = exchange.state_requests.pop(0)
            parts = dict(self._briefing(Brief(state_request.frozen), light=True))
            parts["directions"] = exchange.directions()
            blobs = {name: tree.encode(part) for name, part in parts.items()}
            channel.send(Answer(state_request.number, blobs))

    def hand_off(self, aging: bool = False) -> None:
        """Leave `keep=` with the coordinator, for the others to have if this worker is lost."""
        self._session.channel.send(Handoff(self._parts.encode("keep"), aging))

    def give_notice(self) -> None:
        self._leaving = True
        self._session.channel.send(Notice())
        self._exchange.hurry()

    @abstractmethod
    def _save(self, save: Save, at_exit: bool = False) -> None:
        """Copy this worker's sections of a checkpoint, and begin to write them."""

    @abstractmethod
    def _briefing(self, brief: Brief, light: bool) -> Iterable[tuple[str, object]]:
        """The state that a joiner needs. If it is `light`, it lacks the weights."""

    @abstractmethod
    def _call_joiner(self, brief: Brief) -> HeadCall: ...

    def _join_request(self, frozen: str) -> JoinRequest:
        return JoinRequest(frozen, self._tries > 0, trouble=self._trouble)

    def _await_invite(
        self, join_request: JoinRequest, arrival: Arrival
    ) -> tuple[Cursor, dict[str, Any]]:
        join_request.endpoint = arrival.endpoint
        self._session.channel.send(join_request)
        invite = self._session.receive(Invite)
        parts = arrival.parts(invite)
        self._directions = loaded(parts.get("directions"))
        return invite.cursor, parts

    def _serve(self) -> bool:
        channel, drift = self._session.channel, self._parts.drift
        kinds = (Resume, Save, Handoff, Missed, Brief, *((m.Share, Weights) if drift else ()))
        while True:
            match self._session.receive(*kinds):
                case Resume(over):
                    return not over
                case Save() as save:
                    self._save(save)
                case m.Share() if drift:
                    channel.send(Weights(self._parts.agreed_weights()))
                case Weights(state) if drift:
                    drift.adopt(state)
                case Handoff() as handoff:
                    self._parts.load(handoff.parts)
                case Missed():
                    self._miss("its epoch ended, or paused, before it was ready")
                    return False
                case Brief() as brief:
                    parts = self._briefing(brief, light=self._served)
                    channel.send(m.Parts(send_ahead(parts, partial(self._call_joiner, brief))))

    def _miss(self, trouble: str) -> None:
        self._tries -= 1
        self._trouble = None if self._served else trouble
