"""The coordinator of a script that was started without a launcher, in the worker's own thread."""

import math
import sys
from collections import deque

from paceline.cluster.description import Cluster
from paceline.comm.virtual.world import World
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.messages import Dismiss, Message
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.training import Training
from paceline.errors import RunFailed


class SoloChannel:
    def __init__(self) -> None:
        self._coordinator = Coordinator(workers=1, servers=0, timeout=math.inf)
        self._coordinator.out.detailed = False
        self._inbox: deque[Message] = deque()

    def send(self, message: Message) -> None:
        out = self._coordinator.out
        self._coordinator.receive(0, message, 0.0)
        self._inbox.extend([reply for _, reply in out.take_messages()])
        if out.events:
            _print_remarks(out)

    def receive(self) -> Message:
        outcome = self._coordinator.outcome
        if not self._inbox:
            raise RunFailed(outcome and outcome.failure)
        message = self._inbox.popleft()
        if isinstance(message, Dismiss) and message.reason is not None:
            raise RunFailed(message.reason)
        return message

    @property
    def training(self) -> Training:
        assert self._coordinator.training
        return self._coordinator.training

    def close(self) -> None:
        pass


class SoloWorld(World):
    """For a strategy whose rule lives on a server: that too is in the worker's thread."""

    def __init__(self) -> None:
        super().__init__(Cluster.equal(1))
        self.coordinator.out.detailed = False

    def happened(self) -> None:
        _print_remarks(self.coordinator.out)


def _print_remarks(out: Outbox) -> None:
    for event in out.take_events():
        if event["event"] == "remark":
            print(f"paceline: {event['text']}", file=sys.stderr)
