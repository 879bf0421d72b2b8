"""A cluster as plain data, which the simulator and paced live runs both follow.

Times are in seconds and bandwidths in bytes a second. "No limit" and "never" are None rather than
infinity, which JSON cannot carry. Values are checked where they are read, in `file`.
"""

from random import Random
from typing import Literal, Self

import msgspec

Distribution = Literal["constant", "normal", "exponential", "uniform", "lognormal", "pareto"]

# About 30 years. A heavy tail can draw more than a float holds, or than `time.sleep` accepts.
LONGEST = 1e9


class NetworkLink(msgspec.Struct, frozen=True):
    """A network connection. Its latency is one way."""

    bandwidth: float | None = None
    latency: float = 0.0

    def seconds(self, size: float) -> float:
        """How long `size` bytes occupy the link. The latency comes on top."""
        return 0.0 if self.bandwidth is None else size / self.bandwidth

    @property
    def free(self) -> bool:
        return self.bandwidth is None and self.latency == 0


class Delay(msgspec.Struct, frozen=True):
    """Extra time for a lease, which applies with `probability`.

    Build one with the method named after its distribution. `parameters` are in that method's order.
    """

    distribution: Distribution
    parameters: tuple[float, ...]
    probability: float = 1.0

    @classmethod
    def constant(cls, time: float, probability: float = 1.0) -> Self:
        return cls("constant", (time,), probability)

    @classmethod
    def normal(cls, mean: float, sd: float, probability: float = 1.0) -> Self:
        return cls("normal", (mean, sd), probability)

    @classmethod
    def exponential(cls, mean: float, probability: float = 1.0) -> Self:
        return cls("exponential", (mean,), probability)

    @classmethod
    def uniform(cls, low: float, high: float, probability: float = 1.0) -> Self:
        return cls("uniform", (low, high), probability)

    @classmethod
    def lognormal(cls, median: float, sigma: float, probability: float = 1.0) -> Self:
        return cls("lognormal", (median, sigma), probability)

    @classmethod
    def pareto(cls, scale: float, shape: float, probability: float = 1.0) -> Self:
        return cls("pareto", (scale, shape), probability)

    def draw(self, random: Random) -> float:
        """One delay, clipped to lie between 0 and `LONGEST`."""
        if self.probability < 1 and random.random() >= self.probability:
            return 0.0
        try:
            return min(max(0.0, self._sample(random)), LONGEST)
        except OverflowError:
            return LONGEST

    def _sample(self, random: Random) -> float:
        match self.distribution, self.parameters:
            case "constant", (time,):
                return time
            case "normal", (mean, sd):
                return random.normalvariate(mean, sd)
            case "exponential", (mean,):
                return mean * random.expovariate(1.0)
            case "uniform", (low, high):
                return random.uniform(low, high)
            case "lognormal", (median, sigma):
                return median * random.lognormvariate(0.0, sigma)
            case "pareto", (scale, shape):
                return scale * random.paretovariate(shape)
        raise ValueError(f"{self.parameters} are not the parameters of {self.distribution!r}")


class Machine(msgspec.Struct, frozen=True):
    """One worker.

    A whole loader batch takes `compute / speed`, where a `compute` of None stands for the time
    measured from the script. `join` and `die` count from the start of the run.
    """

    name: str
    compute: float | None = None
    speed: float = 1.0
    delay: Delay | None = None
    link: NetworkLink = NetworkLink()
    join: float = 0.0
    die: float | None = None
    memory: int | None = None  # bytes. Only the placement of a split model reads it
    host: str | None = None  # shared by workers that name the same. A paced run ignores it


class Cluster(msgspec.Struct, frozen=True):
    """Workers in rank order: those there from the start, then the others in order of joining.

    `server` is the link of each parameter server, which all workers share.
    """

    workers: tuple[Machine, ...]
    server: NetworkLink = NetworkLink()
    server_host: str | None = None  # if it is a worker's. A paced run ignores it

    @classmethod
    def equal(cls, n: int) -> Self:
        """`n` workers as fast as the script is measured to be, on free links."""
        return cls(tuple(Machine(f"worker-{rank}") for rank in range(n)))

    @property
    def founders(self) -> int:
        """How many workers are there from the start."""
        return sum(worker.join == 0 for worker in self.workers)

    @property
    def linked(self) -> bool:
        """Whether any link takes time."""
        return not (self.server.free and all(worker.link.free for worker in self.workers))

    @property
    def measured(self) -> bool:
        """Whether any compute time is left to be measured from the script."""
        return any(worker.compute is None for worker in self.workers)


class Pace:
    def __init__(self, machine: Machine, seed: int, rank: int) -> None:
        self._machine = machine
        self._random = Random(f"{seed} {rank}")

    def busy(self, batches: float, measured: float) -> float:
        """For a lease of so many loader `batches`, which took the script `measured` seconds."""
        machine = self._machine
        compute = measured if machine.compute is None else machine.compute * batches
        delay = machine.delay.draw(self._random) if machine.delay and batches else 0.0
        return compute / machine.speed + delay
