"""The lead's hold on its group: it gives orders, and speaks for all to the coordinator."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from paceline.coordinator.messages import Gone, Message, Raised
from paceline.coordinator.pauses import Notice
from paceline.coordinator.rounds import FollowerError, Formed, Reduced
from paceline.errors import RunFailed
from paceline.net.link import Link
from paceline.net.peer_state import LinkFailed
from paceline.parallel.base import LEAD
from paceline.parallel.exchange.member import GroupMember
from paceline.parallel.exchange.ties import Ties


class Lead:
    member: GroupMember

    def __init__(self, ties: Ties, link: Link, rank: int) -> None:
        self.mail = ties.mail
        self.endpoints = ties.endpoints
        # A pass adds what it knows of the piece in hand.
        self.explain: Callable[[FollowerError], Raised] = lambda e: Raised(e.text, e.refusal, None)
        self.give_notice: Callable[[], None] = lambda: link.send(Notice())
        self.busy = False  # with an order
        self._closed = False
        self._ties = ties
        self._link = link
        self._rank = rank
        self._pending: list[tuple[Any, ...]] = []
        self._failure: BaseException | None = None
        self._answers: Counter[tuple[int, int | None]] = Counter()
        self._awaited: dict[int, Future[None]] = {}  # by attempt, those that are not led
        self._lock = threading.Lock()
        ties.hear, ties.lose = self._hear, self._lose
        if ties.ended.is_set():
            self._lose("a process of its group has gone")

    def note(self, *order: Any) -> None:
        """An order that can wait for the next, since nobody has to talk for it."""
        self._pending.append(order)
        self.member.obey(*order)

    def order(self, *order: Any) -> Any:
        """If it fails half-way, so does every later one."""
        with self._working():
            orders, self._pending = [*self._pending, order], []
            for peer in self.mail.peers:
                self.mail.post(peer, "orders", orders)
            return self.member.obey(*order)

    def ask(self, requests: dict[int, list[Any]]) -> list[Any]:
        """Of single processes, between orders. Returns their answers."""
        with self._working():
            for member in requests.keys() - {LEAD}:
                self.mail.post(member, "orders", [("answer", requests[member])])
            if LEAD in requests:
                self.member.answer(requests[LEAD])
            return [self.mail.take(member, "answer") for member in requests]

    def reports(self) -> list[dict[str, Any]]:
        with self._working():
            return [self.mail.take(member, "report") for member in range(self.mail.size)]

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        before, self.busy = self.busy, True
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self.busy = before

    def expect(self, attempt: int) -> Future[None]:
        """For an attempt of a window, whose end the coordinator is not to be told of."""
        self._awaited = {attempt: Future()}
        return self._awaited[attempt]

    def tell(self, message: Message) -> None:
        """From any process's lane. The group has done a thing once all of its processes have."""
        key: tuple[int, int | None] | None = None
        match message:
            case Formed(network_failure=None):
                key = message.generation, None
            case Reduced(failure=None):
                key = message.generation, message.attempt
        with self._lock:
            if key:
                self._answers[key] += 1
                if self._answers[key] < self.mail.size:
                    return
                del self._answers[key]
            future = (
                self._awaited.pop(message.attempt, None) if isinstance(message, Reduced) else None
            )
        if not (future and isinstance(message, Reduced)):
            self._link.send(message)
        elif message.failure:
            future.set_exception(LinkFailed(message.failure))
        else:
            future.set_result(None)

    def outlast_run(self) -> None:
        """The coordinator has gone, and the group stays to answer the script until `close`."""
        self._ties.lose, self.give_notice = lambda reason: None, lambda: None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        sound = not (self._failure or self.mail.failure)
        self._failure = RunFailed("the run has ended, and the model's other processes with it")
        if sound:
            dismissal = self._link.dismissed
            self._ties.release(dismissal.reason if dismissal and dismissal.set_aside else None)
        else:
            self._ties.close()
            self.mail.close()

    def _hear(self, position: int, message: Message) -> None:
        if isinstance(message, Notice):
            self.give_notice()
            return
        if not isinstance(message, FollowerError):
            self.tell(message)
            return
        message.text += f" (in process {position} of its group)"
        self._link.send(self.explain(message))
        self.mail.fail(RunFailed(f"worker {self._rank} raised {message.text}"))
        self._ties.close()

    def _lose(self, reason: str) -> None:
        self._link.send(Gone(self._rank, reason))
