"""The model workers, with what `recovery.resume.recovery` adds: pauses, joining and
resuming."""

import math

from core import workers
from core.chaos.linked import Linked
from core.models import COORDINATOR, UNIT, Died

from paceline.coordinator import messages as m
from paceline.coordinator import pauses

LOCAL_BATCH = 4


class Sample(tuple):
    read = 0  # the updates in the weights that its gradient was computed on


class Worker(Linked, workers.Worker):
    exit_status = None  # of its next piece
    is_main = False
    leaving = False
    unsaved = False  # it has given notice, and written no checkpoint since
    inside = False  # the run's block
    hollow = False  # its weights have yet to come from the servers
    tries = 0  # of the live join
    servers = ()

    def live(self):
        cluster, scenario = self.cluster, self.scenario
        self.state["keep"] = "initial"
        self.led, self.staged, self.touched, self._edited = [], {}, set(), set()
        self.number = self.taken = self.stretch = 0
        self.state_requests = []
        self.reach("start")
        self.hello(scenario.hosts[self.address % len(scenario.hosts)])
        welcome = yield from self.expect(m.Welcome)
        if welcome.late:
            going_on = yield from self._come_late()
            yield from self._train(going_on)
        else:
            yield from self.connect_exchange(fresh=False)
            self._learn((yield from self._meet("join")))
            self.inside = True
        checkpoint = None if welcome.late else cluster.checkpoint
        while True:
            rest = self._learn((yield from self.expect(m.Rest)))
            if checkpoint:
                self._take_over(checkpoint.cursor, checkpoint.common, checkpoint.log)
                checkpoint = None
            else:
                yield from self._run_own_code(rest.main, self.number)
            if self.number == scenario.passes:
                break
            self._learn((yield from self._meet("pass", self._plan(self.number))))
            cluster.oracle.began(self)
            yield from self._train(True)
        self._learn((yield from self._meet("exit")))
        cluster.oracle.began(self)
        yield cluster.rng.random()
        self.reach("saving")
        if self.is_main:
            cluster.oracle.result = list(self.log)
        while self.writing:
            yield 0.1
        self.leaving = True
        self.send(m.Left())
        yield from self.expect(m.Dismiss)

    def heard(self, message):
        if isinstance(message, m.Welcome | m.ServerList):
            self.servers = message.servers
        super().heard(message)

    def expect(self, *kinds):
        while True:
            message = yield from self.take(lambda sender, message: sender == COORDINATOR)
            self.reach(f"got {type(message).__name__}")
            if isinstance(message, pauses.StateRequest):
                self.state_requests += [message] if m.Grant in kinds else []
            elif isinstance(message, m.Grant) and m.Grant not in kinds:
                assert self._broke and not message.fetch, f"{self.name} got {message}"
            elif not isinstance(message, m.Gone | m.ServerList):
                assert isinstance(message, kinds), f"{self.name} did not expect {message}"
                return message

    def catch_up(self):
        """Returns an invitation, if it gets one by way of a catch-up source."""
        yield from ()

    def directions(self):
        return None

    def follow(self, directions):
        """Returns whether it has found the weights."""
        yield from ()
        return True

    def connect_exchange(self, fresh):
        yield from ()

    def open_exchange(self):
        yield from ()

    def close_exchange(self, grant):
        pass

    def _learn(self, message):
        self.cluster.oracle.named_main(self, message.main)
        self.is_main |= message.main == self.address
        return message

    def _plan(self, number):
        plan = super()._plan(number)
        plan.place, plan.last = [number, 0], number == self.scenario.passes - 1
        return plan

    def _come_late(self):
        """Returns whether the pass that it has joined goes on."""
        cluster = self.cluster
        self.inside, going_on = True, None
        while going_on is None:
            early, self.tries = self.tries > 0, self.tries - 1
            yield cluster.rng.random()
            if not (invite := (yield from self.catch_up())):
                self.send(pauses.JoinRequest("", early))
                self.reach("knocked")
                self.calling = cluster.oracle.passes
                invite = yield from self.expect(pauses.Invite)
            self.calling, common = None, cluster.fetch(invite.parts["run"][0].decode())
            self._take_over(invite.cursor, common, common["log"])
            cluster.oracle.invited(self, invite.cursor, early)
            if not self.hollow:
                yield from self.connect_exchange(fresh=True)
            self.stretch, self.hollow = common["stretch"], self.log is None
            yield cluster.rng.choice([0.05, 1.0]) * cluster.rng.random()
            if "directions" in common:
                self.stretch -= 1  # it has begun
                if not (yield from self.follow(common["directions"])):
                    continue
            self.send(m.Arrive("pass", {}))
            cluster.enrol(self)
            self.reach("entering")
            going_on = yield from self._serve()
        if "directions" in common:
            cluster.faults.note(f"live join, {cluster.settings.exchange}", f"{self.name} steps in")
        cluster.faults.note("rejoin" if self.nth else "new rank", f"{self.name} is in")
        return going_on

    def _take_over(self, cursor, common, log):
        self.number, self.taken = cursor.place[0], cursor.taken.get(self.address, 0)
        self.state, self.log = dict(common["state"]), None if log is None else list(log)

    def _serve(self):
        """Its part in a pause. Returns whether the pass goes on, or None if it was missed."""
        while True:
            message = yield from self.expect(
                pauses.Save, pauses.Brief, pauses.Resume, pauses.Missed
            )
            self.unsaved &= not isinstance(message, pauses.Save)
            match message:
                case pauses.Save(token, state_source) if (
                    state_source == self.address and self.hollow
                ):
                    self.send(pauses.Saved(token, failure="no worker has the model at present"))
                case pauses.Save(token, state_source):
                    pieces = {f"worker {self.address}": {"taken": self.taken}}
                    if state_source == self.address:
                        pieces["common"] = self._common() | {"log": list(self.log)}
                    self.write(token, pieces)
                case pauses.Brief():
                    yield self.cluster.rng.random()
                    self.send(m.Parts(self._briefing()))
                case pauses.Missed():
                    self.cluster.faults.note("missed pass", f"{self.name} has come too late")
                    return None
                case pauses.Resume(over):
                    return not over

    def _answer_state_requests(self):
        for entry in [entry for entry in self.inbox if isinstance(entry[1], pauses.StateRequest)]:
            self.inbox.remove(entry)
            self.state_requests.append(entry[1])
        while self.state_requests:
            self.reach("answering")
            briefing = self._briefing(log=None, directions=self.directions())
            self.send(pauses.Answer(self.state_requests.pop(0).number, briefing))

    def _briefing(self, **changes):
        return {"run": [self.cluster.store(self._common() | changes).encode()]}

    def _common(self):
        log = None if self.hollow or self.cluster.settings.exchange == "server" else list(self.log)
        return {"state": dict(self.state), "log": log, "stretch": self.stretch}

    def _train(self, going_on):
        while going_on:
            self.stretch += 1
            yield from self.open_exchange()
            grant = yield from self._work()
            self.close_exchange(grant)
            self.hollow = False
            self.cluster.oracle.closed(self, grant)
            if not grant.pause:
                break
            self.send(pauses.Paused())
            self.reach("paused")
            going_on = yield from self._serve()
        if not going_on or not self._broke:
            self.send(m.End(stop=False))
        self.number, self.taken = self.number + 1, 0

    def _work(self):
        """Answer leases up to a grant without one, which it returns."""
        self.kept, self._broke, read = {}, False, None
        while span := (grant := (yield from self.next_grant())).span:
            read = grant.version if grant.fetch else read
            assert read is not None, f"{self.name}'s first lease came without weights"
            if not grant.append:
                self.staged, self.touched = {}, set()
            if span == m.FLUSH:
                ahead = self.scenario.round_trip  # its last batch may have come to nothing
                assert (self.kept or ahead) and not grant.keep, f"{self.name} has nothing to flush"
                self.reach("flushing")
                self._hand_in(m.Contribution(self.address, 0, 0.0, 0.0, [], {}), grant)
                continue
            self._answer_state_requests()
            if (samples := self._load(span, read)) is None:
                nothing = m.Contribution(self.address, 0, 0.0, UNIT, [], {}, exhausted=True)
                self._hand_in(nothing, grant)
                continue
            slowness = self.scenario.slowness[self.address % len(self.scenario.slowness)]
            yield (seconds := slowness * self.cluster.rng.expovariate(1))
            self.reach("computing")
            if self.scenario.peeks:
                yield from self.peek(grant)
            exit_status, self.exit_status = self.exit_status, None
            if exit_status:
                self.cluster.faults.note(exit_status, f"{self.name}'s piece: {exit_status}")
            if exit_status in ("break", "raise"):
                return (yield from self._leave_loop(exit_status, span))
            piece = workers.Piece(self.number, span, samples, None)
            self._hand_in(self._compute(piece, exit_status, seconds), grant)
            if self.blamed and self.cluster.was_dropped(self):
                self.cluster.faults.note("old work", f"{self.name} hands in, though it is dropped")
            self.reach("handed in")
        return grant

    def _hand_in(self, contribution, grant):
        contribution.round_trip, contribution.kept = self.scenario.round_trip, grant.keep
        self.hand_in(contribution, grant)

    def _load(self, span, read):
        batch, positions = span.batch, range(span.start, span.stop)
        if self.scenario.local:
            batch, positions = (self.address, self.taken), range(LOCAL_BATCH)
            self.taken += 1
            if self.taken > self.scenario.local_batches(self.address):
                self.cluster.oracle.exhausted(self)
                return None
        samples = [Sample((self.number, batch, position)) for position in positions]
        for sample in samples:
            sample.read = read
        return samples

    def _leave_loop(self, exit_status, span):
        self.send(m.Hold())
        yield self.cluster.rng.random()
        self.reach("holding")
        if exit_status == "raise":
            self.outage = math.inf
            samples = f"samples {span.start} to {span.stop}"
            self.send(m.Raised("ValueError: bad", False, samples, span.batch))
            raise Died("raised")
        self._broke = True
        self.send(m.End(stop=False))
        while (grant := (yield from self.next_grant())).span and not grant.fetch:
            assert self.scenario.round_trip, f"{self.name} was granted a lease ahead"
        assert not (grant.span or grant.pause), f"{self.name} got {grant} after its End"
        return grant
