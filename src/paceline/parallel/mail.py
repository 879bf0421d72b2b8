"""Nested tensors of any shape between the processes of a split worker."""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import msgspec
import torch

from paceline.errors import RunFailed
from paceline.state import tree
from paceline.state.layout import bytes_of

_LAST_WAIT = 2.0  # seconds
_CLOSED = "closed"


class PointToPoint(Protocol):
    """The part of a communicator that it needs."""

    position: int
    size: int

    def send(self, member: int, buffers: list[Any]) -> Future[None]: ...

    def recv(self, member: int) -> Future[list[memoryview]]: ...

    def abort(self) -> None: ...


class Mail:
    def __init__(self, communicator: PointToPoint) -> None:
        self.position, self.size = communicator.position, communicator.size
        self.peers = [peer for peer in range(self.size) if peer != self.position]
        self.failure: Exception | None = None
        self._communicator = communicator
        self._boxes: dict[tuple[int, Hashable], deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._unsent = 0
        for peer in self.peers:
            self._listen(peer)

    def post(self, peer: int, label: Hashable, value: object, name: str = "the batch") -> None:
        """Never waits. The tensors are not copied, so leave them alone until `drain` has returned.

        `label` is a string, a number or a flat tuple of those. `value` is what `state.tree` takes.
        """
        if peer == self.position:
            self._deliver(peer, label, lambda: value)
            return
        leaves: list[memoryview] = []

        def put(leaf: tree.Leaf, place: tree.Place) -> int:
            leaves.append(bytes_of(tree.flat_bytes(leaf)))
            return len(leaves) - 1

        header = msgspec.msgpack.encode([label, tree.skeleton(value, name, put)])
        with self._changed:
            self._unsent += 1
        sending = self._communicator.send(peer, [header, *leaves])
        sending.add_done_callback(partial(self._sent, peer))

    def take(self, peer: int, label: Hashable) -> Any:
        """Wait for that peer's oldest message with the label. Its tensors are on the CPU."""
        key = peer, label
        with self._changed:
            while key not in self._boxes:
                self._wait()
            unpack = self._boxes[key].popleft()
            if not self._boxes[key]:
                del self._boxes[key]
        return unpack()

    def all_gather(self, value: object) -> list[Any]:
        """Every process calls it, and gets the values of all by position."""
        for member in range(self.size):
            self.post(member, "all", value)
        return [self.take(member, "all") for member in range(self.size)]

    def drain(self) -> None:
        """Wait until all that has been posted has left."""
        with self._changed:
            while self._unsent:
                self._wait()

    def fail(self, error: Exception) -> None:
        """Every wait raises the first such error."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def close(self) -> None:
        """It waits for the others to close, since they would take an earlier end for a failure."""
        for peer in () if self.failure else self.peers:
            self.post(peer, _CLOSED, None)

        def all_closed() -> bool:
            return not self._unsent and all((peer, _CLOSED) in self._boxes for peer in self.peers)

        with self._changed:
            self._changed.wait_for(lambda: self.failure or all_closed(), _LAST_WAIT)
        self.fail(RunFailed("the worker's group has been given up"))
        self._communicator.abort()

    def _wait(self) -> None:
        if self.failure:
            raise self.failure
        self._changed.wait()

    def _deliver(self, peer: int, label: Hashable, unpack: Any) -> None:
        with self._changed:
            self._boxes[peer, label].append(unpack)
            self._changed.notify_all()

    def _succeeded(self, peer: int, future: Future[Any]) -> bool:
        if error := future.exception():
            self.fail(RunFailed(f"process {peer} of the worker's group is lost: {error}"))
        return error is None

    def _sent(self, peer: int, sending: Future[None]) -> None:
        self._succeeded(peer, sending)
        with self._changed:
            self._unsent -= 1
            if not self._unsent:
                self._changed.notify_all()

    def _listen(self, peer: int) -> None:
        while (receiving := self._communicator.recv(peer)).done():
            if not self._open(peer, receiving):
                return
        receiving.add_done_callback(partial(self._resume, peer))

    def _resume(self, peer: int, receiving: Future[list[memoryview]]) -> None:
        if self._open(peer, receiving):
            self._listen(peer)

    def _open(self, peer: int, receiving: Future[list[memoryview]]) -> bool:
        if not self._succeeded(peer, receiving):
            return False
        header, *leaves = receiving.result()
        label, structure = msgspec.msgpack.decode(header)
        unpack = partial(tree.unflatten, structure, lambda n: _tensor(leaves[n]), gpu=False)
        self._deliver(peer, tuple(label) if isinstance(label, list) else label, unpack)
        return True


def _tensor(view: memoryview) -> torch.Tensor | list[bytes]:
    return torch.frombuffer(view, dtype=torch.uint8) if len(view) else []
