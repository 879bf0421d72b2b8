"""A worker's process. It runs the real `Session`, `PauseProtocol` and exchange.

What it imitates is their caller: the script's loops, and a pass's way from one lease to the next.
"""

import math
from typing import NamedTuple

from core.exchanges import exchange_for
from core.process import Died, Process
from core.tensors import UNIT, Inert, Sample, combine, loss_of, tensors_of

from paceline.comm.catchup.arrival import Arrival
from paceline.coordinator import messages as m
from paceline.coordinator import pauses, rounds
from paceline.coordinator.catchup import Catchup, CatchupRequest
from paceline.worker.resume.protocol import PauseProtocol
from paceline.worker.session import Session

LOCAL_BATCH = 4
_AFTER_SENDING = {
    pauses.JoinRequest: "knocked",
    pauses.Paused: "paused",
    pauses.Answer: "answered",
    rounds.Offer: "offered",
    rounds.Formed: "formed",
}


class Piece(NamedTuple):
    number: int  # of the pass
    span: m.Span
    samples: list[Sample]
    loss_scale: float | None


class Worker(Process):
    exit_status = None  # of its next piece
    leaving = False
    unsaved = False  # it has given notice, and written no checkpoint since
    inside = False  # the run's block
    hollow = False  # its weights have yet to come from the servers

    at_barrier = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.state["keep"] = "initial"
        self.states = {}  # as each pass began, and at the exit
        self.led = []  # the barriers before which it ran the main worker's code
        self.grants = []
        self.staged, self._touched, self._kept = {}, set(), {}
        self.number = self.taken = 0  # of the pass, and of its local batches in that
        self.stretch = 0  # of a pass, between two pauses. They are counted through the run
        self.session = Session(self.link, self.address, self.parts)
        self.session.streams = Inert()
        self.exchange = exchange_for(self)
        self.pauses = _Pauses(self)

    @property
    def is_main(self):
        return self.session.is_main

    def live(self):
        cluster, scenario, session = self.cluster, self.scenario, self.session
        self.reach("start")
        self.hello(scenario.hosts)
        welcome = session.receive(m.Welcome)
        if welcome.late:
            self.pauses.join(welcome)
            self._train()
        else:
            self.exchange.connect(welcome, fresh=False)
            session.join()
            self.inside = True
        checkpoint = None if welcome.late else cluster.checkpoint
        while True:
            session.rest()
            cluster.oracle.rested(self)
            if checkpoint:
                self.take_over(checkpoint.cursor, checkpoint.common)
                checkpoint = None
            else:
                self._run_own_code(self.number)
            if session.stopped or self.number == scenario.quits.get(self.address, scenario.passes):
                break
            session.begin_pass(self._plan(), {}, None)
            if session.stopped:
                self._run_own_code("after the loop")
                break
            if scenario.checks_data:
                session.compare_data({})
            cluster.oracle.began(self)
            self.states[self.number] = dict(self.state)
            self._train()
        session.reach_exit("complete", not (session.is_main or scenario.quits))
        cluster.oracle.began(self)
        self.states["exit"] = dict(self.state)
        self.dawdle(1.0)
        self.reach("saving")
        if session.is_main:
            cluster.oracle.result = list(self.log)
        while self.writing:
            self.sleep(0.1)
        self.leaving = True
        session.say_goodbye(m.Left())

    def heard(self, message):
        if isinstance(message, m.Rest | m.Proceed):
            self.at_barrier = False
            self.cluster.oracle.named_main(self, message.main)
        elif isinstance(message, rounds.Settle) and message.headers:
            self.cluster.note("handed-on update", f"{self.name} is one update behind")
        super().heard(message)

    def sending(self, message):
        self.at_barrier |= isinstance(message, m.Arrive)
        if isinstance(message, m.Arrive):
            self.cluster.enrol(self)
            self.reach(f"before {message.point}")
        elif isinstance(message, m.Parts):
            self.dawdle()

    def sent(self, message):
        if isinstance(message, m.Arrive):
            self.reach(f"at {message.point}")
        elif position := _AFTER_SENDING.get(type(message)):
            self.reach(position)

    def wrote(self):
        if self.inside:
            self.reach("pushing")

    def take_over(self, cursor, common):
        self.number, self.taken = cursor.place[0], cursor.taken.get(self.address, 0)
        self.state |= common["state"]
        self.log = None if common["log"] is None else list(common["log"])
        self.exchange.weights.set(-1 if self.log is None else len(self.log))

    def _run_own_code(self, number):
        self.dawdle()
        if self.session.is_main:
            self.led.append(number)
            self.parts.edit(self.scenario.edits, f"{number} by {self.address}")
        if self.scenario.peeks and self.stretch:
            self.exchange.read_optimizer()

    def _plan(self):
        scenario, number = self.scenario, self.number
        ends = [len(scenario.sizes) * (epoch + 1) for epoch in range(scenario.epochs)]
        sizes = None if scenario.local else list(scenario.sizes) * scenario.epochs
        plan = m.Plan(sizes, number * scenario.epochs, ends, prefetch=scenario.prefetch)
        plan.place, plan.last = [number, 0], number == scenario.passes - 1
        plan.checks_data = scenario.checks_data
        return plan

    def _train(self):
        self._broke, going_on = False, True
        while going_on:
            self.stretch += 1
            self.exchange.open()
            self.last_grant = grant = self._work()
            self.exchange.close()
            self.hollow = False
            self.cluster.oracle.closed(self, grant)
            going_on = grant.pause and self.pauses.attend()
        self.session.pass_closed()
        if not self._broke:
            self.session.end_pass()
        self.number, self.taken = self.number + 1, 0

    def _work(self):
        """Answer leases up to a grant without one, which it returns."""
        cluster, scenario, rank = self.cluster, self.scenario, self.address
        self._kept, read = {}, None
        while span := (grant := self.exchange.next_grant()).span:
            self.grants.append(grant)
            read = grant.version if grant.fetch else read
            assert read is not None, f"{self.name}'s first lease came without weights"
            if not grant.append:
                self.staged, self._touched = {}, set()
            if span == m.FLUSH:
                ahead = scenario.round_trip  # its last batch may have come to nothing
                assert (self._kept or ahead) and not grant.keep, f"{self.name} has nothing to flush"
                self.reach("flushing")
                self._hand_in(m.Contribution(rank, 0, 0.0, 0.0, [], {}), grant)
                continue
            self.pauses.answer()
            if (samples := self._load(span, read)) is None:
                self._hand_in(m.Contribution(rank, 0, 0.0, UNIT, [], {}, exhausted=True), grant)
                continue
            piece = Piece(self.number, span, samples, grant.loss_scale)
            slowness = scenario.slowness[rank % len(scenario.slowness)]
            self.sleep(seconds := slowness * scenario.pace(rank, piece, cluster.rng))
            self.reach("computing")
            cluster.computed_on |= dict.fromkeys(samples, read)
            if scenario.peeks:
                self.exchange.peek(grant)
            status = self.exit_status or scenario.exit_status(rank, piece, cluster.rng)
            self.exit_status = None
            if status:
                cluster.note(status, f"{self.name}'s piece: {status}")
            if status in ("break", "stop", "raise"):
                return self._leave_loop(status, span)
            if status == "new best" and self.session.is_main:
                self.pauses.hand_off()
            self._hand_in(self._compute(samples, status, seconds), grant)
            if self.blamed and cluster.was_dropped(self):
                cluster.note("old work", f"{self.name} hands in, though it is dropped")
            self.reach("handed in")
        return grant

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

    def _compute(self, samples, status, seconds):
        used = {"skip": [], "half": samples[: len(samples) // 2]}.get(status, samples)
        self.staged = self.staged | dict.fromkeys(used, math.nan if status == "nan" else 1 / UNIT)
        self._touched |= {index for sample in used for index in tensors_of(sample)}
        return m.Contribution(
            self.address,
            len(used),
            float(len(used)),
            UNIT,
            sorted(self._touched),
            {"loss": float(sum(map(loss_of, used)))},
            finite=status != "nan",
            skipped=len(samples) - len(used),
            attends=self.scenario.attends,
            busy=seconds,
        )

    def _hand_in(self, contribution, grant):
        contribution.round_trip, contribution.kept = self.scenario.round_trip, grant.keep
        if self.cluster.strategy._steps_locally:
            (self._keep_mean if self.cluster.averaged else self._keep_sum)(contribution, grant)
        self.exchange.submit(contribution)

    def _keep_sum(self, contribution, grant):
        """Add up the mean gradients of its leases, and push the sum when told to."""
        if contribution.finite and contribution.weight:
            self._kept |= combine([(UNIT / contribution.weight, self.staged)])
        contribution.unit = contribution.weight or 1.0
        self.staged, self._kept = ({}, self._kept) if grant.keep else (self._kept, {})

    def _keep_mean(self, contribution, grant):
        """Push the mean over all the samples that it has kept, with their number as the unit."""
        assert not (grant.fetch and self._kept), "a fetch has overwritten its steps"
        if contribution.finite:
            self._kept |= self.staged
        contribution.unit = float(len(self._kept))
        self.staged = {} if grant.keep else {sample: 1 / len(self._kept) for sample in self._kept}
        self._kept = self._kept if grant.keep else {}

    def _leave_loop(self, status, span):
        self.link.send(m.Hold())
        self.dawdle(1.0)
        self.reach("holding")
        if status == "raise":
            self.outage, self.cluster.died[self.address] = math.inf, "raised"
            samples = f"samples {span.start} to {span.stop}"
            # Without the decorator, which would change the handler of a signal in this process.
            Session.confess.__wrapped__(self.session, ValueError("bad"), samples, span.batch)
            raise Died
        self._broke = True
        self.session.stopped |= status == "stop"
        self.session.end_pass()
        while (grant := self.exchange.next_grant()).span and not grant.fetch:
            assert self.scenario.round_trip, f"{self.name} was granted a lease ahead"
        assert not (grant.span or grant.pause), f"{self.name} got {grant} after its End"
        return grant


class _Pauses(PauseProtocol):
    """In the place of `Recovery`."""

    def __init__(self, worker):
        super().__init__(worker.session, worker.exchange, worker.cluster.settings.exchange)
        self._worker, self._cluster = worker, worker.cluster

    def join(self, welcome):
        worker, cluster, setup = self._worker, self._cluster, self._worker.scenario.setup
        worker.inside, self._missed = True, True
        while self._missed:
            worker.sleep(setup * cluster.rng.random())
            request, self._missed = self._join_request(""), False
            if not (invite := self._catch_up()):
                worker.calling = cluster.oracle.passes
                invite = self._await_invite(request, Arrival())
            cursor, parts = invite
            worker.calling, common = None, cluster.fetch(parts["run"])
            worker.take_over(cursor, common)
            cluster.oracle.invited(worker, cursor, request.early)
            if not worker.hollow:
                self._exchange.connect(welcome, fresh=True)
            live = "directions" in parts
            worker.stretch, worker.hollow = common["stretch"] - live, worker.log is None
            worker.sleep(setup * cluster.rng.choice([0.05, 1.0]) * cluster.rng.random())
            assert self.enter({}) or self._missed, f"{worker.name} is let into a pass that is over"
        if live:
            cluster.note(f"live join, {cluster.settings.exchange}", f"{worker.name} steps in")
        cluster.note("rejoin" if worker.nth else "new rank", f"{worker.name} is in")

    def _catch_up(self):
        """Returns an invitation, if it gets one by way of a catch-up source."""
        worker, session = self._worker, self._session
        if self._cluster.settings.exchange != "allreduce" or self._cluster.strategy._steps_locally:
            return None
        worker.link.send(CatchupRequest(""))
        if not session.receive(Catchup).endpoint:
            return None
        self._cluster.note("catchup_source", f"{worker.name} catches up")
        worker.dawdle(1.0)
        invite = self._await_invite(pauses.JoinRequest("", by_catchup=True), Arrival())
        return invite if self._cluster.rng.random() < 0.6 else None  # its digest may differ

    def _miss(self, trouble):
        self._cluster.note("missed pass", f"{self._worker.name} has missed the pass: {trouble}")
        self._missed = True
        super()._miss(trouble)

    def _save(self, save, at_exit=False):
        worker = self._worker
        worker.unsaved, sections = False, {f"worker {worker.address}": {"taken": worker.taken}}
        if save.state_source == worker.address and worker.hollow:
            worker.link.send(pauses.Saved(save.token, failure="no worker has the model at present"))
            return
        if save.state_source == worker.address:
            sections["common"] = self._common(light=False)
        worker.write(save.token, sections)

    def _briefing(self, brief, light):
        return [("run", self._cluster.store(self._common(light)))]

    def _call_joiner(self, brief):
        raise AssertionError("so small a state goes with the invitation")

    def _common(self, light):
        worker = self._worker
        log = None if light else list(worker.log)
        return {"state": dict(worker.state), "log": log, "stretch": worker.stretch}
