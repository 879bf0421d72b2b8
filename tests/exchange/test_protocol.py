"""The worker's protocol, against futures that end at awkward moments."""

from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from paceline.comm.protocol import GroupProtocol


class Late(Future):
    """Another thread finishes it just after it has been asked so many times."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def done(self):
        before, self.looks = super().done(), self.looks - 1
        if not self.looks:
            self.set_result(None)
        return before


@pytest.mark.parametrize("looks", [1, 2, 3])
def test_a_future_that_ends_between_two_looks_is_neither_a_failure_nor_missed(looks):
    sent, future = [], Late(looks)
    protocol = GroupProtocol(0, None, deque(), sent.append)
    for _ in protocol._wait(SimpleNamespace(settle=None, stopped=False), future):
        assert protocol.awaited is future  # or nothing would wake the worker
    assert future.looks <= 0 and not sent
