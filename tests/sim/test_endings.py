"""How a simulated run fails, and what it refuses."""

import multiprocessing
import signal
import sys
from functools import partial

import pytest
import torch
from live.test_loop import learn, problem
from sim.simulating import machines, simulate
from torch import nn
from torch.optim import SGD, Adagrad

import paceline
from paceline.worker import placement


def train(action=lambda: None, after=lambda: None):
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader, epochs=2):
            learn(run, batch)
            if run.steps == 3:
                action()
    after()


def test_when_all_have_died_the_run_has_failed(tmp_path):
    run = simulate(tmp_path, train, machines(2, die=1.7)).failed_with("no worker is left")
    assert (run.seconds, run.log[-1]["finished"]) == (1.7, False)
    assert not (run.folder / "model.safetensors").exists()


@pytest.mark.parametrize("strategy", ["sync", "async:look_ahead=true"])
def test_an_exception_is_shown_and_nothing_is_saved(tmp_path, strategy):
    run = simulate(tmp_path, partial(train, lambda: 1 / 0), machines(2), strategy)
    run.failed_with("the script raised ZeroDivisionError")
    assert any("Traceback" in line and "1 / 0" in line for line in run.lines)
    assert not (run.folder / "model.safetensors").exists() and placement.current is None


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        (lambda: None, "before it reached paceline.join"),
        (partial(train, partial(sys.exit, 3)), "exited with 3"),
        (partial(train, after=train), "a second time"),
    ],
)
def test_a_script_that_does_not_finish_fails(tmp_path, script, phrase):
    simulate(tmp_path, script, machines(2)).failed_with(phrase)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("action", "number"),
    [(partial(signal.raise_signal, signal.SIGTERM), signal.SIGTERM), (interrupt, signal.SIGINT)],
)
def test_an_interruption_closes_the_log(tmp_path, action, number):
    handler = signal.getsignal(number)
    run = simulate(tmp_path, partial(train, action), machines(2))
    assert (run.status, run.log[-1]["reason"]) == (128 + number, f"interrupted by {number.name}")
    assert signal.getsignal(number) == handler


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_scripts_own_processes_can_still_be_terminated(tmp_path):
    def script():
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        return child.exitcode

    assert simulate(tmp_path, script, machines(1)).result == -signal.SIGTERM


def hooked(parameters, lr):
    optimizer = SGD(parameters, lr)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def joining(layer=lambda: nn.Linear(2, 2), optimizer=SGD, **options):
    model = layer()
    with paceline.join(model, optimizer(model.parameters(), lr=0.1), **options):
        pass


@pytest.mark.parametrize(
    ("strategy", "arguments", "phrase"),
    [
        ("hogwild", {"optimizer": hooked}, "known to step in place"),
        ("hogwild", {"layer": partial(nn.Embedding, 3, 2, max_norm=1)}, "max_norm="),
        ("diloco", {"optimizer": hooked}, "an optimizer of its own"),
        ("easgd:mode=lock-free", {"optimizer": hooked}, "an optimizer of its own"),
        ("gossip", {"optimizer": hooked}, "an optimizer of its own"),
        ("easgd:momentum=0.9", {"optimizer": partial(SGD, momentum=0.9)}, "one of the two"),
        ("lbfgs", {"optimizer": partial(SGD, weight_decay=0.1)}, "Set weight_decay=0"),
        ("lbfgs", {"optimizer": partial(SGD, maximize=True)}, "put both in the loss"),
        ("lbfgs", {"clip_norm": 1.0}, "Remove clip_norm="),
        ("lbfgs", {"layer": partial(nn.Linear, 2, 2, dtype=torch.cfloat)}, "real parameters"),
        ("sync:via=allreduce", {"layer": partial(nn.Embedding, 3, 2, sparse=True)}, "via=server"),
    ],
)
def test_what_does_not_go_together_is_refused(tmp_path, strategy, arguments, phrase):
    simulate(tmp_path, partial(joining, **arguments), machines(2), strategy).failed_with(phrase)
    if strategy == "lbfgs":
        with pytest.raises(paceline.UsageError, match=phrase):
            joining(strategy=strategy, **arguments)


def test_hogwild_refuses_a_model_on_a_device(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.state.replica.Replica.devices", {torch.device("cuda")})
    simulate(tmp_path, joining, machines(2), "hogwild").failed_with("on another device")


@pytest.mark.parametrize(
    ("strategy", "phrase"),
    [("lbfgs", "one update an epoch"), ("async:look_ahead=true", "look_ahead has no effect")],
)
def test_what_has_no_effect_is_remarked_on(tmp_path, strategy, phrase):
    run = simulate(tmp_path, partial(joining, optimizer=Adagrad), machines(2), strategy)
    assert sum(phrase in line for line in run.finished().lines) == 1
