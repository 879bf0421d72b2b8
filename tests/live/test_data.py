"""A piece holds the samples that it is said to, and they mean the same on every worker."""

import ast
import os
import random
import signal
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from live import cases
from live.interrupting import checkpoints, cut_power, die, once, said, wait_for
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from live.test_loop import CLOSE, learn, sgd_step
from live.test_resume import interrupt, resume
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info

import paceline
from paceline.worker import placement

EPOCHS = 3


def problem(count=64):
    torch.manual_seed(0)
    model = cases.mlp()
    return model, torch.optim.SGD(model.parameters(), 0.1), *cases.points(count).tensors


def plain(between=lambda model, x, y: None, epochs=EPOCHS):
    model, optimizer, x, y = problem()
    for _ in range(epochs):
        for batch in zip(x.split(8), y.split(8), strict=True):
            sgd_step(model, optimizer, batch)
        between(model, x, y)
    return model.state_dict()


def assert_plain(run, **options):
    assert run.finished().results
    for result in run.results.values():
        torch.testing.assert_close(result, plain(**options), **CLOSE)


class Failing(TensorDataset):
    """Once training has begun, the first load of sample 52 stalls, or kills its process."""

    how = None

    def __getitem__(self, index):
        if index == 52 and Path("training").exists() and once(self.how):
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for(lambda: said("is lost"))
        return super().__getitem__(index)


def loading(how):
    model, optimizer, x, y = problem()
    Failing.how = how
    loader = DataLoader(Failing(x, y), 8, num_workers=2, timeout=2 * (how == "stall"))
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(loader):
                Path("training").touch()
                learn(run, batch)
    return model.state_dict()


@pytest.mark.parametrize("how", ["stall", "kill"])
def test_a_loader_that_fails_costs_its_worker_and_shifts_no_batch(tmp_path, how):
    run = launch(tmp_path, loading, 2, "--strategy", "sync:balance=false", how=how)
    assert (tmp_path / f"fired-{how}").exists()
    assert ["DataLoader" in event["reason"] for event in run.events("lost")] == [True]
    assert_plain(run)


class Held(Dataset):
    """Sample 12 is held back for as long as the file `hold` exists."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 40

    def __getitem__(self, index):
        while index == 12 and (self.folder / "hold").exists():
            time.sleep(0.01)
        return index


def test_a_timeout_after_a_break_is_raised_and_the_next_epoch_is_whole(tmp_path):
    model = torch.nn.Linear(1, 1)
    loader = DataLoader(Held(tmp_path), 4, num_workers=1, persistent_workers=True, timeout=0.5)
    (tmp_path / "hold").touch()

    def epoch(most=None):
        firsts = []
        for ids in run.batches(loader):
            firsts.append(int(ids[0]))
            run.step(run.backward(ids[:, None].float(), None, loss_fn=lambda out, _: out.mean()))
            if len(firsts) == most:
                break
        return firsts

    with paceline.join(model, torch.optim.SGD(model.parameters(), 1e-4)) as run:
        assert epoch(most=3) == [0, 4, 8]  # the batch from 12 on has been asked for
        with pytest.raises(RuntimeError, match="timed out"):
            try:
                epoch()
            finally:
                (tmp_path / "hold").unlink()
        assert epoch() == list(range(0, 40, 4))


def changing_shares():
    model, optimizer, x, y = problem(960)
    loader, pieces = DataLoader(TensorDataset(x, y, torch.arange(960)), 32, num_workers=2), []
    with paceline.join(model, optimizer) as run:
        report_seconds_a_row(run, 1, 3)
        for x, y, ids in run.batches(loader):
            pieces.append(ids.tolist())
            learn(run, (x, y))
    return pieces


def test_prefetched_pieces_give_way_to_new_shares(tmp_path):
    run = launch(tmp_path, changing_shares, 2).finished()
    leases = [lease for update in run.events("update") for lease in update["contributions"]]
    assert len({lease["samples"] for lease in leases}) > 1
    for rank, pieces in run.results.items():
        spans = [lease["span"] for lease in leases if lease["worker"] == rank]
        assert pieces == [list(range(32 * b + start, 32 * b + stop)) for b, start, stop in spans]


def differing(what=None, who="worker 1", after=0, epochs=EPOCHS, check=True, processes=0):
    model, optimizer, x, y = problem()
    late = placement.current.life > 0
    odd = {"worker 1": address() == 1, "joiner": late, "all": True}[who]
    if odd and what:
        x, y = {
            "inputs": (x.flip(0), y),
            "labels": (x, (y + 1) % 3),
            "scale": (x * 1.1, y),
            "rounding": (x * (1 + 1e-15), y),
        }[what]
    loader = DataLoader(TensorDataset(x, y), 8, num_workers=processes)
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(epochs):
            for batch in run.batches(loader, check_data=check):
                if after:
                    cut_power(run, after)
                if who == "joiner":
                    die(run, 1, 2)
                    time.sleep(0.3 * (run.steps > 2 and not said("could not join")))
                learn(run, batch)
    return model.state_dict()


@pytest.mark.parametrize(
    ("what", "field", "options", "flags"),
    [
        ("inputs", "batch[0] of", {}, ()),
        ("labels", "batch[1] of", {"processes": 1}, ()),
        ("scale", "batch[0] of", {}, ("--strategy", "sync:via=server")),
    ],
)
def test_other_data_of_the_same_length_is_refused_before_a_step(
    tmp_path, what, field, options, flags
):
    run = launch(tmp_path, differing, 2, *flags, what=what, **options)
    run.failed_with("worker 1 raised", "differs from the main worker's", field, "check_data=False")
    assert not (tmp_path / "run").exists()  # as after any launch that has not trained


def test_data_that_differs_by_rounding_passes(tmp_path):
    assert_plain(launch(tmp_path, differing, 2, what="rounding"))


def test_a_joiner_with_other_data_is_turned_away(tmp_path):
    run = launch(tmp_path, differing, 2, "--max-restarts", 1, what="labels", who="joiner")
    (refusal,) = run.events("refused")
    assert "differs from the run's: batch[1]" in refusal["reason"] and not run.events("joined")
    assert_plain(run)


@pytest.mark.parametrize("finished", [False, True])
def test_a_resume_with_other_data_is_refused_and_loses_nothing(tmp_path, finished):
    if finished:
        launch(tmp_path, differing, 2, epochs=2).finished()
    else:
        interrupt(tmp_path, differing, 2, after=11)
    before = checkpoints(tmp_path)
    refused = resume(tmp_path, differing, 1, what="labels", who="all")
    refused.failed_with("differs from the checkpoint's: batch[1]")
    assert checkpoints(tmp_path) == before
    assert_plain(resume(tmp_path, differing, 2))


def test_a_difference_that_is_meant_can_be_let_through(tmp_path):
    interrupt(tmp_path, differing, 1, after=8)
    run = resume(tmp_path, differing, 2, what="labels", who="all", check=False)
    shifts = cycle([1, 0, 0])  # after the first epoch of three
    assert_plain(run, between=lambda model, x, y: y.add_(next(shifts)).remainder_(3))


def changing(how, epochs=EPOCHS):
    """Every worker changes its labels at the top of the epoch."""
    model, optimizer, x, y = problem()
    loader, first = DataLoader(TensorDataset(x, y), 8), y.clone()
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(epochs):
            if how == "drawn":
                y.copy_(torch.from_numpy(np.random.randint(3, size=len(y))))
            elif how == "from the third":
                y.copy_((first + (epoch >= 2)) % 3)
            else:
                y.add_(1).remainder_(3)
            for batch in run.batches(loader):
                learn(run, batch)
    return model.state_dict()


def test_data_that_every_worker_draws_anew_for_each_epoch_passes(tmp_path):
    run = launch(tmp_path, changing, 2, how="drawn").finished()
    assert run.events("end")[0]["steps"] == 8 * EPOCHS


def test_a_longer_run_may_change_its_data_in_its_first_new_epoch(tmp_path):
    launch(tmp_path, changing, 1, how="from the third", epochs=2).finished()
    shifts = iter([0, 1, 0])
    run = resume(tmp_path, changing, 1, how="from the third")
    assert_plain(run, between=lambda model, x, y: y.add_(next(shifts)).remainder_(3))


def test_but_not_lose_what_the_skipped_epochs_did_to_it(tmp_path):
    launch(tmp_path, changing, 1, how="each time", epochs=2).finished()
    resume(tmp_path, changing, 1, how="each time").failed_with("skips the earlier epochs")


@torch.no_grad()
def relabel(model, x, y):
    y.copy_(model(x).argmax(1))


def relabelling(kept):
    model, optimizer, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), 8, num_workers=1)
    with paceline.join(model, optimizer, keep={"data": {"y": y}} if kept else None) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(loader):
                learn(run, batch)
            if run.is_main:
                relabel(model, x, y)
    return model.state_dict()


def test_data_that_only_the_main_worker_changes_is_refused_before_the_next_epoch(tmp_path):
    run = launch(tmp_path, relabelling, 2, kept=False).failed_with("batch[1]", "keep=")
    assert run.events("end")[0]["steps"] == 8


def test_in_keep_it_reaches_every_worker(tmp_path):
    assert_plain(launch(tmp_path, relabelling, 2, kept=True), between=relabel)


def class_numbers():
    model, optimizer, x, y = problem()
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(DataLoader(TensorDataset(x, y), 8)):
            learn(run, batch)
    return list({f"class {number}" for number in range(30)})


def test_a_set_has_one_order_in_every_process_of_every_launch(tmp_path):
    run = launch(tmp_path, class_numbers, 2, cold=True, environment={"PYTHONHASHSEED": "random"})
    code = 'print(list({f"class {number}" for number in range(30)}))'
    fixed = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": "0"})
    assert list(run.finished().results.values()) == [ast.literal_eval(fixed.decode())] * 2


MODULE_RNG = np.random.default_rng(1)


def _count():
    for seed in range(10**9):
        yield np.random.default_rng(seed).random()


class Noisy(Dataset):
    """Each sample comes with one random draw, from the source that `kind` names."""

    of_the_class = np.random.RandomState(2)

    def __init__(self, x, y, kind):
        self.x, self.y, self.kind = x, y, kind
        self.transforms = [{"python": random.Random(3)}, torch.Generator().manual_seed(4)]
        self.lazy = self.base = None
        self.hidden = _count()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        kinds = self.kind.split("+")
        return self.x[index], self.y[index], torch.tensor([self.draw(k, index) for k in kinds])

    def draw(self, kind, index):
        self.lazy = self.lazy or np.random.default_rng(5)
        return {
            "numpy": np.random.random,
            "torch": lambda: float(torch.rand((), dtype=torch.float64)),
            "python": random.random,
            "module": MODULE_RNG.random,
            "class": self.of_the_class.random,
            "nested": self.transforms[0]["python"].random,
            "generator": lambda: float(
                torch.rand((), generator=self.transforms[1], **cases.DOUBLE)
            ),
            "lazy": self.lazy.random,
            "unseeded": np.random.default_rng().random,
            "loader seed": lambda: np.random.default_rng([self.base, index]).random(),
            "rare": lambda: float(random.SystemRandom().random() < 0.03),
            "hidden": lambda: next(self.hidden),
        }[kind]()


def seed_by_number(number):
    for seed in (np.random.seed, torch.manual_seed, random.seed):
        seed(42 + number)
    get_worker_info().dataset.base = get_worker_info().seed


def augmenting(kind, after=0, processes=0, persistent=False, seeds=None):
    """`seeds` is where the script seeds the global generators."""
    model, optimizer, x, y = problem()
    torch.set_default_dtype(torch.float64)
    options = {"persistent_workers": persistent, "worker_init_fn": seed_by_number}
    loader = DataLoader(Noisy(x, y, kind), 8, shuffle=True, num_workers=processes, **options)

    def seed(place, number):
        for each in (np.random.seed, torch.manual_seed, random.seed) if seeds == place else ():
            each(number)

    with paceline.join(model, optimizer) as run, open(f"draws-{os.getpid()}", "w", 1) as file:
        for epoch in run.epochs(EPOCHS):
            seed("epoch", epoch)
            for x, y, draws in run.batches(loader):
                if after:
                    cut_power(run, after)
                seed("before the body", run.steps)
                print(*draws.flatten().tolist(), float(torch.rand(())), file=file)
                learn(run, (x, y))
                seed("after the body", run.steps)


GLOBAL = "numpy+torch+python"
OWN = "module+class+nested+generator+lazy"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (f"{GLOBAL}+{OWN}", {"seeds": "epoch"}),
        (f"{GLOBAL}+{OWN}", {"processes": 2, "seeds": "epoch"}),
        (f"{GLOBAL}+{OWN}", {"processes": 1, "persistent": True}),
        (GLOBAL, {"seeds": "after the body"}),
        ("unseeded+loader seed", {"processes": 1}),
    ],
    ids=str,
)
def test_no_worker_and_no_resumed_run_repeats_a_draw(tmp_path, kind, options):
    interrupt(tmp_path, augmenting, 2, after=11, kind=kind, **options)
    resume(tmp_path, augmenting, 3, kind=kind, **options).finished()
    pieces = [line.split() for path in tmp_path.glob("draws-*") for line in path.open()]
    draws = [draw for piece in pieces for draw in piece]
    assert len(draws) - len(pieces) == EPOCHS * 64 * len(kind.split("+"))
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("kind", ["rare", "loader seed"])
def test_randomness_that_a_few_loads_do_not_show_passes(tmp_path, kind):
    launch(tmp_path, augmenting, 3, kind=kind, processes=1).finished()


def test_a_generator_that_cannot_be_seeded_apart_is_refused(tmp_path):
    run = launch(tmp_path, augmenting, 2, kind="hidden", processes=2)
    run.failed_with("batch[2] changes each time", "repeat each other's random draws")


def test_a_body_that_seeds_all_workers_alike_is_refused(tmp_path):
    run = launch(tmp_path, augmenting, 2, kind="numpy", seeds="before the body")
    run.failed_with("draw the same random numbers", "global generator of torch", "run.rank")


def mixing():
    """Worker 1's first two pieces are redone by worker 0, under the same seeds."""
    model, optimizer, x, y = problem()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(2):
            for number, batch in enumerate(run.batches(DataLoader(TensorDataset(x, y), 8))):
                np.random.beta(1, 1)
                spoils = run.rank == 1 and number == 0
                learn(run, (batch[0] * float("nan") if spoils else batch[0], batch[1]))
    return model.state_dict()


def test_a_piece_that_is_redone_may_draw_what_it_drew(tmp_path):
    run = launch(tmp_path, mixing, 2, "--strategy", "sync:balance=false")
    assert [event["retried"] for event in run.events("non-finite")] == [True, True]
    assert_plain(run, epochs=2)
