"""Strategies with a model for each worker, with real processes."""

import json

import pytest
import torch
from live import cases, local_models, replaying
from live.faults import fired
from live.launching import launch
from live.test_server_strategies import train


@pytest.mark.parametrize(
    ("strategy", "name", "servers", "hosts", "victim"),
    [
        ("local-sgd:steps=2", "normed", 2, "aab", 0),
        ("diloco:steps=2", "adamw", 1, "aab", 2),
        ("diloco:steps=2,balance=false", "wide", 1, "ab", None),
        ("local-sgd:steps=3", "restarted", 1, "ab", None),
        ("easgd:steps=2,momentum=0.9", "sgd", 2, "aab", 0),
        ("easgd:mode=sync,steps=2", "normed", 1, "aab", 1),
        ("easgd:mode=lock-free,steps=3", "normed", 1, "a", None),
    ],
)
def test_the_log_explains_the_weights(tmp_path, strategy, name, servers, hosts, victim):
    flags = ["--strategy", strategy, "--servers", servers]
    run = launch(tmp_path, train, len(hosts), *flags, hosts=hosts, name=name, victim=victim)
    assert fired(run.finished().folder) == ([] if victim is None else [victim])
    log = [*map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines())]
    local_models.assert_explained(name, log, list(run.results.values()), exact=False)


def test_a_lock_free_centre_is_shared_and_outlives_a_worker(tmp_path):
    flags = ["--strategy", "easgd:mode=lock-free,steps=2"]
    run = launch(tmp_path, train, 3, *flags, name="learnable", victim=0).finished()
    first, second = run.events("epoch")
    assert fired(tmp_path) == [0] and first["samples"] == second["samples"] == 600
    assert second["metrics"]["loss"] < first["metrics"]["loss"]
    one, other = (result["model"] for result in run.results.values())
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert not torch.allclose(one["0.weight"], replaying.build("learnable").model[0].weight)


def edited():
    return cases.train("edits")


def test_a_worker_has_its_optimizers_state_between_epochs(tmp_path):
    run = launch(tmp_path, edited, 1, "--strategy", "local-sgd:steps=3").finished()
    cases.assert_matches_plain(run.results, "edits")
