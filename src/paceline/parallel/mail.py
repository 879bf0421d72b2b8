"""Nested tensors of any shape between the processes of a group, over gloo.

Gloo sends nothing until a receive of the right size is posted. So a thread for each peer takes
whatever comes, a header first, and the computing thread never waits for a peer to be ready.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.errors import RunFailed
from paceline.state import tree
from paceline.state.layout import bytes_of

_TAG = 0x5043
_HEADER = 1024  # bytes. A longer one follows as a message of its own
_LENGTH = 8
_LAST_WAIT = 2.0  # seconds

_Letter = tuple[bytes, list[Tensor]]


class Mail:
    """`backend` is a bare gloo group. Collectives may be run on it beside the mail."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.position: int = backend.rank()
        self.size: int = backend.size()
        self.peers = [peer for peer in range(self.size) if peer != self.position]
        self.failure: Exception | None = None
        self._boxes: dict[tuple[int, Hashable], deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._unsent = 0
        self._outboxes: dict[int, SimpleQueue[_Letter]] = {p: SimpleQueue() for p in self.peers}
        self._threads = [
            threading.Thread(target=self._guarded, args=(job, p), name="paceline-mail", daemon=True)
            for job in (self._send_one, self._receive_one)
            for p in self.peers
        ]
        for thread in self._threads:
            thread.start()

    def post(self, peer: int, label: Hashable, value: object, name: str = "the batch") -> None:
        """Never waits. The tensors are not copied, so leave them alone until they have arrived.

        `label` is a string, a number or a flat tuple of those. `value` is what `state.tree` takes.
        """
        if peer == self.position:
            self._deliver(peer, label, value)
            return
        leaves: list[Tensor] = []

        def put(leaf: tree.Leaf, place: tree.Place) -> int:
            leaves.append(tree.flat_bytes(leaf))
            return len(leaves) - 1

        bones = tree.skeleton(value, name, put)
        header = msgspec.msgpack.encode([label, [len(leaf) for leaf in leaves], bones])
        with self._changed:
            self._unsent += 1
        self._outboxes[peer].put((header, leaves))

    def take(self, peer: int, label: Hashable) -> Any:
        """Wait for that peer's oldest letter with the label. Its tensors are on the CPU."""
        key = peer, label
        with self._changed:
            while key not in self._boxes:
                self._wait()
            value = self._boxes[key].popleft()
            if not self._boxes[key]:
                del self._boxes[key]
            return value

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
        """A thread that returns from gloo while the interpreter exits would abort the process."""
        for outbox in self._outboxes.values():
            outbox.put((b"", []))
        for thread in self._threads:
            thread.join(_LAST_WAIT / 10 if self.failure else _LAST_WAIT)
        self.fail(RunFailed("the worker's group has been given up"))

    def _wait(self) -> None:
        if self.failure:
            raise self.failure
        self._changed.wait()

    def _deliver(self, peer: int, label: Hashable, value: object) -> None:
        with self._changed:
            self._boxes[peer, label].append(value)
            self._changed.notify_all()

    def _guarded(self, job: Any, peer: int) -> None:
        try:
            with suppress(EOFError):
                while True:
                    job(peer)
        except Exception as error:
            self.fail(RunFailed(f"process {peer} of the worker's group is lost: {error}"))

    def _send_one(self, peer: int) -> None:
        header, leaves = self._outboxes[peer].get()
        data = bytearray(len(header).to_bytes(_LENGTH, "little") + header)
        first = torch.frombuffer(data[:_HEADER].ljust(_HEADER, b"\0"), dtype=torch.uint8)
        if len(data) > _HEADER:
            leaves = [torch.frombuffer(data[_HEADER:], dtype=torch.uint8), *leaves]
        for work in [self.backend.send([t], peer, _TAG) for t in [first, *leaves] if len(t)]:
            work.wait()
        if not header:
            raise EOFError
        with self._changed:
            self._unsent -= 1
            if not self._unsent:
                self._changed.notify_all()

    def _receive_one(self, peer: int) -> None:
        (first,) = self._receive(peer, [_HEADER])
        data = bytes(bytes_of(first))
        length = int.from_bytes(data[:_LENGTH], "little")
        if not length:
            raise EOFError
        if (more := _LENGTH + length - _HEADER) > 0:
            data += bytes_of(self._receive(peer, [more])[0])
        label, sizes, bones = msgspec.msgpack.decode(data[_LENGTH : _LENGTH + length])
        value = tree.flesh(bones, self._receive(peer, sizes).__getitem__, gpu=False)
        self._deliver(peer, tuple(label) if isinstance(label, list) else label, value)

    def _receive(self, peer: int, sizes: list[int]) -> list[Tensor]:
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        for work in [self.backend.recv([t], peer, _TAG) for t in buffers if len(t)]:
            work.wait()
        return buffers
