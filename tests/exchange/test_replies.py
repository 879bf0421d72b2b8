"""Whoever fetches whenever, a worker's copy is the server's mirror, and it nears the weights."""

import random

import pytest
import torch

from paceline.codecs import CODECS, as_codec, decoding
from paceline.comm.server.replies import Replies
from paceline.coordinator.messages import Grant

SPECS = [name for name, kind in CODECS.items() if not kind._collective]


def receive(copy, reply):
    if reply.deltas is None:
        return {index: value.clone() for index, value in reply.mirror.items()}
    for delta in reply.deltas:
        for index, payload in delta:
            decoding.add(payload, copy[index], 1.0)
    return copy


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize("spec", SPECS)
def test_no_worker_drifts(spec, lockstep):
    torch.manual_seed(0)
    chance = random.Random(0)
    weights = {0: torch.randn(40, 50), 3: torch.randn(7), 4: torch.randn(300)}
    copies = [{index: value.clone() for index, value in weights.items()} for _ in range(3)]
    replies, dense = Replies(as_codec(spec), lockstep, seed=1), 0
    for version in range(60):
        for worker, odds in enumerate((1.0, 0.5, 0.1)):
            if chance.random() < odds:
                reply = replies.reply(
                    worker, 0, weights, Grant(None, version, 1000, {}), weights, senders=3
                )
                copies[worker] = receive(copies[worker], reply)
                lag = (copies[worker][0] - weights[0]).norm() / 2000**0.5
                assert worker or lag <= 0.011  # one update, though every weight moves
                dense += reply.deltas is None and worker == 0
                assert all(torch.equal(copies[worker][i], reply.mirror[i]) for i in weights)
                assert all(4 not in dict(delta) for delta in reply.deltas or ())  # it never moves
        for index in (0, 3):
            weights[index] += 0.01 * torch.randn_like(weights[index])
    assert not dense

    before = (copies[0][0] - weights[0]).norm()
    for version in range(60, 63):
        receive(
            copies[0],
            replies.reply(0, 0, weights, Grant(None, version, 1000, {}), weights, senders=3),
        )
    assert (copies[0][0] - weights[0]).norm() <= 0.2 * before
