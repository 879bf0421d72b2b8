from collections import defaultdict, deque

import numpy as np
import pytest

from paceline.comm.schedules import (
    SCHEDULES,
    binary_blocks,
    butterfly,
    halving_doubling,
    ring,
)
from paceline.errors import UsageError

SIZES = range(1, 18)
POWERS_OF_TWO = [1, 2, 4, 8, 16]
every_algorithm = pytest.mark.parametrize("algorithm", SCHEDULES.values(), ids=list(SCHEDULES))


def interpret(algorithm, inputs):
    """Run every rank's schedule over in-order queues, and return the vectors that result."""
    size, length = inputs.shape
    vectors = inputs.copy()
    links = defaultdict(deque)

    def run(rank):
        for step in algorithm(rank, size, length):
            for message in step.sends:
                values = vectors[rank, message.start : message.stop].copy()
                links[rank, message.peer].append((message, values))
            yield True
            for message in step.receives:
                while not links[message.peer, rank]:
                    yield False
                sent, values = links[message.peer, rank].popleft()
                assert (sent.start, sent.stop) == (message.start, message.stop)
                assert sent.add == message.add
                target = vectors[rank, message.start : message.stop]
                target[:] = target + values if message.add else values
                yield True

    running = [run(rank) for rank in range(size)]
    while running:
        moved = {rank: next(rank, None) for rank in running}
        assert set(moved.values()) != {False}, "deadlock"
        running = [rank for rank in running if moved[rank] is not None]
    assert not any(links.values()), "a message was never received"
    return vectors


def sent(schedule):
    return sum(message.length for step in schedule for message in step.sends)


@every_algorithm
@pytest.mark.parametrize("size", SIZES)
def test_integer_sums_are_exact(algorithm, size):
    random = np.random.default_rng(size)
    for length in {0, 1, 2, size - 1, size, size + 1, 37}:
        inputs = random.integers(-(2**50), 2**50, size=(size, length))
        for vector in interpret(algorithm, inputs):
            assert vector.tolist() == inputs.sum(axis=0).tolist(), length


@every_algorithm
def test_every_rank_rounds_alike(algorithm):
    for size in SIZES:
        inputs = np.random.default_rng(size).normal(size=(size, 37)).astype(np.float32)
        results = interpret(algorithm, inputs)
        assert len({vector.tobytes() for vector in results}) == 1


@every_algorithm
@pytest.mark.parametrize("length", [0, 3, 37])
def test_messages_are_not_empty_and_go_to_another_rank(algorithm, length):
    for size in SIZES:
        for rank in range(size):
            for step in algorithm(rank, size, length):
                assert step.sends or step.receives
                for message in step.sends + step.receives:
                    assert message.length
                    assert message.peer in set(range(size)) - {rank}


def test_the_costs_of_the_ring():
    for size in SIZES:
        for rank in range(size):
            schedule = ring(rank, size, 3 * size)
            assert (len(schedule), sent(schedule)) == (2 * (size - 1), 2 * 3 * (size - 1))
            assert all(m.peer == (rank + 1) % size for step in schedule for m in step.sends)


@pytest.mark.parametrize(("log", "size"), list(enumerate(POWERS_OF_TWO)))
def test_the_costs_at_powers_of_two(log, size):
    length = 48
    for algorithm, steps, elements in [
        (halving_doubling, 2 * log, 2 * length * (size - 1) // size),
        (binary_blocks, 2 * log, 2 * length * (size - 1) // size),
        (butterfly, log, length * log),
    ]:
        for rank in range(size):
            schedule = algorithm(rank, size, length)
            assert (len(schedule), sent(schedule)) == (steps, elements)


@pytest.mark.parametrize(("algorithm", "steps"), [(halving_doubling, 6), (butterfly, 3)])
def test_folding_a_surplus_rank_costs_two_steps(algorithm, steps):
    counts = [len(algorithm(rank, 11, 48)) for rank in range(11)]
    assert counts == [steps + 2] * 3 + [steps] * 5 + [2] * 3


@pytest.mark.parametrize("size", POWERS_OF_TWO)
def test_binary_blocks_is_halving_doubling_at_powers_of_two(size):
    for rank in range(size):
        for length in (0, 3, 37):
            assert binary_blocks(rank, size, length) == halving_doubling(rank, size, length)


@every_algorithm
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 2, 8), "a group of 2 has no rank 2"),
        ((-1, 2, 8), "no rank -1"),
        ((0, 0, 8), "a group of 0"),
        ((0, 2, -1), "-1 elements"),
    ],
)
def test_bad_arguments_are_named(algorithm, arguments, message):
    with pytest.raises(UsageError, match=message):
        algorithm(*arguments)
