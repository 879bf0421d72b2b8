"""`paceline compare`, as a real command."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from live import warm

from paceline.report.records import find_runs, read_run

SCRIPT = """
import os, signal, sys
import torch, paceline
from torch.utils.data import DataLoader, TensorDataset

x = torch.linspace(-1, 1, 64)[:, None]
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=1e-4)
loader = DataLoader(TensorDataset(x, 3 * x), 8, shuffle=True)
with open("starts", "a") as starts:
    print(os.getpid(), file=starts)
error = lambda model: {"error": (model(x) - 3 * x).square().mean()}
with paceline.join(model, optimizer, evaluate=error) as run:
    for inputs, targets in run.batches(loader, epochs=3):
        if os.path.exists("halt") and len(open("starts").readlines()) == 3:
            print("halted", file=open("halt", "w"), flush=True)
            signal.pause()
        torch.rand(run.rank)  # as dropout would
        print("saw", inputs[0].item())
        run.step(run.backward(inputs, targets, loss_fn=torch.nn.functional.mse_loss))
"""
CLUSTER = """
[[workers]]
count = 4
compute = "100ms"
delay = { distribution = "exponential", mean = "50ms" }
"""
USUAL = "--cluster lab.toml --strategy sync:split=false --strategy async --seeds 2 --out out"


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("x = ", f"os.chdir({str(tmp_path)!r})\nx = "))
    (tmp_path / "lab.toml").write_text(CLUSTER)

    def arguments(flags):
        words = [*flags.split(), "train.py"]
        local = ("lab.toml", "out", "train.py")
        return ["compare", *[str(tmp_path / word) if word in local else word for word in words]]

    def command(flags=USUAL):
        for name in ("stdout", "stderr"):
            (tmp_path / name).unlink(missing_ok=True)
        status = warm.run(arguments(flags), tmp_path, {}, cold=False)
        return status, *((tmp_path / name).read_text() for name in ("stdout", "stderr"))

    command.arguments = arguments
    command.starts = lambda: [*map(int, (tmp_path / "starts").read_text().split())]
    return command


def test_seeds_are_paired_and_the_table_is_their_mean(compare, tmp_path):
    status, table, said = compare()
    assert status == 0, said
    runs = {(run.strategy, run.seed): run for run in map(read_run, find_runs([tmp_path / "out"]))}
    assert len(runs) == 4 and (tmp_path / "out" / "report.html").exists()

    def start(run):
        lines = (run.path / "logs" / "worker-0.log").read_text().splitlines()
        seen = [line for line in lines if "saw" in line]
        rounds = [sorted(seen[first : first + 4]) for first in range(0, 24, 4)]
        return run.evaluations["error"].values[0], rounds

    assert start(runs["async", 1]) == start(runs["sync:split=false", 1])
    assert start(runs["async", 2]) == start(runs["sync:split=false", 2])
    assert all(
        a != b for a, b in zip(start(runs["async", 1]), start(runs["async", 2]), strict=True)
    )

    horizon = max(run.duration for run in runs.values())

    def mean(run):
        times, _, values = run.evaluations["error"]
        ends = [*times[1:], horizon]
        return sum(v * (b - a) for v, a, b in zip(values, times, ends, strict=True)) / horizon

    lead = sum(mean(runs["async", s]) - mean(runs["sync:split=false", s]) for s in (1, 2)) / 2
    (row,) = [line.split() for line in table.splitlines() if line.startswith("async")]
    assert lead < 0 and float(row[-3]) == pytest.approx(lead, rel=0.01)


def test_an_interrupted_comparison_continues_to_the_same_table(compare, tmp_path):
    os.mkfifo(tmp_path / "halt")
    command = [sys.executable, "-m", "paceline", *compare.arguments(f"{USUAL} --jobs 1")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        assert (tmp_path / "halt").open().readline() == "halted\n"
        status, _, said = compare()
        assert status == 2 and "another comparison is running" in said
        first.send_signal(signal.SIGTERM)
        assert "the same command continues" in first.communicate()[1]
    assert first.returncode == 128 + signal.SIGTERM and not psutil.pid_exists(compare.starts()[-1])
    assert len(find_runs([tmp_path / "out"])) == 2

    (tmp_path / "halt").unlink()
    status, continued, said = compare()
    assert status == 0 and "2 of 4 runs were finished before" in said
    assert len(compare.starts()) == 5
    (tmp_path / "out").rename(tmp_path / "earlier")
    assert compare()[1] == continued


def test_the_metric_can_be_chosen_and_corrected_without_running_again(compare, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace(".mean()}", '.mean(), "accuracy": 0.625}'))
    flags = "--cluster lab.toml --strategy async --seeds 1 --out out"
    status, table, said = compare(f"{flags} --metric acuracy")
    assert (status, table) == (2, "") and "Did you mean 'accuracy'?" in said

    status, table, said = compare(f"{flags} --metric accuracy")
    assert status == 0 and "of accuracy, and higher is better" in table, said
    assert table.splitlines()[1].split()[-2:] == ["0.625", "0.625"]
    assert "of error, and lower is better" in compare(flags)[1]
    assert len(compare.starts()) == 1


def test_another_comparison_is_not_mixed_in(compare, tmp_path):
    assert compare()[0] == 0
    before = (tmp_path / "out" / "async" / "seed-1" / "settings.json").read_text()
    status, _, said = compare(f"{USUAL} --for 1s")
    assert status == 2 and "other settings (duration)" in said
    with (tmp_path / "train.py").open("a") as script:
        script.write("# edited\n")
    status, _, said = compare()
    assert status == 2 and "another version of the script" in said
    assert (tmp_path / "out" / "async" / "seed-1" / "settings.json").read_text() == before
    assert json.loads(before)["simulated"] and len(compare.starts()) == 4


def test_a_strategy_that_fails_leaves_the_others_their_table(compare):
    status, table, said = compare(f"{USUAL} --strategy lbfgs")
    assert status == 1 and "2 of 6 runs failed" in said
    assert said.count("paceline: error: the script raised the strategy lbfgs") <= 1
    assert "weight_decay" in said
    counts = {line.split()[0]: line.split()[1] for line in table.splitlines()[1:4]}
    assert counts == {"sync:split=false": "2", "async": "2", "lbfgs": "0"}


def test_a_folder_of_other_things_is_left_alone(compare, tmp_path):
    notes = tmp_path / "out" / "async" / "seed-1" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    status, _, said = compare()
    assert status == 2 and "is in the way" in said and notes.read_text() == "mine"


def test_a_failure_after_training_is_tried_again_and_the_script_exits_properly(compare, tmp_path):
    with (tmp_path / "train.py").open("a") as script:
        script.write(
            "import atexit\n"
            "sys.kept = open('unclosed', 'a')\n"
            "atexit.register(print, 'bye', file=sys.kept)\n"
            "sys.exit(3)\n"
        )
    for attempt in (1, 2):
        status, _, said = compare("--cluster lab.toml --strategy async --seeds 1 --out out")
        assert status == 1 and "exited with 3" in said
        assert (tmp_path / "unclosed").read_text() == "bye\n" * attempt


def test_codecs_are_held_against_none(compare, tmp_path):
    status, table, said = compare("--cluster lab.toml --compress none --compress bf16 --out out")
    assert status == 0, said
    assert [line.split()[0] for line in table.splitlines()[1:3]] == ["sync+none", "sync+bf16"]
    plain, coded = (read_run(tmp_path / "out" / f"sync+{c}" / "seed-1") for c in ("none", "bf16"))
    assert plain.evaluations["error"].values[-1] != coded.evaluations["error"].values[-1]
