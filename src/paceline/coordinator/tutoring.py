"""A joiner that catches up before it knocks. The coordinator only introduces it to a *tutor*.

Enrol               from the joiner
Teach, Tutoring     with the scribe, between two updates
Tutoring            to the joiner; again, without an endpoint, if the tutor is lost
"""

from paceline.coordinator.messages import Message
from paceline.coordinator.outbox import Outbox


class Enrol(Message):
    fixed: str  # as in Knock


class Teach(Message):
    joiner: int
    life: int
    fixed: str


class Tutoring(Message):
    """Without an endpoint, the joiner is to take the whole state in an interlude."""

    joiner: int
    life: int
    endpoint: tuple[str, int] | None
    trouble: str | None = None


class Tutors:
    """Every Enrol is answered, unless the run ends first."""

    def __init__(self, out: Outbox) -> None:
        # All three are by joiner.
        self.waiting: dict[int, Teach] = {}
        self._asked: dict[int, Teach] = {}
        self._tutors: dict[int, int] = {}
        self._out = out

    @property
    def copying(self) -> bool:
        """No update may be made: a tutor without a lease would have its memory stepped under it."""
        return bool(self._asked)

    def enrol(self, joiner: int, life: int, enrol: Enrol) -> None:
        self.waiting[joiner] = Teach(joiner, life, enrol.fixed)

    def assign(self, scribe: int) -> None:
        """Only while the scribe waits for a grant, or will before it waits for anything else."""
        while self.waiting:
            joiner, teach = self.waiting.popitem()
            self._asked[joiner], self._tutors[joiner] = teach, scribe
            self._out.send(scribe, teach)

    def waive(self) -> None:
        """Nobody trains, so there is nothing to gain."""
        while self.waiting:
            joiner, teach = self.waiting.popitem()
            self._out.send(joiner, Tutoring(joiner, teach.life, None))

    def hear(self, tutor: int, answer: Tutoring) -> None:
        joiner, teach = answer.joiner, self._asked.get(answer.joiner)
        if teach and (teach.life, self._tutors[joiner]) == (answer.life, tutor):
            del self._asked[joiner]
            self._out.send(joiner, answer)
            if answer.endpoint:
                self._out.remark(f"worker {joiner} catches up with worker {tutor}, while all train")

    def lose(self, member: int) -> None:
        for joiner in [joiner for joiner, tutor in self._tutors.items() if tutor == member]:
            del self._tutors[joiner]
            if teach := self._asked.pop(joiner, None):
                self.waiting[joiner] = teach
            else:
                self._out.send(joiner, Tutoring(joiner, 0, None, "its tutor was lost"))

    def forget(self, joiner: int) -> None:
        for table in (self.waiting, self._asked, self._tutors):
            table.pop(joiner, None)
