"""A shard's replies through a codec: not the weights, but what a worker's copy lacks of them.

The shard keeps a *mirror* of that copy, and adds to it the very payloads that the worker adds. So
the two are the same bit for bit, and whatever one reply leaves out is in the next difference.

That alone lets the mirror fall far behind, since momentum moves many more weights than the workers
have pushed. So a reply takes further payloads, each fuller than the last, until it has made up half
the distance. The mirror is then never further behind than about one update.
"""

import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.codecs import decoding
from paceline.codecs.base import Codec, Context, Encoder
from paceline.codecs.fixed import Fixed
from paceline.codecs.kernels import compile_for
from paceline.codecs.quantize import Quantize
from paceline.comm.base import TrainContext
from paceline.coordinator.messages import Grant
from paceline.optim.rule import Tensors
from paceline.state.optimizers import squared_norm

_LEFT = 0.5  # of the distance, after a reply
_FULLER = 4  # times as many entries in each further payload of a sparse codec
_MOST_PAYLOADS = 8

Delta = list[tuple[int, bytes]]


class Reply(NamedTuple):
    mirror: Tensors  # what the worker will have
    deltas: list[Delta] | None  # which take it there. If None, it needs the mirror itself


class _Stream:
    """One mirror, and the latest deltas that have led to it."""

    def __init__(self, weights: Tensors, version: int) -> None:
        self.mirror = {index: value.clone() for index, value in weights.items()}
        self.origin = self.version = version
        self.positions: dict[int, int] = {}  # how many deltas each worker has had
        self.count = 0
        self.deltas: deque[tuple[Delta, int]] = deque()
        self._kept = 0  # bytes

    def append(self, delta: Delta) -> None:
        """Keeps no more bytes of them than the mirror has, which could be sent instead."""
        size = sum([len(payload) for _, payload in delta])
        self.count += 1
        self.deltas.append((delta, size))
        self._kept += size
        self.trim(sum([value.nbytes for value in self.mirror.values()]))

    def trim(self, most: int) -> None:
        while self._kept > most:
            self._kept -= self.deltas.popleft()[1]

    def since(self, position: int | None) -> list[Delta] | None:
        if position is None or self.count - position > len(self.deltas):
            return None
        return [self.deltas[-back][0] for back in range(self.count - position, 0, -1)]


def replies_for(context: TrainContext) -> "Replies | None":
    """A round of a worker's own steps moves every weight, and being one behind would ruin it."""
    if not (context.codec and context.coded_replies):
        return None
    codec = context.codec  # which `join` has compiled
    if context.strategy._own_optimizer and isinstance(codec, Quantize):
        codec = Quantize(bits=max(4, codec.bits))
    elif context.strategy._own_optimizer:
        compile_for(codec := Fixed(bits=8, rounding="nearest"))
    return Replies(codec, context.strategy._lockstep, torch.initial_seed())


class Replies:
    """If workers move in `lockstep` they share a mirror, and an update is encoded once for all."""

    def __init__(self, codec: Codec, lockstep: bool, seed: int) -> None:
        self._codec = codec
        self._lockstep = lockstep
        self._seed = seed
        self._streams: dict[int | None, _Stream] = {}
        self._encoders: dict[tuple[int, int], Encoder] = {}  # by tensor and number of senders

    def reply(
        self, worker: int, held: int, weights: Tensors, grant: Grant, wanted: Tensors, senders: int
    ) -> Reply:
        """Bring a worker nearer to the weights that it is `wanted` to have.

        Args:
            held: the version whose committed weights it had when the pass began.
            weights: the committed ones, as of the `grant`.
        """
        version = grant.version
        key = None if self._lockstep else worker
        if new := key not in self._streams:
            self._streams[key] = _Stream(weights, version)
        stream = self._streams[key]
        position = stream.positions.get(worker, 0 if held == stream.origin else None)
        unchanged = new and all(wanted[index] is weights[index] for index in weights)
        if not unchanged and (new or stream.version != version or not self._lockstep):
            stream.version = version
            stream.append(self._delta(stream.mirror, wanted, senders, grant.steps))
        stream.positions[worker] = stream.count
        deltas = stream.since(position)
        if not self._lockstep:
            stream.trim(0)
        return Reply(stream.mirror, deltas)

    def forget(self, worker: int) -> None:
        self._streams.pop(worker, None)

    def clear(self) -> None:
        """The pass is over, and all are sent the committed weights."""
        self._streams.clear()

    def _delta(self, mirror: dict[int, Tensor], wanted: Tensors, senders: int, steps: int) -> Delta:
        delta = []
        for index, value in mirror.items():
            difference = wanted[index] - value
            left = whole = squared_norm(difference)
            for attempt in range(_MOST_PAYLOADS if 0 < whole < math.inf else 0):
                encoder = self._encoder(index, value, senders * _FULLER**attempt)
                delta.append((index, encoder.encode(difference, 1.0, Context(steps))))
                decoding.add(delta[-1][1], value, 1.0)
                before, left = left, squared_norm(torch.sub(wanted[index], value, out=difference))
                if left <= whole * _LEFT**2 or left >= before:
                    break
        return delta

    def _encoder(self, index: int, like: Tensor, senders: int) -> Encoder:
        if (index, senders) not in self._encoders:
            seed = hash((self._seed, index, senders)) % 2**63
            self._encoders[index, senders] = self._codec._reply_encoder(like, seed, senders)
        return self._encoders[index, senders]
