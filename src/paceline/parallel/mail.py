"""Nested tensors of any shape between the processes of a group, over gloo.

Gloo sends nothing until a receive is posted, and its handshake needs a thread of the sender, which
on a busy core takes milliseconds. So a thread for each peer keeps a few *envelopes* posted. What
fits one leaves at once, from the caller's thread. What does not follows when it is asked for.

That request must not wait behind the asker's own data, or two large letters would take turns. So
each direction has a socket of its own, which gloo chooses by the tag.
"""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from queue import SimpleQueue
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.errors import RunFailed
from paceline.state import tree
from paceline.state.layout import bytes_of

SOCKETS = 2  # for each pair of processes
_TAG, _REST_TAG = 0x5044, 0x5046  # one more if the letter goes to a lower position
_EXACT = sys.platform != "linux"  # gloo's TCP transport lets a message be shorter than its receive
_ENVELOPE = 1024 if _EXACT else 1 << 20  # bytes
_ENVELOPES = 4
_LENGTH = 8
_LAST_WAIT = 2.0  # seconds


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
        self._closed = False
        self._sending = threading.Lock()
        self._outboxes: dict[int, SimpleQueue[list[Any]]] = {p: SimpleQueue() for p in self.peers}
        self._threads = [
            threading.Thread(target=self._guarded, args=(job, p), name="paceline-mail", daemon=True)
            for job in (self._see_off, self._receive_all)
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
        self._send(peer, header, leaves)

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
        for peer, outbox in self._outboxes.items():
            for _ in range(0 if self._closed else _ENVELOPES):
                self._send(peer, b"", [])
            outbox.put([])
        self._closed = True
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

    def _guarded(self, job: Any, peer: int, *arguments: Any) -> None:
        try:
            job(peer, *arguments)
        except Exception as error:
            self.fail(RunFailed(f"process {peer} of the worker's group is lost: {error}"))

    def _send(self, peer: int, header: bytes, leaves: list[Tensor]) -> None:
        data = bytearray(len(header).to_bytes(_LENGTH, "little") + header)
        head = torch.frombuffer(data, dtype=torch.uint8)
        if len(data) + sum(map(len, leaves)) <= _ENVELOPE:
            first, rest = torch.cat([head, *leaves]), []
        else:
            first, rest = head[:_ENVELOPE], [head[_ENVELOPE:], *leaves]
        if _EXACT:
            first = torch.cat([first, first.new_zeros(_ENVELOPE - len(first))])
        with self._changed:
            self._unsent += 1
        self._guarded(self._start, peer, first, rest)

    def _start(self, peer: int, first: Tensor, rest: list[Tensor]) -> None:
        down = peer < self.position
        with self._sending:
            works = [self.backend.send([first], peer, _TAG + down)]
            works += [self.backend.send([t], peer, _REST_TAG + down) for t in rest if len(t)]
            self._outboxes[peer].put(works)

    def _see_off(self, peer: int) -> None:
        while works := self._outboxes[peer].get():
            while works:
                works.pop().wait()
            with self._changed:
                self._unsent -= 1
                if not self._unsent:
                    self._changed.notify_all()

    def _receive_all(self, peer: int) -> None:
        envelopes = [_empty(_ENVELOPE) for _ in range(_ENVELOPES)]
        tag = _TAG + (self.position < peer)
        posted = deque((each, self.backend.recv([each], peer, tag)) for each in envelopes)
        while posted:  # closing fills them all
            envelope, work = posted.popleft()
            work.wait()
            if self._open(peer, envelope):
                posted.append((envelope, self.backend.recv([envelope], peer, tag)))

    def _open(self, peer: int, envelope: Tensor) -> bool:
        """Whether it held a letter."""
        data = bytes_of(envelope)
        end = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
        if end == _LENGTH:
            return False
        header = bytes(data[_LENGTH:end])
        if end > _ENVELOPE:
            header += bytes_of(self._receive(peer, [end - _ENVELOPE])[0])
        label, sizes, bones = msgspec.msgpack.decode(header)
        if (stop := end + sum(sizes)) <= _ENVELOPE:
            leaves = [leaf.clone() for leaf in envelope[end:stop].split(sizes)]
        else:
            leaves = self._receive(peer, sizes)
        value = tree.unflatten(bones, leaves.__getitem__, gpu=False)
        self._deliver(peer, tuple(label) if isinstance(label, list) else label, value)
        return True

    def _receive(self, peer: int, sizes: list[int]) -> list[Tensor]:
        buffers, tag = [_empty(size) for size in sizes], _REST_TAG + (self.position < peer)
        for work in [self.backend.recv([t], peer, tag) for t in buffers if len(t)]:
            work.wait()
        return buffers


def _empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
