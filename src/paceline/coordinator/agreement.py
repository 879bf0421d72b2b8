"""Notices workers whose weights drift apart, or who draw the same random numbers.

Some contributions carry a few numbers about both, and the coordinator compares them.
"""

from paceline.coordinator.messages import Contribution, Share
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Weights
from paceline.coordinator.team import Team
from paceline.errors import RunFailed

_NOTICEABLE = 1e-4  # of a tensor's size. Less drift waits for the end of the pass
_THRIFT = 400  # times as long is trained as it took to fetch the weights for the last repair


class Drift:
    """In a pause, it passes the main worker's weights on. The others judge the difference."""

    def __init__(self, team: Team, out: Outbox) -> None:
        self.asked: int | None = None  # the worker whose weights are awaited
        self._team = team
        self._out = out
        self._first: tuple[int, list[float]] = (-1, [])  # the newest version, and its first sample
        self._teachers: tuple[int, int, bool, int] = (-1, 0, False, 0)  # the last that was heard
        self._suspected = False
        self._asked_at = self._not_before = 0.0

    @property
    def due(self) -> bool:
        return self._suspected and self._out.now >= self._not_before

    def opened(self) -> None:
        """A pass begins, and its barrier has made the weights equal."""
        self._suspected, self._first = False, (-1, [])

    def observe(self, version: int, sample: list[float]) -> None:
        if version != self._first[0]:
            self._first = version, sample
        elif any(abs(a - b) > _NOTICEABLE for a, b in zip(sample, self._first[1], strict=False)):
            self._suspected = True

    def observe_teachers(self, version: int, contribution: Contribution) -> None:
        """Parameters that the loss depends on, and that the script moves by itself."""
        assert contribution.teachers
        (since, changed), worker = contribution.teachers, contribution.worker
        *span, also_changed, other = self._teachers
        self._teachers = version, since, changed, worker
        if span == [version, since] and changed != also_changed:
            mover, still = (worker, other) if changed else (other, worker)
            raise RunFailed(
                f"the loss depends on parameters that no optimizer steps, such as a teacher's, and "
                f"worker {mover} has changed them while worker {still} has not. Code under "
                "run.every or run.is_main runs only on the main worker. Update them on every "
                "worker: after optimizer.step(), or in optimizer.register_step_post_hook."
            )

    def repair(self) -> bool:
        """In a pause. True when there is nothing more to wait for."""
        if self.due and self.asked not in self._team.live:
            self.asked, self._asked_at = self._team.state_source(), self._out.now
            self._out.send(self.asked, Share(["weights"]))
        return not self.due

    def take(self, sender: int, weights: Weights) -> None:
        if sender != self.asked:
            return
        for worker in sorted(self._team.live.keys() - {sender}):
            self._out.send(worker, weights)
        now = self._out.now
        self.asked, self._not_before = None, now + _THRIFT * (now - self._asked_at)
        self.opened()


class Draws:
    """The streams are seeded apart for each piece, so only the loop's body can make them equal."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, str]] = {}  # by state: its last worker and piece
        self._repeated_at: int | None = None  # the version at which two first drew alike

    def observe(self, version: int, contribution: Contribution) -> None:
        """One repetition does no harm. The second ends the run."""
        worker = contribution.worker
        if len(self._latest) > 1000:
            self._latest.clear()
        for state, piece in contribution.draws.items():
            other, its_piece = self._latest.get(state, (worker, piece))
            self._latest[state] = worker, piece
            if other == worker or its_piece == piece:  # a piece that is redone has the same seed
                continue
            if self._repeated_at is None:
                self._repeated_at = version
            elif self._repeated_at != version:
                raise RunFailed(
                    f"worker {other} and worker {worker} draw the same random numbers for "
                    f"different samples, because the loop over run.batches seeds the global "
                    f"generator of {state.partition(':')[0]}. Seed it before the loop, or add "
                    "run.rank to the seed. For a draw that all are meant to share, use a generator "
                    "of its own."
                )
