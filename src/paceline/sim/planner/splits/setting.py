"""What the plans for all splits start from, and how they are printed."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.parallel.placement.costs import Device
from paceline.parallel.task import PieceTask
from paceline.sim.cluster.units import show_size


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
