import random

import pytest
import torch

from paceline.comm.allreduce.reducer import make_buckets
from paceline.state.layout import Layout


def layout_of(sizes, groups=None, dtypes=None):
    groups, dtypes = groups or [0] * len(sizes), dtypes or [torch.float32] * len(sizes)
    tensors = [torch.empty(n, dtype=d, device="meta") for n, d in zip(sizes, dtypes, strict=True)]
    return Layout([("", tensor, group) for tensor, group in zip(tensors, groups, strict=True)])


@pytest.mark.parametrize("seed", range(30))
def test_each_wanted_byte_is_in_one_bucket_that_waits_for_its_tensor(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 30)
    layout = layout_of(
        rng.choices([0, 1, 7, 5_000, 300_000, 3_000_001], k=count),
        rng.choices([0, 1, None], k=count),
        rng.choices([torch.float32, torch.float64, torch.bfloat16], k=count),
    )
    wanted = rng.sample(range(count), rng.randint(0, count))
    buckets = make_buckets(layout, wanted)
    for entry in map(layout.entries.__getitem__, wanted):
        overlaps = [(min(b.stop, entry.stop) - max(b.start, entry.start), b) for b in buckets]
        holders = [(size, bucket) for size, bucket in overlaps if size > 0]
        assert sum(size for size, _ in holders) == entry.size
        for _, bucket in holders:
            assert entry.index in bucket.indices
            assert (bucket.dtype, bucket.of_buffers) == (entry.dtype, entry.group is None)


def test_small_tensors_are_packed_and_the_last_layers_go_first():
    buckets = make_buckets(layout_of([10_000] * 400), range(400))
    assert 8 <= len(buckets) < 16 and buckets[0].stop - buckets[0].start <= 16_000_000 / 8
    firsts = [min(bucket.indices) for bucket in buckets]
    assert firsts == sorted(firsts, reverse=True)
    assert buckets[-1].stop - buckets[-1].start <= 256 * 1024


def test_buckets_on_nccl_are_about_as_few_as_those_of_ddp():
    layout = layout_of([2**18] * 400)
    size = sum(entry.size for entry in layout.entries)
    buckets = make_buckets(layout, range(400), nccl=True)
    assert max(bucket.stop - bucket.start for bucket in buckets) <= 25 << 20
    assert len(buckets) <= size / (25 << 20) + 6  # the last few are halved
