"""A batch that is done again finds the buffers as the first attempt did."""

import pytest
import torch
from torch import nn

from paceline.state.replica import Replica
from paceline.worker.spmd.body_start import BodyStart


def after_steady_batches():
    model = nn.Linear(1, 1)
    model.register_buffer("large", torch.zeros(1 << 17))
    model.register_buffer("small", torch.zeros(3))
    replica = Replica(model, [{"params": list(model.parameters())}])
    replica.open()
    start = BodyStart(replica)
    for _ in range(3):
        start.note([], set(replica.changed_buffers()))
        model.small += 1
    return model, replica, start


@pytest.mark.parametrize("write", ["in place", "rebound", "found by a sync point"])
def test_a_write_to_a_large_buffer_before_the_body_is_kept(write):
    model, replica, start = after_steady_batches()
    if write == "found by a sync point":
        model.large.data[5] = 1
    changed = set(replica.changed_buffers())
    if write == "in place":
        model.large[5] = 1
    elif write == "rebound":
        model.large = model.large.index_fill(0, torch.tensor(5), 1)
    start.note([], changed)
    model.large.data[7] = model.small.data[0] = -1
    assert start.restore_buffers() == []
    assert model.large.nonzero().tolist() == [[5]] and model.small.tolist() == [3, 3, 3]


def test_a_constant_buffer_has_no_copy_and_is_restored_all_the_same():
    model, replica, start = after_steady_batches()
    start.note([], set(replica.changed_buffers()))
    assert [each.numel() for each in start._copies.values()] == [3]
    model.large.data[7] = 1
    assert start.restore_buffers() == ["large"] and not model.large.any()
