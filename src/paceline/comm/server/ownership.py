"""Which shard holds which tensor, and how tensors are packed for the wire."""

from collections.abc import Iterable, Iterator

from paceline.state.layout import Layout

BUCKET_BYTES = 1 << 20


def owners(layout: Layout, servers: int) -> list[int]:
    """Whole tensors, the largest first, each to the shard that holds least so far."""
    loads = [0] * servers
    owner = [0] * len(layout.entries)
    for entry in sorted(layout.entries, key=lambda entry: -entry.size):
        owner[entry.index] = shard = loads.index(min(loads))
        loads[shard] += entry.size
    return owner


def buckets(layout: Layout, indices: Iterable[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    size = 0
    for index in indices:
        bucket.append(index)
        size += layout.entries[index].size
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def largest_share(layout: Layout, servers: int) -> float:
    """The part of the model's bytes that the fullest server holds."""
    loads = [0] * servers
    for entry, owner in zip(layout.entries, owners(layout, servers), strict=True):
        loads[owner] += entry.size
    return max(loads) / (sum(loads) or 1)
