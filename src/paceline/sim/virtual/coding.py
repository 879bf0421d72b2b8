"""What a codec does to the gradients of virtual workers, and the bytes that they then send."""

from collections import defaultdict

import torch
from torch import Tensor

from paceline.codecs import decoding
from paceline.codecs.base import Codec
from paceline.codecs.collective import Factors, PowerSGD
from paceline.comm.base import TrainContext
from paceline.comm.coded.factors import FactorFinder
from paceline.comm.coded.peers import ring_bytes
from paceline.comm.coded.slices import SliceErrors, encode_again, is_sliced, slices
from paceline.comm.compression import Compressor
from paceline.coordinator.messages import Contribution, Update
from paceline.coordinator.team import Team
from paceline.optim.low_rank import LowRank, wire_bytes
from paceline.optim.rule import Tensors


class Coding:
    """It serves a run without a codec too."""

    def __init__(self, context: TrainContext, team: Team) -> None:
        codec = context.codec
        self._team = team
        self._low_rank = LowRank(codec) if isinstance(codec, PowerSGD) else None
        self._context = context
        self._finder = FactorFinder(context) if isinstance(codec, Factors) else None
        encodes = codec and not codec._collective
        self._compressor = Compressor(context, torch.initial_seed()) if encodes else None
        self._errors: defaultdict[int, SliceErrors] = defaultdict(dict)  # by the slice's number

    def open(self) -> None:
        if self._finder:
            self._finder.taps.install()

    def close(self) -> None:
        if self._finder:
            self._finder.taps.remove()

    def forget(self, worker: int) -> None:
        if self._compressor:
            self._compressor.forget(worker)

    def push(self, contribution: Contribution) -> int:
        """Hold what the receiver would decode. Returns the bytes that the codec saves."""
        held, saved = self._context.gradients.held, 0
        payloads = self._compressor.encode(contribution) if self._compressor else {}
        for index, payload in payloads.items():
            saved += held[index].nbytes - len(payload)
            held[index] = torch.zeros_like(held[index])
            decoding.add(payload, held[index], 1.0)
        return saved

    def allreduce(self, contribution: Contribution, workers: int) -> int:
        """The same, but returns the bytes that this worker sends to all the others."""
        codec, dense = self._context.codec, contribution.sent
        held = self._context.gradients.held if contribution.touched else {}
        buffers = dense - sum([value.nbytes for value in held.values()])
        if self._finder:
            size = self._finder.find(workers) if held else 0
            self._finder.clear()
            return size + ring_bytes(buffers, workers)
        if isinstance(codec, PowerSGD):
            thin = sum([wire_bytes(codec, [v.shape], v.element_size()) for v in held.values()])
            return ring_bytes(thin + buffers, workers)
        return bytes_to_all(codec, dense - self.push(contribution), dense, workers)

    def correct(self, update: Update, gradients: dict[int, Tensor], weights: Tensors) -> None:
        """What an allreduce under the codec does to the mean, in the place of `Rule.correct`.

        PowerSGD is linear, so one worker with the mean gives what all would together. Under a
        sliceable codec, the owner of each slice of the mean rounds it a second time.
        """
        codec, workers = self._context.codec, len(self._team.live)
        if self._low_rank:
            self._low_rank.compress(gradients)
        if not (codec and is_sliced(codec, workers)):
            return
        means = {index: gradient.contiguous() for index, gradient in gradients.items()}
        steps = self._context.optimizers.steps
        for owner, pieces in enumerate(slices(means, workers)):
            for piece in pieces:
                payload = encode_again(codec, piece.of(means), piece, steps, self._errors[owner])
                decoding.add(payload, piece.of(means).zero_(), 1.0)
        for index, mean in means.items():
            gradients[index].copy_(mean)


def bytes_to_all(codec: Codec | None, size: int, dense: int, workers: int) -> int:
    """What a worker sends in an allreduce, for `dense` bytes that it has encoded into `size`."""
    if codec and is_sliced(codec, workers):
        return ring_bytes(size, workers)
    return min(size * (workers - 1), ring_bytes(dense, workers))
