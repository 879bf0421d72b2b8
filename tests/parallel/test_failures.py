"""A group stands and falls as one. None of that may change the weights."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from parallel import splitting
from parallel.splitting import assert_same, mlp
from safetensors.torch import load_file
from torch import nn

import paceline
from paceline.parallel.exchange.member import GroupMember

PIPELINE = "pipeline:cut=even,micro_batches=2"
BATCHES = 4
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "term": signal.SIGTERM}


def logged(kind):
    lines = Path("run/events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def strike(how):
    Path(f"fired-{address()}").write_text(str(os.getpid()))
    if how == "raise":
        raise OSError("this machine's disk has failed")
    if how == "term the launcher":
        os.kill(int(Path("run/.lock").read_text().split()[1]), signal.SIGTERM)
    elif how == "term all":
        for file in Path().glob("pid-*"):
            os.kill(int(file.read_text()), signal.SIGTERM)
        strike("term the launcher")
    else:
        os.kill(os.getpid(), SIGNALS[how])


def plant(order, count, how):
    """Before the process obeys that order for the `count`th time."""
    method, calls = getattr(GroupMember, order), []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == count:
            strike(how)
        return method(*arguments)

    setattr(GroupMember, order, wrapper)


def train(fault=None, until=None, epochs=3, parallel=None):
    """With `until`, it trains on for two epochs after an event of that kind."""
    Path(f"pid-{address()}").write_text(str(os.getpid()))
    if fault and fault[0] == address() and not Path(f"fired-{address()}").exists():
        plant(*fault[1:]) if fault[1] else strike(fault[3])
    torch.manual_seed(0)
    this, keep = mlp(), {"after": 0}
    options = {"clip_norm": this.clip_norm, "keep": {"count": keep}, "parallel": parallel}
    with paceline.join(this.model, this.optimizer, **options) as run:
        for _ in run.epochs(10**6 if until else epochs):
            for x, y in run.batches(this.loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if until and run.is_main:
                keep["after"] += bool(logged(until))
                if keep["after"] > 2:
                    run.stop()
                time.sleep(0.05)  # so that the epochs are few, and rounding errors small
    return this.outcome({})


def plain(steps):
    assert steps % BATCHES == 0
    torch.manual_seed(0)
    this = mlp()
    for _ in range(steps // BATCHES):
        for x, y in this.loader:
            this.optimizer.zero_grad()
            F.cross_entropy(this.model(x), y).backward()
            nn.utils.clip_grad_norm_(this.model.parameters(), this.clip_norm)
            this.optimizer.step()
    return this.outcome({})


def assert_plain(run, *leads):
    expected = plain(run.finished().events("end")[-1]["steps"])
    assert list(run.results) == list(leads)
    for result in run.results.values():
        assert_same(result, expected)
    saved = load_file(run.folder / "run" / "model.safetensors")
    assert_same(expected | {"model": saved}, expected)


def workers(run, kind):
    return [event["worker"] for event in run.events(kind)]


def fired(run):
    return [int(file.name.split("-")[1]) for file in run.folder.glob("fired-*")]


@pytest.mark.parametrize(
    ("split", "process", "order", "count", "how"),
    [
        (PIPELINE, 3, "run", 5, "kill"),
        (PIPELINE, 0, "step", 6, "kill"),
        (PIPELINE, 1, "reduce", 3, "freeze"),
        (PIPELINE, 2, "run", 3, "freeze"),
        (PIPELINE, 3, "run", 2, "raise"),
        (PIPELINE, 1, "gather_weights", 2, "kill"),
        (PIPELINE, 3, "adopt", 1, "kill"),
        (PIPELINE, 3, None, 0, "kill"),
        ("tensor", 3, "run", 5, "kill"),
        ("tensor", 1, "run", 5, "freeze"),
        ("tensor", 2, "run", 5, "freeze"),
    ],
    ids=lambda value: str(value).partition(":")[0],
)
def test_a_group_falls_and_rejoins(tmp_path, split, process, order, count, how):
    flags = ["--parallel", split, "--max-restarts", 1, "--timeout", 3 if how == "freeze" else 30]
    flags += ["--stagger"] * (order is None)  # so that the size is known, and the others are there
    run = launch(tmp_path, train, 4, *flags, fault=[process, order, count, how], until="joined")
    assert_plain(run, 0, 2)
    assert fired(run) == [process]
    worker, position = divmod(process, 2)
    assert workers(run, "lost") == workers(run, "joined") == [worker]
    assert run.events("start")[0]["workers"] == 2
    name = f"worker {worker}" if order else f"worker {worker}, process {position}"
    assert f"{name} is started again (1 of at most 1" in run.stderr
    if how == "kill":
        assert f"worker {worker}, process {position} was killed by signal 9" in run.stderr
    if how == "raise":
        assert "disk has failed (in process 1" in run.events("lost")[0]["reason"]
        assert f"worker {worker}, process {position} raised:" in run.stderr


@pytest.mark.parametrize(("process", "how"), [(1, "kill"), (0, "kill"), (1, "freeze")])
def test_a_lone_group_goes_back_to_its_checkpoint(tmp_path, process, how):
    flags = ["--max-restarts", 1, "--checkpoint-every", "2steps"]
    flags += ["--timeout", 3] * (how == "freeze")
    fault = [process, "run", 10, how]
    run = launch(tmp_path, train, 2, *flags, fault=fault, parallel=PIPELINE)
    assert_plain(run, 0)
    assert fired(run) == [process]
    (resumed,) = run.events("resumed")
    assert 0 < resumed["steps"] < 10
    assert run.events("start")[0]["parallel"].startswith("pipeline")
    assert run.events("stages")


def test_with_too_few_groups_the_run_waits_for_the_restart(tmp_path):
    flags = ["--parallel", PIPELINE, "--max-restarts", 1, "--min-workers", 4]
    run = launch(tmp_path, train, 4, *flags, fault=[3, "run", 2, "kill"])
    assert_plain(run, 0, 2)
    assert workers(run, "lost") == workers(run, "joined") == [1]


def test_a_follower_of_a_lone_group_raises(tmp_path):
    fault = [1, "run", 2, "raise"]
    run = launch(tmp_path, train, 2, "--max-restarts", 1, fault=fault, parallel=PIPELINE)
    run.failed_with("raised on worker 0: OSError: this machine's disk has failed (in process 1")
    assert "worker 0, process 1 raised:\nTraceback" in run.stderr
    assert not run.events("resumed")


@pytest.mark.parametrize(
    ("how", "status", "after", "processes"),
    [
        ("term all", 128 + signal.SIGTERM, "none", 1),
        ("term", 1, "tensor", 2),
        ("term the launcher", 128 + signal.SIGTERM, "pipeline:stages=3,cut=even", 3),
    ],
)
def test_sigterm_gives_a_checkpoint_that_resumes_under_another_split(
    tmp_path, how, status, after, processes
):
    run = launch(tmp_path, train, 2, fault=[1, "run", 6, how], until="never", parallel=PIPELINE)
    assert run.status == status, run.stderr
    checkpoint = run.events("checkpoint")[-1]
    assert checkpoint["steps"] >= 5
    flags = ["--resume", "--parallel", after]
    run = launch(tmp_path, train, processes, *flags, until="resumed", parallel=PIPELINE)
    assert_plain(run, 0)
    assert run.events("resumed")[0]["steps"] == checkpoint["steps"]


def test_a_follower_with_notice_takes_only_its_group(tmp_path):
    flags = ["--parallel", PIPELINE, "--max-restarts", 1]
    run = launch(tmp_path, train, 4, *flags, fault=[1, "run", 3, "term"], until="lost")
    assert_plain(run, 2)
    assert run.events("checkpoint")[0]["steps"] >= 2
    assert workers(run, "lost") == [0] and "started again" not in run.stderr


def test_a_cluster_file_adds_a_group_and_kills_a_follower(tmp_path):
    cluster = tmp_path / "cluster.toml"
    tables = ["", "", "join = 0.2\n", "join = 0.4\ndie = 2\n"]
    cluster.write_text("".join(f"[[workers]]\n{table}" for table in tables))
    flags = ["--parallel", PIPELINE, "--cluster", cluster, "--max-restarts", 1]
    run = launch(tmp_path, train, None, *flags, until="lost")
    assert_plain(run, 0)
    assert workers(run, "joined") == workers(run, "lost") == [1]


def unalike(odd):
    this = splitting.built(splitting.name_of(mlp))
    options = {"parallel": PIPELINE} | (odd if address() == 1 else {})
    with paceline.join(this.model, this.optimizer, **options):
        pass


@pytest.mark.parametrize(
    ("processes", "odd", "complaint"),
    [
        (3, {}, "a group of 2 processes, and -n, which counts processes, is 3. Make it 2 or 4."),
        (2, {"clip_norm": 2}, "worker 0, process 0 and worker 0, process 1 differ in clip_norm"),
        (2, {"parallel": None}, "Every process must pass the same"),
    ],
)
def test_processes_that_make_no_group(tmp_path, processes, odd, complaint):
    launch(tmp_path, unalike, processes, "--max-restarts", 1, odd=odd).failed_with(complaint)


@pytest.mark.parametrize(
    ("processes", "flags", "complaint"),
    [
        (1, ["--parallel", "tensor:size=3"], "-n, which counts processes, is 1. Make it 3."),
        (4, ["--parallel", "hybrid", "--min-workers", 3], "--min-workers, which counts"),
        (2, ["--parallel", "pipelin"], "pipeline"),
    ],
)
def test_the_flag_is_checked_before_anything_starts(tmp_path, processes, flags, complaint):
    run = launch(tmp_path, train, processes, *flags)
    assert run.status == 2 and complaint in run.stderr
    assert not list(tmp_path.glob("pid-*"))
