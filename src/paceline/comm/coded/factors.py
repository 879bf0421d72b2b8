"""Sufficient factors: workers gather a linear layer's inputs and output errors, and multiply them.

Each tells the others its number of rows for each layer, so all come to the same choice. A layer
is summed like any other tensor if that is smaller, or if one worker has no factors for it.

Reference: Zhang et al., "Poseidon: An Efficient Communication Architecture for Distributed Deep
Learning on GPU Clusters", 2017.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.comm.coded.method import Delivery, Method, Round
from paceline.comm.coded.peers import Peers
from paceline.comm.coded.taps import Taps, pays
from paceline.coordinator.exchange_time import ring_bytes
from paceline.coordinator.messages import Contribution
from paceline.coordinator.rounds import Reduce

_NO_FACTORS = -1  # in place of a number of rows


class FactorFinder:
    """Says which of a worker's held gradients have factors, and what they cost."""

    def __init__(self, context: TrainContext) -> None:
        self.taps = Taps(context.replica)
        self.blocks: dict[int, Tensor] = {}
        self._held = context.gradients

    def find(self, workers: int) -> int:
        """Returns the bytes that this worker sends, if all `workers` have as many rows."""
        held = self._held.held
        found = {i: self.taps.factors(i, held[i]) for i in self.taps.indices if i in held}
        self.blocks = {index: block for index, block in found.items() if block is not None}
        total = 0
        for index, gradient in held.items():
            block = self.blocks.get(index)
            if block is not None and pays(len(block) * workers, *gradient.shape):
                total += block.nbytes * (workers - 1)
            else:
                total += ring_bytes(gradient.nbytes, workers)
        return total

    def clear(self) -> None:
        self.blocks = {}
        self.taps.clear()


class SufficientFactors(Method):
    def __init__(self, context: TrainContext, rank: int, remark: Callable[[str], None]) -> None:
        super().__init__(context, rank)
        self._finder = FactorFinder(context)
        self._taps = self._finder.taps
        self._remark: Callable[[str], None] | None = remark

    def open(self) -> None:
        self._taps.install()

    def close(self) -> None:
        self._taps.remove()

    def forget(self) -> None:
        self._finder.clear()

    def own_state(self) -> dict[str, Any]:
        """The probes decide the last bits of the factors of a lease in several pieces."""
        return {"probe_generator": self._taps.generator.get_state()}

    def restore_own(self, state: dict[str, Any]) -> None:
        if "probe_generator" in state:
            self._taps.generator.set_state(state["probe_generator"].clone())

    def take(self, contribution: Contribution, workers: int) -> tuple[list[int], int]:
        size = self._finder.find(workers)
        held, blocks = self._context.gradients.held, self._finder.blocks
        missing = [i for i in self._taps.indices if i in held and i not in blocks]
        self._explain([index for index in missing if not self._taps.too_many(index)])
        rows = {index: len(block) for index, block in blocks.items()}
        rows |= dict.fromkeys(missing, _NO_FACTORS)
        return [rows.get(index, 0) for index in self._taps.indices], size

    def begin(self, attempt: Reduce, indices: list[int], workers: int) -> Round:
        round_, touched = _FactorRound(attempt.workers), set(indices)
        for number, index in enumerate(self._taps.indices):
            rows = [sizes[number] for sizes in attempt.sizes]
            shape = self._context.replica.parameters[index].shape
            if index in touched and _NO_FACTORS not in rows and pays(sum(rows), *shape):
                round_.layers[index] = self.scratch(index), rows
        for index in indices:
            part = self._held(attempt, index)
            if index not in round_.layers:
                round_.parts[index] = part
            elif part.value is not None:
                block = self._finder.blocks[index].to("cpu", copy=True)
                block[:, : len(part.like)] *= part.factor
                round_.own[index] = block
        return round_

    def same_course(self, attempt: Reduce, other: Reduce, workers: int) -> bool:
        return False  # an attempt with the wrong number of rows could not even be made

    def replay(self, delivery: Delivery) -> dict[int, Tensor]:
        products = {i: product(block, self.scratch(i)) for i, block in delivery["blocks"].items()}
        return dict(delivery["sums"]) | products

    def _explain(self, indices: list[int]) -> None:
        if indices and self._remark:
            entries = self._context.replica.layout.entries
            more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
            self._remark(
                f"factors sends the whole gradient of {entries[indices[0]].name}{more} whenever it "
                "is not the product of the layer's inputs and output errors: under autocast or "
                "torch.compile, with a penalty on the weight or another use of it, or after an "
                "edit of .grad. The result is not affected."
            )
            self._remark = None


def product(block: Tensor, out: Tensor) -> Tensor:
    errors, inputs = block.to(out.device).split(list(out.shape), dim=1)
    return torch.mm(errors.T, inputs, out=out)


class _FactorRound(Round):
    def __init__(self, workers: list[int]) -> None:
        super().__init__()
        self.layers: dict[int, tuple[Tensor, list[int]]] = {}  # scratch, and each worker's rows
        self.own: dict[int, Tensor] = {}
        self._workers = workers
        self._blocks: dict[int, Tensor] = {}  # of all workers together

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:
        if not self.layers:
            return
        sizes = {
            worker: [rows[n] * sum(out.shape) * out.itemsize for out, rows in self.layers.values()]
            for n, worker in enumerate(self._workers)
        }
        own = [self.own[i].view(torch.uint8).flatten() for i in self.layers if i in self.own]
        packed = torch.cat(own) if own else torch.empty(0, dtype=torch.uint8, device="cpu")
        data = peers.gather(packed)
        pieces = zip(*[data[worker].split(each) for worker, each in sizes.items()], strict=True)
        for (index, (out, _)), piece in zip(self.layers.items(), pieces, strict=True):
            self._blocks[index] = torch.cat(piece).view(out.dtype).view(-1, sum(out.shape))

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        means = {index: sums[index] for index in self.parts}
        for index, (out, _) in self.layers.items():
            means[index] = product(self._blocks[index], out)
        return means

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return {"sums": {index: sums[index] for index in self.parts}, "blocks": self._blocks}
