"""A worker's model as its peers see it, and the thread that answers them while the script computes.

The lock is held only for arithmetic, and never across the network, so no peer can block another.
"""

import socket
import threading
from collections.abc import Sequence

import torch

from paceline.coordinator.messages import Message
from paceline.net import listen_for_peers
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.hub import Closed, Hub
from paceline.net.messages import Ask, Attach, Attached, Model
from paceline.net.secret import Secret
from paceline.optim.mixing import Mixing
from paceline.state.devices import copy_all
from paceline.state.layout import Block, Layout


def blank(layout: Layout) -> Block:
    return Block(layout, torch.empty(layout.size, dtype=torch.uint8, device="cpu"))


def payload(block: Block) -> list[memoryview]:
    return [block.raw(index) for index in range(len(block.tensors))]


class Service:
    def __init__(self, layout: Layout, mixing: Mixing, host: str, secret: Secret) -> None:
        self.lock = threading.Lock()
        self.model = blank(layout)
        self.mean: Block | None = None  # of all models, as the pass closes
        self.passes = 0  # a peer may hear the coordinator's count first, and so name more
        self.lost: set[tuple[int, int]] = set()  # ranks and their lives, in this pass
        self._layout = layout
        self._mixing = mixing
        self._arriving: dict[Connection, Block] = {}
        listener, self.endpoint = listen_for_peers(host, secret)
        self._hub = Hub(listener, secret, self._received)
        self._handle, other_end = socket.socketpair()
        keep_from_forks(listener)
        keep_from_forks(self._handle)
        self._stop: Connection | None = Connection(other_end)
        self._hub.add(self._stop)
        self._thread = threading.Thread(target=self._serve, name="paceline-gossip", daemon=True)
        self._thread.start()

    def snapshot(self) -> Block:
        copy = blank(self._layout)
        with self.lock:
            copy_all(copy.tensors, self.model.tensors)
        return copy

    def close(self) -> None:
        self._handle.close()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while self._stop:
                self._hub.serve(-1)
        finally:
            self._hub.close()

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        match message:
            case Attach():
                connection.destination = lambda said: self._destination(connection, said)
                self._hub.send(connection, Attached("", False))
            case Ask() if block := self._answer(message, self._arriving.pop(connection, None)):
                self._hub.send(connection, Model(), payload(block))
            case _:
                self._arriving.pop(connection, None)
                self._hub.drop(connection)
                if connection is self._stop:
                    self._stop = None

    def _destination(self, connection: Connection, message: Message) -> Sequence[memoryview]:
        if not (isinstance(message, Ask) and message.what == "pair"):
            return ()
        self._arriving[connection] = block = blank(self._layout)
        return payload(block)

    def _answer(self, ask: Ask, theirs: Block | None) -> Block | None:
        if ask.what != "pair":
            return self.mean if ask.what == "mean" else self.snapshot()
        with self.lock:
            if theirs is None or (ask.worker, ask.life) in self.lost or ask.passes < self.passes:
                return None  # a worker that was dropped, and has woken
            self._mixing.give(self.model.tensors, theirs.tensors)
        return theirs
