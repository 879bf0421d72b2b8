"""`paceline.launch`."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch._dynamo  # or every launch would import it
from torch.utils.data import DataLoader

import paceline

DATA = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def belongings():
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        return children, handlers, {t for t in threading.enumerate() if "launch" in t.name}

    before = belongings()
    yield
    assert belongings() == before


def build():
    torch.manual_seed(1)
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def plain(epochs=2):
    model, optimizer = build()
    for x in DATA.split(8) * epochs:
        (model(x) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(epochs=2, each_piece=lambda run: None, built=None):
    model, optimizer = built or build()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(DataLoader(DATA, 8)):
                each_piece(run)
                loss = (model(x) - 1).square().mean()
                loss.backward()
                run.step(loss)
    print(f"rank {run.rank} is done")
    return {"model": model, "rank": run.rank}


def test_a_split_model_comes_back_whole():
    def split():
        model, optimizer = build()
        with paceline.join(model, optimizer) as run:
            for _ in run.epochs(2):
                for x in run.batches(DataLoader(DATA, 8)):
                    run.step(run.backward(x, x, loss_fn=lambda out, _: (out - 1).square().mean()))
        return model

    result = paceline.launch(split, workers=2, parallel="tensor")
    torch.testing.assert_close(dict(result), dict(plain()))


def test_the_name_is_the_function_whatever_has_been_imported():
    paceline.launch(train)  # which imports the launcher's modules
    assert inspect.isfunction(paceline.launch)


@pytest.mark.parametrize("strategy", [None, paceline.Sync(via="server")], ids=str)
def test_a_closure_gives_the_plain_result_and_leaves_the_caller_alone(strategy, capsys):
    built = build()
    descriptors = len(os.listdir("/proc/self/fd"))
    result = paceline.launch(lambda: train(built=built), workers=2, strategy=strategy)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    torch.testing.assert_close(result, {"model": plain(), "rank": 0})
    torch.testing.assert_close(built[0].state_dict(), build()[0].state_dict())
    out, err = capsys.readouterr()  # objects in place of the streams, as in a notebook
    assert out == "rank 0 is done\n"
    assert "2 workers" in err


def test_the_result_is_that_of_the_successor_to_a_lost_main_worker(capsys):
    def die(run):
        if run.rank == 0 and run.steps == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    result = paceline.launch(lambda: train(each_piece=die), workers=2, max_restarts=0)
    assert "worker 0 was killed" in capsys.readouterr().err
    torch.testing.assert_close(result, {"model": plain(), "rank": 1})


def test_what_the_successor_prints_before_it_takes_over_is_shown(capsys, tmp_path):
    def die(run):
        if run.rank == 0 and run.steps == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
        elif run.rank == 0 and run.steps == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif run.steps == 2:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int((tmp_path / "pid").read_text())).wait(10)
        elif run.steps == 3:
            print(f"rank {run.rank} has the epoch's last batch", flush=True)

    paceline.launch(lambda: train(each_piece=die), workers=2, max_restarts=0)
    *pieces, last = capsys.readouterr().out.splitlines()  # a survivor cuts its larger share
    assert (set(pieces), last) == ({"rank 1 has the epoch's last batch"}, "rank 1 is done")


def test_two_at_once_off_the_main_thread():
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda n: paceline.launch(lambda: train(n), workers=2), (1, 3))
        torch.testing.assert_close([r["model"] for r in results], [plain(1), plain(3)])


def test_a_failure_is_raised_and_its_traceback_shown(capsys):
    def fail(run):
        raise ValueError("trouble in a piece")

    with pytest.raises(paceline.RunFailed, match="trouble in a piece"):
        paceline.launch(lambda: train(each_piece=fail), workers=2)
    err = capsys.readouterr().err
    assert "in fail" in err
    assert "forked.py" not in err


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (None, {}, "takes a function"),
        (train, {"workers": -1}, "'-1' is not a whole number"),
        (train, {"resume": True}, "needs the run's folder"),
        (train, {"strategy": "sink"}, "sink"),
        (train, {"strategy": paceline.SmoothSwitch(schedule=abs)}, "Pass it to paceline.join"),
        (train, {"compress": type("Mine", (paceline.TopK,), {})()}, "Pass it to paceline.join"),
        (train, {"parallel": type("Mine", (paceline.Pipeline,), {})()}, "Pass it to paceline.join"),
        (train, {"out": Path(__file__)}, "is a file"),
        (lambda: [train(), object()], {}, r"the result\[1\] is a object"),
    ],
)
def test_refusals(function, keywords, message):
    with pytest.raises(paceline.UsageError, match=message):
        paceline.launch(function, **keywords)


def test_a_fork_that_cannot_use_the_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with pytest.raises(paceline.UsageError, match="only inside the function"):
        paceline.launch(train)


def test_an_interrupt_leaves_a_checkpoint_to_resume(tmp_path):
    caller, out, sent = os.getpid(), tmp_path / "run", tmp_path / "sent"

    def interrupt(run):
        """Once the launcher knows of a step: until then it has nothing to save."""
        if run.is_main and not sent.exists() and '"update"' in (out / "events.jsonl").read_text():
            sent.write_text(str(run.steps))
            os.kill(caller, signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            paceline.launch(lambda: train(10**6, interrupt), workers=2, out=out)
    finally:
        signal.signal(signal.SIGINT, earlier)
    (checkpoint,) = (out / "checkpoints").iterdir()
    steps = json.loads((checkpoint / "checkpoint.json").read_text())["steps"]
    assert steps >= int(sent.read_text()) > 0
    epochs = steps // 4 + 2
    result = paceline.launch(lambda: train(epochs), workers=2, out=out, resume=True)
    torch.testing.assert_close(result["model"], plain(epochs))


def test_a_finished_run_gives_its_result_again_if_it_has_a_checkpoint(tmp_path):
    def untrained(run):
        assert not run.is_main, "a finished run was trained, and not only on a spare batch"

    def launch(each_piece, **flags):
        return paceline.launch(lambda: train(2, each_piece), resume=True, **flags)["model"]

    torch.testing.assert_close(launch(id, out=tmp_path), plain())
    torch.testing.assert_close(launch(untrained, out=tmp_path), plain())
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(paceline.UsageError, match="has finished already"):
        launch(untrained, out=tmp_path)


PROGRAM = """
import atexit, os, sys, time, torch, torch._dynamo, paceline

atexit.register(print, "the caller's own")
torch.set_num_threads(2)
x = torch.randn(512, 512)
(x @ x).exp().sum()  # OpenMP now has a pool, which no fork inherits

def train(hang):
    total = (x @ x).exp().isnan().sum()
    model = torch.nn.Linear(1, 1)
    with paceline.join(model, torch.optim.SGD(model.parameters())):
        if hang:
            print("hanging")
            time.sleep(600)
    return torch.get_num_threads(), int(total)

print(paceline.launch(lambda: train(False)), flush=True)
paceline.launch(lambda: train(True), workers=2)
"""


def test_a_caller_that_has_used_openmp_and_is_then_killed():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True, env=environment
    ) as caller:
        try:
            assert [caller.stdout.readline() for _ in range(2)] == ["(2, 0)\n", "hanging\n"]
            family = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(family) >= 4

    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(600):
        if not (family := list(filter(runs, family))):
            break
        psutil.wait_procs(family, timeout=0.05)
    assert not family
