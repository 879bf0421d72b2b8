"""One pass over the data: take contributions, and commit them or account for their samples."""

from collections.abc import Iterable

from paceline.coordinator.data_agreement import OwnData, SameStream
from paceline.coordinator.ledger import Lease, LocalLedger, StreamLedger, ledger_for
from paceline.coordinator.lending import Dispatcher
from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Plan, Span, Update
from paceline.coordinator.pauses import Cursor, Resume
from paceline.coordinator.policy import Scene
from paceline.coordinator.rounds import Stepped
from paceline.coordinator.run_state import RunState
from paceline.coordinator.spmd_window import SpmdWindow
from paceline.coordinator.tally import (
    DUPLICATE,
    ENDED,
    FILTERED,
    LOST,
    NON_FINITE,
    OVERFLOW,
    SKIPPED,
    TOO_STALE,
    Tally,
)
from paceline.coordinator.window import OpenWindow
from paceline.errors import RunFailed

STRIKES = 8
"""Non-finite contributions in a row from one worker that end the run."""


class Training:
    """Every live worker is idle (waits for a grant), holds a lease, or has been told of the end.

    While a window is open, all count as idle, and the ledger has only what has been committed.
    """

    def __init__(self, plan: Plan, run_state: RunState, cursor: Cursor | None = None) -> None:
        self.plan = plan
        self.over = False
        self.paused = False  # for a pause
        self.window: OpenWindow | None = None
        self._ended = False  # by a worker. The pass is over once the route lets it close
        self._idle = False  # as it closed, since a late contribution must not tell workers apart
        self.tally = Tally(plan, run_state.out)
        self._run_state = run_state
        workers = list(run_state.team.live)
        self.ledger = ledger_for(plan, workers, run_state.policy.lockstep)
        self._data = OwnData() if self.ledger.local else SameStream()
        self.holders: set[int] = set()  # workers whose loop was left for a cause not yet known
        self._skipped: int | None = None  # the latest batch of which a piece had no step
        self._suspect: set[Span] = set()  # spans that have been non-finite once
        self._spoiled: str | None = None  # why this round cannot be committed
        self._asking: list[tuple[Lease, Contribution]] = []  # this round's that `must_meet`
        self._kept: dict[int, list[Staged]] = {}  # answered, but the gradients are yet to be pushed
        # Pushes that have come through servers before the inner steps that they follow.
        self._early: dict[int, Contribution] = {}
        self._unpushed = 0  # samples that were kept when the pass was ended
        self.scene = Scene(
            run_state.team,
            self.ledger,
            run_state.log,
            plan.prefetch,
            plan.epoch_ends,
            self._kept,
            run_state.link_costs,
            plan.spmd,
            plan.least_rows,
            run_state.team.main,
        )
        run_state.route.spmd = plan.spmd
        if cursor:
            self.ledger.next_batch, self.ledger.taken = cursor.batches, dict(cursor.taken)
            self.tally.restore(cursor.tally)
        run_state.pause_control.drift.opened()
        run_state.team.limits.open_pass()
        self._open()
        self._halt_if_wanted()

    @property
    def join_generation(self) -> int | None:
        return self._run_state.route.join_generation

    def resume(self) -> None:
        """The pause is over."""
        self.paused = self.ledger.halted = False
        self._name_main()
        for worker in self._run_state.team.live:
            self._run_state.out.send(worker, Resume(over=self.ledger.spent))
        if self.ledger.spent:
            self._close()
        else:
            self._open()
            self._run_state.route.reopen()
            self.advance()

    def cursor(self) -> Cursor:
        return self._run_state.cursor(self.plan, self.ledger, self.tally)

    def contribute(self, contribution: Contribution) -> None:
        run_state, worker = self._run_state, contribution.worker
        member = run_state.team.live.get(worker)
        if member is None or self._defers("contribution", worker, contribution):
            return
        held = self.ledger.leases.get(worker)
        if held and held.keep and contribution.round_trip and not contribution.kept:
            self._early[worker] = contribution
            return
        lease = self.ledger.collect(worker)
        self._observe(contribution, lease)
        if lease is None:  # another worker was first, or the pass was ended while it worked
            if lost := self.ledger.overtaken.pop(worker, None):
                run_state.record_waste(
                    run_state.log.enter(lost, contribution, run_state.out.now), DUPLICATE
                )
        elif contribution.must_meet:
            self._asking.append((lease, contribution))
        elif not contribution.finite:
            self._reject(lease, contribution)
            self._dispatcher.wake()
        elif (
            contribution.samples
            and contribution.made == "nothing"
            and not run_state.policy.lockstep
        ):
            self._count([(lease.span, contribution)])
        elif contribution.samples:
            member.strikes = 0
            staged = run_state.log.enter(lease, contribution, run_state.out.now)
            self._kept.setdefault(worker, []).append(staged)
            if run_state.loss_scale and run_state.policy.own_steps:
                run_state.loss_scale.updated()
        elif contribution.exhausted and isinstance(self.ledger, LocalLedger):
            self.ledger.exhaust(worker)
            run_state.policy.regrouped(self.scene)
            if run_state.policy.wakes():
                self._dispatcher.wake()
        elif contribution.exhausted and isinstance(self.ledger, StreamLedger):
            self.ledger.end_at(lease.span.batch)
        else:
            self._drop(lease, contribution, SKIPPED)
            self._skipped = lease.span.batch if contribution.skipped else self._skipped
        if lease and not lease.keep and (pushed := self._kept.pop(worker, None)):
            pushed[-1].contribution.sent = contribution.sent
            if contribution.round_trip or run_state.founder.settings.exchange == "allreduce":
                pushed[-1].contribution.received = contribution.received
            pushed[-1].contribution.notes |= contribution.notes
            self._stage(pushed)
        self._dispatcher.answered(contribution)
        if early := self._early.pop(worker, None):
            self.contribute(early)
        self.advance()

    def skip_to(self, span: Span, done: Contribution, steps: int) -> dict[str, float]:
        """Under `sync`, a script without a launcher has done its lease and the later batches of
        that epoch up to `span`, which is now its lease. Returns the metrics."""
        lease = self.ledger.leases[done.worker]
        self.ledger.leases[done.worker] = lease._replace(span=span)
        self.ledger.next_batch, self._run_state.log.steps = span.batch + 1, steps
        self.tally.hear(done)
        self._count([(lease.span, done)])
        return self._dispatcher.metrics

    def admit(self, worker: int) -> None:
        if self.paused:
            self.ledger.admit(worker)
            return
        self._run_state.route.step_in(worker)
        if not (self.over or self._ended):
            self.ledger.admit(worker)
            self._run_state.policy.regrouped(self.scene)
        self._dispatcher.rest(worker)
        self._dispatcher.wake()
        self.advance()

    def end(self, worker: int) -> None:
        """The worker's loop has ended, and with it the pass."""
        if worker not in self._run_state.team.live or self._defers("end", worker):
            return
        self.holders.discard(worker)
        if worker in self._dispatcher.told:
            self._run_state.link_costs.ended(worker, self._run_state.out.now)
            return
        if not self.over:
            self._ended = True
            self._abandon()
            if self._run_state.policy.lockstep:
                self._spoiled = ENDED
            self.holders.clear()
        self._dispatcher.rest(worker)
        self.advance()

    def stepped(self, worker: int, stepped: Stepped) -> None:
        if self.window:
            self.window.hear(worker, stepped)
            self.advance()

    def lose(self, worker: int) -> None:
        run_state = self._run_state
        if self.window and self._defers("loss", worker):
            self.window.stop()
            return
        self._name_main()
        self._dispatcher.lose(worker)
        self._dispatcher.wake()
        self.holders.discard(worker)
        self.ledger.lose(worker)
        self._early.pop(worker, None)
        self._requeue(self._kept.pop(worker, ()), LOST)
        run_state.policy.regrouped(self.scene)
        if not run_state.route.durable:
            self.withdraw(worker)
        elif term := run_state.log.fold(worker):
            run_state.route.fold(term)
        if self._ended:
            self._abandon()
        elif self.scene.spmd and run_state.pause_control.needed_for_memory:
            self.ledger.halted = True

    def withdraw(self, worker: int) -> None:
        """The gradient that it has staged is gone."""
        self._requeue(self._run_state.log.withdraw(worker), LOST)
        self._dispatcher.wake()

    def advance(self) -> None:
        """Commit and lend all that can be."""
        if self.window:
            self._follow_window(self.window)
        self._advance()
        run_state, ledger = self._run_state, self.ledger
        if run_state.contributions:
            leases = len(ledger.leases) + len(ledger.overtaken)
            leases = len(run_state.team.live) if self.window else leases
            stepping = not (self.over or self.paused)
            run_state.timesheet.enter(
                run_state.out.now, len(run_state.team.live), leases if stepping else None
            )

    def _advance(self) -> None:
        run_state, ledger, dispatcher = self._run_state, self.ledger, self._dispatcher
        log = run_state.log
        if not run_state.policy.lockstep and run_state.pause_control.urgent:
            ledger.halted = True
        while not (self.paused or self.window or run_state.route.blocked_by):
            if self.over:
                dispatcher.dismiss(cut=self._ended, idle=self._idle)
                return
            if (log.buffer or self._spoiled or self._asking) and run_state.policy.due(self.scene):
                if not self._settle():
                    return
                if run_state.policy.wakes():
                    dispatcher.wake()
            if self.holders or self._open_window():
                return
            dispatcher.lend()
            if not ledger.leases:  # ask for everyone before concluding that nothing more can come
                dispatcher.wake()
                dispatcher.lend()
            if ledger.leases or (ledger.overtaken and ledger.queued):
                return
            if log.buffer:
                if not self._settle():
                    return
                dispatcher.wake()
            elif not (ledger.drained and self._pause_or_close()):
                return

    def _open_window(self) -> bool:
        if not self._spoiled:
            kind, metrics = SpmdWindow if self.scene.spmd else OpenWindow, self._dispatcher.metrics
            self.window = kind.open(self._run_state, self.scene, self.tally, metrics)
        return bool(self.window)

    def _follow_window(self, window: OpenWindow) -> None:
        """Commit the updates that the workers have made. At its end, take up what has waited."""
        run_state = self._run_state
        for answers in window.made():
            for staged in answers:
                self._observe(staged.contribution, staged.lease)
                self._stage([staged])
            self._account(*run_state.log.commit(), len(answers))
        if not window.ended:
            window.extend()
            return
        begun = window.settle(self._dispatcher)
        self.window = None
        if not begun:
            self._halt_if_wanted()
        for kind, worker, _ in window.deferred:
            if kind == "loss":
                self.lose(worker)
        run_state.route.leave_window(progressed=run_state.log.version > window.opened_at)
        for kind, worker, contribution in window.deferred:
            if contribution:
                self.contribute(contribution)
            elif kind == "end":
                self.end(worker)

    def _defers(self, kind: str, worker: int, contribution: Contribution | None = None) -> bool:
        if self.window:
            self.window.deferred.append((kind, worker, contribution))
        return bool(self.window)

    def _observe(self, contribution: Contribution, lease: Lease | None) -> None:
        run_state = self._run_state
        member = run_state.team.members[contribution.worker]
        member.busy += contribution.busy
        member.waited += contribution.waited
        run_state.timesheet.report(contribution, run_state.out.now)
        run_state.link_log.observe(contribution, run_state.out)
        member.attends |= contribution.attends
        run_state.log.schedulers = run_state.log.schedulers or contribution.schedulers
        if self.tally.hear(contribution):
            self._dispatcher.metrics = self.tally.metrics_for_scripts()
        if lease and contribution.weights:
            run_state.pause_control.drift.observe(lease.version, contribution.weights)
        if lease and contribution.teachers:
            run_state.pause_control.drift.observe_teachers(lease.version, contribution)
        if contribution.data:
            self._data.observe(contribution.worker, contribution.data)
        if lease and contribution.draws:
            run_state.draws.observe(lease.version, contribution)

    def _name_main(self) -> None:
        """After a loss or a pause. Once the pass is over, `Rest` names the successor."""
        run_state = self._run_state
        self.scene.main = main = None if self.over else run_state.pause_control.main_in_pass()
        if main is not None:  # a successor may have had no piece so far
            members = run_state.team.members
            members[main].attends |= any(member.attends for member in members.values())

    def _open(self) -> None:
        self._run_state.pause_control.saving.opened()
        batch = self.ledger.largest if self._run_state.policy.cuts else 0
        self._run_state.link_costs.opened(batch, self.ledger.samples, self.plan.least_rows)
        self._dispatcher = Dispatcher(self._run_state, self.scene)
        self._dispatcher.metrics = self.tally.metrics_for_scripts()
        self._run_state.policy.opened(self.scene)

    def _halt_if_wanted(self) -> None:
        """Only between updates, where no policy has a round open."""
        at_once = self.scene.spmd and self.plan.least_rows != 1  # or its rows are micro-batches
        self._run_state.team.limits.batch = self.ledger.largest if at_once else 0
        if self.scene.spmd:  # a joiner cannot repeat the script's own steps
            self._run_state.pause_control.admission.catchup_sources.waive()
        self._run_state.pause_control.find_catchup_sources()
        if self._run_state.pause_control.wanted(self._run_state.log.steps):
            self.ledger.halted = True

    def _pause_or_close(self) -> bool:
        """False if the route must first finish, or a worker come back that has lost a race."""
        pause_control, ledger = self._run_state.pause_control, self.ledger
        pause_control.saving.drained()
        if not self._run_state.route.finish():
            return False
        # The closing pass has a checkpoint, but the script's code before that pass may fail.
        worth_it = (
            not self.plan.in_epochs or pause_control.saving.much_at_stake or pause_control.urgent
        )
        saves = pause_control.saving.enabled and self.plan.last and worth_it
        # One that is due waits for the next pass, rather than be resumed into an empty loop.
        if self._ended or (ledger.spent and not saves):
            self._close()
        elif ledger.overtaken:
            return False
        else:
            if ledger.spent:  # from which a longer run can go on
                pause_control.saving.ask()
            self.paused = True
            pause_control.begin(self.scene.spmd)
            self._dispatcher.dismiss(cut=False, pause=True)
        return True

    def _stage(self, pushed: list[Staged]) -> None:
        """Add what a worker has pushed to the buffer, unless it is too stale."""
        run_state, policy = self._run_state, self._run_state.policy
        staleness = run_state.log.version - pushed[0].lease.version
        if policy.max_staleness is not None and staleness > policy.max_staleness:
            run_state.too_stale += len(pushed)
            for staged in pushed:
                run_state.record_waste(staged, TOO_STALE)
            worker = pushed[0].lease.worker
            self._requeue(pushed, TOO_STALE, avoid=worker)
            self._dispatcher.refresh(worker)  # or its next gradients would be too stale as well
            return
        if len(pushed) > 1:  # the last one's term stands for the whole push
            weight = sum([staged.contribution.weight for staged in pushed])
            pushed[-1].term = pushed[-1].term._replace(weight=weight)
        for staged in pushed:
            run_state.log.stage(staged, policy.factor(staged.contribution, staleness))
            policy.contributed(staged.lease, staged.contribution)

    def _settle(self) -> bool:
        """Commit the buffer, or drop it if it is spoiled. False if the route needs more time."""
        run_state = self._run_state
        copying = run_state.pause_control.admission.catchup_sources.copying
        self._spoiled = self._spoiled or (SKIPPED if self._lacks_rows() else None)
        if self._asking and copying:  # no window could open
            return False
        idle = all(each.contribution.made == "nothing" for each in run_state.log.buffer)
        if self._spoiled or self._asking or idle:
            self._discard()
            return not run_state.route.blocked_by
        if not run_state.route.prepare(run_state.log.buffer) or copying:
            return False
        threshold = run_state.policy.threshold(self.scene) if run_state.out.detailed else 0
        lr_scale = run_state.policy.lr_scale(self.scene)
        update, buffer = run_state.log.commit()
        update.lr_scale = lr_scale
        update.measure = run_state.policy.wants_measure()
        update.peer = run_state.policy.peer(buffer[0].lease.worker, self.scene)
        if run_state.log.schedulers and not run_state.log.schedulers_sent:
            update.schedulers, run_state.log.schedulers_sent = run_state.log.schedulers, True
        run_state.route.commit(update, buffer)
        if run_state.policy.balances:
            served = run_state.founder.settings.exchange == "server"
            run_state.link_costs.observe(run_state.out.now, buffer, served)
        self._account(update, buffer, threshold)
        self._halt_if_wanted()
        return True

    def _discard(self) -> None:
        """The round makes no update. If its workers must meet, they do its batch again."""
        run_state, asking, self._asking = self._run_state, self._asking, []
        answers = [(staged.lease, staged.contribution) for staged in run_state.log.clear()]
        if self._spoiled:
            for lease, contribution in answers + asking:
                self._drop(lease, contribution, self._spoiled)
        elif asking:
            self.ledger.next_batch = batch = asking[0][0].span.batch
            self.tally.forget_drops(batch)
        else:
            self._count([(lease.span, contribution) for lease, contribution in answers])
        self._spoiled = None
        run_state.route.discard()
        if asking and not self._ended:
            self.scene.must_meet, self.scene.spmd = True, run_state.route.begin_spmd()
        self._halt_if_wanted()

    def _lacks_rows(self) -> bool:
        """Whether the buffer is only a part of a batch that counts whole or not at all."""
        return any(
            staged.contribution.indivisible and staged.lease.span.batch == self._skipped
            for staged in self._run_state.log.buffer
        )

    def _account(self, update: Update, buffer: list[Staged], threshold: int) -> None:
        run_state = self._run_state
        run_state.policy.updated()
        if run_state.loss_scale and not run_state.policy.own_steps:
            run_state.loss_scale.updated()
        self._count([(staged.lease.span, staged.contribution) for staged in buffer])
        for staged in buffer if update.batches else ():
            run_state.team.members[staged.lease.worker].samples += staged.contribution.samples
            run_state.count(update.version - 1 - staged.lease.version)
        if run_state.out.detailed and update.batches:
            run_state.out.record(
                "update",
                version=update.version,
                steps=run_state.log.steps,
                k=threshold,
                **run_state.policy.notes(),
                **({"lr_scale": list(update.lr_scale)} if update.lr_scale else {}),
                contributions=[staged.record(update.version - 1) for staged in buffer],
            )
        self.tally.record_epochs(run_state.log.steps)

    def _count(self, answers: list[tuple[Span, Contribution]]) -> None:
        for span, contribution in answers:
            self.tally.commit(span, contribution)
            self.tally.drop(span, contribution.skipped, SKIPPED)
        self._dispatcher.metrics = self.tally.metrics_for_scripts()

    def _reject(self, lease: Lease, contribution: Contribution) -> None:
        """Keep a non-finite gradient from the weights, and find out whose fault it is."""
        run_state, worker, span = self._run_state, lease.worker, lease.span
        scale = run_state.loss_scale
        if scale and self._dispatcher.scales[worker] > 1:
            scale.overflowed(self._dispatcher.scales[worker])
            self._drop(lease, contribution, OVERFLOW)
            if run_state.policy.lockstep:
                self._spoiled = OVERFLOW
            return

        if not run_state.route.durable:
            self.withdraw(worker)  # it was added to what the worker had staged before
        member = run_state.team.live[worker]
        member.strikes += 1
        where = "its local batch" if self.ledger.local else f"batch {span.batch} of the epoch"
        if member.strikes >= STRIKES:
            raise RunFailed(
                f"worker {worker} gave a non-finite gradient {STRIKES} times in a row, last on "
                f"{where} at step {run_state.log.steps}. None of them reached the weights. If "
                "other workers did the same, lower the learning rate, set clip_norm= or look at "
                "the data; if not, suspect that machine."
            )
        others = len(run_state.team.live) > 1 and not self.ledger.local
        retry = others and span not in self._suspect and not self._spoiled
        if retry:
            self._suspect.add(span)
            self.ledger.give_back(span, avoid=worker)
        else:
            self._drop(lease, contribution, NON_FINITE)
            if not self.ledger.local and span.size < self.ledger.sizes[span.batch]:
                self._spoiled = NON_FINITE  # one worker would have lost the whole batch
        run_state.out.record("non-finite", worker=worker, span=span, retried=retry)
        outcome = "another worker will redo it" if retry else "the batch is dropped"
        run_state.out.remark(f"worker {worker} gave a non-finite gradient on {where}; {outcome}")

    def _abandon(self) -> None:
        self._dispatcher.revoke()
        for span in self.ledger.abandon():
            self.tally.drop(span, span.size, ENDED)
        while self._kept:
            for staged in self._kept.popitem()[1]:
                self._unpushed += staged.contribution.samples
                self._drop(staged.lease, staged.contribution, ENDED)

    def _requeue(self, entries: Iterable[Staged], reason: str, avoid: int | None = None) -> None:
        """Have their samples computed again. A worker's local ones cannot be, and are dropped."""
        for staged in entries:
            self.ledger.give_back(staged.lease.span, avoid)
            if self.ledger.local:
                self._drop(staged.lease, staged.contribution, reason)

    def _drop(self, lease: Lease, contribution: Contribution, reason: str) -> None:
        self.tally.drop(lease.span, contribution.samples + contribution.skipped, reason)
        self.tally.drop(lease.span, contribution.filtered, FILTERED)

    def _close(self) -> None:
        self.over, self._idle = True, self.tally.idle
        self.tally.record_epochs(self._run_state.log.steps, closing=True)
        self.tally.explain_drops(self.scene.spmd, self._unpushed)
