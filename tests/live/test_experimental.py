"""Settings objects, and a script's own policy and codec."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from live.launching import launch
from live.test_loop import CLOSE, learn, problem, sgd_step
from live.test_strategies import BATCH, replay
from torch.utils.data import DataLoader

import paceline
from paceline import experimental
from paceline.codecs import CODECS, as_codec, decoding
from paceline.codecs.base import Context
from paceline.parallel.splits import as_split


@dataclass(frozen=True, kw_only=True)
class AnyK(experimental.Strategy):
    name = "any-k"
    k: int = 1

    def _policy(self):
        return AnyKPolicy(self.k)


class AnyKPolicy(experimental.Policy):
    def __init__(self, k):
        self.k = k

    def offer(self, worker, scene):
        return experimental.next_whole_batch(worker, scene)

    def due(self, scene):
        return len(scene.log.buffer) >= self.k

    def threshold(self, scene):
        return self.k


@dataclass(frozen=True, kw_only=True)
class InTurn(experimental.Selector):
    name = "in-turn"
    turns: int = 3

    def select(self, saved, steps):
        return torch.arange(len(saved)) % self.turns == steps % self.turns


def own_policy():
    experimental.register(AnyK)
    model, optimizer, loader = problem(count=200)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    options = {"strategy": AnyK(k=3), "batch_scheduler": schedule, "clip_norm": 1.0}
    with paceline.join(model, optimizer, **options) as run:
        for batch in run.batches(DataLoader(loader.dataset, BATCH), epochs=2):
            learn(run, batch)
    return model.state_dict()


def test_a_scripts_own_policy_decides(tmp_path):
    done = launch(tmp_path, own_policy, 2).finished()
    updates = done.events("update")
    assert [len(update["contributions"]) for update in updates] == [3] * 19 + [1]
    torch.testing.assert_close(done.results[0], replay(updates, summed=False), **CLOSE)


def test_a_coordinator_that_cannot_know_the_policy_is_refused(tmp_path):
    done = launch(tmp_path, own_policy, 1, "--servers", 2)
    assert done.status == 1 and "Leave out --servers" in done.stderr


def own_codec():
    model, optimizer, loader = problem(count=200)
    with paceline.join(model, optimizer, compress=experimental.register(InTurn)()) as run:
        for batch in run.batches(DataLoader(loader.dataset, 20)):
            learn(run, batch)
    return model.state_dict()


def test_a_scripts_own_codec_saves_up_what_it_leaves_out(tmp_path):
    model, optimizer, loader = problem(count=200)
    saved, steps = {p: torch.zeros_like(p) for p in model.parameters()}, 0

    def hold_back(*_):
        for p, sums in saved.items():
            sums += p.grad
            p.grad = sums * (torch.arange(p.numel()).view_as(p) % 3 == steps % 3)
            sums -= p.grad

    optimizer.register_step_pre_hook(hold_back)
    for batch in DataLoader(loader.dataset, 20):
        sgd_step(model, optimizer, batch)
        steps += 1
    results = launch(tmp_path, own_codec, 2, "--strategy", "sync:balance=false").finished().results
    torch.testing.assert_close(results[0], model.state_dict(), rtol=0, atol=1e-6)  # fp32


def test_a_selection_must_be_a_mask(monkeypatch):
    encoder, out = InTurn()._encoder(ones := torch.ones(4), 0), torch.zeros(4)
    decoding.add(encoder.encode(ones, 2.0, Context(steps=0)), out, 1.0)
    assert out.tolist() == [2, 0, 0, 2]
    monkeypatch.setattr(InTurn, "select", lambda *_: torch.tensor([9]))
    with pytest.raises(paceline.UsageError, match="boolean mask"):
        InTurn()._encoder(ones, 0).encode(ones, 1.0, Context())


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (int, "subclass of Strategy"),
        (type("Mine", (InTurn,), {}), "name of its own"),
        (type("Mine", (InTurn,), {"name": "top-k"}), "name of its own"),
        (type("Mine", (InTurn,), {"name": "mine"}), "@dataclass"),
    ],
)
def test_what_cannot_be_registered(kind, complaint):
    with mock.patch.dict(CODECS), pytest.raises(paceline.UsageError, match=complaint):
        experimental.register(kind)


def test_objects_stand_for_their_specs():
    assert as_codec(paceline.TopK(ratio=0.1)) == as_codec("top-k:ratio=0.1")
    assert as_split(paceline.Pipeline(stages=3)) == as_split("pipeline:stages=3")


@pytest.mark.parametrize(
    "options",
    [
        {"compress": paceline.TopK},
        {"compress": InTurn()},
        {"parallel": paceline.FP16()},
        {"strategy": type("Mine", (paceline.Async,), {})()},  # would have run as async
    ],
)
def test_other_objects_are_refused(options):
    with pytest.raises(paceline.UsageError, match="Pass a string or an object"):
        paceline.join(*problem()[:2], **options)
