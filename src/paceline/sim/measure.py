"""The time that the script takes for a loader batch, for machines that state none.

It is taken in a process of its own, which ends after a few batches. It is remembered, because a
time that changed from run to run would change what a seed gives.
"""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from paceline.cache import cache_folder
from paceline.cluster.description import Cluster
from paceline.comm.virtual.world import World
from paceline.coordinator.messages import Contribution, Hold, Message
from paceline.errors import UsageError
from paceline.launcher.script import run_script, script_traceback
from paceline.report.view import View
from paceline.worker import placement
from paceline.worker.job import Job

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

_MOST_BATCHES = 30
_LEAST_BATCHES = 3
_ENOUGH_SECONDS = 3.0


def with_batch_seconds(job: Job, view: View, again: bool = False) -> Job:
    """The job, with the measured time if its cluster needs one."""
    if not (job.cluster and job.cluster.measured):
        return job
    path, seconds = _memory_of(job), 0.0
    if not again:
        with suppress(OSError, ValueError):
            seconds = float(path.read_text())
    if not 0 < seconds < float("inf"):
        view.note(
            "starting the script once beforehand, to time its batches. If it cannot be started "
            "twice, state compute in a cluster file"
        )
        seconds = _measure(job)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{seconds}\n")
        except OSError as error:
            view.note(f"the measured time cannot be kept in {path.parent}: {error.strerror}")
    view.note(f"a batch takes {seconds * 1000:g} ms, as measured here (--measure does so again)")
    return msgspec.structs.replace(job, batch_seconds=seconds)


def _memory_of(job: Job) -> Path:
    settings = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    where = [os.uname().nodename, sys.executable, os.getcwd(), *settings]
    key = json.dumps([job.program, job.digest, job.arguments, where])
    return cache_folder("timings") / hashlib.sha256(key.encode()).hexdigest()[:32]


def _measure(job: Job) -> float:
    return float(run_apart(job, __name__))


def run_apart(job: Job, module: str, *arguments: str, environment: Mapping[str, str] = {}) -> bytes:
    """What a module that calls `be_apart` writes to the descriptor in its first argument."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as output:
        subprocess.run(
            [sys.executable, "-P", "-m", module, str(result.fileno()), *arguments],
            env={**os.environ, **environment},
            input=msgspec.json.encode(job),
            stdout=output,
            stderr=output,
            pass_fds=[result.fileno()],
        )
        result.seek(0)
        if text := result.read():
            return text
        output.seek(0)
        said = "\n".join(output.read().decode(errors="replace").splitlines()[-40:])
    raise UsageError(
        "the script ended before a loop over run.batches had a batch to time."
        + (f" Its last output:\n{said}" if said else "")
    )


def be_apart(world: World, on_join: Callable[["Worker", list[str]], None] | None = None) -> None:
    """Run the script on whole batches, with no codec, and save nothing."""
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    plain = replace(job, strategy="async", compress="none", out=None)
    placement.current = placement.Simulation(world, plain, on_join=on_join)
    try:
        run_script(job)
    except Exception as error:
        sys.exit(script_traceback(error))


class _Stopwatch(World):
    measures = True

    def __init__(self, result: int) -> None:
        super().__init__(Cluster.equal(1))
        self._result = result
        self._times: list[float] = []

    def pace(self, contribution: Contribution) -> None:
        batches = contribution.batches
        times, sizes = self._times, self.plan.sizes if self.plan else None
        if batches:
            times.append(contribution.busy / batches)
        enough = len(times) >= _LEAST_BATCHES and sum(times) >= _ENOUGH_SECONDS
        if enough or len(times) == min(_MOST_BATCHES, len(sizes or ()) or _MOST_BATCHES):
            self.stop()

    def send(self, message: Message) -> None:
        if isinstance(message, Hold):  # the script is on its way out of the loop
            self.stop()
        super().send(message)

    def happened(self) -> None:
        if any(event["event"] == "epoch" for event in self.coordinator.out.take_events()):
            self.stop()

    def stop(self) -> None:
        """End the process here, before the script can save or report anything."""
        if self._times:
            warm = self._times[len(self._times) // 3 :]
            os.write(self._result, f"{statistics.median(warm):.3g}".encode())
            os._exit(0)


if __name__ == "__main__":
    be_apart(_Stopwatch(int(sys.argv[1])))
