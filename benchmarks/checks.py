"""What the checks on a script cost: their share of a step, and their time before the first.

Two runs differ by far more than that share. So it is measured within one run, by a timer around
each function that does nothing but check. The timers' own time counts against the checks.

The share leaves out the watchdog's thread and the coordinator's comparisons.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks import common

CASES = {
    "wide MLP": ("wide_mlp", 0.0),
    "small CNN": ("small_cnn", 0.0),
    "tiny MLP": ("tiny_mlp", 0.0),
    "wide MLP, 2 ms to load a sample": ("wide_mlp", 0.002),
}
EPOCHS = 4


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._inside = False

    def add(self, owner: object, *names: str) -> None:
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return function(*args, **kwargs)
            self._inside, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._inside = False
                self.seconds += time.perf_counter() - start

        return timed


def _time_the_checks() -> Stopwatch:
    from paceline.state import randomness
    from paceline.worker import parts, reports
    from paceline.worker.checks import data_check, drift, guards, watchdog
    from paceline.worker.resume import recovery

    watch = Stopwatch()
    watch.add(data_check.DataCheck, "agree", "verify")
    watch.add(recovery.Recovery, "report", "opened", "save_new_scores")
    watch.add(drift.DriftCheck, "encode", "adopt")
    watch.add(guards.Guards, "check_weights", "note_weights", "check_settings", "note_settings")
    watch.add(parts.SharedParts, "settle", "digests", "edited")
    watch.add(reports.Reports, "add_draws")
    watch.add(watchdog.Watchdog, "enter")
    watch.add(randomness, "origins", "derive", "seed_cpu")
    return watch


def work(name: str, loading: float) -> None:
    from torch.nn.functional import cross_entropy

    import paceline
    from benchmarks import workloads

    class SlowRows(workloads.Rows):
        def __getitems__(self, indices: list[int]) -> Any:
            time.sleep(loading * len(indices))
            return super().__getitems__(indices)

    watch, workload = _time_the_checks(), workloads.build(name)
    if loading:
        workload.rows = SlowRows(workload.rows.x, workload.rows.y)
    loader, first = workload.loader(len(workload.rows) // workload.batch), None
    with paceline.join(workload.model, workload.optimizer) as run:
        for _ in run.epochs(EPOCHS):
            for x, y in run.batches(loader):
                first = first or (watch.seconds, time.perf_counter())
                run.step(run.backward(x, y, loss_fn=cross_entropy))
        seconds, checking = time.perf_counter() - first[1], watch.seconds - first[0]
        if run.is_main:
            common.report([first[0], seconds / run.steps, checking / seconds])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    common.unwind_on_signals()
    common.describe_machine()

    def measure(case: tuple[str, float]) -> Any:
        return common.result_of(common.launch(["-n", 2], __spec__.name, "work", *case))

    contestants = {title: functools.partial(measure, case) for title, case in CASES.items()}
    rows = []
    for title, results in common.in_turn(contestants, rounds).items():
        before, step, share = zip(*results, strict=True)
        milliseconds = common.median(1000 * seconds for seconds in step)
        rows.append([title, milliseconds, common.spread(share, ".2%"), common.spread(before)])
    header = ["Model", "Step, ms", "The checks' share", "Checks before the first step, s"]
    common.table("Two workers, live", header, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2], float(sys.argv[3]))
    else:
        main()
