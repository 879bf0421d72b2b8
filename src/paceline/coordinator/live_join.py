"""A joiner that gets its weights from servers, a peer or shared memory comes in while all train.

    JoinRequest(early), StateRequest, Answer, Invite, Arrive(pass), Resume

If the pass is over before it arrives, or the route's `join_generation` has changed, it is told
`Missed` and asks again, in the end for a pause.
"""

from paceline.coordinator import messages as m
from paceline.coordinator.admission import Admission
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Answer, Invite, JoinRequest, Missed, StateRequest
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training


class LiveJoin:
    def __init__(self, admission: Admission, team: Team, out: Outbox) -> None:
        self._admission = admission
        self._team = team
        self._out = out
        self._waiting: dict[int, JoinRequest] = {}
        # By joiner: whom, and the state request's number.
        self._asked: dict[int, tuple[int, int]] = {}
        self._invited: dict[int, tuple[Training, int | None]] = {}  # with the join generation
        self._state_requests = 0

    def hear(self, joiner: int, message: m.Message, training: Training | None) -> bool:
        """True if the message was for this admission alone."""
        if isinstance(message, JoinRequest):
            self.forget(joiner)  # an invitation may have been of no use
            if message.early:
                self._waiting[joiner] = message
            return message.early
        if isinstance(message, m.Arrive) and (invited := self._invited.pop(joiner, None)):
            present = (
                training and not training.ledger.spent and (training, training.join_generation)
            )
            if invited != present or invited[1] is None:
                self._out.send(joiner, Missed())
                return True
            self._admission.invited.add(joiner)  # which checks it
        return False

    def take(self, sender: int, answer: Answer, training: Training) -> None:
        for joiner, asked in list(self._asked.items()):
            if asked == (sender, answer.number) and not training.over:
                del self._asked[joiner], self._waiting[joiner]
                self._invited[joiner] = training, training.join_generation
                self._out.send(joiner, Invite(training.cursor(), answer.parts))

    def advance(self, training: Training | None) -> None:
        for joiner in list(self._waiting) if training else ():
            assert training
            asked = self._asked.get(joiner)
            if joiner not in self._admission.hellos:  # it has been turned away
                self.forget(joiner)
            elif training.paused or (asked and training.over):  # no answer can be counted on
                self._admission.join_requests[joiner] = self._waiting.pop(joiner)
                self._asked.pop(joiner, None)
            elif not training.over and not (asked and asked[0] in self._team.live):
                self._state_requests += 1
                self._asked[joiner] = (
                    (state_source := self._team.state_source()),
                    self._state_requests,
                )
                self._out.send(
                    state_source, StateRequest(self._state_requests, self._waiting[joiner].frozen)
                )

    def forget(self, address: int) -> None:
        for table in (self._waiting, self._asked, self._invited):
            table.pop(address, None)
