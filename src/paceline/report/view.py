"""A run as plain lines, for a file or a pipe. The script's output passes through untouched."""

import os
import sys
from collections import defaultdict
from typing import Self, TextIO

from paceline.coordinator.messages import name_of
from paceline.coordinator.outbox import locate
from paceline.coordinator.status import Status
from paceline.report.progress import Progress, duration, metrics
from paceline.report.spending import spending

_PERIOD = 10.0  # seconds between lines
_MOST_LISTED = 8


class View:
    def __init__(self) -> None:
        self._progress = Progress()
        self._due = 0.0
        self._benched: set[int] = set()
        self.finished = False
        self.failure: str | None = None
        self.cores: int | None = None  # that the workers share, if nothing else sets their pace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def output(self, text: str, is_error: bool) -> None:
        stream = sys.stderr if is_error else sys.stdout
        try:
            print(text, file=stream, flush=True)
        except UnicodeEncodeError:
            self.output(text.encode("ascii", "backslashreplace").decode(), is_error)
        except OSError:  # nobody reads it any more, which is no reason to lose the run
            mute(stream)

    def note(self, text: str) -> None:
        self.output(f"paceline: {text}", is_error=True)

    def update(self, status: Status) -> None:
        progress = self._progress
        if status.strategy and not (progress.latest and progress.latest.strategy):
            self.note(opening(len(status.workers), status.strategy, status.codec))
            self._list_processes(status)
        progress.add(status)
        self._due = min(self._due, progress.seconds + _PERIOD)
        self._show(status)

    def finish(self, failure: str | None, folder: str | None) -> None:
        self.finished, self.failure = True, failure
        progress, status = self._progress, self._progress.latest
        if status and (status.steps or failure is None):
            samples = sum(worker.samples for worker in status.workers)
            facts = [counted(status.steps, "step"), counted(samples, "sample")]
            if tokens := sum(worker.tokens for worker in status.workers):
                facts.append(counted(tokens, "token"))
            facts += metrics(status)
            verb = "stopped after" if failure else "finished in"
            self.note(f"{verb} {duration(progress.seconds)}: {', '.join(facts)}")
            for line in spending(status, self.cores):
                self.note(line)
        if folder:
            self.note(f"the run is in {folder}")
        if failure:
            self.note(f"error: {failure}")

    def _list_processes(self, status: Status) -> None:
        """A line for each machine."""
        machines = defaultdict(list)
        for name, (machine, pid) in _processes(status).items():
            machines[machine].append(f"{name} is pid {pid}")
        for machine, processes in machines.items():
            self.note(f"on {machine}, {', '.join(processes)}")

    def _show(self, status: Status) -> None:
        progress = self._progress
        benched = {worker.rank for worker in status.workers if worker.benched and not worker.lost}
        for rank in sorted(benched - self._benched):
            text = f"worker {rank} is too slow to help, and is given nothing for now"
            self.note(locate(text, _processes(status)))
        self._benched = benched
        if status.steps and progress.seconds >= self._due + 1:
            self._due = progress.seconds + _PERIOD - 1
            facts = progress.facts()
            if progress.fraction is not None:
                facts.insert(0, f"{progress.fraction:.0%}")
            if progress.eta is not None:
                facts.append(f"ETA {duration(progress.eta)}")
            if 1 < len(rows := progress.workers()) <= _MOST_LISTED:
                names = [row.process[0] if row.process else "?" for row in rows]
                facts += ["on " + "/".join(names)] * (len(set(names)) > 1)
                facts.append("shares " + "/".join(f"{row.share or 0:.0%}" for row in rows))
                facts.append("waiting " + "/".join(f"{row.waiting or 0:.0%}" for row in rows))
            self.note(", ".join(facts))


def _processes(status: Status) -> dict[str, tuple[str, int]]:
    return {name_of(worker.rank): worker.process for worker in status.workers if worker.process}


def opening(workers: int, strategy: str, codec: str | None) -> str:
    return f"{counted(workers, 'worker')}, strategy {strategy}{f', codec {codec}' if codec else ''}"


def mute(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
