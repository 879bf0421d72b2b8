"""The collectives of a round under a codec, as calls that wait, and the memory that they sum."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from time import perf_counter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from paceline.comm.communicator import Communicator
from paceline.state.devices import copy_all
from paceline.state.layout import bytes_of
from paceline.state.optimizers import scale_

T = TypeVar("T")

_PROBE_BYTES = 1 << 20


class Peers:
    """For one thread at a time."""

    def __init__(
        self, communicator: Communicator, members: list[int], rank: int, algorithm: str | None
    ) -> None:
        self.members = members
        self.rank = rank
        self.waited = 0.0  # seconds
        self.crossing = 0  # of the attempt that is travelling
        self._communicator = communicator
        self._algorithm = algorithm

    @property
    def traffic(self) -> tuple[int, int]:
        """Bytes sent and received. The headers of frames and of TCP are left out."""
        return self._communicator.sent, self._communicator.received

    def restart_counts(self) -> None:
        self._communicator.sent, self._communicator.received, self.waited = 0, 0, 0.0

    def sum(self, flat: Tensor) -> None:
        """In place, with the same bits on every worker."""
        self._wait(self._communicator.all_reduce(flat, self._algorithm, self.crossing))

    def gather(self, own: Tensor | None) -> dict[int, Tensor]:
        """Every worker's bytes."""
        views = self._wait(self._communicator.all_gather(b"" if own is None else bytes_of(own)))
        return {
            worker: torch.frombuffer(view, dtype=torch.uint8)
            if len(view)
            else torch.empty(0, dtype=torch.uint8, device="cpu")
            for worker, view in zip(self.members, views, strict=True)
        }

    def swap(self, parcels: Mapping[int, bytearray]) -> dict[int, memoryview]:
        """Give each member its parcel, and get one of any size from each."""
        return self.begin_swap(parcels)()

    def begin_swap(self, parcels: Mapping[int, bytearray]) -> Callable[[], dict[int, memoryview]]:
        """The same, but only what it returns waits."""
        future = self._communicator.all_to_all([parcels[worker] for worker in self.members])
        return lambda: dict(zip(self.members, self._wait(future), strict=True))

    def probe(self) -> float | None:
        """Bytes a second, from each worker to its neighbour while all of them send."""
        communicator = self._communicator
        if communicator.nccl or not communicator.others:
            return None
        communicator.all_gather(b"").result()  # so that none is timed waiting for another
        start = perf_counter()
        sent = communicator.send(communicator.others[0], [bytes(_PROBE_BYTES)])
        communicator.recv(communicator.others[-1]).result()
        sent.result()
        return _PROBE_BYTES / (perf_counter() - start)

    def _wait(self, future: Future[T]) -> T:
        start = perf_counter()
        result = future.result()
        self.waited += perf_counter() - start
        return result


class SumTerm(NamedTuple):
    """A worker's term of one sum: `value * factor`, or zero, in the shape and type of `like`."""

    like: Tensor
    value: Tensor | None
    factor: float = 1.0


class Sums:
    """The memory is used again and again. A wire that has failed may still write to it."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._flats: dict[torch.dtype, Tensor] = {}
        self._forms: list[tuple[int, torch.Size, torch.dtype]] = []

    def load(self, parts: Mapping[int, SumTerm]) -> None:
        forms = [(key, part.like.shape, part.like.dtype) for key, part in sorted(parts.items())]
        if forms != self._forms:
            self._lay_out(forms)
        values = {key: part.value for key, part in parts.items() if part.value is not None}
        copy_all([self.tensors[key] for key in values], list(values.values()))
        for key, part in parts.items():
            if key in values:
                scale_(self.tensors[key], part.factor)
            else:
                self.tensors[key].zero_()

    def travel(self, peers: Peers) -> None:
        for flat in self._flats.values():
            peers.sum(flat)

    def _lay_out(self, forms: list[tuple[int, torch.Size, torch.dtype]]) -> None:
        lengths: Counter[torch.dtype] = Counter()
        starts = []
        for _, shape, dtype in forms:
            starts.append(lengths[dtype])
            lengths[dtype] += shape.numel()
        self._forms = forms
        self._flats = {d: torch.empty(n, dtype=d, device="cpu") for d, n in lengths.items()}
        self.tensors = {
            key: self._flats[dtype][start : start + shape.numel()].view(shape)
            for (key, shape, dtype), start in zip(forms, starts, strict=True)
        }
