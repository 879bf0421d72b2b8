"""Under allreduce every worker steps a model of its own, and these must stay equal.

Unlike processors round differently, so the weights drift, and a worker then takes the main
worker's. A larger difference means that the step depends on something that only one worker has.
"""

import math
from collections.abc import Iterable
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.coordinator.messages import Blob
from paceline.errors import UsageError
from paceline.linux import processor_model
from paceline.parallel.exchange.holders import GroupHolders
from paceline.state import tree
from paceline.state.devices import is_gpu

_SAMPLES = 64  # elements of each tensor
_LEAST_ROUNDING = 1e-5  # of a tensor's size in one step, for types that are more precise
# Of the way that a tensor has moved. Muon, for one, computes its step in bfloat16.
_UNLIKE_PROCESSORS = 0.1


class DriftCheck:
    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self._agreed: tuple[int, Tensor] | None = None  # the steps and the samples at that time

    def note_agreement(self) -> None:
        """All workers have the same weights now."""
        self._agreed = self._context.optimizers.steps, self._samples()

    def marks(self) -> list[float]:
        """A number of about 1 for each tensor, which moves in proportion to any dense change."""
        samples = self._samples()
        sizes = torch.linalg.vector_norm(samples, dim=1).clamp_(min=1e-30)
        marks: list[float] = (samples.sum(1) / sizes + sizes.log()).tolist()
        return marks

    def digest(self, of_weights: str) -> str:
        """What workers compare at a barrier, given the digest of the trained weights."""
        return of_weights

    def encode(self, with_optimizers: bool) -> Blob:
        """For the other workers' `adopt`. Frozen tensors are left out."""
        context = self._context
        trained = [i for i, each in enumerate(context.replica.parameters) if each.requires_grad]
        return tree.encode(
            {
                "weights": {index: context.replica.live(index) for index in trained},
                "processor": self._processor(),
                "optimizers": context.optimizers.dump() if with_optimizers else None,
            }
        )

    def adopt(self, blob: Blob) -> None:
        """Take the main worker's weights. Raises `UsageError` if rounding cannot explain them."""
        context, state = self._context, tree.decode(blob, lazy=True)
        if self._agreed:
            pairs = ((i, context.replica.live(i), v.load()) for i, v in state["weights"].items())
            self._judge(pairs, state["processor"] == self._processor(), *self._agreed)
        for index, value in state["weights"].items():
            context.replica.overwrite(index, value.load())
        if state["optimizers"]:
            context.remote_state.cancel()
            context.optimizers.load(state["optimizers"])
        self.note_agreement()

    def _judge(
        self, pairs: Iterable[tuple[int, Tensor, Tensor]], alike: bool, since: int, then: Tensor
    ) -> None:
        """`pairs` has each parameter's index, its value here and the main worker's."""
        replica, steps = self._context.replica, max(1, self._context.optimizers.steps - since)
        moves = torch.linalg.vector_norm(self._samples() - then, dim=1).tolist()
        for index, own, theirs in pairs:
            entry = replica.layout.entries[index]
            size, apart = _norm(own), _norm((own - theirs.to(own.device)).nan_to_num_())
            allowed = size * max(torch.finfo(entry.dtype).eps, _LEAST_ROUNDING) * math.sqrt(steps)
            if not alike:
                allowed += _UNLIKE_PROCESSORS * moves[index] * math.sqrt(own.numel() / _SAMPLES)
            if apart > allowed:
                raise UsageError(
                    f"{entry.name} differs from the main worker's by "
                    f"{apart / (size or apart):.1e} of its size after {steps} steps, which is more "
                    "than rounding. Each worker steps the optimizer by itself, so the step and its "
                    "hooks may use the weights, the gradients and the global random generators, "
                    "but no value from forward and no unseeded generator. Apply such a change on "
                    "the main worker between epochs."
                )

    def _samples(self) -> Tensor:
        """A row for each parameter, on the CPU. A small tensor's elements are repeated."""
        rows = []
        for parameter in self._context.replica.parameters:
            data = parameter.data.real
            if not data.numel():
                data = data.new_zeros(1)
            rows.append(data.take(_positions(data.numel(), data.device)).float())
        if len({row.device for row in rows}) > 1:
            rows = [row.cpu() for row in rows]
        return torch.stack(rows).cpu()

    def _processor(self) -> list[Any]:
        """All that may decide how a step rounds."""
        devices = self._context.replica.devices
        gpus = sorted({torch.get_device_module(d).get_device_name(d) for d in devices if is_gpu(d)})
        capability = torch.backends.cpu.get_cpu_capability()
        return [
            str(torch.__version__),
            processor_model(),
            capability,
            torch.get_num_threads(),
            gpus,
        ]


class SketchCheck(DriftCheck):
    """For a model that is whole nowhere. It is judged by a sketch of each tensor.

    No weights travel, so rounding stays, and all steps since the run began count towards it.
    """

    _holders: GroupHolders | None = None

    def begin(self, holders: GroupHolders) -> None:
        """The model has been placed."""
        self._holders = holders
        self._agreed = 0, self._samples()

    def note_agreement(self) -> None:
        pass

    def marks(self) -> list[float]:
        return []

    def digest(self, of_weights: str) -> str:
        return tree.digest(self._samples()) if self._holders else ""

    def encode(self, with_optimizers: bool) -> Blob:
        sketches = self._samples() if self._holders else torch.empty(0)
        return tree.encode({"sketches": sketches, "processor": self._processor()})

    def adopt(self, blob: Blob) -> None:
        state = tree.decode(blob)
        if self._agreed:
            pairs = zip(count(), self._samples(), state["sketches"], strict=False)
            self._judge(pairs, state["processor"] == self._processor(), *self._agreed)

    def _samples(self) -> Tensor:
        assert self._holders
        return self._holders.sketches()


@cache
def _positions(length: int, device: torch.device) -> Tensor:
    """Spread by the golden ratio, so that they fall in different rows and columns."""
    spread = [int(number * 0.6180339887498949 % 1 * length) for number in range(_SAMPLES)]
    return torch.tensor(spread, device=device)


def _norm(tensor: Tensor) -> float:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor, dtype=dtype))
