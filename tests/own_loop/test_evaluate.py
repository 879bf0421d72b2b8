"""`run.evaluate` gives the means over all validation rows. The oracle takes them as one batch."""

import copy
import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from live.interrupting import checkpoints, cut_power, die, once, wait_for
from live.launching import address, launch
from own_loop.scripts.common import points
from sim.simulating import UNEVEN, simulate
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline import UsageError

ROWS, BATCHES = 53, 11  # of five rows, and the last of three


class Setup:
    def __init__(self, **loading):
        torch.manual_seed(0)
        layers = nn.Linear(8, 6), nn.Tanh(), nn.Dropout(0.0), nn.Linear(6, 3)
        self.model = nn.Sequential(*layers).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.2)
        self.loader = DataLoader(points(48), 12, shuffle=True)
        self.validation = DataLoader(points(ROWS), 5, **loading)
        self.pairs = []  # of what run.evaluate has said, and the oracle
        self.computed = 0

    def score(self, batch):
        assert not (self.model.training or torch.is_grad_enabled())
        self.computed += 1
        logits = self.model(batch[0])
        right = logits.argmax(1) == batch[1]
        return {"loss": F.cross_entropy(logits, batch[1]), "accuracy": right.double().mean()}

    def oracle(self):
        x, y = self.validation.dataset.tensors
        logits = copy.deepcopy(self.model).eval()(x)
        right = int((logits.argmax(1) == y).sum())
        return {"loss": F.cross_entropy(logits, y).item(), "accuracy": right / ROWS}

    def check(self, run, score=None):
        self.pairs.append((run.evaluate(self.validation, score or self.score), self.oracle()))

    def step(self, run, x, y, form="script"):
        if form == "run":
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
        else:
            F.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def result(self):
        return {"pairs": self.pairs, "computed": self.computed, "model": self.model.state_dict()}


def assert_exact(result, calls=None):
    assert len(result["pairs"]) == calls if calls is not None else result["pairs"]
    for actual, expected in result["pairs"]:
        assert actual == pytest.approx(expected, rel=1e-12)


def everywhere(form="script", evaluates=True, **loading):
    setup = Setup(**loading)
    with paceline.join(setup.model, setup.optimizer) as run:
        check = (lambda: setup.check(run)) if evaluates else lambda: None
        check()
        for _ in run.epochs(2):
            for number, (x, y) in enumerate(run.batches(setup.loader)):
                setup.step(run, x, y, form)
                if number == 1:
                    check()
            check()
        check()
    check()
    return setup.result() | {"metrics": run.metrics, "steps": run.steps}


def streams():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize("form", ["script", "run"])
def test_without_a_launcher_it_leaves_no_trace(form):
    result = everywhere(form, shuffle=True)
    assert_exact(result, calls=7)
    after = torch.get_rng_state()
    plain = everywhere(form, evaluates=False)
    for key in ("model", "metrics", "steps"):
        torch.testing.assert_close(result[key], plain[key], rtol=0, atol=0)
    assert torch.equal(after, torch.get_rng_state())


def test_modes_and_generators_are_put_back_even_after_an_error():
    setup = Setup(shuffle=True, generator=torch.Generator().manual_seed(5))
    teacher = nn.Dropout()
    setup.model[2].eval()
    run = paceline.join(setup.model, setup.optimizer, keep={"teacher": teacher})
    before = streams(), setup.validation.generator.get_state().tolist()

    def score(batch):
        assert not teacher.training
        raise KeyError(torch.rand(()) + np.random.rand() + random.random())

    with run, pytest.raises(KeyError):
        run.evaluate(setup.validation, score)
    assert (streams(), setup.validation.generator.get_state().tolist()) == before
    assert [module.training for module in (*setup.model, teacher)] == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("kind", [list, iter, lambda rows: DataLoader(rows, batch_size=None)])
def test_weights_and_names_that_only_some_batches_have(kind):
    setup, batches = Setup(), [torch.tensor(each) for each in ([1.0, 2, 0], [0.0], [6.0])]

    def score(batch):
        return {"mean": batch[batch > 0].mean()} | ({"late": 3} if batch[0] == 6 else {})

    with paceline.join(setup.model, setup.optimizer) as run:
        means = run.evaluate(kind(batches), score, weight=lambda batch: (batch > 0).sum())
    assert means == {"mean": 3.0, "late": 3.0}


@pytest.mark.parametrize(
    ("batches", "score", "phrase"),
    [
        ([], dict, "got no batches"),
        (3, dict, "needs batches"),
        ([torch.ones(2)], None, "functions of a batch"),
        ([torch.ones(2)], torch.mean, "Return numbers by name"),
        (["text"], dict, "Pass weight="),
    ],
)
def test_bad_arguments_are_refused(batches, score, phrase):
    setup = Setup()
    with (
        paceline.join(setup.model, setup.optimizer) as run,
        pytest.raises(UsageError, match=phrase),
    ):
        run.evaluate(batches, score)


def test_all_workers_get_the_same_and_no_batch_is_computed_twice(tmp_path):
    results = launch(tmp_path, everywhere, 3, shuffle=True).finished().results
    plain = everywhere(evaluates=False)
    for result in results.values():
        assert_exact(result, calls=7)
        assert [pair[0] for pair in result["pairs"]] == [pair[0] for pair in results[0]["pairs"]]
        torch.testing.assert_close(result["model"], plain["model"], rtol=0, atol=1e-10)
    # After the block each worker is on its own.
    assert sum(result["computed"] for result in results.values()) == (6 + 3) * BATCHES


def together(victim, inside, **loading):
    """No worker goes on from its first batch until each has one, which only sharing can give."""
    setup = Setup(**loading)

    def score(batch):
        Path(f"began-{address()}").touch()
        wait_for(lambda: len(list(Path().glob("began-*"))) == 3)
        if address() == victim and once("victim"):
            os.kill(os.getpid(), signal.SIGKILL)
        return setup.score(batch)

    run = paceline.join(setup.model, setup.optimizer)
    for epoch in run.epochs(2):
        for x, y in run.batches(setup.loader):
            setup.step(run, x, y)
            if inside and run.steps == 1:
                setup.check(run, score)
        if not (inside or epoch):
            setup.check(run, score)
    return setup.result()


@pytest.mark.parametrize(("victim", "inside"), [(0, False), (1, True)])
def test_the_batches_of_a_lost_worker_are_dealt_again(tmp_path, victim, inside):
    results = launch(tmp_path, together, 3, victim=victim, inside=inside).finished().results
    assert (tmp_path / "fired-victim").exists() and len(results) == 2
    for result in results.values():
        assert_exact(result, calls=1)
    assert sum(result["computed"] for result in results.values()) == BATCHES


def test_a_loader_with_processes_reads_ahead(tmp_path):
    run = launch(tmp_path, together, 3, victim=None, inside=False, num_workers=1)
    for result in run.finished().results.values():
        assert_exact(result, calls=1)
    assert sum(result["computed"] for result in run.results.values()) == BATCHES


def unlike():
    setup = Setup()
    run = paceline.join(setup.model, setup.optimizer)
    for _ in run.epochs(2):
        for x, y in run.batches(setup.loader):
            setup.step(run, x, y)
            if run.every(3):
                setup.check(run)
        shared, setup.validation = setup.validation, DataLoader(points(ROWS), 5)
        setup.validation.dataset.tensors[0].add_(run.rank)
        setup.check(run)
        setup.validation = shared
        if run.is_main:
            setup.check(run)
        setup.check(run)  # the others come to this only once the main worker is through
    return setup.result()


def test_the_main_worker_may_call_it_alone_and_each_may_have_data_of_its_own(tmp_path):
    results = launch(tmp_path, unlike, 2).finished().results
    assert_exact(results[0], calls=8)
    assert_exact(results[1], calls=4)


def failing():
    setup = Setup()
    run = paceline.join(setup.model, setup.optimizer)

    def score(batch):
        if run.rank == 1 and once("error"):
            raise ArithmeticError
        wait_for(Path("fired-error").exists)
        return setup.score(batch)

    with suppress(ArithmeticError):
        setup.check(run, score)
    for x, y in run.batches(setup.loader):
        setup.step(run, x, y)
    return setup.result()


def test_a_worker_that_catches_an_error_gives_its_batches_back(tmp_path):
    results = launch(tmp_path, failing, 2).finished().results
    assert_exact(results[0], calls=1)
    assert (results[0]["computed"], results[1]["pairs"]) == (BATCHES, [])


@pytest.mark.parametrize(
    "flags",
    [
        ("--strategy", "sync"),
        ("--strategy", "async"),
        ("--strategy", "local-sgd:steps=2"),
        ("--strategy", "gossip"),
        ("--parallel", "pipeline:stages=2"),
    ],
    ids=lambda flags: flags[1],
)
def test_under_run_step_with_other_strategies_and_a_split(tmp_path, flags):
    results = launch(tmp_path, everywhere, 2, *flags, form="run").finished().results
    for result in results.values():
        assert_exact(result)


def test_in_the_simulator(tmp_path):
    run = simulate(tmp_path, lambda: everywhere("run"), UNEVEN, "async")
    assert_exact(run.result)


def interrupted(how):
    setup = Setup()
    run = paceline.join(setup.model, setup.optimizer)
    for _ in range(4):
        for x, y in run.batches(setup.loader):
            cut_power(run, 10) if how == "resume" else die(run, 1, 9)
            setup.step(run, x, y)
        setup.check(run)
    return setup.result()


def test_a_resumed_script_gets_through_the_epochs_that_it_skips(tmp_path):
    launch(tmp_path, interrupted, 2, "--checkpoint-every", "10steps", how="resume")
    assert checkpoints(tmp_path)[-1] in (10, 11)
    (tmp_path / "resumed").touch()
    results = launch(tmp_path, interrupted, 2, "--resume", how="resume").finished().results
    (folder := tmp_path / "whole").mkdir()
    (folder / "resumed").touch()
    whole = launch(folder, interrupted, 1, how="resume").finished().results[0]
    for result in results.values():
        assert_exact(result, calls=4)
        torch.testing.assert_close(result["pairs"][2:], whole["pairs"][2:], rtol=0, atol=1e-10)


def test_so_does_a_joiner(tmp_path):
    flags = "--max-restarts", 1, "--min-workers", 2
    results = launch(tmp_path, interrupted, 2, *flags, how="join").finished().results
    assert (tmp_path / "fired-1").exists()
    assert_exact(results[1], calls=4)
    assert results[1]["pairs"][-1] == results[0]["pairs"][-1]
