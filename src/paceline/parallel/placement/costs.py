"""What is known of a model and of its devices, and where its layers are. All of it is plain data.

Times are in seconds on a device of speed 1, sizes are in bytes, and both are for one micro-batch.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from msgspec import Struct

from paceline.sim.cluster.description import Machine, NetworkLink

LEAD = 0  # a group's first process, where the data starts and the loss is computed
DATA, LOSS = -1, -2  # two ends on it, which are wired like stages


class LayerCost(Struct, frozen=True):
    name: str
    forward: float
    backward: float
    parameters: dict[str, int]  # sizes by name. A tied one appears in several layers
    activations: int  # saved for backward
    inputs: tuple[int, ...]  # ids of values
    outputs: tuple[int, ...]


class ModelProfile(Struct, frozen=True):
    layers: tuple[LayerCost, ...]  # in topological order
    value_bytes: dict[int, int]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: frozenset[int] = frozenset()  # values that get no gradient
    frozen: frozenset[str] = frozenset()  # parameters that get none
    loss: float = 0.0  # forward and backward
    update: float = 0.0  # the optimizer's step, for each byte of a parameter

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    def weights(self, layers: Iterable[LayerCost]) -> tuple[int, int]:
        """The bytes of their parameters, and of those that are trained."""
        sizes = {name: size for layer in layers for name, size in layer.parameters.items()}
        return sum(sizes.values()), sum(n for name, n in sizes.items() if name not in self.frozen)


class Device(Struct, frozen=True):
    speed: float = 1.0
    memory: int | None = None
    link: NetworkLink = NetworkLink()


class Regime(Struct, frozen=True, kw_only=True):
    """How a step is made."""

    schedule: str = "1f1b"
    micro_batches: int = 8
    recompute: bool = False
    state_factor: float = 2.0  # bytes of the optimizer's state, for each byte of a parameter
    copying: float = 0.5e-9  # a processor's time for each byte that it sends or receives
    posting: float = 100e-6  # and for each message


class Stage(NamedTuple):
    start: int
    stop: int
    devices: tuple[int, ...]  # several are replicas, which take micro-batches in turn


class StagePlacement(Struct, frozen=True):
    """The stages cover the layers in order. A device may hold several."""

    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, edges: Sequence[int], holders: Sequence[tuple[int, ...]] | None = None) -> Self:
        """`edges` run from 0 to the number of layers. By default the lead holds the last stage."""
        holders = lead_last(len(edges) - 1) if holders is None else holders
        spans = zip(pairwise(edges), holders, strict=True)
        return cls(tuple(Stage(start, stop, held) for (start, stop), held in spans))

    @property
    def edges(self) -> list[int]:
        return [0, *(stage.stop for stage in self.stages)]

    @property
    def holders(self) -> list[tuple[int, ...]]:
        return [stage.devices for stage in self.stages]


def lead_last(stages: int) -> list[tuple[int, ...]]:
    return [((stage + 1) % stages,) for stage in range(stages)]


def devices_of(machines: Sequence[Machine]) -> list[Device]:
    """A stated `compute` counts only against the other machines', the least of which is speed 1."""
    least = min((machine.compute for machine in machines if machine.compute), default=1.0)
    return [Device(m.speed * least / (m.compute or least), m.memory, m.link) for m in machines]
