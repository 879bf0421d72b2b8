"""What a codec does to the gradients of virtual workers, and the bytes that they then send."""

from collections import defaultdict
from typing import Final

import torch
from torch import Tensor

from paceline.codecs import decoding
from paceline.codecs.base import Codec
from paceline.codecs.collective import Factors, PowerSGD
from paceline.comm.base import TrainContext
from paceline.comm.coded.factors import FactorFinder
from paceline.comm.coded.slices import SliceErrors, encode_again, is_sliced, slices
from paceline.comm.coded.taps import pays
from paceline.comm.compression import Compressor
from paceline.coordinator.exchange_time import Traffic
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

    def allreduce(self, contribution: Contribution, workers: int) -> Traffic:
        """The same, but returns what this worker has for an allreduce."""
        codec = self._context.codec
        held = self._context.gradients.held if contribution.touched else {}
        if not codec:
            return Traffic(contribution.sent)
        dense = sum([value.nbytes for value in held.values()])
        rest = contribution.sent - dense
        if self._finder:
            traffic = factor_traffic(self._finder, held, rest, workers)
            self._finder.clear()
            return traffic
        if isinstance(codec, PowerSGD):
            return low_rank_traffic(codec, held, rest)
        return payload_traffic(codec, dense - self.push(contribution), dense, rest, workers)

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


def payload_traffic(codec: Codec, size: int, dense: int, rest: int, workers: int) -> Traffic:
    """Of `dense` bytes that a codec has encoded into `size`, with `rest` more beside them."""
    summing: Final = "sliced" if is_sliced(codec, workers) else "gathered"
    return Traffic(size, summing, dense, rest, codec._dense)


def low_rank_traffic(codec: PowerSGD, gradients: Tensors, rest: int) -> Traffic:
    sizes = [(wire_bytes(codec, [g.shape], g.element_size()), g.nbytes) for g in gradients.values()]
    thin = [(size, dense) for size, dense in sizes if size < dense]
    rest += sum([dense for size, dense in sizes if size >= dense])
    return Traffic(sum([size for size, _ in thin]), "low-rank", sum([d for _, d in thin]), rest)


def factor_traffic(finder: FactorFinder, gradients: Tensors, rest: int, workers: int) -> Traffic:
    """If all workers have as many rows as this one."""
    if gradients:
        finder.find(workers)
    blocks = {i: b for i, b in finder.blocks.items() if pays(len(b) * workers, *gradients[i].shape)}
    dense = sum([gradients[index].nbytes for index in blocks])
    rest += sum([gradient.nbytes for gradient in gradients.values()]) - dense
    return Traffic(sum([block.nbytes for block in blocks.values()]), "factors", dense, rest)
