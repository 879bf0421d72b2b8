"""Times the parts of a step that are not layers. It spoils the model, so only for a rehearsal."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.parallel.task import PieceTask
from paceline.parallel.values import map_nest
from paceline.worker.passes import Worker

_SAMPLE = 32 << 20  # bytes of parameters, since the optimizer's whole state may not fit


def least_seconds(job: Callable[[], object]) -> float:
    """Of a few calls, after a cold one."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 8 and sum(times[1:]) < 0.2):
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def loss_seconds(call: PieceTask, output: Any, samples: int) -> float:
    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    return least_seconds(lambda: call.backward(map_nest(leaf, output), 0, samples))


def update_seconds(worker: Worker) -> float:
    """For each byte of a parameter."""
    worker.guards.remove()
    worker.context.replica.model.zero_grad()
    optimizers, size = worker.context.optimizers, 0
    for parameter in (p for group in optimizers.groups for p in group["params"]):
        if parameter.requires_grad and (not size or size + parameter.nbytes <= _SAMPLE):
            parameter.grad = torch.full_like(parameter, 1e-3)
            size += parameter.nbytes
    return least_seconds(lambda: [member.step() for member in optimizers.members]) / max(size, 1)
