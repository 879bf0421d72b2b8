"""Final accuracy and bytes under each codec and each strategy that talks less. Simulated.

Two workers share batches of 128 and train with momentum SGD, at one rate for all, which warms up
and then falls to zero. Strategies that hand out whole batches therefore have 256 samples in flight.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import common
from benchmarks.policies import study
from paceline.launcher.job import Job
from paceline.report.records import read_run
from paceline.report.view import View
from paceline.sim.cluster.description import Cluster, Machine
from paceline.sim.trials import run_trials

SETTINGS = {"mnist": (3, 0.1), "cifar10": (6, 0.03)}  # epochs and rate
CODECS = ["fp16", "bf16", "fixed", "1bit", "threshold", "top-k:ratio=0.001", "strom", "dgc"]
CODECS += ["powersgd", "factors"]
STRATEGIES = ["local-sgd", "diloco:steps=25", "easgd", "gossip:steps=10"]
ROWS = {
    "mnist": [
        *[("sync", codec) for codec in ["none", *CODECS]],
        *[("sync:via=server", codec) for codec in ("1bit", "dgc")],
        *[(strategy, "none") for strategy in STRATEGIES],
    ],
    "cifar10": [("sync", codec) for codec in ("none", "1bit", "dgc", "powersgd")],
}


def train(task: str, device: str) -> None:
    import torch
    from torch.nn.functional import cross_entropy

    import paceline
    from benchmarks import workloads
    from benchmarks.policies import data
    from paceline.recipes import cifar10, training

    (x, y), (test_x, test_y) = ([t.to(device) for t in samples[:]] for samples in data.load(task))
    model = cifar10.build_model()
    if task == "mnist":
        model = torch.nn.Sequential(torch.nn.Flatten(), workloads.wide_mlp().model)
    epochs, rate = SETTINGS[task]
    optimizer = torch.optim.SGD(model.to(device).parameters(), rate, momentum=0.9)
    loader = torch.utils.data.DataLoader(workloads.Rows(x, y), 128, shuffle=True, collate_fn=tuple)
    with paceline.join(
        model,
        optimizer,
        batch_scheduler=training.warmup_then_decay(optimizer, epochs * len(loader)),
        evaluate=lambda m: {"accuracy": (m(test_x).argmax(1) == test_y).float().mean()},
    ) as run:
        for inputs, labels in run.batches(loader, epochs=epochs):
            run.step(run.backward(inputs, labels, loss_fn=cross_entropy))


def job(task: str, strategy: str, codec: str, seed: int, options: argparse.Namespace) -> Job:
    name = f"{strategy}+{codec}".replace(":", ",")
    return Job(
        program="benchmarks.codec_accuracy",
        is_module=True,
        arguments=["work", task, options.device],
        workers=2,
        strategy=strategy,
        compress=codec,
        seed=seed,
        out=str(options.out.absolute() / task / name / f"seed-{seed}"),
        cluster=Cluster((Machine("a", 0.1), Machine("b", 0.1))),
        simulated=True,
        evaluate_every=1e6,
    )


def table(task: str, jobs: list[list[Job]], failed: list[Job]) -> None:
    rows, dense = [], None
    for group in jobs:
        name = [group[0].strategy, group[0].compress]
        if any(each in failed for each in group):
            rows.append([*name, "", "", "failed", ""])
            continue
        runs = [read_run(Path(each.out)) for each in group]
        finals = [100 * run.evaluations["accuracy"].values[-1] for run in runs]
        work = runs[0].committed
        half = len(work.sent) // 2
        sizes = [f"{column[half:].mean():,.0f}" for column in (work.sent, work.received)]
        dense = dense or finals
        gap = study.interval(a - b for a, b in zip(finals, dense, strict=True))
        rows.append([*name, *sizes, f"{sum(finals) / len(finals):.2f}", gap])
    header = ["strategy", "codec", "bytes sent", "received", "accuracy", "against dense"]
    common.table(f"{task}. Simulated; bytes for each lease of the second half.", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    study.add_flags(parser, "runs/codec-accuracy")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--codecs", nargs="+", help="only these under sync, beside none")
    parser.set_defaults(tasks=list(ROWS))
    options = parser.parse_args()
    study.ChunkRequest(options)  # loads the data, once for all trials
    for task in options.tasks:
        seeds = range(1, 1 + options.seeds)
        rows = [("sync", c) for c in ["none", *options.codecs]] if options.codecs else ROWS[task]
        jobs = [[job(task, *row, seed, options) for seed in seeds] for row in rows]
        every = [each for group in jobs for each in group]
        table(task, jobs, run_trials(options.out.absolute(), every, View(), options.jobs))


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else main()
