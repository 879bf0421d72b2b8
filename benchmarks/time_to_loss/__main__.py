"""The time to the held-out loss that one machine ends with, with one worker on each far host.

Gradients are real, and their time is paced. It needs root. A contestant is one of:

  "paceline FLAGS"    with any flags of `paceline run`, such as --strategy auto
  ddp:OPTIONS         hook=none, fp16 or powersgd; rank=; bucket= in MiB
  torchft:OPTIONS     Streaming DiLoCo: period=, fragments=, delay=, alpha=, rate=, momentum=

Each first runs as many steps as one machine, and then more or fewer, until two runs end on either
side of its loss. Results of all but paceline are cached: remove the folder to take them again.

All run one loop: the same batches of 32 rows, clipping, and AdamW at one machine's best rate, with
a warm-up and a cosine that ends with the run. So a method that lags gets a longer run with a
schedule of that length.

So that two cores can compute for four hosts, the clock is slowed: pace and round trip are
multiplied by --slow, and bandwidth and results are divided by it. Clipping, the optimizer and
codecs take their real time, which is divided too. Timeouts are not scaled. *Computing* is the paced
part of the workers' time. *Late* is the part that was lost because real arithmetic overran the
pace. Above a few percent, raise --slow.
"""

import argparse
import math
import os
import shlex
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import common

os.environ |= common.ONE_THREAD  # before torch is loaded, since the rivals are forks

from benchmarks import latency, network
from benchmarks.time_to_loss import launched, rivals, tasks
from benchmarks.time_to_loss.search import Time, time_to
from benchmarks.time_to_loss.setting import Outcome, Setting
from benchmarks.time_to_loss.tasks import SIZES, Task

ALONE = "one machine"
RIVALS = ["ddp", "ddp:hook=fp16", "ddp:hook=powersgd", "torchft"]
OURS = ["paceline --strategy auto"]
MARKS = {"measured": "", "extrapolated": "about ", "at least": "over "}

Results = dict[str, list[tuple[Time, Outcome]]]


def run(name: str, task: Task, setting: Setting, cache: Path, steps: int) -> Outcome:
    task, said = task._replace(steps=steps), ""
    if name.startswith("paceline"):
        outcome, said = launched.outcome(shlex.split(name)[1:], task, setting, cache)
    else:
        outcome = rivals.outcome(rivals.parse(name), task, setting, cache)
    print(
        f"{name}, seed {task.seed}, {steps} steps: loss {outcome.loss:.4f} in "
        f"{outcome.seconds:.1f} s, {outcome.busy:.0%} computing, {outcome.late:.1%} late",
        *(f"    {line}" for line in said.splitlines()),
        sep="\n",
        flush=True,
    )
    return outcome


def race(task: Task, setting: Setting, options: argparse.Namespace) -> Results:
    results: Results = {name: [] for name in (ALONE, *options.contestants)}
    alone = partial(rivals.alone, setting=setting, cache=options.cache)
    half = task._replace(steps=task.steps // 2)
    slope = (alone(half).loss - alone(task).loss) / math.log(task.steps / half.steps)
    if not slope > 0:
        raise SystemExit("one machine ends no better than with half the steps: lower --rate")
    for seed in options.seeds:
        target = alone(seeded := task._replace(seed=seed))
        print(f"{ALONE}, seed {seed}: loss {target.loss:.4f} in {target.seconds:.1f} s", flush=True)
        results[ALONE].append((Time(target.seconds, "measured"), target))
        for name in options.contestants:
            one = partial(run, name, seeded, setting, options.cache)
            results[name].append(time_to(target, slope, one, options.runs))
    return results


def show(results: Results, setting: Setting) -> None:
    seconds = {name: [time.seconds for time, _ in own] for name, own in results.items()}
    families = [[name for name in results if name.startswith(kind)] for kind in rivals.KINDS]
    best = [min(f, key=lambda name: statistics.median(seconds[name])) for f in families if f]
    rows = []
    for name, own in results.items():
        firsts = [first for _, first in own]
        gaps = [a.loss / b.loss - 1 for a, (_, b) in zip(firsts, results[ALONE], strict=True)]
        summed = max(setting.speeds) if name == ALONE else sum(setting.speeds)
        speeds = [first.steps * setting.batch_seconds / first.seconds / summed for first in firsts]
        rows.append(
            [
                name,
                max(MARKS[time.how] for time, _ in own) + common.spread(seconds[name], ".1f"),
                *(common.ratios(seconds[other], seconds[name]) for other in (ALONE, *best)),
                common.spread([100 * gap for gap in gaps], "+.1f"),
                common.median([first.busy for first in firsts], ".0%"),
                common.median(speeds, ".0%"),
                f"{max(first.late for first in firsts):.1%}",
            ]
        )
    header = ["contestant", "s to the loss", *(f"speed / {other}" for other in (ALONE, *best))]
    header += ["% more loss at equal samples", "computing", "of the summed speed", "late"]
    common.table(f"\nPaced, with the clock slowed {setting.slow:.3g} times.", header, rows)


def above_zero(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def contestant(text: str) -> str:
    try:
        if shlex.split(text)[0] != "paceline":
            rivals.parse(text)
    except (LookupError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not as --help describes: {error}") from None
    return text


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="text, plain or .xz. For cnn, a folder with MNIST's files")
    add("--model", choices=SIZES, default="transformer")
    add("--contestants", nargs="*", type=contestant, help="(default: the tuned rivals, and auto)")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--steps", type=latency.positive, default=300, help="of one machine")
    add("--rate", type=above_zero, help="AdamW's highest (default: one machine's best)")
    add("--runs", type=latency.positive, default=2, help="the most for a contestant and a seed")
    add("--ratio", type=above_zero, default=10.0, help="a float32 gradient's time over a batch's")
    add("--rtt", type=above_zero, default=80.0, help="the round trip in ms")
    link = parser.add_mutually_exclusive_group().add_argument
    link("--mbit", type=above_zero, default=100.0, help="each host's uplink")
    link("--batch-ms", type=above_zero, help="a batch's time, which then sets the uplink")
    add("--speeds", nargs="+", type=above_zero, default=[1.0] * 4, help="one for each host")
    add("--kill-every", type=above_zero, help="seconds. Only paceline runs with it")
    add("--slow", type=above_zero, help="the clock's factor (default: as two cores need)")
    add("--cache", type=Path, default=Path(tempfile.gettempdir(), "time_to_loss_cache"))
    options = parser.parse_args(words)
    if options.contestants is None:
        options.contestants = OURS if options.kill_every else RIVALS + OURS
    if options.kill_every and not all(c.startswith("paceline") for c in options.contestants):
        parser.error("only paceline runs with --kill-every")
    if len(options.speeds) < 2 or tasks.BATCH % len(options.speeds) or options.steps < 2:
        parser.error("give 2, 4, 8, 16 or 32 speeds, and at least 2 steps")
    if not options.data.exists():
        parser.error(f"{options.data} does not exist")
    return options


def prepare(options: argparse.Namespace) -> tuple[Task, Setting]:
    options.cache = options.cache.resolve()
    options.cache.mkdir(parents=True, exist_ok=True)
    size, data = SIZES[options.model], str(options.data.resolve())
    task = Task(options.model, data, options.rate or size.rate, 0, options.steps)
    megabits = rivals.gradient_bytes(task, options.cache) * 8 / 1e6
    mbit = megabits / options.ratio / options.batch_ms * 1000 if options.batch_ms else options.mbit
    batch = megabits / mbit / options.ratio
    slow = options.slow or max(1.0, size.shortest_batch * max(options.speeds) / batch)
    setting = Setting(batch, tuple(options.speeds), options.rtt, mbit, slow, options.kill_every)
    print(
        f"{task.model}: a gradient of {megabits / 8:.3g} MB, and a batch of {1000 * batch:.3g} ms. "
        f"Hosts of speeds {options.speeds} at {options.rtt:g} ms and {mbit:.3g} Mbit/s.\n"
    )
    return task, setting


def main() -> None:
    options = parse()
    network.require_root()
    common.unwind_on_signals()
    common.describe_machine()
    task, setting = prepare(options)
    show(race(task, setting, options), setting)


if __name__ == "__main__":
    main()
