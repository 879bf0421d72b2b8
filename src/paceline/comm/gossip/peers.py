"""A worker's model as its peers see it, and its calls on theirs.

A caller sends an `Ask` and, to pair, its model. The answer is a model. Models travel in slices, so
that a caller can tell a slow link from a silent peer.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Literal, NamedTuple, TypeVar

import torch
from msgspec import msgpack

from paceline.comm.communicator import Communicator
from paceline.coordinator.messages import Gone
from paceline.net import has_relay
from paceline.net.addresses import Endpoint
from paceline.net.link import Link
from paceline.net.mesh import PERMANENT, Mesh
from paceline.net.peer_state import Peer
from paceline.net.secret import Secret
from paceline.optim.mixing import Mixing
from paceline.state.devices import copy_all
from paceline.state.layout import Block, Layout, bytes_of

T = TypeVar("T")
Receiving = Future[list[memoryview]]

_CALLER, _CALLED = range(2)
_SLICE = 512 << 10  # bytes

_log = logging.getLogger(__name__)


class Ask(NamedTuple):
    """For a peer's model, for the mean that it has made, or to pair with it."""

    what: Literal["pair", "model", "mean"]
    worker: int
    passes: int  # as the coordinator has told the worker
    life: int = 0


def blank(layout: Layout) -> Block:
    return Block(layout, torch.empty(layout.size, dtype=torch.uint8, device="cpu"))


def _slices(block: Block) -> list[memoryview]:
    whole = bytes_of(block.memory)
    return [whole[start : start + _SLICE] for start in range(0, len(whole), _SLICE)]


class GossipPeers:
    """It answers on a thread while the script computes.

    `lock` is held only for arithmetic, and never across the network, so no peer can block another.
    """

    def __init__(
        self, layout: Layout, mixing: Mixing, link: Link, host: str, secret: Secret, timeout: float
    ) -> None:
        self.lock = threading.Lock()
        self.model = blank(layout)
        self.mean: Block | None = None  # of all models, as the pass closes
        self.passes = 0  # a peer may hear the coordinator's count first, and so name more
        self.lost: set[tuple[int, int]] = set()  # ranks and their lives, in this pass
        self.endpoints: dict[int, Endpoint] = {}  # of the peers that are not known to be lost
        self.lives: dict[int, int] = {}
        self._layout = layout
        self._mixing = mixing
        self._link = link
        self._relays = has_relay(secret)
        self._timeout = timeout
        self._calls: dict[int, tuple[Peer, Communicator]] = {}  # that this worker has made
        self._answering = ThreadPoolExecutor(1, "paceline-gossip")
        self._mesh = mesh = Mesh(host, secret, timeout)
        self.endpoint = mesh.endpoint
        mesh.on_call = lambda peer: self._listen(peer, Communicator(mesh, [peer, None], PERMANENT))

    def snapshot(self) -> Block:
        copy = blank(self._layout)
        with self.lock:
            copy_all(copy.tensors, self.model.tensors)
        return copy

    def meet(self, endpoints: dict[int, Endpoint], lives: dict[int, int]) -> None:
        """A rank may now be another process."""
        for rank in list(self._calls):
            if (endpoints.get(rank), lives.get(rank)) != (self.endpoints[rank], self.lives[rank]):
                self.forget(rank)
        self.endpoints, self.lives = endpoints, lives

    def call(self, rank: int, ask: Ask, sent: Block | None = None) -> Block | None:
        """A peer that cannot be reached is reported, so a `Gone` for it is sure to come.

        A pairing whose link breaks may also end without an answer, and with the peer kept.
        """
        if rank not in self.endpoints:
            return None
        try:
            try:
                return self.ask(rank, ask, sent)
            except OSError:  # which is not to cost a peer that the head still reaches
                if not self._relays:
                    raise
            self._dial(rank, relayed=True)
            return None if sent else self.ask(rank, ask)  # the peer may have had the pairing
        except OSError as error:
            reason = f"worker {ask.worker} could not reach it: {error}"
            self._link.send(Gone(rank, reason, self.lives[rank]))
            self.forget(rank)
            return None

    def ask(self, rank: int, ask: Ask, sent: Block | None = None) -> Block:
        """Raises `OSError` if the peer cannot be reached, refuses, or has been dropped."""
        if rank not in self._calls or self._calls[rank][0].failure:
            self._dial(rank, relayed=False)
        communicator, answer = self._calls[rank][1], blank(self._layout)
        parcels = [msgpack.encode(ask), *(_slices(sent) if sent else ())]
        for sending in [communicator.send(_CALLED, [parcel]) for parcel in parcels]:
            self._await(rank, sending)
        for view in _slices(answer):
            (view[:],) = self._await(rank, communicator.recv(_CALLED))
        return answer

    def forget(self, rank: int) -> None:
        self.endpoints.pop(rank, None)
        self._hang_up(rank)

    def close(self) -> None:
        self._mesh.close()
        self._answering.shutdown()

    def _hang_up(self, rank: int) -> None:
        if call := self._calls.pop(rank, None):
            self._mesh.hang_up(call[0])

    def _dial(self, rank: int, relayed: bool) -> None:
        self._hang_up(rank)
        peer = self._mesh.call(self.endpoints[rank], relayed)
        self._calls[rank] = (
            peer,
            (communicator := Communicator(self._mesh, [None, peer], PERMANENT)),
        )
        for failure in self._await(rank, communicator.connected()).values():
            raise ConnectionError(failure)

    def _await(self, rank: int, work: Future[T]) -> T:
        """A frozen peer is dropped after one timeout. A second means that the link to it is cut."""
        for _ in range(2):
            deadline = monotonic() + self._timeout
            while not work.done() and (left := deadline - monotonic()) > 0:
                if any(
                    isinstance(said, Gone) and said.address == rank for said in self._link.inbox
                ):
                    raise ConnectionAbortedError("it has been dropped")
                self._link.wait(work, left)
        if not work.done():
            raise TimeoutError(f"no answer in {2 * self._timeout:g} s")
        if error := work.exception():
            raise ConnectionError(str(error))
        return work.result()

    # The other end of a call. Its waits are callbacks, and only whole requests reach the thread.

    def _listen(self, peer: Peer, communicator: Communicator) -> None:
        def asked(receiving: Receiving) -> None:
            ask = msgpack.decode(receiving.result()[0], type=Ask)
            count = len(_slices(self.model)) if ask.what == "pair" else 0
            parts = [communicator.recv(_CALLER) for _ in range(count)]
            self._after([receiving, *parts][-1], peer, lambda _: answer(ask, parts))

        def answer(ask: Ask, parts: Sequence[Receiving]) -> None:
            theirs = blank(self._layout) if parts else None
            for view, part in zip(_slices(theirs) if theirs else (), parts, strict=True):
                (view[:],) = part.result()
            if not (block := self._answer(ask, theirs)):
                self._mesh.hang_up(peer)
                return
            for view in _slices(block):
                communicator.send(_CALLER, [view])
            self._listen(peer, communicator)

        self._after(communicator.recv(_CALLER), peer, asked)

    def _after(self, receiving: Receiving, peer: Peer, job: Callable[[Receiving], None]) -> None:
        """Have the thread do the job once that has arrived. If the job fails, the call ends."""

        def finished(future: Future[None]) -> None:
            if error := future.exception():
                _log.error("a peer's call could not be answered", exc_info=error)
                self._mesh.hang_up(peer)

        def arrived(_: object) -> None:
            if not (receiving.exception() or peer.failure):
                with suppress(RuntimeError):  # this worker has just left, and the thread with it
                    self._answering.submit(job, receiving).add_done_callback(finished)

        receiving.add_done_callback(arrived)

    def _answer(self, ask: Ask, theirs: Block | None) -> Block | None:
        if theirs is None:
            return self.mean if ask.what == "mean" else self.snapshot()
        with self.lock:
            if (ask.worker, ask.life) in self.lost or ask.passes < self.passes:
                return None  # a worker that was dropped, and has woken
            self._mixing.give(self.model.tensors, theirs.tensors)
        return theirs
