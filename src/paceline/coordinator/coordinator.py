"""The one decider: who is in the run, which phase it is in, and when it has ended.

It holds no tensors. Its driver calls `receive` and `tick`, then empties the outbox.
"""

from paceline.coordinator import messages as m
from paceline.coordinator.blame import Blame
from paceline.coordinator.books import Books
from paceline.coordinator.door import Door
from paceline.coordinator.fleet import Fleet
from paceline.coordinator.founding import found
from paceline.coordinator.interludes import Interludes
from paceline.coordinator.meeting import Meeting, require_alike
from paceline.coordinator.outbox import Outbox, locate
from paceline.coordinator.overview import progress_of, status_of, waiting_for
from paceline.coordinator.pauses import (
    DEPARTED,
    PREEMPTED,
    STUCK,
    Answer,
    Bequest,
    Halt,
    Notice,
    Paused,
    Recovery,
    Restore,
    Resume,
    Saved,
    SaveSoon,
    Weights,
)
from paceline.coordinator.rounds import Cut, Handover, Stages
from paceline.coordinator.side_door import SideDoor
from paceline.coordinator.status import Outcome, Status
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training
from paceline.coordinator.tutoring import Tutoring
from paceline.coordinator.watch import Watch
from paceline.errors import RunFailed, StateLost

LAST_WORKERS_GRACE = 5
"""Times as long may the last worker be stuck, since no other could take its work."""


class Coordinator:
    """Args:
    workers, servers, replicas: how many workers to expect, shards, and servers for each shard.
    timeout: seconds of silence after which a process counts as lost.
    """

    def __init__(
        self,
        workers: int,
        servers: int,
        timeout: float,
        recovery: Recovery | None = None,
        replicas: int = 1,
    ) -> None:
        recovery = recovery or Recovery()
        self.out = Outbox()
        self.outcome: Outcome | None = None
        self.team = Team(workers)
        self.fleet = Fleet(servers, replicas, self.out)
        self._servers = self.fleet.live
        self._watch = Watch(timeout)
        self._door = Door(self._watch, self.out)
        self._side_door = SideDoor(self._door, self.team, self.out)
        self._interludes = Interludes(self.team, self.fleet, self._door, recovery, self.out)
        self._bookmark = recovery.bookmark  # until the first pass
        self._hellos: dict[int, m.Hello] = {}
        self._lives: dict[int, int] = {}  # the latest that is known of each address
        self._founding: dict[str, str] = {}  # the traits of every Hello
        self._books: Books | None = None
        self._meeting: Meeting | None = None
        self._training: Training | None = None
        self._trained: Training | None = None  # the last pass before that one that made updates
        self._checking: m.Arrive | None = None  # the pass that begins once the data is compared
        self._ending: m.Ending | None = None  # known once the run has been stopped
        self._saves_at_exit = False
        self._resting: set[int] = set()  # workers that wait for a Rest
        self._leaving: set[int] | None = None  # workers that have been told to leave
        self._finished = False  # a main worker has left with the result
        self._blame = Blame(self.team, None)
        self._evaluation: dict[str, float] = {}

    @property
    def steps(self) -> int:
        return self._books.log.steps if self._books else 0

    @property
    def _stopped(self) -> bool:
        return self._ending is not None

    def receive(self, sender: int, message: m.Message, now: float) -> None:
        self.out.now = now
        if self.outcome is not None:
            return
        try:
            if isinstance(message, m.Hello | m.Gone | Halt | SaveSoon):
                self._from_anyone(sender, message)
                self._move_on()
            elif sender in self._door.hellos:
                self._watch.hear(sender, now)
                self._from_joiner(sender, message)
            elif sender in self.team.live or sender in self.fleet:
                self._watch.hear(sender, now)
                self._handle(sender, message)
        except RunFailed as error:
            self.end(str(error), isinstance(error, StateLost))

    def lose(self, address: int, reason: str, now: float) -> None:
        """The driver has seen a process exit, or its connection close."""
        self.receive(address, m.Gone(address, reason), now)

    def admit(self, now: float) -> int:
        """A simulated worker joins, with no interlude. Its driver has given it the run's state."""
        self.out.now = now
        self._admit(rank := len(self.team.members))
        return rank

    def tick(self, now: float) -> None:
        self.out.now = now
        between = bool(self._meeting) and (self._training is None or self._training.over)
        overdue = self._door.patience.tick(now, between, self.steps)
        for address, reason in (overdue | self._watch.silent(now)).items():
            self.lose(address, reason, now)
        if self.outcome is None:
            progress = (progress_of(self._books, self._training), self._meeting, self._finished)
            if (stalled := self._watch.stalled(progress, now)) and (why := self._waiting_for()):
                self.out.remark(f"waiting for {why} ({stalled:.0f} s so far)")

    def end(self, failure: str | None, recoverable: bool = False) -> None:
        if self.outcome is None:
            failure = failure and locate(failure, self.out.processes)
            self.outcome = Outcome(failure, recoverable)
            if failure is None and not self.steps and self._training and self._training.tally.idle:
                self.out.remark("no batch has made an update: none had backward() and run.step")
            if self._books and self.steps and (summary := self._books.summary()):
                self.out.remark(summary)
            ending = {"loops": self._ending} if failure is None else {}
            self.out.record(
                "end", finished=failure is None, reason=failure, steps=self.steps, **ending
            )
            for address in [*self._workers(), *self._servers, *self.fleet.newcomers]:
                self.out.send(address, m.Dismiss(failure))

    def status(self) -> Status:
        status = status_of(self.team, self._books, self._last_trained() or self._training, self.out)
        status.evaluation = self._evaluation
        if self._watch.stalling and self.outcome is None:
            status.waiting = self._waiting_for()
        return status

    def _last_trained(self) -> Training | None:
        return self._training if self._training and self._training.tally.trained else self._trained

    def _from_anyone(self, sender: int, message: m.Hello | m.Gone | Halt | SaveSoon) -> None:
        match message:
            case Halt():
                self._interludes.hear(sender, message)
                if self._training is None:
                    raise RunFailed(message.reason)
                self._training.advance()
            case SaveSoon():
                self._interludes.hear(sender, message)
            case m.Gone(life=int(life)) if life < self._lives.get(message.address, 0):
                pass
            case m.Gone(address) if sender == address:
                self._lives.setdefault(address, 0)
                self._lose(address, message.reason)
            case m.Gone(address) if sender in self.team.live or sender in self._servers:
                # A connection between the two has broken, so one of them must go.
                self._lose(address if self.fleet.spare(address) else sender, message.reason)
            case m.Gone(address) if sender in self._door.hellos and address in self._servers:
                self._lose(sender, f"it cannot reach {m.name_of(address)} ({message.reason})")
            case m.Hello() if message.life > self._lives.get(sender, -1):
                if message.life:
                    self._lose(sender, "it has been started again")
                    self.out.retract(sender)  # that dismissal would reach the new life
                self._lives[sender], self.team.hosts[sender] = message.life, message.site.machine
                if message.process:
                    self.out.processes[m.name_of(sender)] = message.process
                self._watch.hear(sender, self.out.now)
                if sender < 0:
                    self.fleet.expect(sender, message, self._founding)
                if sender < 0 or sender in self.team.live:
                    self._hellos[sender] = message
                else:
                    self._door.hellos[sender] = message
                    self._side_door.forget(sender)
                    if self._books:
                        self._greet(sender)

    def _greet(self, joiner: int) -> None:
        self._door.greet(joiner, self._founding, self.fleet.welcome(late=True))

    def _from_joiner(self, joiner: int, message: m.Message) -> None:
        training, route = self._training, self._books.route if self._books else None
        if self._side_door.hear(joiner, message, training):
            pass
        elif self._door.hear(joiner, message, route) and training:
            if not training.paused:
                self.out.send(joiner, Resume(over=False))
            self._admit(joiner)
            self.out.remark(f"worker {joiner} has joined; {len(self.team.live)} go on")
        self._move_on()

    def _admit(self, rank: int) -> None:
        assert self._training
        self.team.admit(rank, self._lives.get(rank, 0))
        self.out.record("joined", worker=rank)
        self._training.admit(rank)

    def _handle(self, sender: int, message: m.Message) -> None:
        training = self._training
        match message:
            case m.Contribution(life=int(life)) if life < self._lives[message.worker]:
                return  # a server that lags has it from before the worker came back
            case m.Contribution() | Handover() if training and self._books:
                if contribution := self._books.route.receive(sender, message):
                    training.contribute(contribution)
                if not training.paused:
                    return
            case m.Norm() | m.Measure() | m.Peek() if self._books:
                self._books.route.receive(sender, message)
                return
            case m.Heartbeat():
                return
            case Paused() | Saved() | Weights() | Notice() | Bequest() | Tutoring():
                self._interludes.hear(sender, message)
                if isinstance(message, Paused):
                    self._lose_all(self.fleet.hear(sender, message, ()))
                if training:
                    training.advance()
            case m.Copied() | m.Inherited():
                self._lose_all(self.fleet.hear(sender, message, self._workers()))
            case Answer() if training:
                self._side_door.take(sender, message, training)
            case m.Parts() if training and training.paused:
                self._door.take(sender, message)
            case m.Arrive() if self._meeting:
                self._arrive(sender, message, self._meeting)
            case m.Parts() if self._meeting:
                self._meeting.take(sender, message)
            case m.Hold() if training:
                if not training.over:
                    training.holders.add(sender)
            case m.End() if training:
                self._ending = "stopped" if message.stop else self._ending
                self._resting.add(sender)
                training.end(sender)
            case m.Evaluated():
                self._evaluation = message.metrics
                self.out.record("evaluation", steps=message.steps, metrics=message.metrics)
            case Stages(steps, seconds, done):
                self.out.record("stages", worker=sender, steps=steps, seconds=seconds, actions=done)
            case m.Remark():
                self.out.remark(message.text, message.once)
            case m.Raised():
                self._lose(sender, self._blame.judge(sender, message, self.fleet.spare(sender)))
            case m.Stuck(seconds, overdue, stack):
                self.out.remark(f"worker {sender} seems to be stuck here:\n{stack}", once=True)
                if overdue >= (1 if len(self.team.live) > 1 else LAST_WORKERS_GRACE):
                    self._lose(sender, f"{STUCK} {seconds:.0f} s. If it was slow, raise --timeout")
            case Cut() if self._books:
                self._lose_all(self._books.route.cut_off(sender, message))
            case m.Left():
                self._finished = True
                del self.team.live[sender]
                self._watch.forget(sender)
                self.out.send(sender, m.Dismiss(None))
            case _ if self._books:
                self._books.route.receive(sender, message)
                if training:
                    training.advance()
        self._move_on()

    def _arrive(self, sender: int, arrival: m.Arrive, meeting: Meeting) -> None:
        leaves = arrival.point == "exit" and not self._stopped
        others_go_on = len(self.team.live) > 1 or meeting.main_arrival
        if (leaves and arrival.unsure and others_go_on) or (
            self._checking and arrival.point != "data"
        ):
            self._lose(sender, DEPARTED)
            return
        meeting.arrive(sender, arrival)
        if leaves:
            self._ending, self._saves_at_exit = arrival.ending, arrival.saves

    def _move_on(self) -> None:
        """Take every step from phase to phase that has become possible."""
        if self.outcome is not None:
            return
        training, interludes = self._training, self._interludes
        while interludes.leavers and not (interludes.saving.busy or interludes.halt):
            self._lose(min(interludes.leavers), PREEMPTED)
        self._side_door.advance(training)
        if self._books is None:
            if len(self._hellos) >= len(self.team.live) + len(self._servers) and not self._absent():
                self._welcome()
        elif self._leaving is not None:
            self._see_off()
        elif training and training.paused:
            if interludes.advance(self.steps, training.bookmark, training.ledger.spent):
                training.resume()
            elif interludes.halt and not interludes.saving.busy:
                raise RunFailed(interludes.halt)
        elif self._meeting and (training is None or training.over):
            self._wake(self._meeting)
            if self._meeting.complete:
                self._conclude(self._meeting, self._books)

    def _absent(self) -> list[int]:
        return [a for a in [*self.team.live, *self._servers] if a not in self._hellos]

    def _welcome(self) -> None:
        hellos = {address: self._hellos[address] for address in [*self.team.live, *self._servers]}
        self._books = found(hellos, self.team, self.fleet, self._interludes, self.out)
        self._founding = self._books.founder.traits
        if self._bookmark:
            self._books.restore(self._bookmark)
        self._meeting = Meeting(self.team, self._servers, True, self.out)
        for address in hellos:
            self.out.send(address, self.fleet.welcome())
        for joiner in list(self._door.hellos):
            self._greet(joiner)

    def _workers(self) -> list[int]:
        return [*self.team.live, *self._door.hellos]

    def _wake(self, meeting: Meeting) -> None:
        """Let the main worker run its code between passes, and the others once it is through.

        So if it dies in that code, a successor has yet to run it, and nothing is left out.
        """
        if self._resting:
            main = self.team.elect()
            self._interludes.bequeath()
            waking = self._resting.copy() if meeting.main_arrival else self._resting & {main}
            self._resting -= waking
            for worker in sorted(waking):
                self.out.send(worker, m.Rest(main, self._stopped))

    def _conclude(self, meeting: Meeting, books: Books) -> None:
        arrivals = meeting.arrivals
        main = self.team.elect()
        point = "exit" if self._stopped else arrivals[main].point
        if self._stopped and (
            starting := [w for w, arrival in arrivals.items() if arrival.point == "pass"]
        ):
            for worker in starting:  # they will come again, at the exit
                meeting.send_back(worker)
                self.out.send(worker, m.Proceed(main, stopped=True))
            return
        require_alike({address: arrival.traits for address, arrival in sorted(arrivals.items())})
        if self._saves_at_exit and self._training and arrivals[main].saves:
            if self._interludes.saving.writers:
                return
            self._saves_at_exit = False
            self._interludes.save(self._training.bookmark(), main)
        if not meeting.align():
            return
        if point == "exit":
            self._meeting, self._leaving = None, set()
            self._see_off()
            return
        self._meeting = Meeting(self.team, self._servers, False, self.out)
        self._interludes.bequest = None
        for worker in self.team.live:
            self.out.send(worker, m.Proceed(main, stopped=False))
        if point == "join":
            self._resting = set(self.team.live)
            self._wake(self._meeting)
            return
        opening = self._checking or meeting.main_arrival or arrivals[main]
        assert opening.plan is not None
        if point == "pass":
            self._door.traits = arrivals[main].traits
        self._checking = opening if opening.plan.checks_data and point == "pass" else None
        if not self._checking:
            self._open_pass(opening.plan, books)

    def _open_pass(self, plan: m.Plan, books: Books) -> None:
        if not plan.closing:
            self.out.record("pass", epoch=plan.epoch)
        self._trained = self._last_trained()
        for server in self._servers if self._bookmark else ():
            self.out.send(server, Restore())
        self._training, self._bookmark = Training(plan, books, self._bookmark), None
        self._blame = Blame(self.team, self._training.ledger)
        books.route.open()
        self._training.advance()
        self._side_door.advance(self._training)

    def _see_off(self) -> None:
        """The main worker leaves first, so that another can save the result if it dies."""
        assert self._leaving is not None
        if not self.team.live:
            if not self._interludes.saving.writers:
                self.end(None)
            return
        main = self.team.elect()
        for worker in self.team.live if self._finished else [main]:
            if worker not in self._leaving:
                self._leaving.add(worker)
                self.out.send(worker, m.Proceed(main, stopped=True))

    def _lose_all(self, reasons: dict[int, str]) -> None:
        for address, reason in reasons.items():
            self._lose(address, reason)

    def _lose(self, address: int, reason: str) -> None:
        if address in self._door.hellos:
            self._door.turn_away(address, reason)
            return
        self._interludes.lose(address)
        if address in self.fleet:
            self._lose_server(address, reason)
        if address not in self.team.live:
            return
        self.team.lose(address, reason)
        self._watch.forget(address)
        self._resting.discard(address)
        self.out.record("lost", worker=address, reason=reason)
        self.out.send(address, m.Dismiss(f"worker {address} was dropped from the run: {reason}"))
        if not self.team.live:
            if not self._finished:
                kind = RunFailed if reason in (PREEMPTED, DEPARTED) else StateLost
                raise kind(f"no worker is left. The last, worker {address}: {reason}")
            return
        self.out.remark(f"worker {address} is lost ({reason}); {len(self.team.live)} go on")
        if self._meeting:
            self._meeting.lose(address)
        if self._training:
            self._training.lose(address)
        if self._books:
            self._books.route.lose(address)
        if self._training:
            self._training.advance()

    def _lose_server(self, server: int, reason: str) -> None:
        if not (self.fleet.spare(server) or self._finished):
            raise StateLost(f"{m.name_of(server)} was lost ({reason}), and its shard with it.")
        self.fleet.lose(server, reason, self._workers())
        self._watch.forget(server)
        if self._meeting:
            self._meeting.lose(server)
        if self._books and self._training:
            for contribution in self._books.route.lose_server(server):
                self._training.contribute(contribution)

    def _waiting_for(self) -> str | None:
        if self._books is None:
            return f"{m.names_of(self._absent())} to reach paceline.join"
        if quiet := self._watch.quiet(self.out.now):
            return f"{m.names_of(quiet)}, silent, to answer within {self._watch.timeout:g} s"
        return waiting_for(self._books, self._training, self._meeting)
