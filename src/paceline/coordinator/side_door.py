"""A joiner that gets its weights from servers, a peer or shared memory comes in while all train.

    Knock(early), Enquiry, Answer, Invite, Arrive(pass), Resume

If the pass is over before it arrives, or the route's `doorway` has changed, it is told `Missed` and
knocks again, in the end for an interlude.
"""

from paceline.coordinator import messages as m
from paceline.coordinator.door import Door
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Answer, Enquiry, Invite, Knock, Missed
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training


class SideDoor:
    def __init__(self, door: Door, team: Team, out: Outbox) -> None:
        self._door = door
        self._team = team
        self._out = out
        self._waiting: dict[int, Knock] = {}
        self._asked: dict[int, tuple[int, int]] = {}  # by joiner: whom, and the enquiry's number
        self._invited: dict[int, tuple[Training, int | None]] = {}  # with the doorway
        self._enquiries = 0

    def hear(self, joiner: int, message: m.Message, training: Training | None) -> bool:
        """True if the message was for this door alone."""
        if isinstance(message, Knock):
            self.forget(joiner)  # an invitation may have been of no use
            if message.early:
                self._waiting[joiner] = message
            return message.early
        if isinstance(message, m.Arrive) and (invited := self._invited.pop(joiner, None)):
            present = training and not training.ledger.spent and (training, training.doorway)
            if invited != present or invited[1] is None:
                self._out.send(joiner, Missed())
                return True
            self._door.invited.add(joiner)  # which checks it
        return False

    def take(self, sender: int, answer: Answer, training: Training) -> None:
        for joiner, asked in list(self._asked.items()):
            if asked == (sender, answer.number) and not training.over:
                del self._asked[joiner], self._waiting[joiner]
                self._invited[joiner] = training, training.doorway
                self._out.send(joiner, Invite(training.bookmark(), answer.parts))

    def advance(self, training: Training | None) -> None:
        for joiner in list(self._waiting) if training else ():
            assert training
            asked = self._asked.get(joiner)
            if joiner not in self._door.hellos:  # it has been turned away
                self.forget(joiner)
            elif training.paused or (asked and training.over):  # no answer can be counted on
                self._door.knocks[joiner] = self._waiting.pop(joiner)
                self._asked.pop(joiner, None)
            elif not training.over and not (asked and asked[0] in self._team.live):
                self._enquiries += 1
                self._asked[joiner] = (scribe := self._team.scribe()), self._enquiries
                self._out.send(scribe, Enquiry(self._enquiries, self._waiting[joiner].fixed))

    def forget(self, address: int) -> None:
        for table in (self._waiting, self._asked, self._invited):
            table.pop(address, None)
