"""What the coordinator tells people of a run: how it stands, whom it waits for, how it ended."""

from copy import copy

from paceline.coordinator.barrier import Barrier
from paceline.coordinator.messages import Ending, name_of, names_of
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.run_state import RunState
from paceline.coordinator.status import Status, WorkerStatus
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training


def status_of(
    team: Team, run_state: RunState | None, training: Training | None, out: Outbox
) -> Status:
    benched = run_state.policy.benched() if run_state else set()
    workers = [
        WorkerStatus(r, w.samples, w.busy, w.waited, r == team.main, r in benched, w.lost)
        for r, w in team.members.items()
    ]
    for worker in workers:
        worker.process = out.processes.get(name_of(worker.rank))
        worker.tokens = run_state.log.tokens.get(worker.rank, 0) if run_state else 0
    status = Status(out.now, "", workers)
    if run_state:
        status.strategy, status.codec = run_state.spec, run_state.founder.settings.codec or ""
        status.steps, status.lr = run_state.log.steps, run_state.log.lr
        status.parallel = run_state.founder.settings.parallel or ""
        status.exchange, status.times = (
            run_state.founder.settings.exchange,
            copy(run_state.timesheet.times),
        )
        status.linked = len(set(team.hosts.values())) > 1
        status.wire, status.size = (
            run_state.link_log.wire(team.live),
            run_state.founder.settings.size,
        )
        status.only_sync = run_state.founder.settings.only_sync or bool(
            training and training.ledger.local
        )
    if run_state and training:
        status.epoch, status.last_epoch = training.tally.epoch, training.plan.last_epoch
        status.first_epoch = training.plan.first_epoch
        status.fraction, status.metrics = training.tally.fraction(), training.tally.metrics()
        status.k = run_state.policy.threshold(training.scene)
        status.staleness, status.contributions = run_state.staleness, run_state.contributions
    return status


def record_end(
    run_state: RunState | None,
    training: Training | None,
    out: Outbox,
    failure: str | None,
    ending: Ending | None,
) -> None:
    steps = run_state.log.steps if run_state else 0
    if failure is None and not steps and training and training.tally.idle:
        out.remark("no batch has made an update: none had a call of backward()")
    if run_state and steps and (summary := run_state.summary()):
        out.remark(summary)
    loops = {"loops": ending} if failure is None else {}
    out.record("end", finished=failure is None, reason=failure, steps=steps, **loops)


def progress_of(run_state: RunState | None, training: Training | None) -> tuple[int, int] | None:
    """It changes while a pass moves. The version alone stands still for a long round."""
    if run_state is None:
        return None
    return run_state.log.version, training.ledger.next_batch if training else 0


def waiting_for(run_state: RunState, training: Training | None, barrier: Barrier | None) -> str:
    team = run_state.team
    if training and training.paused:
        return run_state.pause_control.waiting_for()
    if training and not training.over:
        if blocked_by := run_state.route.blocked_by:
            return f"{names_of(blocked_by)} to take part in the exchange"
        busy = sorted({*training.ledger.leases, *training.holders})
        if training.window:
            busy = busy or training.window.awaited or list(team.live)
        return f"{names_of(busy)} to finish a piece" if busy else "the exchange of gradients"
    if barrier is None:
        leaving = [rank for rank in team.live if rank == team.main] or list(team.live)
        return f"{names_of(leaving or sorted(run_state.pause_control.saving.writers))} to finish"
    if barrier.main_arrival is None and team.main is not None:
        return f"the main worker, {team.main}, which is running the script's own code"
    if barrier.missing:
        return f"{names_of(barrier.missing)} to reach the next epoch"
    return "the main worker's state to be copied"
