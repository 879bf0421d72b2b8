"""The one decider: who is in the run, what each message is for, and when the run has ended.

It holds no tensors. Its driver calls `receive` and `tick`, then empties the outbox.
"""

from collections.abc import Callable
from functools import partial

from paceline.coordinator import messages as m
from paceline.coordinator.admission import Admission
from paceline.coordinator.catchup import Catchup
from paceline.coordinator.evaluations import AskBatches, Evaluations
from paceline.coordinator.grace import judge_stuck
from paceline.coordinator.link_costs import SET_ASIDE
from paceline.coordinator.live_join import LiveJoin
from paceline.coordinator.outbox import Outbox, locate
from paceline.coordinator.overview import progress_of, record_end, status_of, waiting_for
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.pauses import (
    DEPARTED,
    PREEMPTED,
    Answer,
    Halt,
    Handoff,
    Notice,
    Paused,
    RecoverySettings,
    Resume,
    Saved,
    SaveSoon,
    Weights,
)
from paceline.coordinator.phases import Phases
from paceline.coordinator.rounds import Formed, GradientReady, Offer, Present, Stages, Stepped
from paceline.coordinator.run_state import RunState, found
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.set_aside import drop_late, see_off, weigh_links
from paceline.coordinator.status import Outcome, Status
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training
from paceline.coordinator.watch import Watch
from paceline.errors import MemoryShort, RunFailed, StateLost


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
        recovery: RecoverySettings | None = None,
        replicas: int = 1,
    ) -> None:
        recovery = recovery or RecoverySettings()
        self.out = Outbox()
        self.outcome: Outcome | None = None
        self.team = Team(workers)
        self.server_set = ServerSet(servers, replicas, self.out)
        self._servers = self.server_set.live
        self._watch = Watch(timeout)
        self._admission = Admission(self._watch, self.out)
        self._live_join = LiveJoin(self._admission, self.team, self.out)
        self._pause_control = PauseControl(
            self.team, self.server_set, self._admission, recovery, self.out
        )
        self._cursor = cursor = recovery.cursor
        self.team.limits.begin(cursor.limits if cursor else {}, recovery.limits, timeout)
        self._hellos: dict[int, m.Hello] = {}
        self._lives: dict[int, int] = {}  # the latest that is known of each address
        self._founding: dict[str, str] = {}  # the traits of every Hello
        self._run_state: RunState | None = None
        self._phases = Phases(
            self.team, self._servers, self._pause_control, self._live_join, self.out, self._lose
        )
        self._evaluation: dict[str, float] = {}
        self._evaluations = Evaluations(self.team, self.out)

    @property
    def steps(self) -> int:
        return self._run_state.log.steps if self._run_state else 0

    @property
    def training(self) -> Training | None:
        return self._phases.training

    def receive(self, sender: int, message: m.Message, now: float) -> None:
        self.out.now = now
        self._attempt(self._dispatch, sender, message)

    def lose(self, address: int, reason: str, now: float) -> None:
        """The driver has seen a process exit, or its connection close."""
        self.receive(address, m.Gone(address, reason), now)

    def admit(self, now: float) -> int:
        """A simulated worker joins, with no pause. Its driver has given it the run's state."""
        self.out.now = now
        self._admit(rank := len(self.team.members))
        return rank

    def tick(self, now: float) -> None:
        self.out.now = now
        between = bool(self._phases.barrier) and (self.training is None or self.training.over)
        overdue = self._admission.patience.tick(now, between, self.steps)
        for address, reason in (overdue | self._watch.silent(now)).items():
            self.lose(address, reason, now)
        for joiner, reason in self._admission.unreached(now, self._lives, self._servers).items():
            self.lose(joiner, reason, now)
        if self._run_state and self.training:
            silence = partial(self._watch.silence, now=now)
            self._attempt(drop_late, self._run_state, self.training, silence, self._lose)
        self._attempt(self._weigh_links)
        if self.outcome is None:
            progress = (
                progress_of(self._run_state, self.training),
                self._phases.barrier,
                self._phases.finished,
            )
            if (stalled := self._watch.stalled(progress, now)) and (why := self._waiting_for()):
                self.out.remark(f"waiting for {why} ({stalled:.0f} s so far)")

    def end(self, failure: str | None, recoverable: bool = False, short: bool = False) -> None:
        if self.outcome is None:
            self.out.release()
            failure = failure and locate(failure, self.out.processes)
            self.outcome = Outcome(failure, recoverable, self.team.limits.own, short)
            record_end(self._run_state, self.training, self.out, failure, self._phases.ending)
            for address in [*self._workers(), *self._servers, *self.server_set.newcomers]:
                self.out.send(address, m.Dismiss(failure))

    def status(self) -> Status:
        status = status_of(
            self.team, self._run_state, self._phases.last_trained() or self.training, self.out
        )
        status.evaluation = self._evaluation
        if self._watch.stalling and self.outcome is None:
            status.waiting = self._waiting_for()
        return status

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        """Unless the run has ended. A `RunFailed` ends it."""
        try:
            if self.outcome is None:
                action(*arguments)
        except RunFailed as error:
            self.end(str(error), isinstance(error, StateLost), isinstance(error, MemoryShort))

    def _dispatch(self, sender: int, message: m.Message) -> None:
        if isinstance(message, m.Hello | m.Gone | Halt | SaveSoon):
            self._from_anyone(sender, message)
            self._move_on()
        elif sender in self._admission.hellos:
            self._watch.hear(sender, self.out.now)
            self._from_joiner(sender, message)
        elif sender in self.team.live or sender in self.server_set:
            self._watch.hear(sender, self.out.now)
            self._handle(sender, message)
        elif isinstance(message, m.Stuck) and self.team.is_late(sender):
            judge_stuck(sender, message, self.team, self.out)

    def _from_anyone(self, sender: int, message: m.Hello | m.Gone | Halt | SaveSoon) -> None:
        match message:
            case Halt():
                self._pause_control.hear(sender, message)
                if self.training is None:
                    raise RunFailed(message.reason)
                self.training.advance()
            case SaveSoon():
                self._pause_control.hear(sender, message)
            case m.Gone(life=int(life)) if life < self._lives.get(message.address, 0):
                pass
            case m.Gone(address) if sender == address:
                self._lives.setdefault(address, 0)
                self._lose(address, message.reason)
            case m.Gone(address) if sender in self.team.live or sender in self._servers:
                # A connection between the two has broken, so one of them must go.
                self._lose(address if self.server_set.spare(address) else sender, message.reason)
            case m.Gone(address) if sender in self._admission.hellos and address in self._servers:
                self._admission.cannot_reach(sender, address, self._lives, message.reason)
            case m.Hello() if message.life > self._lives.get(sender, -1):
                if message.life:
                    self._lose(sender, "it has been started again")
                    self.out.retract(sender)  # that dismissal would reach the new life
                self._lives[sender], self.team.hosts[sender] = message.life, message.site.machine
                self.team.away[sender] = message.away
                self.team.limits.meet(sender, message.memory)
                if message.pinned:
                    self.team.pinned[sender] = message.pinned
                if message.process:
                    self.out.processes[m.name_of(sender)] = message.process
                self._watch.hear(sender, self.out.now)
                if sender < 0:
                    self.server_set.expect(sender, message, self._founding)
                if sender < 0 or sender in self.team.live:
                    self._hellos[sender] = message
                else:
                    self._admission.hellos[sender] = message
                    self._live_join.forget(sender)
                    if self._run_state:
                        self._greet(sender)

    def _weigh_links(self) -> None:
        for worker in self._pause_control.link_costs.due(self.out.now):
            if worker in self._admission.hellos:
                self._greet(worker)
        run_state, training = self._run_state, self.training
        if run_state and training and not (training.over or training.paused):
            self._lose_all(dict.fromkeys(weigh_links(run_state), SET_ASIDE))
        self._move_on()

    def _greet(self, joiner: int) -> None:
        if joiner in self._pause_control.link_costs.aside:
            return
        welcome = self.team.limits.tell(joiner, self.server_set.welcome(late=True))
        self._admission.greet(joiner, self._founding, welcome)

    def _from_joiner(self, joiner: int, message: m.Message) -> None:
        training, route = self.training, self._run_state.route if self._run_state else None
        if self._live_join.hear(joiner, message, training):
            pass
        elif self._admission.hear(joiner, message, route) and training:
            if not training.paused:
                self.out.send(joiner, Resume(over=False))
            self._admit(joiner)
            self.out.remark(f"worker {joiner} has joined; {len(self.team.live)} go on")
        self._move_on()

    def _admit(self, rank: int) -> None:
        assert self.training
        self.team.admit(rank, self._lives.get(rank, 0))
        self._pause_control.needed.discard(rank)
        process = self.out.processes.get(m.name_of(rank))
        self.out.record("joined", worker=rank, machine=process and process[0])
        self.training.admit(rank)

    def _handle(self, sender: int, message: m.Message) -> None:
        training = self.training
        match message:
            case m.Contribution(life=int(life)) if life < self._lives[message.worker]:
                return  # a server that lags has it from before the worker came back
            case m.Contribution() | GradientReady() if training and self._run_state:
                if contribution := self._run_state.route.receive(sender, message):
                    training.contribute(contribution)
                if not training.paused:
                    return
            case Stepped() if training:
                training.stepped(sender, message)
                if not (training.paused or training.over):
                    return
            case m.Norm() | m.Measure() | m.Peek() if self._run_state:
                self._run_state.route.receive(sender, message)
                return
            case m.Heartbeat():
                return
            case Present() if self._run_state:
                self._run_state.grace.hear(sender, message)
                return
            case Paused() | Saved() | Weights() | Notice() | Handoff() | Catchup():
                self._pause_control.hear(sender, message)
                if isinstance(message, Paused):
                    self._lose_all(self.server_set.hear(sender, message, ()))
                if training:
                    training.advance()
            case m.Copied() | m.Inherited():
                self._lose_all(self.server_set.hear(sender, message, self._workers()))
            case Answer() if training:
                self._live_join.take(sender, message, training)
            case m.Parts() if training and training.paused:
                self._admission.take(sender, message)
            case m.Arrive() if self._phases.barrier:
                self._phases.arrive(sender, message, self._phases.barrier)
            case m.Parts() if self._phases.barrier:
                self._phases.barrier.take(sender, message)
            case m.Hold() if training:
                if not training.over:
                    training.holders.add(sender)
            case m.End() if training:
                self._phases.rest(sender, message.stop)
                training.end(sender)
            case AskBatches():
                self._evaluations.hear(sender, message)
            case m.Evaluated():
                self._evaluation = message.metrics
                self.out.record("evaluation", steps=message.steps, metrics=message.metrics)
            case Stages(steps, seconds, done):
                self.out.record("stages", worker=sender, steps=steps, seconds=seconds, actions=done)
            case m.Remark():
                self.out.remark(message.text, message.once)
            case m.Raised(shortage=m.Shortage()):
                last, enlarged = (
                    len(self.team.live) == 1,
                    training.ledger.origins if training else {},
                )
                self._lose(
                    sender, self.team.limits.judge(sender, message, last, enlarged, self.out)
                )
            case m.Raised():
                spare, in_window = self.server_set.spare(sender), bool(training and training.window)
                self._lose(sender, self._phases.blame.judge(sender, message, spare, in_window))
            case m.Stuck():
                self._lose_all(judge_stuck(sender, message, self.team, self.out))
            case Formed(unreachable=[_, *_]) if self._run_state:
                self._lose_all(self._run_state.route.cut_off(sender, message))
                self._run_state.route.receive(sender, message)  # unless that has ended the group
            case Offer(spent=True) if training and self._run_state:
                training.withdraw(sender)
                self._run_state.route.receive(sender, message)
            case m.Left():
                self._phases.finished = True
                del self.team.live[sender]
                self._watch.forget(sender)
                self.out.send(sender, m.Dismiss(None))
            case _ if self._run_state:
                self._run_state.route.receive(sender, message)
                if training:
                    training.advance()
        self._move_on()

    def _move_on(self) -> None:
        """Take every step from phase to phase that has become possible."""
        if self.outcome is not None:
            return
        pause_control = self._pause_control
        while pause_control.leavers and not (pause_control.saving.busy or pause_control.halt):
            self._lose(min(pause_control.leavers), PREEMPTED)
        self._live_join.advance(self.training)
        if self._run_state is None:
            if len(self._hellos) >= len(self.team.live) + len(self._servers) and not self._absent():
                self._welcome()
        elif self._phases.advance(self._run_state):
            self.end(None)

    def _absent(self) -> list[int]:
        return [a for a in [*self.team.live, *self._servers] if a not in self._hellos]

    def _welcome(self) -> None:
        hellos = {address: self._hellos[address] for address in [*self.team.live, *self._servers]}
        self._run_state = found(hellos, self.team, self.server_set, self._pause_control, self.out)
        self._founding = self._run_state.founder.traits
        self._phases.begin(self._run_state, self._cursor)
        for address in hellos:
            self.out.send(address, self.team.limits.tell(address, self.server_set.welcome()))
        for joiner in list(self._admission.hellos):
            self._greet(joiner)

    def _workers(self) -> list[int]:
        return [*self.team.live, *self._admission.hellos]

    def _lose_all(self, reasons: dict[int, str]) -> None:
        for address, reason in reasons.items():
            self._lose(address, reason)

    def _lose(self, address: int, reason: str) -> None:
        if address in self._admission.hellos:
            self._admission.turn_away(address, reason)
            return
        self._pause_control.lose(address)
        if address in self.server_set:
            self._lose_server(address, reason)
        if address not in self.team.live:
            self.team.limits.learn_cause(address, reason)
            return
        self.team.lose(address, reason)
        self._watch.forget(address)
        self._phases.resting.discard(address)
        record = self.out.hold if self.training and self.training.window else self.out.record
        record("lost", worker=address, reason=reason)
        see_off(address, reason, self.team, self._pause_control.link_costs, self.out, self.steps)
        if not self.team.live:
            if not self._phases.finished:
                kind = RunFailed if reason in (PREEMPTED, DEPARTED) else StateLost
                raise kind(f"no worker is left. The last, worker {address}: {reason}")
            return
        self._evaluations.lose(address)
        if self._phases.barrier:
            self._phases.barrier.lose(address)
        if self.training:
            self.training.lose(address)
        if self._run_state:
            self._run_state.route.lose(address)
        if self.training:
            self.training.advance()

    def _lose_server(self, server: int, reason: str) -> None:
        if not (self.server_set.spare(server) or self._phases.finished):
            raise StateLost(f"{m.name_of(server)} was lost ({reason}), and its shard with it.")
        self.server_set.lose(server, reason, self._workers())
        self._watch.forget(server)
        if self._phases.barrier:
            self._phases.barrier.lose(server)
        if self._run_state and self.training:
            for contribution in self._run_state.route.lose_server(server):
                self.training.contribute(contribution)

    def _waiting_for(self) -> str | None:
        if self._run_state is None:
            return f"{m.names_of(self._absent())} to reach paceline.join"
        if quiet := self._watch.quiet(self.out.now):
            return f"{m.names_of(quiet)}, silent, to answer within {self._watch.timeout:g} s"
        return waiting_for(self._run_state, self.training, self._phases.barrier)
