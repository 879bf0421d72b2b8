"""A joiner that catches up first. The coordinator only introduces it to a *catch-up source*.

CatchupRequest           from the joiner
ServeCatchup, Catchup    with the state source, between two updates
Catchup                  to the joiner; again, without an endpoint, if that source is lost
"""

from paceline.coordinator.messages import Message
from paceline.coordinator.outbox import Outbox


class CatchupRequest(Message):
    frozen: str  # as in JoinRequest


class ServeCatchup(Message):
    joiner: int
    life: int
    frozen: str


class Catchup(Message):
    """Without an endpoint, the joiner is to take the whole state in a pause."""

    joiner: int
    life: int
    endpoint: tuple[str, int] | None
    trouble: str | None = None


class CatchupSources:
    """Every CatchupRequest is answered, unless the run ends first."""

    def __init__(self, out: Outbox) -> None:
        # All three are by joiner.
        self.waiting: dict[int, ServeCatchup] = {}
        self._asked: dict[int, ServeCatchup] = {}
        self._catchup_sources: dict[int, int] = {}
        self._out = out

    @property
    def copying(self) -> bool:
        """No update may be made: a catch-up source without a lease would have its memory stepped
        under it."""
        return bool(self._asked)

    def enrol(self, joiner: int, life: int, enrol: CatchupRequest) -> None:
        self.waiting[joiner] = ServeCatchup(joiner, life, enrol.frozen)

    def assign(self, state_source: int) -> None:
        """Only while the state source waits for a grant, or will before it waits for anything
        else."""
        while self.waiting:
            joiner, request = self.waiting.popitem()
            self._asked[joiner], self._catchup_sources[joiner] = request, state_source
            self._out.send(state_source, request)

    def waive(self) -> None:
        """Nobody trains, so there is nothing to gain."""
        while self.waiting:
            joiner, request = self.waiting.popitem()
            self._out.send(joiner, Catchup(joiner, request.life, None))

    def hear(self, catchup_source: int, answer: Catchup) -> None:
        joiner, request = answer.joiner, self._asked.get(answer.joiner)
        if request and (request.life, self._catchup_sources[joiner]) == (
            answer.life,
            catchup_source,
        ):
            del self._asked[joiner]
            self._out.send(joiner, answer)
            if answer.endpoint:
                self._out.remark(
                    f"worker {joiner} catches up with worker {catchup_source}, while all train"
                )

    def lose(self, member: int) -> None:
        for joiner in [
            joiner
            for joiner, catchup_source in self._catchup_sources.items()
            if catchup_source == member
        ]:
            del self._catchup_sources[joiner]
            if request := self._asked.pop(joiner, None):
                self.waiting[joiner] = request
            else:
                self._out.send(joiner, Catchup(joiner, 0, None, "its catch-up source was lost"))

    def forget(self, joiner: int) -> None:
        for table in (self.waiting, self._asked, self._catchup_sources):
            table.pop(joiner, None)
