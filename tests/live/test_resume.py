"""A run that is ended and resumed, against plain PyTorch or against the run that was not."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.interrupting import (
    assert_ends_as_plain,
    checkpoints,
    cut_power,
    launcher,
    once,
    said,
    until_power_cut,
    wait_for,
)
from live.launching import address, launch
from live.stored import keys_in
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import paceline
from paceline.recovery.checkpoint import sections
from paceline.report.records import read_run

SERVER = ("--strategy", "sync:via=server")
SERVERS = (*SERVER, "--servers", 2)
FIXTURE = Path(__file__).parent / "format-1"


def interrupt(folder, function, workers, *flags, after, **arguments):
    flags = (*flags, "--checkpoint-every", f"{after}steps")
    launch(folder, function, workers, *flags, after=after, **arguments).failed_with("no worker")
    assert (folder / "fired-power").exists()
    (folder / "resumed").touch()


def resume(folder, function, workers, *flags, **arguments):
    for name in ("stdout", "stderr"):
        (folder / name).unlink(missing_ok=True)
    return launch(folder, function, workers, *flags, "--resume", **arguments)


@pytest.mark.parametrize(
    ("name", "after", "before", "later"),
    [
        ("momentum", 6, (2,), (2,)),
        ("momentum", 5, (3, *SERVERS), (1,)),
        ("adamw", 6, (2,), (3, *SERVERS)),
        ("adamw", 4, (2, *SERVER), (2, *SERVERS)),
        ("edits", 6, (2,), (2, *SERVER)),
        ("own_optimizer", 6, (2, *SERVER), (2,)),
        ("own_optimizer", 5, (1,), (2, *SERVER)),
        ("branches", 10, (2,), (3,)),
        ("sparse", 4, (2,), (1,)),
    ],
)
def test_sync_ends_as_if_it_had_never_stopped(tmp_path, name, after, before, later):
    interrupt(tmp_path, until_power_cut, *before, after=after, name=name)
    assert checkpoints(tmp_path) == [after]

    resumed = resume(tmp_path, until_power_cut, *later, after=after, name=name).finished()

    assert f"resuming at step {after}" in resumed.stderr
    assert_ends_as_plain(resumed.results, name)
    record = read_run(tmp_path / "run")
    assert record.finished and (record.updates.time[1:] >= record.updates.time[:-1]).all()
    assert record.updates.steps.tolist() == list(range(1, 1 + 3 * len(cases.build(name).loader)))


def shaped(shape, after=0, epochs=4, width=16, samples=50, dropout=0.2):
    """Dropout, a loader with its own generator, and a scheduler that paceline is not told of."""
    torch.manual_seed(0)
    model = nn.Sequential(cases.mlp(width), nn.Dropout(dropout), nn.BatchNorm1d(3).double())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = lr_scheduler.StepLR(optimizer, 3, 0.1)
    generator = torch.Generator().manual_seed(5)
    loader = cases.shuffled(cases.points(samples), batch_size=10, generator=generator)
    other = cases.shuffled(cases.points(30), batch_size=10)
    state = {"epoch": 0, "draws": []}

    def train(batches):
        for x, y in batches:
            if after:
                cut_power(run, after)
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))

    def finish_epoch():
        schedule.step()
        state["epoch"] += 1
        state["draws"].append((float(torch.rand(())), run.metrics["loss"]))
        if run.is_main:
            with Path("epochs").open("a") as file:
                print(state["epoch"], file=file)

    with paceline.join(model, optimizer, keep={"state": state}) as run:
        if shape == "streamed":
            train(run.batches(loader, epochs=epochs))
        elif shape == "counted":
            for _ in range(state["epoch"], epochs):
                train(run.batches(loader))
                finish_epoch()
        elif shape == "phases":
            for first in (True, False):
                for _ in run.epochs(epochs // 2):
                    model[0][0].bias.data.add_(0.01)
                    train(run.batches(other))
                    train(run.batches(loader))
                    finish_epoch()
                optimizer.param_groups[0]["lr"] *= 2 if first else 1
        else:
            for _ in run.epochs(epochs):
                train(run.batches(other if shape == "local" else loader, local=shape == "local"))
                finish_epoch()
    return {"model": model.state_dict(), "state": optimizer.state_dict()["state"], "kept": state}


def own_keys(folder):
    """Of what the strategy, the codec and local data have put in the sections of a checkpoint."""
    checkpoint = max((folder / "run" / "checkpoints").glob("[0-9]*"))
    keys = set()
    for path in checkpoint.glob("*.safetensors"):
        section = sections.read(checkpoint, path.stem)
        for key in section.keys() & {"exchange", "local_steps", "rule"}:
            keys |= keys_in(section[key], f"{path.stem}/{key}")
        keys |= {f"{path.stem}/local_start/{key}" for key in section.get("local_start") or ()}
    return keys


def assert_as_undisturbed(tmp_path, *flags, after, stores=(), workers=1, **arguments):
    """`stores` are keys of format 1: see `live.stored`."""
    (calm := tmp_path / "calm").mkdir()
    flags = (workers, "--seed", 1, *flags)
    every = ("--checkpoint-every", f"{after}steps")
    expected = launch(calm, shaped, *flags, *every, **arguments).finished()
    interrupt(tmp_path, shaped, *flags, after=after, **arguments)
    assert own_keys(tmp_path) == set(stores)
    resumed = resume(tmp_path, shaped, *flags, *every, **arguments).finished()
    torch.testing.assert_close(resumed.results, expected.results, rtol=1e-12, atol=1e-14)
    if (calm / "epochs").exists():  # the main worker's code ran once for each
        assert (tmp_path / "epochs").read_text() == (calm / "epochs").read_text()


@pytest.mark.parametrize(
    ("shape", "after"),
    [("epochs", 7), ("streamed", 12), ("counted", 12), ("phases", 21), ("local", 5)],
)
def test_every_shape_of_script_finds_its_place(tmp_path, shape, after):
    local = ["worker-0/local_start/stream", "worker-0/local_start/generators"]
    assert_as_undisturbed(tmp_path, after=after, stores=local * (shape == "local"), shape=shape)


def habit(kind, after=0):
    """Ways in which scripts depend on the code around their loops."""
    torch.manual_seed(0)
    model, dataset, history = cases.mlp(), cases.points(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = cases.shuffled(dataset, batch_size=10, generator=torch.Generator().manual_seed(1))
    state = {"factor": 1.0, "best": 9.0, "history": history, "large": torch.zeros(2000)}

    def train(factor=1.0, data=loader, local=False):
        for x, y in run.batches(data, local=local):
            if after:
                cut_power(run, after)
            loss = F.cross_entropy(model(x), y) * factor
            loss.backward()
            run.step(loss)
        return loss.item()  # which an empty loop would not have

    with paceline.join(model, optimizer, keep={"state": state}) as run:
        best, schedule = state["best"], None
        for epoch in run.epochs(4):
            state["factor"] *= 0.5
            state["large"] += 1
            if kind == "late scheduler" and epoch == 1:
                schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
            subset = torch.utils.data.Subset(dataset, torch.randperm(50))
            data = cases.shuffled(subset, batch_size=10) if kind == "subset" else loader
            train(state["factor"], data, local=kind == "local")
            state["best"] = best = min(best, epoch + 1.0)
            history.append(epoch)
            if schedule:
                schedule.step()
    return model.state_dict(), best, history, state["large"]


@pytest.mark.parametrize(("kind", "after"), [("plain", 10), ("subset", 12), ("local", 12)])
def test_the_code_around_a_loop_sees_what_it_saw_the_first_time(tmp_path, kind, after):
    (calm := tmp_path / "calm").mkdir()
    expected = launch(calm, habit, 1, "--seed", 1, kind=kind).finished().results
    interrupt(tmp_path, habit, 1, "--seed", 1, after=after, kind=kind)
    resumed = resume(tmp_path, habit, 1, kind=kind).finished().results
    torch.testing.assert_close(resumed, expected, rtol=1e-12, atol=1e-14)


def test_a_scheduler_from_a_skipped_epoch_is_missed_by_name(tmp_path):
    interrupt(tmp_path, habit, 1, after=12, kind="late scheduler")
    resume(tmp_path, habit, 1, kind="late scheduler").failed_with("ExponentialLR of optimizer 0")


def by_steps(after=0, first=10):
    torch.manual_seed(0)
    model, loader = cases.mlp(), cases.shuffled(batch_size=10)
    with paceline.join(model, torch.optim.SGD(model.parameters(), 0.1)) as run:
        while run.steps < first:
            for x, y in run.batches(loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
        while run.steps < 20:
            for x, y in run.batches(loader):
                if after:
                    cut_power(run, after)
                run.step(run.backward(x, y, loss_fn=F.multi_margin_loss))
    return model.state_dict()


def test_a_pass_is_taken_over_by_its_own_loop_or_not_at_all(tmp_path):
    interrupt(tmp_path, by_steps, 2, after=12)
    resume(tmp_path, by_steps, 2, first=15).failed_with("did not come to the loop")
    resumed = resume(tmp_path, by_steps, 2).finished()
    torch.testing.assert_close(resumed.results[0], by_steps(), rtol=1e-9, atol=1e-11)


ELASTIC = ["worker-0/local_steps/elastic_weights", "worker-0/local_steps/elastic_velocity"]
RESIDUALS = [
    f"worker-0/exchange/{key}" for key in ("seed", "weight", "samples", "encoders/residual")
]
STORES = {
    ("--strategy", "diloco:steps=2"): ["server-0/rule/outer_momentum"],
    ("--strategy", "diloco:steps=2,via=allreduce"): ["run/rule/outer_momentum"],
    ("--strategy", "easgd:steps=2"): [*ELASTIC, "server-0/rule/outer_momentum"],
    ("--strategy", "adaptive"): ["server-0/rule/open_block", "server-0/rule/last_block"],
    ("--strategy", "gossip"): [],
    ("--strategy", "hogwild"): [],
    ("--compress", "top-k:ratio=0.1"): RESIDUALS,
    ("--compress", "powersgd:rank=1"): [
        "run/exchange/low_rank_q",
        "worker-0/exchange/low_rank_errors",
    ],
    ("--compress", "1bit", *SERVERS): RESIDUALS,
}


@pytest.mark.parametrize("flags", STORES, ids=lambda flags: flags[1])
def test_strategies_and_codecs_keep_their_state(tmp_path, flags):
    assert_as_undisturbed(tmp_path, *flags, after=7, stores=STORES[flags], shape="epochs")


def test_the_owners_of_slices_keep_the_errors_of_their_sums(tmp_path):
    owned = [f"worker-0/exchange/slices/{key}" for key in ("start", "stop", "encoder/residual")]
    stores = [key.replace("-0", f"-{rank}") for key in RESIDUALS + owned for rank in range(3)]
    flags = ("--strategy", "sync:balance=false", "--compress", "quantize")
    assert_as_undisturbed(tmp_path, *flags, after=7, stores=stores, workers=3, shape="epochs")


def test_the_threshold_of_smooth_switch_goes_on(tmp_path):
    flags = (3, "--strategy", "smooth-switch:step=2")
    interrupt(tmp_path, shaped, *flags, after=8, shape="epochs")
    resumed = resume(tmp_path, shaped, *flags, shape="epochs").finished()
    (event,) = resumed.events("resumed")
    later = [update for update in resumed.events("update") if update["time"] > event["time"]]
    assert {update["k"] for update in later} == {3}
    assert later[-1]["steps"] == 20


def test_another_strategy_takes_over_and_says_what_it_leaves(tmp_path):
    interrupt(tmp_path, shaped, 2, "--strategy", "diloco:steps=1", after=7, shape="epochs")
    resumed = resume(tmp_path, shaped, 2, "--strategy", "async", shape="epochs").finished()
    assert "what diloco had kept of its own is left behind" in resumed.stderr
    assert read_run(tmp_path / "run").samples == 200


@pytest.mark.parametrize("shape", ["epochs", "streamed"])
def test_a_finished_run_goes_on_with_more_epochs(tmp_path, shape):
    (calm := tmp_path / "calm").mkdir()
    arguments = {"shape": shape, "dropout": 0.0}
    expected = launch(calm, shaped, 1, "--seed", 1, **arguments).finished()
    launch(tmp_path, shaped, 1, "--seed", 1, epochs=2, **arguments).finished()
    assert checkpoints(tmp_path) == [10]
    resumed = resume(tmp_path, shaped, 1, **arguments).finished()
    torch.testing.assert_close(resumed.results, expected.results, rtol=1e-12, atol=1e-14)


def test_with_nothing_to_resume_it_starts_afresh(tmp_path):
    launched = resume(tmp_path, cases.train, 2, name="momentum").finished()
    assert "starts afresh" in launched.stderr
    cases.assert_matches_plain(launched.results, "momentum")


def test_a_finished_run_is_left_alone(tmp_path):
    flags = (1, "--checkpoint-every", "never")
    launch(tmp_path, cases.train, *flags, name="momentum").finished()
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    assert "finished already" in resume(tmp_path, cases.train, *flags, name="momentum").stderr
    other = resume(tmp_path, cases.train, *flags, name="adamw")
    assert other.status and "no checkpoint to go on from" in other.stderr
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"width": 8}, "the model's 0.0.weight is float64 [16, 8] there, and float64 [8, 8] here"),
        ({"samples": 60}, "the dataset's length is 50 there, and 60 here"),
        ({"epochs": 1}, "no fewer epochs"),
    ],
)
def test_a_checkpoint_of_another_script_is_refused_and_kept(tmp_path, change, phrase):
    interrupt(tmp_path, shaped, 1, after=7, shape="epochs")
    refused = resume(tmp_path, shaped, 2, shape="epochs", **change)
    assert refused.status == 1 and phrase in refused.stderr
    assert checkpoints(tmp_path) == [7]
    resume(tmp_path, shaped, 1, shape="epochs").finished()


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    launch(tmp_path, cases.train, 2, "--checkpoint-every", "1steps", name="momentum").finished()
    assert checkpoints(tmp_path) == [10, 11, 12]
    (model,) = (tmp_path / "run" / "checkpoints").glob("*-12/model.safetensors")
    torch.testing.assert_close(load_file(model), cases.plain("momentum")["model"])
    model.write_bytes(model.read_bytes()[:-1] + b"\x55")
    (tmp_path / "run" / "model.safetensors").unlink()
    resumed = resume(tmp_path, cases.train, 2, name="momentum").finished()
    assert "is damaged" in resumed.stderr and "resuming at step 11" in resumed.stderr
    assert_ends_as_plain(resumed.results, "momentum")


def fill_the_disk():
    write = sections.write

    def write_until_full(frozen, folder, name):
        if folder.name.endswith("2") and name == "run":
            return Path("/dev/full").write_bytes(bytes(1 << 16))
        return write(frozen, folder, name)

    sections.write = write_until_full
    return cases.train("momentum")


def test_a_full_disk_costs_one_checkpoint_and_is_told(tmp_path):
    launched = launch(tmp_path, fill_the_disk, 2, "--checkpoint-every", "4steps").finished()
    assert "(No space left on device); that of step 4 is kept" in launched.stderr
    assert len(os.listdir(tmp_path / "run" / "checkpoints")) == 2
    assert checkpoints(tmp_path) == [4, 12]
    cases.assert_matches_plain(launched.results, "momentum")


def signalled(number, everyone):
    def at(place, run):
        if place == "forward" and run.steps == 5 and address() == 0 and once("signal"):
            wait_for(lambda: '"steps":5' in Path("run/events.jsonl").read_text())
            for process in [launcher(), *launcher().children(recursive=True) * everyone]:
                process.send_signal(number)
            wait_for(lambda: said("writing a checkpoint"))

    return cases.train("momentum", at)


@pytest.mark.parametrize(
    ("number", "everyone", "flags"),
    [(signal.SIGINT, False, ()), (signal.SIGTERM, True, ()), (signal.SIGTERM, True, SERVERS)],
)
def test_a_signal_ends_the_run_with_a_checkpoint(tmp_path, number, everyone, flags):
    arguments = {"number": number, "everyone": everyone}
    stopped = launch(tmp_path, signalled, 2, *flags, **arguments)
    assert stopped.status == 128 + number, stopped.stderr
    assert checkpoints(tmp_path) == [stopped.events("update")[-1]["steps"]] == [6]
    resumed = resume(tmp_path, signalled, 2, **arguments).finished()
    assert_ends_as_plain(resumed.results, "momentum")


def lose_the_state(victim):
    def at(place, run):
        if place == "forward" and run.steps == 6 and address() == 0 and once("state"):
            wait_for(checkpoints)
            family = launcher().children()[0].children()
            family.sort(key=lambda process: process.pid)
            family[victim].kill()
            family[victim].wait(60)

    return cases.train("momentum", at)


@pytest.mark.parametrize(
    ("workers", "flags", "victim"), [(1, (), 0), (2, SERVER, 2), (2, SERVERS, 4)]
)
def test_a_run_that_loses_its_state_goes_back_by_itself(tmp_path, workers, flags, victim):
    flags = (*flags, "--max-restarts", 1, "--checkpoint-every", "5steps")
    launched = launch(tmp_path, lose_the_state, workers, *flags, victim=victim).finished()
    assert [event["steps"] for event in launched.events("resumed")] == [5]
    assert_ends_as_plain(launched.results, "momentum")


def rival():
    import subprocess
    import sys

    command = [sys.executable, "-m", "paceline", "run", "--out", "run", "--resume", __file__]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    cases.train("momentum")
    return second.returncode, second.stderr


def test_two_runs_cannot_share_a_folder(tmp_path):
    status, text = launch(tmp_path, rival, 1).finished().results[0]
    assert status and "is in use by another run" in text


@pytest.mark.parametrize("flags", [(), SERVER])
def test_a_run_folder_of_format_1_is_resumed(tmp_path, flags):
    """It was left by `until_power_cut("adamw", 6)` on two workers and two servers."""
    shutil.copytree(FIXTURE, tmp_path / "run")
    assert json.loads((FIXTURE / "settings.json").read_text())["format"] == 1
    resumed = resume(tmp_path, cases.train, 2, *flags, name="adamw").finished()
    assert "resuming at step 6" in resumed.stderr
    expected = cases.plain("adamw")["model"]
    torch.testing.assert_close(resumed.results[0]["model"], expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "hosts"), [("wide_clipped", "aab"), ("edits", None), ("own_optimizer", "ab")]
)
def test_a_checkpoint_at_every_step_changes_nothing(tmp_path, name, hosts):
    flags = (len(hosts or "aa"), "--checkpoint-every", "1steps")
    launched = launch(tmp_path, cases.train, *flags, hosts=hosts, name=name).finished()
    assert [event["steps"] for event in launched.events("checkpoint")] == list(range(1, 13))
    cases.assert_matches_plain(launched.results, name)
