"""Payloads that leave while backward is still running.

An early attempt only moves them, and sums nothing. The attempt that follows is an ordinary one,
except that `SENT` stands for each payload that has gone ahead with the very same bytes. So it does
not matter who has ended up in the round, with what weight, or what the script has done since.
"""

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
        self._sent: dict[int, bytes] = {}
        self._received: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # by worker

    def add(self, index: int, payload: bytes) -> None:
        self._made.put((index, payload))

    def end(self) -> None:
        """No more will be added. Until then, no worker gets through `travel`."""
        self._made.put(None)

    def travel(self, peers: Peers) -> None:
        """Workers need not agree on the buckets, so an unused parameter holds nothing up."""
        going = set(peers.members)
        while going:
            bucket, last = self._fill() if peers.rank in going else ({}, True)
            self._sent |= bucket
            parcels = {w: pack((self._share(bucket, w, peers), last)) for w in peers.members}
            for worker, data in peers.swap(parcels).items():
                payloads, done = _unpack_bucket(data)
                self._received[worker] |= payloads
                if done:
                    going.discard(worker)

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

    def _fill(self) -> tuple[dict[int, bytes], bool]:
        """By size and not by time: buckets that are swapped must be alike, or one link idles."""
        bucket: dict[int, bytes] = {}
        size = 0
        while size < self._limit:
            if (made := self._made.get()) is None:
                return bucket, True
            index, bucket[index] = made
            size += self._sizes.get(index, 0)
        return bucket, False


def pack(value: object) -> bytearray:
    msgspec.msgpack.Encoder().encode_into(value, packed := bytearray())
    return packed


_unpack_bucket: Callable[[memoryview], tuple[dict[int, bytes], bool]] = msgspec.msgpack.Decoder(
    tuple[dict[int, bytes], bool]
).decode
_unpack_leases: Callable[[memoryview], list[Coded]] = msgspec.msgpack.Decoder(list[Coded]).decode
