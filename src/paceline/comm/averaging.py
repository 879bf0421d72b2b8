"""How the tensors of a sync point become their weighted means, the same on every worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct, field
from torch import Tensor

from paceline.comm.protocol import Steps
from paceline.state.devices import Later

Terms = dict[int, Tensor]
"""A worker's gradients and float buffers, by their indices in the replica."""


class Part(Struct, array_like=True):
    """What a worker's header says of its terms.

    The mean of a gradient is the sum of each worker's times its `unit`, over the sum of the
    `weight`s. That of a buffer has `weight` in place of `unit`. A term that a worker lacks is zero.
    """

    indices: list[int] = field(default_factory=list)
    unit: float = 0.0
    weight: float = 0.0
    sizes: list[int] = field(default_factory=list)  # of a codec's payloads
    packed: bytes = b""  # the terms themselves, if they are small
    staged: bool = False  # they are in shared memory, and it can read another's there
    finite: bool = True  # its gradients. Only a codec looks, since it would hide an overflow
    early: bool = False  # it has begun a sum during backward
    spoiled: bool = False  # and that sum does not have its final gradients


class Averager(ABC):
    """It lasts for one window. Each sync point is `describe`, and then `average` or `skip`.

    After a loss the sync point begins again, with the same terms.
    """

    rows, share = 0, 1.0
    """This worker's in the batch in hand, and their part of all its rows."""

    loss_scale: Callable[[], float]
    """Gives the factor by which the script's `GradScaler` has multiplied the gradients."""

    apart: int | None = None
    """While the workers average in the background instead, the bytes of the last batch."""

    @contextmanager
    def overlapping(self, weight: Later[float] | None, waits: bool = False) -> Iterator[None]:
        """Around a backward pass whose gradients will be the next terms, if it has a `weight`.
        Reading that `waits` for a GPU to end the forward pass, or not."""
        yield

    @abstractmethod
    def describe(self, terms: Terms, unit: float, weight: float) -> Part: ...

    @abstractmethod
    def average(self, terms: Terms, parts: dict[int, Part]) -> Steps[None]:
        """Overwrite the terms, and add those that only others have. `Abandoned` leaves them be."""

    def skip(self, parts: dict[int, Part], again: bool) -> Steps[None]:
        """Nothing is to be averaged, unless the same terms are described `again`."""
        yield from ()

    def traffic(self, terms: Terms) -> int:
        """About the bytes that they will take, each way."""
        return sum([term.nbytes for term in terms.values()]) if self.apart is None else self.apart

    def close(self) -> None:  # noqa: B027
        pass


def union(parts: dict[int, Part]) -> list[int]:
    first, *others = [part.indices for part in parts.values()]
    return first if all(each == first for each in others) else sorted(set(first).union(*others))


def total_weight(parts: dict[int, Part]) -> float:
    total = 0.0
    for part in parts.values():  # `sum` rounds otherwise in some versions of Python
        total += part.weight
    return total
