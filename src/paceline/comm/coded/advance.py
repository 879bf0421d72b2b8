"""Payloads that leave while backward is still running.

An early attempt only moves them, and sums nothing. The attempt that follows is an ordinary one,
except that `SENT` stands for each payload that has gone ahead with the very same bytes. So it does
not matter who has ended up in the round, with what weight, or what the script has done since.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from queue import SimpleQueue

import msgspec

from paceline.comm.coded.peers import Peers
from paceline.coordinator.exchange_time import BUCKETS, CODED_BUCKET_BYTES

Coded = tuple[float, dict[int, bytes]]
"""What a lease has made: a unit, and payloads that times it are its summed loss's gradient."""

Share = Callable[[dict[int, bytes], int, Peers], dict[int, bytes]]
"""What a worker is to get of some payloads. It leaves `SENT` as it is."""

SENT = b""


class Advance:
    """`sizes` has the bytes of each gradient that is expected."""

    def __init__(self, share: Share, sizes: Mapping[int, int]) -> None:
        self._share = share
        self._sizes = sizes
        self._limit = max(CODED_BUCKET_BYTES, sum(sizes.values()) // BUCKETS)
        self._made: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._ended = False
        self._sent: dict[int, bytes] = {}
        self._received: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # by worker

    def add(self, index: int, payload: bytes) -> None:
        self._made.put((index, payload))

    def end(self) -> None:
        """No more will be added. Until then, no worker gets through `travel`."""
        self._made.put(None)

    def travel(self, peers: Peers) -> None:
        """No bucket waits for an earlier one to arrive, so all workers send as many, of which the
        last may be empty. They need not agree on what is in them."""
        swaps = []
        for number in range(1, BUCKETS + 1):
            bucket = self._fill(self._limit if number < BUCKETS else math.inf)
            self._sent |= bucket
            parcels = {w: pack(self._share(bucket, w, peers)) for w in peers.members}
            swaps.append(peers.begin_swap(parcels))
        while swaps:
            for worker, data in swaps.pop(0)().items():
                self._received[worker] |= _unpack_bucket(data)

    def complete(self, peers: Peers, own: list[Coded]) -> dict[int, list[Coded]]:
        """Give each member the rest of its share of `own`. Returns this one's of each member's."""
        rest = [
            (unit, {i: SENT if self._sent.get(i) == data else data for i, data in payloads.items()})
            for unit, payloads in own
        ]
        parcels = {w: pack([(u, self._share(p, w, peers)) for u, p in rest]) for w in peers.members}
        theirs = peers.swap(parcels)
        return {
            worker: [
                (unit, {i: data or self._received[worker][i] for i, data in payloads.items()})
                for unit, payloads in _unpack_leases(theirs[worker])
            ]
            for worker in peers.members
        }

    def _fill(self, limit: float) -> dict[int, bytes]:
        bucket: dict[int, bytes] = {}
        size = 0
        while size < limit and not self._ended:
            if made := self._made.get():
                index, bucket[index] = made
                size += self._sizes.get(index, 0)
            self._ended = not made
        return bucket


def pack(value: object) -> bytearray:
    msgspec.msgpack.Encoder().encode_into(value, packed := bytearray())
    return packed


_unpack_bucket: Callable[[memoryview], dict[int, bytes]] = msgspec.msgpack.Decoder(
    dict[int, bytes]
).decode
_unpack_leases: Callable[[memoryview], list[Coded]] = msgspec.msgpack.Decoder(list[Coded]).decode
