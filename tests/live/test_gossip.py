"""Gossip with real processes. Meetings overlap, so the checks are what holds in any order."""

import pytest
import torch
from live import cases
from live.faults import Fault, fired
from live.launching import address, launch
from live.replaying import CLOSE
from torch import nn

import paceline
from paceline.comm.gossip.peers import GossipPeers
from paceline.comm.gossip.worker import GossipExchange

WORKERS, BATCHES, EPOCHS = 4, 12, 2


def marking(size=WORKERS, at=lambda place: None):
    """Each batch adds 1 to its worker's own element, so only a peer can move the others."""
    model = nn.ParameterList([torch.zeros(size, dtype=torch.float64)])
    optimizer, heard, means = torch.optim.SGD(model.parameters(), lr=1.0), False, []
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(EPOCHS):
            for _ in run.batches([torch.ones(1)] * BATCHES, local=True):
                heard |= not epoch and bool(model[0].sum() > model[0][run.rank])
                (loss := -model[0][run.rank]).backward()
                at("backward")
                run.step(loss)
                run.every(10)
            means.append(model[0].data[:WORKERS].clone())
    return {"means": means, "heard": heard}


def test_pairs_change_the_sum_by_exactly_the_steps(tmp_path):
    run = launch(tmp_path, marking, WORKERS, "--strategy", "gossip", hosts="aabb", size=400_000)
    assert run.finished().events("start")[0]["servers"] == 0
    expected = [torch.full((WORKERS,), n * BATCHES / WORKERS).double() for n in (1, 2)]
    assert len(run.results) == WORKERS and any(r["heard"] for r in run.results.values())
    for result in run.results.values():
        torch.testing.assert_close(result["means"], expected, **CLOSE)


def failing(victim, position, how):
    count = 2 if position == "sharing the mean" else 1  # when one peer has it, and one has not
    fault = Fault(position, count if address() == victim else -1, how)
    if position == "sharing the mean":
        answer = GossipPeers._answer

        def answering(self, ask, theirs):
            fault.reached(position if ask.what == "mean" else "")
            return answer(self, ask, theirs)

        GossipPeers._answer = answering
    return marking(at=fault.reached)


@pytest.mark.parametrize(
    ("mode", "victim", "position", "how"),
    [
        ("pair", 1, "answering", "kill"),
        ("pull", 0, "sharing the mean", "kill"),
        ("pull", 2, "backward", "freeze"),
    ],
)
def test_the_survivors_end_each_epoch_with_one_model(tmp_path, mode, victim, position, how):
    flags = ["--strategy", f"gossip:mode={mode}", *(["--timeout", 3] if how == "freeze" else [])]
    run = launch(tmp_path, failing, 3, *flags, victim=victim, position=position, how=how)
    assert fired(run.finished().folder) == [victim]
    assert [event["worker"] for event in run.events("lost")] == [victim]
    one, other = (result["means"] for result in run.results.values())
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert all(0 < one[0][rank] < one[1][rank] for rank in run.results)


def edited():
    return cases.train("edits")


def test_one_worker_is_the_plain_loop(tmp_path):
    run = launch(tmp_path, edited, 1, "--strategy", "gossip:steps=2").finished()
    cases.assert_matches_plain(run.results, "edits")


def masked():
    model = nn.ParameterList([torch.zeros(3), torch.tensor([0.0, -torch.inf, 0.0])])
    model[1].requires_grad_(False)
    with paceline.join(model, torch.optim.SGD(model.parameters(), lr=0.1)) as run:
        for _ in run.batches([torch.ones(1)] * BATCHES, local=True):
            (loss := (model[0] + model[1]).logsumexp(0)).backward()
            run.step(loss)
    return model[1].data


def test_a_frozen_mask_of_infinities_is_not_mixed(tmp_path):
    run = launch(tmp_path, masked, 2, "--strategy", "gossip").finished()
    assert [mask.tolist() for mask in run.results.values()] == [[0, -torch.inf, 0]] * 2


def returning():
    """Each pass begins as if the other had been lost in the last, and worker 1 were new."""
    opening = GossipExchange.open

    def open_(self):
        self._peers.lost.add((1 - address(), 0))
        self._peers.passes *= address() == 0
        opening(self)

    GossipExchange.open = open_
    return marking()


def test_a_worker_that_is_back_in_a_later_pass_pairs_like_any_other(tmp_path):
    run = launch(tmp_path, returning, 2, "--strategy", "gossip").finished()
    assert len(run.results) == 2 and not run.events("lost")
