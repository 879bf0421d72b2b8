"""Runs a function under the simulator, in this process. As a script, this is what is simulated."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from paceline.cluster.description import Cluster, Delay, Machine, NetworkLink
from paceline.report.view import View
from paceline.sim import driver
from paceline.worker.job import Job

pending = []  # the function that the script is to call


def machines(count, server=None, **traits):
    """Equal workers, which take a second for a batch unless `compute` says otherwise."""
    return cluster(*[traits] * count, server=server)


def cluster(*workers, server=None):
    described = [Machine(f"w{rank}", **{"compute": 1.0} | w) for rank, w in enumerate(workers)]
    return Cluster(tuple(described), server or NetworkLink())


ERRATIC = {"delay": Delay.exponential(1.0), "link": NetworkLink(1e5, 0.01)}
UNEVEN = cluster(ERRATIC, ERRATIC | {"speed": 3.0}, {"speed": 0.4}, ERRATIC)
CHANGING = cluster(ERRATIC | {"die": 4.5}, ERRATIC, {"die": 13.2}, {}, ERRATIC | {"join": 7.0})


@dataclass
class Simulated(View):
    folder: Path
    status: int | None = None
    result: object = None
    lines: list = field(default_factory=list)

    def output(self, text, is_error):
        self.lines.append(text)

    @property
    def log(self):
        return [*map(json.loads, (self.folder / "events.jsonl").read_text().splitlines())]

    @property
    def seconds(self):
        return self.log[-1]["time"]

    def events(self, kind):
        return [event for event in self.log if event["event"] == kind]

    def contributions(self):
        return [c for update in self.events("update") for c in update["contributions"]]

    def finished(self):
        assert self.status == 0, "\n".join(self.lines)
        return self

    def failed_with(self, phrase):
        assert self.status == 1, "\n".join(self.lines)
        assert self.lines[-1].startswith("paceline: error: ") and phrase in self.lines[-1]
        return self


def simulate(folder, function, cluster, strategy=None, seed=0, **settings):
    run = Simulated(folder / f"run-{len(list(folder.glob('run-*')))}")
    job = Job(
        program=__file__,
        arguments=[],
        workers=len(cluster.workers),
        cluster=cluster,
        strategy=strategy,
        seed=seed,
        simulated=True,
        out=str(run.folder),
        **settings,
    )
    pending.append(lambda: setattr(run, "result", function()))
    with mock.patch.object(sys, "argv", []), mock.patch.object(sys, "path", [*sys.path]):
        run.status = driver.simulate(job, run)
    return run


if __name__ == "__main__":
    from sim import simulating

    simulating.pending.pop()()
