"""The server strategies and the simulator with the model on a GPU, against oracles on the CPU."""

import dataclasses
import json
from functools import partial
from unittest import mock

import pytest
import torch
from live import adaptive_rule, replaying
from live.launching import launch
from sim.simulating import UNEVEN, simulate
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.gpu

ROWS = [
    ("softsync:n=2,look_ahead=true", "normed"),
    ("dc-asgd:adaptive=true", "sparse"),
    ("downpour:fetch=2,push=3", "normed"),
    ("backup", "scheduled"),
]
ADAPTIVE = [("adaptive", "crowded"), ("adaptive", "scheduled"), ("adaptive", "sparse")]


def on_gpu(name):
    case = replaying.build(name)
    case.model.cuda()

    def loss(model, batch):
        return case.loss(model, tree_map_only(torch.Tensor, torch.Tensor.cuda, batch))

    with mock.patch.object(replaying, "build", lambda _: dataclasses.replace(case, loss=loss)):
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, replaying.train(name))


@pytest.mark.parametrize(
    ("strategy", "name"), [*ROWS, *ADAPTIVE, ("sync", "normed"), ("lbfgs", "sgd")]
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
