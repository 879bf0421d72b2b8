"""What is known of a model and of its devices, and where its layers are. All of it is plain data.

Times are in seconds on a device of speed 1, sizes are in bytes, and both are for one micro-batch.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from msgspec import Struct

from paceline.cluster.description import Machine, NetworkLink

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
    halves: tuple[float, float] = 0.5, 0.5  # in units of `backward`. See `pipeline.halves`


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


class MemoryPool(NamedTuple):
    """Memory that several devices share, as the processes of one machine do."""

    size: int
    members: tuple[int, ...]


class Device(Struct, frozen=True):
    speed: float = 1.0
    memory: int | None = None  # the most that it can have, even if the others need none
    link: NetworkLink = NetworkLink()
    pools: tuple[MemoryPool, ...] = ()
    latencies: tuple[float | None, ...] = ()  # to each device, if measured. None on its own machine


class Regime(Struct, frozen=True, kw_only=True):
    """How a step is made."""

    schedule: str = "1f1b"
    micro_batches: int = 8
    recompute: bool = False
    state_factor: float = 2.0  # bytes of the optimizer's state, for each byte of a parameter
    ahead: tuple[int, ...] | None = None  # as in `Pipeline`. None is what the links call for
    behind: int = 0  # likewise
    rounding: float = 1.0  # the part of an activation's bytes that travels
    fill: float = 1.0  # the part of each memory that a placement should stay within, if it can
    copying: float = 0.5e-9  # a processor's time for each byte that it sends or receives
    posting: float = 100e-6  # and for each message


class Stage(NamedTuple):
    start: int
    stop: int
    devices: tuple[int, ...]  # several are replicas, which take micro-batches in turn


class StagePlacement(Struct, frozen=True):
    """The stages cover the layers in order. A device may hold several."""

    stages: tuple[Stage, ...]
    ahead: tuple[int, ...] = ()  # for each stage, if any is not 0. See `pipeline.schedules`
    behind: int = 0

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


def route(devices: Sequence[Device], a: int, b: int) -> tuple[NetworkLink, NetworkLink, float]:
    """The links by which a letter leaves one device and arrives at another, and its latency."""
    near, far = devices[a].link, devices[b].link
    latency = devices[a].latencies[b] if devices[a].latencies else near.latency + far.latency
    if a == b or latency is None:
        return NetworkLink(), NetworkLink(), 0.0
    return near, far, latency


def limits_of(devices: Sequence[Device]) -> list[MemoryPool]:
    """Each device's own memory, and then all that is shared."""
    own = [MemoryPool(device.memory, (n,)) for n, device in enumerate(devices) if device.memory]
    return [*own, *dict.fromkeys(pool for device in devices for pool in device.pools)]


def pooled(values: Sequence[float], factor: float) -> list[float]:
    """Each becomes the least of its class, which spans that factor."""
    classes, least = {}, min(values)
    for value in sorted(values):
        least = classes[value] = least if value <= least * factor else value
    return [classes[value] for value in values]


def devices_of(machines: Sequence[Machine]) -> list[Device]:
    """A stated `compute` counts only against the other machines', the least of which is speed 1."""
    least = min((machine.compute for machine in machines if machine.compute), default=1.0)
    return [Device(m.speed * least / (m.compute or least), m.memory, m.link) for m in machines]
