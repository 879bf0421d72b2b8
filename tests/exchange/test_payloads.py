"""A round through a codec must leave every worker, and a joiner's replay, with the same bits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from exchange.contexts import context_for

from paceline.comm.coded.payloads import Payloads
from paceline.comm.compression import Compressor
from paceline.coordinator.messages import Contribution
from paceline.coordinator.rounds import Reduce


def method_for(rank, dtype):
    context = context_for(torch.nn.Linear(500, 1, bias=False, dtype=dtype), "sync", "fp16")
    return context, Payloads(context, rank, Compressor(context, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("weights", [(3.0, 4.0), (3.0, 4.0, 6.0)])
def test_all_get_the_same_mean_from_a_dense_codec(dtype, weights):
    members, total = list(range(len(weights))), sum(weights)
    gradients = torch.randn(len(members), 1, 500, generator=torch.Generator().manual_seed(0))
    barrier, posted = threading.Barrier(len(members), timeout=60), {}

    def work(rank):
        def swap(parcels):
            posted[rank] = parcels
            barrier.wait()
            received = {worker: memoryview(posted[worker][rank]) for worker in members}
            barrier.wait()
            return received

        context, method = method_for(rank, dtype)
        context.gradients.held[0] = gradients[rank].to(dtype)
        method.take(Contribution(rank, 1, weights[rank], weights[rank], [0], {}), len(members))
        attempt = Reduce(1, members, [0], total, False, [[0]] * len(members))
        round_ = method.begin(attempt, [0], len(members))
        round_.prepare()
        round_.travel(SimpleNamespace(members=members, rank=rank, swap=swap), {})
        replayed = method_for(rank, dtype)[1].replay(round_.delivery({}))
        return round_.finish({})[0], replayed[0]

    with ThreadPoolExecutor(len(members)) as pool:
        first, *others = [mean for pair in pool.map(work, members) for mean in pair]
    expected = sum(weight / total * each for weight, each in zip(weights, gradients, strict=True))
    torch.testing.assert_close(first.float(), expected, rtol=0, atol=0.03)
    assert [int((other != first).sum()) for other in others] == [0] * len(others)
