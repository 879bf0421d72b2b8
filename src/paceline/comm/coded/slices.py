"""Sliceable codecs among three workers or more: each sums one slice of the gradient for all.

Payloads are cut by owner. An owner adds up what it is sent, encodes the sum again, and sends that
to all. So a worker sends less than two payloads however many there are, and the mean is rounded
twice. Everyone decodes the second payloads, their owner too, and so all have the same bits.

A codec with error feedback has it for the second rounding too. Those errors stay with the owner,
in the units of the mean, and are dropped when a change of the group moves its slice.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paceline.codecs import decoding, formats, memory
from paceline.codecs.base import Codec, Context
from paceline.comm.coded.advance import Advance, Coded, pack
from paceline.comm.coded.method import Delivery, Round
from paceline.comm.coded.peers import Peers

_SHORTEST = 1024  # entries that are worth a stretch


class Stretch(NamedTuple):
    """The entries of one tensor that are in a slice, in the order of `flatten()`."""

    tensor: int
    start: int
    stop: int

    def of(self, tensors: Mapping[int, Tensor]) -> Tensor:
        return tensors[self.tensor].view(-1)[self.start : self.stop]


SliceErrors = dict[int, dict[str, Any]]
"""By tensor, the `start` and `stop` of an owner's stretch, and the state of its `encoder`."""


def is_sliced(codec: Codec, workers: int) -> bool:
    return workers > 2 and codec._sliceable


def slices(tensors: Mapping[int, Tensor], workers: int) -> list[list[Stretch]]:
    return [
        [p for i in sorted(tensors) if (p := _stretch(i, tensors[i].numel(), owner, workers))]
        for owner in range(workers)
    ]


def cut(
    payloads: dict[int, bytes], sizes: Sequence[int], owner: int, workers: int
) -> dict[int, bytes]:
    """An owner's part of payloads for tensors of `sizes` entries."""
    return {
        index: payload and formats.cut(payload, sizes[index], stretch.start, stretch.stop)
        for index, payload in payloads.items()
        if (stretch := _stretch(index, sizes[index], owner, workers))
    }


def _stretch(index: int, size: int, owner: int, workers: int) -> Stretch | None:
    """Each tensor is cut by itself, so it can leave before it is known which others will."""
    length = max(_SHORTEST, formats.BLOCK * -(-size // (formats.BLOCK * workers)))
    start = (owner - index) % workers * length
    return Stretch(index, start, min(start + length, size)) if start < size else None


def encode_again(
    codec: Codec, total: Tensor, stretch: Stretch, steps: int, errors: SliceErrors
) -> bytes:
    """It replaces the stretch's entry in `errors`, and writes to no tensor of the old entry.

    The chances depend on the step alone, so they need not be saved or agreed on.
    """
    encoder = codec._encoder(total, hash((steps, *stretch)) % 2**63)
    index, start, stop = stretch
    if (saved := errors.get(index)) and (saved["start"], saved["stop"]) == (start, stop):
        encoder.restore(saved["encoder"])
    payload = encoder.encode(total, 1.0, Context(steps))
    if codec._remembers:
        errors[index] = {"start": start, "stop": stop, "encoder": encoder.state()}
    return payload


def decode(results: list[tuple[Stretch, bytes]], means: dict[int, Tensor]) -> dict[int, Tensor]:
    for stretch, payload in results:
        decoding.add(payload, stretch.of(means).zero_(), 1.0)
    return means


class Sliced(Round):
    """Args:
    own: this worker's leases, whose units are those of the mean.
    means: memory for the result, which only `finish` writes.
    errors: of this worker's earlier sums. Only `finish` writes these too.
    """

    def __init__(
        self,
        codec: Codec,
        own: list[Coded],
        means: dict[int, Tensor],
        steps: int,
        advance: Advance,
        errors: SliceErrors,
    ) -> None:
        super().__init__()
        self._codec, self._own, self._means, self._steps = codec, own, means, steps
        self._advance = advance
        self._committed, self._errors = errors, dict(errors)
        self._results: list[tuple[Stretch, bytes]] = []

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:
        owned = dict(zip(peers.members, slices(self._means, len(peers.members)), strict=True))
        terms = self._advance.complete(peers, self._own)
        leases = [lease for worker in owned for lease in terms[worker]]
        summed = pack([self._sum(stretch, leases) for stretch in owned[peers.rank]])
        for worker, data in peers.swap(dict.fromkeys(owned, summed)).items():
            self._results += zip(owned[worker], _unpack_sums(data), strict=True)

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        self._committed.update(self._errors)
        return decode(self._results, self._means)

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return {"slices": msgspec.msgpack.encode(self._results), "indices": list(self._means)}

    def _sum(self, stretch: Stretch, leases: list[Coded]) -> bytes:
        wide = memory.wide(self._means[stretch.tensor])
        total = torch.zeros(stretch.stop - stretch.start, dtype=wide, device="cpu")
        for unit, payloads in leases:
            if stretch.tensor in payloads:
                decoding.add(payloads[stretch.tensor], total, unit)
        return encode_again(self._codec, total, stretch, self._steps, self._errors)


_unpack_sums: Callable[[memoryview], list[bytes]] = msgspec.msgpack.Decoder(list[bytes]).decode
