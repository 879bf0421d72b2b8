"""Gossip, simulated and without a launcher, against plain PyTorch."""

import pytest
import torch
from live import cases, local_models
from sim.simulating import CHANGING, UNEVEN, machines
from sim.test_replay import trained

from paceline.cluster.description import NetworkLink
from paceline.optim.mixing import Mixing


@pytest.mark.parametrize("described", [UNEVEN, CHANGING], ids=["uneven", "changing"])
@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("gossip", "adamw"),
        ("gossip:steps=2", "normed"),
        ("gossip", "sparse"),
        ("gossip:mode=pull", "normed"),
        ("gossip:mode=pull,steps=3", "frozen_later"),
    ],
)
def test_the_log_explains_the_mean(tmp_path, strategy, name, described):
    run = trained(tmp_path, name, described, strategy)
    local_models.assert_explained(name, run.log, [run.result], exact=True)
    assert bool(run.events("lost")) == (described is CHANGING)
    assert any("peer" in update for update in run.events("update"))


@pytest.mark.parametrize("name", ["momentum", "edits"])
def test_one_worker_is_the_plain_loop(name):
    cases.assert_matches_plain({0: cases.train(name, strategy="gossip")}, name)


def test_pairs_cross_between_two_sides_and_not_the_servers_link(tmp_path):
    slow, free = (
        trained(tmp_path, "crowded", machines(4, server), "gossip")
        for server in (NetworkLink(1.0), None)
    )
    assert slow.seconds == free.seconds
    pairs = {(u["contributions"][0]["worker"], u.get("peer")) for u in free.events("update")}
    assert pairs == {(0, 1), (0, 3), (2, 1), (2, 3), (1, None), (3, None)}


def test_without_gradients_pulls_never_widen_the_range():
    models, mixing = torch.randn(5, 1, 7, dtype=torch.float64), Mixing(1)
    for own, other in torch.randint(5, (40, 2)).tolist():
        low, high = models.aminmax(dim=0)
        mixing.approach(models[own].unbind(), models[other].unbind(), 0.5)
        assert (low <= models).all() and (models <= high).all()


def test_a_mask_of_infinities_and_a_count_are_not_mixed():
    def model(value):
        return [torch.tensor([value]), torch.tensor([-torch.inf, value]), torch.tensor(int(value))]

    mixing, one, other, sent = Mixing(1), model(2.0), model(4.0), model(2.0)
    mixing.give(other, sent)
    mixing.take(one, sent)
    torch.testing.assert_close([one, other], [[*model(3.0)[:2], torch.tensor(n)] for n in (2, 4)])
