"""Short simulated runs of the leading choices, which show what each makes of the same batches."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from paceline.launcher import machine
from paceline.report import statistics
from paceline.report.comparison import aligned, final, metric_of
from paceline.report.records import read_run
from paceline.report.view import View
from paceline.sim.planner.forecast import Forecast, Setting, best_exact
from paceline.sim.planner.profile import Choice
from paceline.sim.trials import run_trials
from paceline.strategies import as_strategy
from paceline.worker.job import Job

_OTHERS = 4
_SEEDS = (1, 2)
_SECONDS = 8.0  # of computing in each run, if that allows the fewest batches
_FEWEST, _MOST = 48, 2000


def entrants(ranked: Sequence[Forecast]) -> list[Forecast]:
    """The best exact choice, and the fastest advisable ones, with at most two of a strategy."""
    chosen: list[Forecast] = []
    for each in ranked:
        alike = [other for other in chosen if other.choice.strategy == each.choice.strategy]
        as_sync = each.choice == Choice("auto") and not each.plan
        wanted = each.choice.advisable and not (each.choice.exact or as_sync)
        if wanted and len(chosen) < _OTHERS and len(alike) < 2:
            chosen.append(each)
    return [*filter(None, [best_exact(ranked)]), *chosen]


def try_out(ranked: Sequence[Forecast], setting: Setting, job: Job, view: View) -> int:
    """Prints a table. Returns how many runs have failed."""
    chosen, profile = entrants(ranked), setting.profile
    periods = [as_strategy(each.choice.strategy)._options().get("steps", 1) for each in chosen]
    round_ = max(periods) * len(setting.cluster.workers)
    steps = round_ * math.ceil(min(max(_SECONDS / profile.alone, _FEWEST), _MOST) / round_)
    view.note(f"simulating {len(chosen)} choices with {len(_SEEDS)} seeds, to step {steps:,}")
    base = replace(job, cluster=setting.cluster, workers=len(setting.cluster.workers))
    base = replace(base, batch_seconds=profile.compute(1.0), most_steps=steps, evaluate_every=1e9)
    with tempfile.TemporaryDirectory(prefix="paceline-trials-") as folder:
        jobs = {
            each.choice: [
                replace(like, seed=seed, out=str(Path(folder, str(each.choice), f"seed-{seed}")))
                for seed in _SEEDS
            ]
            for each in chosen
            for choice in [each.choice]
            for like in [replace(base, strategy=choice.strategy, compress=choice.codec or "none")]
        }
        processes = 1 if machine.gpus() else machine.cores()
        failed = run_trials(Path(folder), [j for js in jobs.values() for j in js], view, processes)
        runs = {
            choice: [read_run(each.out or "") for each in group if each not in failed]
            for choice, group in jobs.items()
        }
    metric = metric_of([run for group in runs.values() for run in group], None)
    first = {run.seed: final(run, metric) for run in runs[chosen[0].choice]}
    rows = [["choice", "batches", "predicted s", metric, "gap"]]
    for each in chosen:
        if not (group := runs[each.choice]):
            rows.append([str(each.choice), "-", "-", "failed", ""])
            continue
        batches = sum(run.updates.steps[-1:].sum() for run in group) / len(group)
        values = {run.seed: final(run, metric) for run in group}
        gaps = [value - first[seed] for seed, value in values.items() if seed in first]
        rows.append(
            [
                str(each.choice),
                f"{batches:,.0f}",
                f"{batches * each.step:,.3g}",
                f"{sum(values.values()) / len(values):.4g}",
                "" if each is chosen[0] else " and ".join(f"{gap:+.3g}" for gap in gaps),
            ]
        )
    better = "lower" if statistics.lower_is_better(metric) else "higher"
    notes = [
        f"Simulated, and {better} is better. gap is the lead over {chosen[0].choice} on each seed.",
        "These are the first batches only, all at the script's learning rate. For whole runs, use",
        "paceline compare.",
    ]
    view.output("\n".join(["", *aligned(rows), "", *notes]), is_error=False)
    return len(failed)
