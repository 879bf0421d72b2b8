"""What the coordinator tells people of a run: how it stands, and whom it is waiting for."""

from copy import copy

from paceline.coordinator.books import Books
from paceline.coordinator.meeting import Meeting
from paceline.coordinator.messages import name_of, names_of
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.status import Status, WorkerStatus
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training


def status_of(team: Team, books: Books | None, training: Training | None, out: Outbox) -> Status:
    benched = books.policy.benched() if books else set()
    workers = [
        WorkerStatus(r, w.samples, w.busy, w.waited, r == team.main, r in benched, w.lost)
        for r, w in team.members.items()
    ]
    for worker in workers:
        worker.process = out.processes.get(name_of(worker.rank))
    status = Status(out.now, "", workers)
    if books:
        status.strategy, status.codec = books.spec, books.founder.settings.codec or ""
        status.steps = books.log.steps
        status.parallel = books.founder.settings.parallel or ""
        status.exchange, status.times = books.founder.settings.exchange, copy(books.timesheet.times)
        status.linked = len(set(team.hosts.values())) > 1
    if books and training:
        status.epoch, status.last_epoch = training.tally.epoch, training.plan.last_epoch
        status.first_epoch = training.plan.first_epoch
        status.fraction, status.metrics = training.tally.fraction(), training.tally.metrics()
        status.k = books.policy.threshold(training.scene)
        status.staleness, status.contributions = books.staleness, books.contributions
    return status


def progress_of(books: Books | None, training: Training | None) -> tuple[int, int] | None:
    """It changes while a pass moves. The version alone stands still for a long round."""
    if books is None:
        return None
    return books.log.version, training.ledger.next_batch if training else 0


def waiting_for(books: Books, training: Training | None, meeting: Meeting | None) -> str:
    team = books.team
    if training and training.paused:
        return books.interludes.waiting_for()
    if training and not training.over:
        if blocked_by := books.route.blocked_by:
            return f"{names_of(blocked_by)} to take part in the exchange"
        busy = sorted({*training.ledger.leases, *training.holders})
        return f"{names_of(busy)} to finish a piece" if busy else "the exchange of gradients"
    if meeting is None:
        leaving = [rank for rank in team.live if rank == team.main] or list(team.live)
        return f"{names_of(leaving or sorted(books.interludes.saving.writers))} to finish"
    if meeting.main_arrival is None and team.main is not None:
        return f"the main worker, {team.main}, which is running the script's own code"
    if meeting.missing:
        return f"{names_of(meeting.missing)} to reach the next epoch"
    return "the main worker's state to be copied"
