"""What it costs to read and check losses, as in docs/losses.md, in a run of 1,000 steps.

Two runs differ by far more than that, so it is measured within one. A step that is recorded counts
with all that it takes beyond the median step, even torch's own warm-up in the first. In the other
steps, timers add up the functions that read and weigh the loss.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time

from benchmarks import common
from benchmarks.checks import Stopwatch

MODELS = ["wide_mlp", "small_cnn", "small_transformer", "tiny_mlp"]
FORMS = ["own loop", "run.step"]


def work(name: str, form: str, steps: int) -> None:
    from torch.nn.functional import cross_entropy

    import paceline
    from benchmarks import workloads
    from paceline.worker import passes, piecewise
    from paceline.worker.cutting import meetings, turns

    watch, workload = Stopwatch(), workloads.build(name)
    watch.add(passes.Pass, "_new_turn", "_end_turn")
    watch.add(piecewise.PiecewisePass, "_weigh_piece", "_stop_weighing", "_on_weight")
    watch.add(turns.Turn, "read", "note_form", "as_a_piece", "done", "require_one_weight")
    watch.add(turns.Turn, "note_value", "as_mean")
    watch.add(meetings.SharedTurn, "weigh", "initial", "shared")
    model, optimizer, stamps = workload.model, workload.optimizer, []
    run = paceline.join(model, optimizer)

    def stamp() -> None:
        stamps.append((time.perf_counter(), watch.seconds, bool(run._worker.cutting.check.tape)))

    if form == "run.step":
        for x, y in run.batches(workload.loader(steps)):
            stamp()
            run.step(run.backward(x, y, loss_fn=cross_entropy))
    else:
        for x, y in run.batches(workload.loader(steps)):
            stamp()
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    timed_steps = [(b[0] - a[0], b[1] - a[1], a[2]) for a, b in itertools.pairwise(stamps)]
    median, total = statistics.median(each[0] for each in timed_steps), stamps[-1][0] - stamps[0][0]
    checks = [seconds - median for seconds, _, recorded in timed_steps if recorded]
    reading = sum(timed for _, timed, recorded in timed_steps if not recorded)
    if run.is_main:
        common.report([median, len(checks), sum(checks) / total, reading / total])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cutting", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    common.unwind_on_signals()
    common.describe_machine()

    def measure(*case: str) -> object:
        command = common.launch(["-n", 2], __spec__.name, "work", *case, options.steps)
        return common.result_of(command)

    cases = [(model, form) for model in options.models for form in FORMS]
    contestants = {", ".join(case): functools.partial(measure, *case) for case in cases}
    rows = []
    for title, results in common.in_turn(contestants, options.rounds).items():
        step, count, checks, reading = zip(*results, strict=True)
        both = [one + other for one, other in zip(checks, reading, strict=True)]
        shares = [common.median(each, ".2%") for each in (checks, reading, both)]
        rows.append([title, common.median(1000 * each for each in step), max(count), *shares])
    header = ["Model", "Step, ms", "Steps recorded", "Checks", "Reading", "Together"]
    common.table(f"Two workers, live, {options.steps} steps", header, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main()
