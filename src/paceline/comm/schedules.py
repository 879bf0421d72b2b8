"""Allreduce algorithms as plain data: who sends which elements to whom, and in what order.

A schedule is one rank's part in summing a vector. It reads as follows:

- The sends of a step carry the vector as it was before that step. Its receives take effect after.
- The n-th transfer that one rank sends to another is the n-th that the other receives from it.
- No transfer and no step is empty, so a vector shorter than the group may take fewer steps.
- A transfer that overwrites carries finished sums, which include the receiver's own part. So it
  cannot arrive while the receiver still needs the old values, and needs no scratch space.

Every rank ends with the same bits. Each sum is either formed on one rank and copied to the rest or,
in the butterfly, formed everywhere by the same tree of additions. (``a + b`` and ``b + a`` can
differ only in which NaN they give.)

For N ranks and M elements, when N is a power of two (the ring takes any N) and divides M:

    algorithm          steps       elements sent by each rank
    ring               2(N-1)      2M(N-1)/N
    halving-doubling   2 log2 N    2M(N-1)/N
    butterfly          log2 N      M log2 N
    binary-blocks      2 log2 N    2M(N-1)/N

Reference: Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in
MPICH", 2005.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from paceline.errors import UsageError


@dataclass(frozen=True, slots=True)
class Transfer:
    """Elements ``start:stop``, on their way to or from ``peer``.

    The receiver adds them to its own if ``add`` is set, and overwrites its own otherwise.
    """

    peer: int
    start: int
    stop: int
    add: bool

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, slots=True)
class Step:
    """Transfers that do not depend on each other and may all travel at once."""

    sends: tuple[Transfer, ...] = ()
    receives: tuple[Transfer, ...] = ()


Schedule = tuple[Step, ...]


Algorithm = Callable[[int, int, int], Schedule]
"""Gives the schedule of a rank, from that rank, the group's size and the vector's length."""


def ring(rank: int, size: int, length: int) -> Schedule:
    """Pass ``size`` chunks round a ring twice: once to sum them, once to share the sums."""
    _check(rank, size, length)

    def chunk(index: int) -> tuple[int, int]:
        index %= size
        return length * index // size, length * (index + 1) // size

    steps = []
    for hop in range(2 * (size - 1)):
        add = hop < size - 1
        send = Transfer((rank + 1) % size, *chunk(rank - hop), add=add)
        receive = Transfer((rank - 1) % size, *chunk(rank - hop - 1), add=add)
        steps.append(Step((send,), (receive,)))
    return _without_empty(steps)


def halving_doubling(rank: int, size: int, length: int) -> Schedule:
    """Trade halves of a shrinking range until each rank owns one sum, then retrace the trades.

    Ranks beyond the largest power of two are folded into partners, at the cost of two more steps.
    """
    _check(rank, size, length)

    def trade(block: range) -> list[Step]:
        halving = _halving(rank, block, length)
        return halving + _retraced(halving)

    return _without_empty(_folded(rank, size, length, trade))


def butterfly(rank: int, size: int, length: int) -> Schedule:
    """Trade and add whole vectors with partners ever further away: the fewest steps, the most data.

    Ranks beyond the largest power of two are folded into partners, at the cost of two more steps.
    """
    _check(rank, size, length)

    def trade(block: range) -> list[Step]:
        whole = [Transfer(rank ^ bit, 0, length, add=True) for bit in _bits_below(len(block))]
        return [Step((transfer,), (transfer,)) for transfer in whole]

    return _without_empty(_folded(rank, size, length, trade))


def binary_blocks(rank: int, size: int, length: int) -> Schedule:
    """Halving and doubling for any ``size``, with no rank left idle.

    The ranks form blocks whose sizes are powers of two (13 = 8 + 4 + 1). Each block halves on its
    own. Partial sums then climb from the smallest block to the largest, and the finished sums
    return by the same way.
    """
    _check(rank, size, length)
    blocks = _blocks(size)
    position = next(index for index, block in enumerate(blocks) if rank in block)
    block = blocks[position]
    member = rank - block.start

    # All blocks halve at the same points, so the range of member m in a block of b is exactly the
    # ranges of members m, m + b, m + 2b, ... of any larger block.
    summing = _halving(rank, block, length)
    if position + 1 < len(blocks):
        smaller = blocks[position + 1]
        source = smaller[member % len(smaller)]
        owned = _owned(member, len(block), length)
        summing.append(Step(receives=(Transfer(source, *owned, add=True),)))
    if position > 0:
        larger = blocks[position - 1]
        parts = (
            Transfer(larger[target], *_owned(target, len(larger), length), add=True)
            for target in range(member, len(larger), len(block))
        )
        summing.append(Step(sends=tuple(parts)))
    return _without_empty(summing + _retraced(summing))


SCHEDULES: dict[str, Algorithm] = {
    "ring": ring,
    "halving-doubling": halving_doubling,
    "butterfly": butterfly,
    "binary-blocks": binary_blocks,
}


@lru_cache(256)
def schedule_for(algorithm: str, rank: int, size: int, length: int) -> Schedule:
    return SCHEDULES[algorithm](rank, size, length)


def _check(rank: int, size: int, length: int) -> None:
    if not 0 <= rank < size:
        raise UsageError(f"a group of {size} has no rank {rank}")
    if length < 0:
        raise UsageError(f"a vector cannot have {length} elements")


def _blocks(size: int) -> list[range]:
    """Split the ranks into runs whose sizes are distinct powers of two, the largest first."""
    blocks = []
    start = 0
    while start < size:
        stop = start + (1 << ((size - start).bit_length() - 1))
        blocks.append(range(start, stop))
        start = stop
    return blocks


def _bits_below(power_of_two: int) -> list[int]:
    return [1 << shift for shift in range(power_of_two.bit_length() - 1)]


def _owned(member: int, members: int, length: int) -> tuple[int, int]:
    """The range left to ``member`` once groups of ``members`` have finished halving."""
    start, stop = 0, length
    for bit in _bits_below(members):
        middle = (start + stop) // 2
        start, stop = (middle, stop) if member & bit else (start, middle)
    return start, stop


def _halving(rank: int, block: range, length: int) -> list[Step]:
    member = rank - block.start
    steps = []
    for bit in _bits_below(len(block)):
        partner = member ^ bit
        given = Transfer(block[partner], *_owned(partner, 2 * bit, length), add=True)
        kept = Transfer(block[partner], *_owned(member, 2 * bit, length), add=True)
        steps.append(Step((given,), (kept,)))
    return steps


def _retraced(summing: list[Step]) -> list[Step]:
    """The steps that carry finished sums back along the paths by which their terms came."""
    return [
        Step(
            sends=tuple(replace(transfer, add=False) for transfer in step.receives),
            receives=tuple(replace(transfer, add=False) for transfer in step.sends),
        )
        for step in reversed(summing)
    ]


def _folded(rank: int, size: int, length: int, trade: Callable[[range], list[Step]]) -> list[Step]:
    """Run ``trade`` in the largest block. Each other rank hands its vector to a partner there."""
    block = _blocks(size)[0]
    if rank not in block:
        fold = [Step(sends=(Transfer(rank - len(block), 0, length, add=True),))]
        return fold + _retraced(fold)
    surplus = rank + len(block)
    fold = [Step(receives=(Transfer(surplus, 0, length, add=True),))] if surplus < size else []
    return fold + trade(block) + _retraced(fold)


def _without_empty(steps: Iterable[Step]) -> Schedule:
    def kept(transfers: tuple[Transfer, ...]) -> tuple[Transfer, ...]:
        return tuple(transfer for transfer in transfers if transfer.length)

    trimmed = (Step(kept(step.sends), kept(step.receives)) for step in steps)
    return tuple(step for step in trimmed if step.sends or step.receives)
