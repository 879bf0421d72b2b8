"""Workers that run out of memory. No run here has a restart to spare, unless it kills a worker."""

import json
import os
import resource
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.interrupting import die, said, wait_for
from live.launching import address, launch
from live.test_loop import CLOSE
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.comm.catchup import arrival
from paceline.recovery.checkpoint import sections
from paceline.worker.resume.writer import Writer

ERRORS = {
    "body": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "forward": RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"),
    "backward": MemoryError(),
    "second": MemoryError(),
}
EPOCHS, STEPS = 2, 8


def require_room(rows, room):
    if room is not None and rows > room[address()]:
        with Path("shortages").open("a") as file:
            print(address(), rows, file=file)
        return False
    return True


def shortages(folder):
    path = folder / "shortages"
    lines = path.read_text().splitlines() if path.exists() else []
    return [[*map(int, line.split())] for line in lines]


def train(
    form, room=None, where="body", since=0, stream=False, dies=None, epochs=EPOCHS, counts=False
):
    """`room` has the rows that each worker holds, from the step `since` on."""
    torch.manual_seed(0)
    model, own = cases.mlp(16), form == "script"
    model.register_buffer("calls", torch.zeros((), dtype=torch.float64))
    model.register_buffer("turns", model.calls.clone())
    kept = {"turns": 0}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(cases.points(24 * STEPS // EPOCHS), 24)

    def reach(place, rows):
        if place == where and run and run.steps >= since and not require_room(rows, room):
            if where == "kernel":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ERRORS[where]

    def backward(x, y, place):
        output = model(x)
        reach("forward", len(x))
        output.register_hook(lambda gradient: reach(place, len(gradient)))
        (loss := F.cross_entropy(output, y)).backward()
        return loss

    run = room and paceline.join(
        model, optimizer, keep={"kept": kept}, batch_scheduler=None if own else schedule
    )
    for _ in run.epochs(epochs) if run else range(epochs):
        for x, y in run.batches(iter(loader) if stream else loader) if run else loader:
            if dies and run:
                die(run, *dies)
            reach("body", len(x))
            reach("kernel", len(x))
            if where == "kernel" and run.steps > since:
                wait_for(lambda: said("was killed by signal 9"))
            if own or counts:
                model.calls += 1
                kept["turns"] += 100
                model.turns.fill_(kept["turns"])
            loss = backward(x, y, "backward")
            if where == "second":
                backward(x.flip(1), y, "second")
            if run and not own:
                run.step(loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    return model.state_dict()


def assert_plain(folder, form, **options):
    saved = load_file(folder / "run" / "model.safetensors")
    torch.testing.assert_close(saved, dict(train(form, **options)), **CLOSE)


def started(folder, form, room, *flags, **options):
    """Shares stay equal, so that no worker's speed decides what it is given."""
    flags = ("--strategy", "sync:balance=false", *flags)
    return launch(folder, train, len(room), *flags, form=form, room=room, **options)


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("where", ["body", "forward", "backward"])
@pytest.mark.parametrize("form", ["run", "script"])
def test_a_worker_lowers_its_limit_and_the_batch_is_done_again(tmp_path, form, where, stream):
    run = started(tmp_path, form, [5, 24, 24], where=where, since=2, stream=stream).finished()
    assert shortages(tmp_path) == [[0, 8]]
    assert [(each["worker"], each["rows"]) for each in run.events("limit")] == [(0, 4)]
    assert not run.events("requeued") and not run.events("resumed")
    assert_plain(tmp_path, form)
    if form == "script":
        shares = {c["worker"]: c["samples"] for c in run.events("update")[-1]["contributions"]}
        assert shares == {0: 4, 1: 10, 2: 10}


@pytest.mark.parametrize("strategy", ["sync:via=server", "async"])
def test_a_lone_worker_goes_back_to_its_checkpoint_and_keeps_its_limit(tmp_path, strategy):
    flags = "--strategy", strategy, "--checkpoint-every", "2steps"
    launch(tmp_path, train, 1, *flags, form="run", room=[7], since=5).finished()
    assert shortages(tmp_path) == [[0, 24], [0, 12]]
    assert_plain(tmp_path, "run")


def test_the_limits_are_in_checkpoints(tmp_path):
    started(tmp_path, "run", [7, 7]).finished()
    before = shortages(tmp_path)
    newest = max((tmp_path / "run" / "checkpoints").glob("[0-9]*"))
    limits = json.loads((newest / "checkpoint.json").read_text())["record"]["limits"]
    assert before and {limit["rows"] for limit in limits.values()} == {6}
    started(tmp_path, "run", [7, 7], "--resume", epochs=3).finished()
    assert shortages(tmp_path) == before
    assert_plain(tmp_path, "run", epochs=3)


def test_memory_that_runs_out_after_a_shared_backward_pass_sends_the_run_back(tmp_path):
    run = started(tmp_path, "script", [24, 7], where="second", since=3).finished()
    assert shortages(tmp_path) == [[1, 12]] and "had already shared a gradient" in run.stderr
    assert_plain(tmp_path, "script", where="second")


def test_survivors_get_no_larger_pieces_than_they_have_held(tmp_path):
    run = started(tmp_path, "run", [7] * 4, dies=[3, 3]).finished()
    assert [each["worker"] for each in run.events("lost")] == [3] and not shortages(tmp_path)
    assert_plain(tmp_path, "run")


def test_the_share_of_a_worker_that_the_kernel_kills_never_reaches_the_survivors(tmp_path):
    """The run outlasts the 64 steps for which survivors are careful after other losses."""
    run = started(tmp_path, "run", [7, 7, 7, 5], where="kernel", since=2, epochs=20).finished()
    assert shortages(tmp_path) == [[3, 6]] and len(run.events("lost")) == 1
    assert_plain(tmp_path, "run", epochs=20)


def test_survivors_that_run_out_in_a_script_that_steps_are_caught(tmp_path):
    run = started(tmp_path, "script", [7, 11, 11, 7], dies=[3, 1]).finished()
    assert shortages(tmp_path) == [[0, 10]] and "a lost worker's rows" in run.stderr
    assert_plain(tmp_path, "script")


@pytest.mark.parametrize(
    ("form", "room", "phrases"),
    [
        ("script", [11, 11], ["does not fit in memory", "accumulate", "run.step"]),
        ("run", [0], ["with a single sample", "activation checkpointing", "2.00 GiB"]),
    ],
    ids=["a batch", "a sample"],
)
def test_what_cannot_fit_is_an_error_that_names_the_fix(tmp_path, form, room, phrases):
    started(tmp_path, form, room).failed_with(*phrases)


def test_a_buffer_that_changes_in_each_turn_is_not_changed_once_a_piece(tmp_path):
    run = started(tmp_path, "run", [7], since=2, counts=True)
    run.failed_with("calls is changed at", "several times for a batch")


def test_a_whole_batch_that_cannot_be_cut_is_the_scripts_error_with_advice(tmp_path):
    run = launch(tmp_path, train, 1, "--strategy", "async", form="script", room=[7])
    run.failed_with("OutOfMemoryError", "could not cut the work in hand")
    assert len(shortages(tmp_path)) == 1


def without_room_for_copies(**options):
    """Every state counts as large. Nothing could write a checkpoint from a copy in memory."""
    sections.has_room = lambda nbytes, device: False
    del Writer._write
    add, arrival._MESSAGE = arrival.Arrival.add, 1

    def noting(self, slices):
        if "model" in slices.parts and threading.current_thread() is not threading.main_thread():
            Path("called").touch()
        add(self, slices)

    arrival.Arrival.add = noting
    return train(**options)


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_a_checkpoint_with_no_room_for_a_copy_goes_straight_to_its_files(tmp_path, strategy):
    for epochs in (1, 2):
        flags = "--strategy", strategy, "--resume"
        options = {"form": "run", "room": [24], "epochs": epochs}
        run = launch(tmp_path, without_room_for_copies, 1, *flags, **options).finished()
    assert [each["steps"] for each in run.events("resumed")] == [STEPS // EPOCHS]
    assert_plain(tmp_path, "run")


def test_a_joiner_gets_a_large_state_straight_from_its_source(tmp_path):
    flags, options = ("--strategy", "sync:balance=false"), {"form": "script", "room": [5, 24, 24]}
    run = launch(tmp_path, without_room_for_copies, 3, *flags, **options, since=2).finished()
    assert (tmp_path / "called").exists() and len(run.events("joined")) == 1
    assert_plain(tmp_path, "script")


def local_data():
    model = nn.Linear(2, 1)
    with paceline.join(model, torch.optim.SGD(model.parameters(), lr=0.1)) as run:
        for _ in run.batches([torch.ones(4, 2)], local=True):
            raise ERRORS["body"]


def test_local_data_is_not_cut_and_the_error_names_the_fix(tmp_path):
    launch(tmp_path, local_data, 1).failed_with("local=True", "this worker's batches smaller")


class Greedy(nn.Linear):
    """Each row takes 256 MiB of address space, which is never touched."""

    def forward(self, x):
        if torch.is_grad_enabled():
            torch.empty(len(x), 256 << 20, dtype=torch.uint8)
        return super().forward(x)


def capped(own, launched=True):
    torch.manual_seed(0)
    model = (Greedy if launched else nn.Linear)(4, 2).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = DataLoader(torch.randn(64, 4).double(), 16)
    run = launched and paceline.join(model, optimizer)
    if run and address() == 1:
        most = psutil.Process().memory_info().vms + (1792 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for x in run.batches(loader, epochs=2) if run else [*loader, *loader]:
        (loss := model(x).pow(2).mean()).backward()
        if run and not own:
            run.step(loss)
        else:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("own", [False, True], ids=["run", "script"])
def test_under_a_real_cap_on_a_processs_memory(tmp_path, own):
    run = launch(tmp_path, capped, 2, "--strategy", "sync:balance=false", own=own).finished()
    assert {each["worker"] for each in run.events("limit")} == {1}
    saved = load_file(tmp_path / "run" / "model.safetensors")
    torch.testing.assert_close(saved, dict(capped(own, launched=False)), **CLOSE)
