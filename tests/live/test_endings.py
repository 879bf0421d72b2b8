"""A run is finished only when it is, and whatever ends it says so truly."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from live import cases
from live.interrupting import checkpoints, launcher, once, said, wait_for
from live.launching import address, launch
from live.test_loop import CLOSE, learn, sgd_step
from live.test_resume import resume
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import paceline
from paceline.coordinator import packing
from paceline.recovery.checkpoint import sections
from paceline.state import tree
from paceline.worker.resume import writer

BATCHES = 5


def problem(**loading):
    torch.manual_seed(0)
    model = cases.mlp()
    loader = cases.shuffled(cases.points(8 * BATCHES), batch_size=8, **loading)
    return model, torch.optim.AdamW(model.parameters(), 0.01), loader


def plain(epochs):
    model, optimizer, loader = problem()
    for batch in (batch for _ in range(epochs) for batch in loader):
        sgd_step(model, optimizer, batch)
    return model.state_dict()


def assert_saved(run, epochs=3, folder="run"):
    saved = load_file(run.finished().folder / folder / "model.safetensors")
    torch.testing.assert_close(saved, dict(plain(epochs)), **CLOSE)


def train(at=lambda place, run: None, own_loop=False, **loading):
    """The number of epochs comes from the environment, as it may from a file of settings."""
    model, optimizer, loader = problem(**loading)
    epochs = int(os.environ.get("EPOCHS", 3))
    with paceline.join(model, optimizer) as run:
        for _ in range(epochs) if own_loop else run.epochs(epochs):
            for batch in run.batches(loader):
                at("piece", run)
                learn(run, batch)
                if at("stepped", run):
                    break
            if at("between", run):
                break
        at("end", run)
    with open("after", "a") as file:
        print(address(), file=file)


def leaving(ranks, where, step=0, how="exit", own_loop=False):
    def at(place, run):
        due = place == where and run.steps >= step
        if due and address() in ranks and once(address()):
            if how == "exit":
                sys.exit(0)
            if how == "stop":
                run.stop()
            return how == "break"

    train(at, own_loop)


@pytest.mark.parametrize(
    ("rank", "where", "options"),
    [
        (1, "piece", {}),
        (0, "stepped", {}),
        (0, "between", {}),
        (0, "between", {"own_loop": True}),
        (1, "between", {"own_loop": True}),
        (1, "between", {"how": "break"}),
    ],
    ids=str,
)
def test_one_worker_that_leaves_early_is_a_departure(tmp_path, rank, where, options):
    run = launch(tmp_path, leaving, 2, ranks=[rank], where=where, step=BATCHES + 2, **options)
    assert [(e["worker"], "call run.stop()" in e["reason"]) for e in run.events("lost")] == [
        (rank, True)
    ]
    assert_saved(run)


@pytest.mark.parametrize("where", ["piece", "between"])
def test_when_all_leave_early_the_run_has_not_finished_and_goes_on_later(tmp_path, where):
    arguments = {"ranks": [0, 1], "where": where, "step": 7}
    flags = ("--checkpoint-every", "4steps", "--max-restarts", 3)
    launch(tmp_path, leaving, 2, *flags, **arguments).failed_with("no worker", "call run.stop()")
    assert not (tmp_path / "run" / "model.safetensors").exists()
    assert_saved(resume(tmp_path, leaving, 2, **arguments))


@pytest.mark.parametrize("own_loop", [False, True])
def test_an_exit_after_the_loops_is_a_good_end(tmp_path, own_loop):
    assert_saved(launch(tmp_path, leaving, 2, ranks=[0, 1], where="end", own_loop=own_loop))


@pytest.mark.parametrize("own_loop", [False, True])
def test_the_same_script_goes_on_when_it_asks_for_more_epochs(tmp_path, own_loop):
    flags = (2, "--checkpoint-every", "4steps")
    assert_saved(launch(tmp_path, train, *flags, own_loop=own_loop))
    run = resume(tmp_path, train, *flags, environment={"EPOCHS": "5"}, own_loop=own_loop)
    assert run.events("resumed")[0]["steps"] == 15
    assert_saved(run, epochs=5)


def scheduled(tail=None):
    """A loop of its own, whose code before and after each pass changes how the next is trained."""
    model, optimizer, loader = problem()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with paceline.join(model, optimizer) as run:
        for epoch in range(int(os.environ.get("EPOCHS", 2))):
            optimizer.param_groups[0]["weight_decay"] = epoch / 10
            for batch in run.batches(loader):
                learn(run, batch)
            schedule.step()
        torch.rand(9)
        if tail == "edit":
            model[0].bias.data.zero_()
    return model.state_dict()


@pytest.mark.parametrize("flags", [(), ("--strategy", "sync:via=server")])
def test_a_loop_of_its_own_goes_on_from_its_last_batch(tmp_path, monkeypatch, flags):
    launch(tmp_path, scheduled, 2, *flags).finished()
    monkeypatch.setenv("EPOCHS", "4")
    run = resume(tmp_path, scheduled, 2, *flags, environment={"EPOCHS": "4"}).finished()
    assert run.events("resumed")[0]["steps"] == 2 * BATCHES
    torch.testing.assert_close(run.results[0], scheduled(), **CLOSE)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (scheduled, {"tail": "edit"}),
        (leaving, {"ranks": [0], "where": "stepped", "step": 13, "how": "break", "own_loop": True}),
    ],
    ids=["edited weights", "a break in mid-pass"],
)
def test_an_end_that_no_checkpoint_can_hold_is_not_trained_again(tmp_path, function, options):
    launch(tmp_path, function, 1, **options).finished()
    run = resume(tmp_path, function, 1, **options)
    assert run.status == 0 and "finished already. To go on" in run.stderr


def two_loops():
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run:
        for epochs in (1, 2):
            for _ in run.epochs(epochs):
                for batch in run.batches(loader):
                    learn(run, batch)
            if address() == 0 and once("exit"):
                sys.exit(0)


def test_an_exit_between_two_loops_is_a_departure_too(tmp_path):
    run = launch(tmp_path, two_loops, 2)
    assert [event["worker"] for event in run.events("lost")] == [0]
    assert_saved(run)


def hanging_writer():
    if address() == 1:
        sections.write = lambda *_: deadlock()
    writer._TIMEOUTS = 1
    train()


def test_a_write_that_hangs_is_given_up(tmp_path):
    run = launch(tmp_path, hanging_writer, 2, "--timeout", "2s", "--checkpoint-every", "4steps")
    assert "is stuck, as on a dead mount" in run.stderr
    assert_saved(run)


@pytest.mark.parametrize(
    ("flags", "own_loop"), [((), False), ((), True), (("--strategy", "sync:via=server"), False)]
)
def test_with_nothing_left_a_resume_trains_and_saves_nothing(tmp_path, flags, own_loop):
    launch(tmp_path, train, 2, *flags, own_loop=own_loop).finished()
    files = [tmp_path / "after", tmp_path / "run" / "model.safetensors"]
    before = [file.stat().st_mtime_ns for file in files]
    for _ in range(2):
        run = resume(tmp_path, train, 2, *flags, own_loop=own_loop).finished()
        assert "has finished already" in run.stderr
    assert [file.stat().st_mtime_ns for file in files] == before
    assert checkpoints(tmp_path) == [15]


@pytest.mark.parametrize(("how", "epochs"), [("stop", 2), ("break", 3)])
def test_stop_finishes_a_run_for_good_and_break_does_not(tmp_path, how, epochs):
    arguments = {"ranks": [0], "where": "between", "step": 10, "how": how}
    flags = (2, "--checkpoint-every", "4steps")
    assert_saved(launch(tmp_path, leaving, *flags, **arguments), epochs=2)
    assert_saved(resume(tmp_path, leaving, *flags, **arguments), epochs=epochs)


def preempted(handler=False, context=None, where="piece"):
    """Every process gets SIGTERM, those of the script's loader for validation too."""
    if handler:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    validation = DataLoader(
        range(4), num_workers=1, persistent_workers=True, generator=torch.Generator()
    )

    def at(place, run):
        if place == "between":
            assert sum(validation) == 6
        if place == where and run.steps >= 7 and address() == 0 and once("signal"):
            for process in [*reversed(launcher().children(recursive=True)), launcher()]:
                with suppress(psutil.NoSuchProcess):  # another worker's loader may be ending
                    process.terminate()
            wait_for(lambda: said("writing a checkpoint"))

    train(at, num_workers=1, multiprocessing_context=context)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ()),
        ({"where": "between"}, ()),
        ({"handler": True}, ()),
        ({"context": "spawn"}, ()),
        ({"handler": True}, ("--strategy", "sync:via=server")),
    ],
    ids=str,
)
def test_sigterm_to_the_whole_tree_leaves_a_checkpoint(tmp_path, options, flags):
    run = launch(tmp_path, preempted, 2, *flags, **options)
    assert run.status == 128 + signal.SIGTERM and "Traceback" not in run.stderr, run.stderr
    assert checkpoints(tmp_path) == [run.events("update")[-1]["steps"]] != [3 * BATCHES]
    assert_saved(resume(tmp_path, preempted, 2, **options))


def unsaved(why):
    def at(place, run):
        if place == "piece" and run.steps == 7:
            if why == "disk":
                shutil.rmtree("run/checkpoints")
                Path("run/checkpoints").touch()
            launcher().send_signal(signal.SIGINT)
            wait_for(lambda: said("writing a checkpoint"))
            if why == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            if why == "insisting":
                launcher().send_signal(signal.SIGINT)
                threading.Event().wait()

    train(at)


@pytest.mark.parametrize(
    ("why", "reason"),
    [("disk", "Not a directory"), ("death", "no worker is left"), ("insisting", "Ctrl-C came")],
)
def test_a_checkpoint_that_was_announced_and_is_not_there_is_explained(tmp_path, why, reason):
    run = launch(tmp_path, unsaved, 1, why=why)
    assert f"no new checkpoint was written: {reason}" in run.stderr, run.stderr


def displaced(how):
    """Once there is a checkpoint, the folder goes, and another run's files take its place."""

    def at(place, run):
        if place == "piece" and run.steps == 6 and address() == 0 and once(how):
            wait_for(lambda: 6 in checkpoints())
            if how == "moved":
                Path("run").rename("elsewhere")
            elif how == "deleted":
                shutil.rmtree("run")
            else:
                for path in Path("run").iterdir():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree("other", "run", dirs_exist_ok=True)
            wait_for(lambda: said("has been "))

    train(at)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("how", "folder"),
    [("deleted", "run-rescued-1"), ("emptied", "run-rescued-1"), ("moved", "elsewhere")],
)
def test_a_run_whose_folder_has_become_anothers_saves_elsewhere(tmp_path, how, folder):
    other = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "other")
    for name in (".lock", "model.safetensors", "journal/term-1", "logs/worker-0.log"):
        (other / name).parent.mkdir(exist_ok=True)
        (other / name).write_text("the other run's")

    run = launch(tmp_path, displaced, 2, "--checkpoint-every", "2steps", how=how)

    assert files_in(tmp_path / "run") == files_in(other)
    assert f"the run is in {tmp_path / folder}\n" in run.stderr and "/proc/" not in run.stderr
    assert_saved(run, folder=folder)
    shutil.rmtree(tmp_path / "run")
    (tmp_path / folder).rename(tmp_path / "run")
    assert [event["steps"] for event in run.events("update")] == list(range(1, 16))
    assert_saved(resume(tmp_path, train, 2, environment={"EPOCHS": "4"}), epochs=4)


def deadlock():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def stalling(rank, where, step, seconds=None, busy=False):
    def at(place, run):
        if place == where and run.steps >= step and address() == rank and once("stall"):
            Path("pid").write_text(str(os.getpid()))
            if seconds is None:
                deadlock()
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                time.sleep(0 if busy else seconds)
                sum(range(100_000))

    train(at)


def test_a_stuck_worker_is_named_with_its_stack_and_its_work_is_redone(tmp_path):
    flags = ("--timeout", "1s", "--strategy", "sync:balance=false")
    run = launch(tmp_path, stalling, 2, *flags, rank=1, where="piece", step=7)
    where = f"[worker 1: pid {(tmp_path / 'pid').read_text()} on {socket.gethostname()}]"
    assert f"worker 1 seems to be stuck here: {where}\n" in run.stderr
    assert re.search(r'test_endings.py", line \d+, in deadlock\n', run.stderr)
    assert ["stuck for" in event["reason"] for event in run.events("lost")] == [True]
    assert_saved(run)


def test_so_is_a_main_worker_that_is_stuck_between_epochs(tmp_path):
    run = launch(tmp_path, stalling, 2, "--timeout", "1s", rank=0, where="between", step=10)
    assert [event["worker"] for event in run.events("lost")] == [0]
    assert_saved(run)


@pytest.mark.parametrize(
    ("where", "step", "busy"),
    [("piece", 0, False), ("between", 10, False), ("piece", 7, True)],
    ids=["a first piece", "validation", "a later compilation"],
)
def test_a_worker_that_is_only_slow_is_waited_for(tmp_path, where, step, busy):
    arguments = {"rank": 0, "where": where, "step": step, "seconds": 5.5, "busy": busy}
    run = launch(tmp_path, stalling, 2, "--timeout", "1s", **arguments)
    assert (tmp_path / "fired-stall").exists() and not run.events("lost")
    assert_saved(run)


def large_tensors():
    """A string of bytes in a message ends at 4 GiB. Here that limit is 1,000 bytes."""
    encode, tree.CHUNK = packing.encode, 1000

    def checked(message):
        assert all(len(part) <= 2000 for part in getattr(message, "blob", ())[1:])
        return encode(message)

    packing.encode = checked
    return cases.train("adamw")


def test_the_state_of_a_tensor_beyond_a_messages_limit_comes_back_from_the_server(tmp_path):
    run = launch(tmp_path, large_tensors, 2, "--strategy", "sync:via=server").finished()
    cases.assert_matches_plain(run.results, "adamw")


def unfit(what):
    model, optimizer, _ = problem()
    if what == "dtype":
        model.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    else:
        packing.LARGEST_MESSAGE = 4000
    paceline.join(model, optimizer)


@pytest.mark.parametrize(
    ("what", "phrase"),
    [("dtype", "phase is torch.complex128, which"), ("state", "Use more --servers")],
)
def test_what_could_only_fail_at_the_end_is_refused_at_join(tmp_path, what, phrase):
    run = launch(tmp_path, unfit, 1, "--strategy", "sync:via=server", what=what).failed_with()
    assert phrase in run.stderr


def widening():
    width = int(os.environ.get("WIDTH", 16))
    cases.mlp.__defaults__ = (width,)
    train()


def test_another_model_is_refused_once_and_the_checkpoint_stays(tmp_path):
    launch(tmp_path, widening, 1).finished()
    run = resume(tmp_path, widening, 2, "--max-restarts", 3, environment={"WIDTH": "8"})
    run.failed_with("0.weight is float64 [16, 8] there", "another --out")
    assert "started again" not in run.stderr
    assert_saved(resume(tmp_path, widening, 1, environment={"EPOCHS": "4"}), epochs=4)


def test_damaged_settings_can_be_removed_as_the_message_says(tmp_path):
    launch(tmp_path, train, 1).finished()
    settings = tmp_path / "run" / "settings.json"
    seed = json.loads(settings.read_text())["seed"]
    settings.write_text("")
    refused = resume(tmp_path, train, 1)
    assert refused.status == 2 and "remove that one file" in refused.stderr
    settings.unlink()
    assert_saved(resume(tmp_path, train, 1, environment={"EPOCHS": "4"}), epochs=4)
    assert json.loads(settings.read_text())["seed"] == seed


def crash_natively():
    os.kill(os.getpid(), signal.SIGSEGV)


def crashing():
    train(lambda place, run: run.steps == 2 and crash_natively())


def test_a_crash_in_native_code_is_told_with_its_place(tmp_path):
    run = launch(tmp_path, crashing, 2)
    run.failed_with("Segmentation fault", "test_endings.py", "in crash_natively", "faulthandler")
