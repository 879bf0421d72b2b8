"""Buffers in an allreduce. Floats are averaged, and the rest go through the coordinator."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor

from paceline.coordinator.rounds import Apply
from paceline.state.devices import SMALL, copy_all, fetch, on_gpu
from paceline.state.layout import bytes_of, from_bytes
from paceline.state.replica import Replica
from paceline.torch_internals import flatten_dense_tensors

Exact = Callable[[Mapping[int, Tensor]], dict[int, bytes]]
"""From some buffers to the bytes of those that are not averaged, for a header."""


def exact_bytes(replica: Replica, buffers: Mapping[int, Tensor]) -> dict[int, bytes]:
    return ask_for_exact(replica, buffers)(buffers)


def ask_for_exact(replica: Replica, likely: Iterable[int]) -> Exact:
    """A GPU is asked now for those of the `likely` buffers that are small, as counters are."""
    entries = replica.layout.entries
    counts = {index: replica.live(index) for index in likely if not entries[index].averaged}
    asked = {i: each for i, each in counts.items() if on_gpu(each) and 0 < each.numel() <= SMALL}
    kinds: dict[object, list[int]] = {}
    for index, each in asked.items():
        kinds.setdefault((each.device, each.dtype), []).append(index)
    copies = fetch([flatten_dense_tensors([asked[i] for i in alike]) for alike in kinds.values()])

    def exact(buffers: Mapping[int, Tensor]) -> dict[int, bytes]:
        values = {i: each for i, each in buffers.items() if not entries[i].averaged}
        for alike, flat in zip(kinds.values(), copies(), strict=True) if values else ():
            parts = zip(alike, flat.split([asked[i].numel() for i in alike]), strict=True)
            values |= {index: part for index, part in parts if index in values}
        return {i: bytes(bytes_of(each.cpu().contiguous())) for i, each in values.items()}

    return exact


def load_exact(targets: Mapping[int, Tensor], exact: Mapping[int, bytes]) -> None:
    values = [from_bytes(exact[i], target.dtype, target.shape) for i, target in targets.items()]
    copy_all(list(targets.values()), values, wait=False)


def load_buffers(
    replica: Replica, update: Apply, floats: Mapping[int, Tensor] | Sequence[Tensor]
) -> list[int]:
    """Overwrite the committed ones that it touches, and return those. It scales no `floats`."""
    buffers = [index for index in update.touched if index >= replica.buffers.start]
    load_exact({i: replica.committed[i] for i in buffers if i in update.exact}, update.exact)
    averaged = [index for index in buffers if index not in update.exact]
    copy_all([replica.committed[index] for index in averaged], [floats[i] for i in averaged])
    return buffers
