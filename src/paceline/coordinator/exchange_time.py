"""How long an exchange between hosts takes, from its bytes and its crossings of the link.

A *crossing* is one message's way from a host to another, which takes half a round trip. The
communicator chooses its algorithm by the rules here. The planner, the simulator and a run's advice
predict with the same rules, so they count the crossings that a live run makes.

A step of `sync` crosses the link for its sum, for the workers' headers and, unless there are just
two workers, to confirm that all have the sum. `comm.protocol` and `comm.spmd` have the order.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

SMALL_BYTES = 256 << 10  # a larger gradient gains by leaving during backward
CODED_BUCKET_BYTES = 1 << 20  # of the gradients that a codec sends ahead together, at least
BUCKETS = 8  # into which a gradient is cut to leave during backward, where its size allows
HANDLING = 0.001  # seconds that a crossing costs beside the link's delay

# Round trips between a pass's last update and the next pass's first lease: the end of the loop, two
# barriers and, unless there are servers, two to form the group.
BOUNDARY, SERVED_BOUNDARY = 5, 3

_CROSSING_BYTES = 256 << 10  # that a crossing is worth, until that has been measured
_SWAP_BYTES = 32 << 20  # beyond this, members would have to hold too much for each other

Summing = Literal["plain", "gathered", "sliced", "low-rank", "factors"]
"""How the workers come to the mean.

plain: an allreduce of the tensors, between one worker of each host.
gathered: each sends its payload to all.
sliced: each sends a slice of its payload to each, and then the sum of one slice to all.
low-rank: two allreduces of thin matrices, one after the other.
factors: each sends factors to all, after an allreduce of the tensors that have none.
"""

Lead = Literal["pieces", "spmd", "coordinator"]
"""What orders a round: a window under `run.step`, an SPMD window, or the coordinator."""


class Wire(NamedTuple):
    """The slowest way between two hosts."""

    bandwidth: float = math.inf  # bytes a second
    latency: float = 0.0  # seconds for one crossing

    def __str__(self) -> str:
        """As in "100 Mbit/s with a round trip of 80 ms", without what is not known."""
        mbit, ms = (f"{float(f'{x:.2g}'):,g}" for x in (self.bandwidth * 8e-6, self.latency * 2e3))
        facts = [f"{mbit} Mbit/s"] * math.isfinite(self.bandwidth)
        return " with ".join(facts + [f"a round trip of {ms} ms"] * bool(self.latency))

    @property
    def crossing_bytes(self) -> int:
        """How many bytes take as long as one crossing."""
        return int(min(self.bandwidth * (self.latency + HANDLING), 2**53))


class Traffic(NamedTuple):
    """The bytes of one worker's gradient."""

    size: int  # of its payload, or of the tensors if they are plain
    summing: Summing = "plain"
    dense: int = 0  # that the payload stands for
    rest: int = 0  # that are summed plainly before it, such as buffers
    drafted: bool = False  # the codec can encode during backward

    def sent(self, workers: int) -> int:
        """What a worker sends to all the others, by the algorithms with the fewest bytes."""
        if self.summing == "factors":
            return self.size * (workers - 1) + ring_bytes(self.rest, workers)
        if self.summing == "gathered":
            payloads = min(self.size * (workers - 1), ring_bytes(self.dense, workers))
            return payloads + ring_bytes(self.rest, workers)
        return ring_bytes(self.size + self.rest, workers)


class AllreduceTime(NamedTuple):
    """From the moment at which the last worker has its gradient until all have the mean."""

    sent: float = 0.0  # bytes, over the busiest link
    crossings: int = 0  # that follow one another
    seconds: float = 0.0
    early: float = 0.0  # the part of those that can pass during backward

    def then(self, other: "AllreduceTime") -> "AllreduceTime":
        return AllreduceTime(
            self.sent + other.sent,
            self.crossings + other.crossings,
            self.seconds + other.seconds,
            self.early + other.early,
        )


def ring_bytes(size: int, workers: int) -> int:
    """What each worker sends to sum `size` bytes."""
    return 2 * size * (workers - 1) // workers


def algorithm_for(nbytes: int, size: int, relayed: bool = False, crossing: int = 0) -> str:
    """How `size` members are to sum so many bytes in a step, if the user has not chosen.

    direct: each sends all to all. It crosses a link once.
    scatter: each sums a slice for all. It crosses twice, with the fewest bytes.
    star: a member on the head sums for all, where the head would otherwise have to relay.

    The busiest link may carry `crossing` more bytes to save a crossing. All members must pass the
    same, so it is the least that any has measured, as the last headers have told.
    """
    fits = nbytes * (size - 1) <= _SWAP_BYTES
    if size <= 2:
        return "direct" if fits else "scatter"
    direct, fewest = ((size - 1) ** 2, size - 1) if relayed else (size - 1, 2 * (size - 1) / size)
    if fits and nbytes * (direct - fewest) <= (crossing or _CROSSING_BYTES):
        return "direct"
    return "star" if relayed else "scatter"


def fits_header(nbytes: int, size: int, relayed: bool = False, crossing: int = 0) -> bool:
    """Whether each worker's gradient is to go with its header, which saves two crossings."""
    return nbytes <= SMALL_BYTES and algorithm_for(nbytes, size, relayed, 2 * crossing) == "direct"


def outgrows(payload: int, dense: int, workers: int) -> bool:
    """Whether payloads that go to all workers would be more bytes than a plain allreduce."""
    return workers > 1 and payload * workers > 2 * dense


def sum_time(size: int, members: int, wire: Wire, algorithm: str | None = None) -> AllreduceTime:
    """One call of the communicator's `all_reduce`."""
    if members == 1 or not size:
        return AllreduceTime()
    algorithm = algorithm or algorithm_for(size, members, crossing=wire.crossing_bytes)
    if algorithm == "direct":
        return _crossing(wire, size * (members - 1))
    sent, doublings = ring_bytes(size, members), members.bit_length() - 1
    if algorithm == "scatter":
        # The sums of the first buckets travel back while the later buckets are still leaving.
        buckets = min(max(1, size // SMALL_BYTES), BUCKETS)
        beside = min(wire.latency, sent / 2 / wire.bandwidth * (1 - 1 / buckets))
        return AllreduceTime(sent, 2, sent / wire.bandwidth + 2 * wire.latency - beside)
    folds = 2 * (members > 1 << doublings)  # for the members beyond a power of two
    if algorithm == "butterfly":
        return _crossing(wire, size * (doublings + folds), doublings + folds)
    return _crossing(
        wire, sent, 2 * (members - 1) if algorithm == "ring" else 2 * doublings + folds
    )


def allreduce_time(
    traffic: Traffic,
    hosts: Sequence[int],
    wire: Wire,
    lead: Lead = "pieces",
    overlap: bool = True,
    algorithm: str | None = None,
) -> AllreduceTime:
    """One update's exchange among workers, of which `hosts` has the number on each host.

    The coordinator's messages around a round that it leads are left out.
    """
    workers = sum(hosts)
    if workers == 1 or (traffic.summing == "plain" and len(hosts) == 1):
        return AllreduceTime()
    overlap &= lead != "coordinator"
    if traffic.summing == "plain":
        small = fits_header(traffic.size, workers, crossing=wire.crossing_bytes)
        if small and workers == len(hosts) and lead != "coordinator" and not algorithm:
            return _crossing(wire, traffic.size * (workers - 1))
        time = sum_time(traffic.size, len(hosts), wire, algorithm)
        if overlap and traffic.size > SMALL_BYTES:  # or it is one bucket, which leaves last
            time = time._replace(early=time.sent / wire.bandwidth)
        after_headers = lead == "spmd" and not overlap
    else:
        sharing = _sharing(hosts)
        shared = Wire(wire.bandwidth / sharing, wire.latency)
        time = _coded_time(traffic, workers, shared, overlap and lead == "pieces", algorithm)
        time = time._replace(sent=time.sent * sharing)
        after_headers = lead == "spmd" or traffic.summing == "factors"
    if lead == "coordinator":
        return time
    return time.then(_crossing(wire, 0, after_headers + (workers > 2)))


def fragment_time(
    size: int, hosts: Sequence[int], wire: Wire, served: bool = False
) -> AllreduceTime:
    """The mean of a fragment in the background: its slices go to their owners, and come back.

    If it is `served`, a worker of the first host owns all. Its link carries the fragments in and
    then the means out, and has room for the next fragments meanwhile.
    """
    workers = sum(hosts)
    if workers <= 1:
        return AllreduceTime()
    if served:
        one_way = _crossing(wire, size * max(1, workers - hosts[0]))
        return one_way.then(one_way)._replace(sent=one_way.sent)
    return _crossing(wire, ring_bytes(size, workers) * _sharing(hosts), 2)


def wire_behind(latency: float, bandwidth: float, hosts: Sequence[int]) -> Wire:
    """On which `fragment_time` is `latency`, and a second more for every `bandwidth` bytes."""
    return Wire(
        bandwidth * fragment_time(SMALL_BYTES, hosts, Wire()).sent / SMALL_BYTES, latency / 2
    )


def _sharing(hosts: Sequence[int]) -> float:
    """If every worker sends to all others, how many workers' bytes the busiest link carries."""
    workers = sum(hosts)
    return max([count * (workers - count) for count in hosts]) / (workers - 1) or 1.0


def _coded_time(
    traffic: Traffic, workers: int, wire: Wire, overlap: bool, algorithm: str | None
) -> AllreduceTime:
    size, summing, dense, rest, drafted = traffic
    if summing == "low-rank":
        first = sum_time(size // 2 + rest, workers, wire, algorithm)
        return first.then(sum_time(size // 2, workers, wire, algorithm))
    if summing == "gathered" and outgrows(size, dense, workers):
        return sum_time(dense + rest, workers, wire, algorithm)
    time = sum_time(rest, workers, wire, algorithm)
    if not size:
        return time
    swap = _crossing(wire, size * (workers - 1) / (workers if summing == "sliced" else 1))
    time = time.then(swap).then(swap) if summing == "sliced" else time.then(swap)
    if not (overlap and drafted and dense > 2 * CODED_BUCKET_BYTES):
        return time
    # The buckets that are sent ahead must have arrived before the rest leaves.
    return time.then(_crossing(wire, 0)._replace(early=swap.sent / wire.bandwidth))


def _crossing(wire: Wire, sent: float, times: int = 1) -> AllreduceTime:
    return AllreduceTime(sent, times, sent / wire.bandwidth + times * wire.latency)
