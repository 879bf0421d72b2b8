"""Watches a simulated run: evaluates it, keeps its log, and says how it is going.

All that it does follows the virtual clock, so that a seed gives the same output every time.
"""

import math

from paceline.comm.virtual.world import World
from paceline.coordinator.outbox import Event
from paceline.coordinator.status import Status
from paceline.launcher.folder import RunFolder
from paceline.report.progress import Progress, metrics
from paceline.report.spending import spending
from paceline.report.view import View, counted, opening
from paceline.worker.job import Job

_POINTS = 20  # evaluations in a run, unless the job says how often
_LINES = 10  # of progress
_EVENTS_A_WRITE = 512


class ObservedWorld(World):
    def __init__(self, job: Job, view: View, folder: RunFolder | None) -> None:
        assert job.cluster
        super().__init__(job.cluster, job.seed, job.batch_seconds or 0.0, job.servers, job.duration)
        self.coordinator.out.detailed = folder is not None
        self._job = job
        self._view = view
        self._folder = folder
        self._progress = Progress()
        self._unwritten: list[Event] = []
        self._gap = job.evaluate_every or (job.duration or math.inf) / _POINTS
        self._next_time = self._gap
        self._next_steps = math.inf  # for want of a gap in time
        self._steps_gap = 1
        self._lines = 0

    def passing(self, time: float) -> None:
        if self.coordinator.steps >= (self._job.most_steps or math.inf):
            self.stop_soon()
        if time >= self._next_time:
            self.now = self._next_time
            self._next_time = (math.floor(time / self._gap + 1e-9) + 1) * self._gap
            self._look()
        elif self.coordinator.steps >= self._next_steps:
            self._next_steps = self.coordinator.steps + self._steps_gap
            self._look()

    def happened(self) -> None:
        events = self.coordinator.out.take_events()
        for event in events:
            match event["event"]:
                case "remark":
                    self._view.note(event["text"])
                case "start":
                    line = opening(event["workers"], event["strategy"], event["codec"])
                    self._view.note(f"simulating {line}")
                case "pass":
                    self._plan_looks()
        if self._folder:
            self._unwritten += events
            ended = any(
                event["event"] == "epoch" for event in events
            )  # the model may be saved next
            if ended or len(self._unwritten) >= _EVENTS_A_WRITE:
                self._write()

    def finish(self, failure: str | None) -> None:
        self.coordinator.end(failure)
        self.happened()
        self._write()
        status = self.coordinator.status()
        if status.steps:
            self._view.note(f"simulated {status.time:.4g} s: {', '.join(_totals(status))}")
            status.linked = self.cluster.linked and not self.topology.one_host
            status.wire = self.topology.wire(self.team.live)
            for line in spending(status):
                self._view.note(line)
        if status.steps and self._folder:
            self._view.note(f"the run is in {self._folder.path}")
        if failure:
            self._view.note(f"error: {failure}")

    def _plan_looks(self) -> None:
        plan = self.plan
        assert plan
        if self._progress.latest is None:
            self._progress.add(self.coordinator.status())
        if self._gap == math.inf and plan.sizes:
            epochs = max(len(plan.epoch_ends), (plan.last_epoch or 0) + 1)
            self._steps_gap = math.ceil(len(plan.sizes) / len(plan.epoch_ends) * epochs / _POINTS)
            self._next_steps = min(self._next_steps, self.coordinator.steps + self._steps_gap)

    def _look(self) -> None:
        self.evaluate()
        progress, duration = self._progress, self._job.duration
        self.coordinator.out.now = self.now
        progress.add(self.coordinator.status())
        done = self.now / duration if duration else progress.fraction or 0.0
        if self._lines < int(done * _LINES + 1e-9) < _LINES:
            self._lines = int(done * _LINES + 1e-9)
            self._view.note(f"at {self.now:.4g} s, simulated: {', '.join(progress.facts())}")

    def _write(self) -> None:
        events, self._unwritten = self._unwritten, []
        if self._folder:
            if news := self._folder.tend():
                self._view.note(news[0])
            try:
                self._folder.record(events)
            except OSError as error:
                self._view.note(f"the event log in {self._folder.path} ends here: {error.strerror}")


def _totals(status: Status) -> list[str]:
    samples = sum(worker.samples for worker in status.workers)
    facts = [counted(status.steps, "step"), counted(samples, "sample")]
    if status.time:
        facts.append(f"{samples / status.time:,.0f} samples/s")
    return facts + metrics(status)
