"""The one decider: who is in the run, which phase it is in, and when it has ended.

It holds no tensors. Its driver calls `receive` and `tick`, then empties the outbox.
"""

from paceline.core import messages as m
from paceline.core.books import Books
from paceline.core.log import Log
from paceline.core.loss_scale import LossScale
from paceline.core.meeting import Meeting, require_alike
from paceline.core.outbox import Outbox
from paceline.core.policies import STRATEGIES
from paceline.core.policies.base import Policy
from paceline.core.rounds import Handover
from paceline.core.routes.allreduce import AllreduceRoute
from paceline.core.routes.base import Route
from paceline.core.routes.gossip import GossipRoute
from paceline.core.routes.server import ServerRoute
from paceline.core.routes.shared import SharedRoute
from paceline.core.status import Outcome, Status, WorkerStatus
from paceline.core.team import Team
from paceline.core.training import Training
from paceline.core.watch import Watch
from paceline.errors import RunFailed


class Coordinator:
    """Args:
    workers, servers: how many processes to expect.
    timeout: seconds of silence after which a process counts as lost.
    """

    def __init__(self, workers: int, servers: int, timeout: float) -> None:
        self.out = Outbox()
        self.outcome: Outcome | None = None
        self.team = Team(workers)
        self._servers = [m.server_address(index) for index in range(servers)]
        self._watch = Watch(timeout)
        self._hellos: dict[int, m.Hello] = {}
        self._strategy = ""
        self._books: Books | None = None
        self._meeting: Meeting | None = None
        self._training: Training | None = None
        self._stopped = False
        self._resting: set[int] = set()  # workers that wait for a Rest
        self._leaving: set[int] | None = None  # workers that have been told to leave
        self._finished = False  # a main worker has left with the result
        self._raised: dict[int, int] = {}  # batch: the worker on which it raised
        self._evaluation: dict[str, float] = {}

    @property
    def steps(self) -> int:
        return self._books.log.steps if self._books else 0

    def receive(self, sender: int, message: m.Message, now: float) -> None:
        self.out.now = now
        if self.outcome is None and (sender < 0 or sender in self.team.live):
            self._watch.hear(sender, now)
            try:
                self._handle(sender, message)
            except RunFailed as error:
                self.end(str(error))

    def lose(self, address: int, reason: str, now: float) -> None:
        """The driver has seen a process exit, or its connection close."""
        self.receive(address, m.Gone(address, reason), now)

    def admit(self, now: float) -> int:
        """A worker joins in the middle of a pass. Its driver has given it the run's state."""
        assert self._training
        self.out.now = now
        rank = self.team.admit()
        self.out.record("joined", worker=rank)
        self._training.admit(rank)
        return rank

    def tick(self, now: float) -> None:
        self.out.now = now
        for address in self._watch.silent(now):
            self.lose(address, f"silent for {self._watch.timeout:g} s", now)
        if self.outcome is None:
            books = self._books
            progress = (books and books.log.version, self._meeting, self._finished)
            if (stalled := self._watch.stalled(progress, now)) and (why := self._waiting_for()):
                self.out.remark(f"waiting for {why} ({stalled:.0f} s so far)")

    def end(self, failure: str | None) -> None:
        if self.outcome is None:
            self.outcome = Outcome(failure)
            if self._books and self.steps and (summary := self._books.summary()):
                self.out.remark(summary)
            self.out.record("end", finished=failure is None, reason=failure, steps=self.steps)
            for address in [*self.team.live, *self._servers]:
                self.out.send(address, m.Dismiss(failure))

    def status(self) -> Status:
        books, training = self._books, self._training
        benched = books.policy.benched() if books else set()
        workers = [
            WorkerStatus(r, w.samples, w.busy, w.waited, r == self.team.main, r in benched, w.lost)
            for r, w in self.team.members.items()
        ]
        status = Status(self.out.now, self._strategy, workers, evaluation=self._evaluation)
        if self._watch.stalling and self.outcome is None:
            status.waiting = self._waiting_for()
        if books and training:
            status.epoch, status.last_epoch = training.tally.epoch, training.plan.last_epoch
            status.fraction, status.metrics = training.tally.fraction(), training.tally.metrics()
            status.steps, status.k = books.log.steps, books.policy.threshold(training.scene)
            status.staleness, status.contributions = books.staleness, books.contributions
        return status

    def _handle(self, sender: int, message: m.Message) -> None:
        training = self._training
        match message:
            case m.Contribution() | Handover() if training and self._books:
                if contribution := self._books.route.receive(sender, message):
                    training.contribute(contribution)
                return
            case m.Norm() | m.Measure() | m.Peek() if self._books:
                self._books.route.receive(sender, message)
                return
            case m.Heartbeat():
                return
            case m.Hello():
                self._hellos[sender] = message
            case m.Arrive() if self._meeting:
                self._meeting.arrive(sender, message)
                self._stopped |= message.point == "exit"
            case m.Parts() if self._meeting:
                self._meeting.take(sender, message)
            case m.Hold() if training:
                if not training.over:
                    training.holders.add(sender)
            case m.End() if training:
                self._stopped |= message.stop
                self._resting.add(sender)
                training.end(sender)
            case m.Evaluated():
                self._evaluation = message.metrics
                self.out.record("evaluation", steps=message.steps, metrics=message.metrics)
            case m.Remark():
                self.out.remark(message.text)
            case m.Raised():
                self._judge(sender, message)
            case m.Gone():
                self._lose(message.address, message.reason)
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

    def _move_on(self) -> None:
        """Take every step from phase to phase that has become possible."""
        if self.outcome is not None:
            return
        if self._books is None:
            if len(self._hellos) >= len(self.team.live) + len(self._servers) and not self._absent():
                self._welcome()
        elif self._leaving is not None:
            self._see_off()
        elif self._meeting and (self._training is None or self._training.over):
            self._wake(self._meeting)
            if self._meeting.complete:
                self._conclude(self._meeting, self._books)

    def _absent(self) -> list[int]:
        return [a for a in [*self.team.live, *self._servers] if a not in self._hellos]

    def _welcome(self) -> None:
        hellos = {address: self._hellos[address] for address in [*self.team.live, *self._servers]}
        require_alike({address: hello.traits for address, hello in hellos.items()})
        settings = hellos[self.team.elect()].settings
        strategy = STRATEGIES[settings.strategy](**settings.options)
        self._strategy = str(strategy)
        policy = strategy._policy()
        scale = LossScale(settings.scaler) if settings.scaler else None
        route = self._route(settings, policy)
        self._books = Books(self.team, policy, Log(policy.averaged), route, scale, self.out)
        self._meeting = Meeting(self.team, self._servers, True, self.out)
        self.out.record(
            "start",
            strategy=self._strategy,
            options=settings.options,
            exchange=settings.exchange,
            codec=settings.codec,
            clip_norm=settings.clip_norm,
            workers=len(self.team.members),
            servers=len(self._servers),
        )
        endpoints = [hellos[server].endpoint or ("", 0) for server in self._servers]
        for address in hellos:
            self.out.send(address, m.Welcome(endpoints))

    def _route(self, settings: m.Settings, policy: Policy) -> Route:
        if self._servers:  # whatever the exchange, if it is simulated
            return ServerRoute(self.team, self.out, len(self._servers), policy.measured)
        if settings.exchange == "local":
            return Route(self.team, self.out)
        if settings.exchange == "gossip":
            return GossipRoute(self.team, self.out)
        sites = {worker: self._hellos[worker].site for worker in self.team.live}
        if settings.exchange == "shared":
            return SharedRoute(self.team, self.out, sites, self._strategy)
        overlap = settings.options["overlap"] and settings.codec is None
        return AllreduceRoute(self.team, self.out, sites, overlap)

    def _wake(self, meeting: Meeting) -> None:
        """Let the main worker run its code between passes, and the others once it is through.

        So if it dies in that code, a successor has yet to run it, and nothing is left out.
        """
        if self._resting:
            main = self.team.elect()
            waking = self._resting.copy() if meeting.lead else self._resting & {main}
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
        if not meeting.align():
            return
        if point == "exit":
            self._meeting, self._leaving = None, set()
            self._see_off()
            return
        self._meeting = Meeting(self.team, self._servers, False, self.out)
        for worker in self.team.live:
            self.out.send(worker, m.Proceed(main, stopped=False))
        if point == "join":
            self._resting = set(self.team.live)
            self._wake(self._meeting)
            return
        plan = (meeting.lead or arrivals[main]).plan
        assert plan is not None
        self._raised.clear()
        self.out.record("pass", epoch=plan.epoch)
        self._training = Training(plan, books)
        books.route.open()
        self._training.advance()

    def _see_off(self) -> None:
        """The main worker leaves first, so that another can save the result if it dies."""
        assert self._leaving is not None
        if not self.team.live:
            self.end(None)
            return
        main = self.team.elect()
        for worker in self.team.live if self._finished else [main]:
            if worker not in self._leaving:
                self._leaving.add(worker)
                self.out.send(worker, m.Proceed(main, stopped=True))

    def _judge(self, worker: int, raised: m.Raised) -> None:
        """Decide whether an exception is the script's fault or only this worker's."""
        ledger = self._training.ledger if self._training else None
        lease = (ledger.leases.get(worker) or ledger.overtaken.get(worker)) if ledger else None
        in_piece = lease is not None and raised.samples is not None
        if raised.refusal or worker < 0 or (worker == self.team.main and not in_piece):
            raise RunFailed(f"{m.name_of(worker)} raised {raised.error}")
        if lease is None or not in_piece:
            self._lose(worker, f"raised {raised.error}")
            return
        first = self._raised.setdefault(lease.span.batch, worker)
        if first != worker or len(self.team.live) == 1:
            who = f"worker {worker}" if first == worker else f"workers {first} and {worker}"
            raise RunFailed(f"{raised.samples} raised on {who}: {raised.error}")
        self._lose(worker, f"raised on {raised.samples}: {raised.error}")

    def _lose(self, address: int, reason: str) -> None:
        if address < 0:
            if not self._finished:
                raise RunFailed(f"{m.name_of(address)} was lost ({reason}), and its shard with it.")
            return
        if address not in self.team.live:
            return
        self.team.lose(address, reason)
        self._watch.forget(address)
        self._resting.discard(address)
        self.out.record("lost", worker=address, reason=reason)
        self.out.send(address, m.Dismiss(f"worker {address} was dropped from the run: {reason}"))
        if not self.team.live:
            if not self._finished:
                raise RunFailed(f"no worker is left. The last, worker {address}: {reason}")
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

    def _waiting_for(self) -> str | None:
        def names(addresses: list[int]) -> str:
            more = f" and {len(addresses) - 4} more" if len(addresses) > 4 else ""
            return ", ".join(map(m.name_of, addresses[:4])) + more

        training, meeting = self._training, self._meeting
        if self._books is None:
            return f"{names(self._absent())} to reach paceline.join"
        if quiet := self._watch.quiet(self.out.now):
            return f"{names(quiet)}, silent, to answer within {self._watch.timeout:g} s"
        if training and not training.over:
            if blocked_by := self._books.route.blocked_by:
                return f"{names(blocked_by)} to take part in the exchange"
            busy = sorted({*training.ledger.leases, *training.holders})
            return f"{names(busy)} to finish a piece" if busy else "the exchange of gradients"
        if meeting is None:
            return f"{names(sorted(self.team.live.keys() & (self._leaving or ())))} to finish"
        if meeting.lead is None and self.team.main is not None:
            return f"the main worker, {self.team.main}, which is running the script's own code"
        if meeting.missing:
            return f"{names(meeting.missing)} to reach the next epoch"
        return "the main worker's state to be copied"
