import pytest
import torch
from exchange.meshes import connect, meshes

from paceline.errors import RunFailed
from paceline.parallel.mail import Mail


def test_messages_of_any_size_arrive_whole_and_in_order():
    with meshes(2) as members:
        one, other = map(Mail, connect(members))
        sizes = [0, 1, 7, 16_384, 70_001, 3_000_000]
        messages = [("x" * n, [torch.rand(n), torch.arange(3)]) for n in sizes]
        for message in messages:
            one.post(1, "label", message)
            other.post(0, ("label", 2), message)
        for text, tensors in messages:
            for got in (other.take(0, "label"), one.take(1, ("label", 2))):
                assert got[0] == text
                torch.testing.assert_close(got[1], tensors, rtol=0, atol=0)


def test_what_a_peer_sent_before_it_left_can_be_taken_and_then_a_wait_fails():
    with meshes(2) as members:
        one, other = map(Mail, connect(members))
        one.post(1, "label", "last words")
        one.drain()
        members[0].close()
        assert other.take(0, "label") == "last words"
        with pytest.raises(RunFailed, match="process 0 of the worker's group is lost"):
            other.take(0, "label")
