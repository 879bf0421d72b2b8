"""The server strategies and the simulator with the model on a GPU, against oracles on the CPU."""

import dataclasses
import json
from functools import partial
from unittest import mock

import pytest
import torch
from live import adaptive_rule, replaying
from live.launching import launch
from sim.simulating import UNEVEN, machines, simulate
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.gpu

ROWS = [
    ("softsync:n=2,look_ahead=true", "normed"),
    ("dc-asgd:adaptive=true", "sparse"),
    ("downpour:fetch=2,push=3", "normed"),
    ("backup", "scheduled"),
]
LOCAL = [("diloco:steps=3", "normed"), ("easgd:steps=2", "sgd"), ("gossip", "normed")]
ADAPTIVE = [("adaptive", "crowded"), ("adaptive", "scheduled"), ("adaptive", "sparse")]


def on_gpu(name):
    case = replaying.build(name)
    case.model.cuda()

    def loss(model, batch):
        return case.loss(model, tree_map_only(torch.Tensor, torch.Tensor.cuda, batch))

    with mock.patch.object(replaying, "build", lambda _: dataclasses.replace(case, loss=loss)):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, replaying.train(name))


@pytest.mark.parametrize(
    ("strategy", "name"), [*ROWS, *ADAPTIVE, ("sync", "normed"), ("lbfgs", "sgd"), *LOCAL]
)
def test_a_simulation_is_the_same_as_on_the_cpu(tmp_path, strategy, name):
    gpu, cpu = (
        simulate(tmp_path, partial(function, name), UNEVEN, strategy).finished().result
        for function in (on_gpu, replaying.train)
    )
    torch.testing.assert_close(gpu, cpu, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(("strategy", "name"), ROWS + ADAPTIVE[:2])
def test_the_log_of_a_live_run_explains_the_weights(tmp_path, strategy, name):
    run = launch(tmp_path, on_gpu, 2, "--strategy", strategy, hosts="ab", name=name).finished()
    log = [*map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines())]
    if strategy == "adaptive":
        expected, _ = adaptive_rule.replay(name, log)
        torch.testing.assert_close(run.results[0]["model"], expected, rtol=1e-6, atol=1e-8)
    else:
        replaying.assert_explained(name, log, list(run.results.values()), exact=False)


def test_hogwild_is_refused(tmp_path):
    simulate(tmp_path, partial(on_gpu, "sgd"), UNEVEN, "hogwild").failed_with("another device")


@pytest.mark.parametrize(
    ("strategy", "workers", "codec"),
    [
        ("sync:balance=false", 2, "dgc:ratio=0.2,warmup=3"),
        ("sync:balance=false", 2, "powersgd:rank=1"),
        ("sync:balance=false", 2, "factors"),
        ("sync:balance=false,via=server", 2, "top-k:ratio=0.3"),
        ("sync:balance=false,via=server", 2, "1bit"),
        ("diloco:steps=3", 1, "top-k:ratio=0.3"),
        ("easgd:steps=2", 1, "none"),
        ("gossip", 1, "none"),
    ],
)
def test_a_live_run_is_the_one_simulated_on_the_cpu(tmp_path, strategy, workers, codec):
    flags = ["--strategy", strategy, "--compress", codec]
    live = launch(tmp_path, on_gpu, workers, *flags, name="scheduled").finished()
    function = partial(replaying.train, "scheduled")
    expected = simulate(tmp_path, function, machines(workers), strategy, compress=codec).result
    torch.testing.assert_close(live.results[0]["model"], expected["model"], rtol=1e-4, atol=1e-6)
