"""What the plans for all splits share: their setting, the times besides layers', and the tables."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.cluster.units import show_size
from paceline.parallel.placement.costs import Device
from paceline.parallel.task import PieceTask
from paceline.parallel.values import map_nest
from paceline.state.absent import made_up, unveiled
from paceline.state.devices import current_gpu
from paceline.worker.worker import Worker

_SAMPLE = 32 << 20  # bytes of parameters, since the optimizer's whole state may not fit


class SplitSetting(NamedTuple):
    call: PieceTask  # one group's piece
    names: list[str]  # of the group's machines
    devices: list[Device]
    state_factor: float
    update: float  # the optimizer's seconds, for each byte of a parameter

    @property
    def fastest(self) -> Device:
        return max(self.devices, key=lambda device: device.speed)

    def process(self, position: int) -> str:
        return f"{position} ({self.names[position]})" if self.names else str(position)

    def memory(self, need: float, device: Device) -> str:
        return show_size(need) + (f" of {show_size(device.memory)}" if device.memory else "")

    def alone(self, seconds: float, need: float, step: float) -> list[str]:
        """The row for the unsplit model, which takes so long at speed 1."""
        seconds /= self.fastest.speed
        return ["one device", *against(seconds, step, self.memory(need, self.fastest))]


def against(seconds: float, step: float, memory: str) -> list[str]:
    return [show_time(seconds), f"{seconds / step:.2f}", memory]


def show_time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def table(*rows: Sequence[str]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return ["", *(f"  {line}" for line in lines)]


def least_seconds(job: Callable[[], object]) -> float:
    """Of a few calls, after a cold one."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 8 and sum(times[1:]) < 0.2):
        start = time.perf_counter()
        job()
        if current_gpu():
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def loss_seconds(call: PieceTask, output: Any, samples: int) -> float:
    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    return least_seconds(lambda: call.backward(map_nest(leaf, output), 0, samples))


def update_seconds(worker: Worker) -> float:
    """For each byte of a parameter. It spoils the model, so it is only for a rehearsal."""
    worker.guards.remove()
    worker.context.replica.model.zero_grad()
    optimizers, size, sample = worker.context.optimizers, 0, []
    for parameter in (p for group in optimizers.groups for p in group["params"]):
        if parameter.requires_grad and (not size or size + parameter.nbytes <= _SAMPLE):
            sample.append(parameter)
            size += parameter.nbytes
    with made_up(sample, dense=True), unveiled(worker.context.replica.model):
        for parameter in sample:
            parameter.grad = torch.full_like(parameter, 1e-3)
        seconds = least_seconds(lambda: [member.step() for member in optimizers.members])
    return seconds / max(size, 1)
