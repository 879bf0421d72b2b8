"""The coordinator's journal: its records, the snapshot of the core in the first, and recovery."""

import struct
import zlib

import pytest
from core.harness import Cluster, Scenario
from journal.test_journaled import Memory, run_mortal
from msgspec import msgpack

from paceline.recovery.journal import graph, records
from paceline.recovery.journal.journaled import Journaled

from .fuzzing import fuzz, mutate_bytes, mutate_encoded
from .test_wire import FOREIGN

NODES = [["again", 0], ["again", -1], ["range", 0, 2**62, 1], ["deque", 2**63, []], "random"]
NODES += ["frozenset", "set", "method", "member", "record", "frozen", "struct", "object"]
NODES += ["os:system", "paceline.coordinator.coordinator:Coordinator", "__class__", "__init__"]
NODES += [["random", ["tuple", [3, ["tuple", [-1] * 625], None]]]]


@pytest.fixture(scope="module")
def journal():
    """A header, and records."""
    data = run_mortal(2).coordinator._disk.data
    header, rest = data[: data.index(b"\n") + 1], data[data.index(b"\n") + 1 :]
    found = []
    while rest:
        end = 12 + struct.unpack_from("<Q", rest)[0]
        found.append(rest[12:end])
        rest = rest[end:]
    assert len(found) > 1
    return header, found


class Unreadable(Exception):
    pass


def assemble(header, bodies):
    return header + b"".join(struct.pack("<QI", len(b), zlib.crc32(b)) + b for b in bodies)


def test_records_with_good_checksums(journal):
    header, bodies = journal

    def make(rng):
        at = rng.choice([0, rng.randrange(len(bodies))])
        body = mutate_encoded(rng, msgpack.decode(bodies[at]), msgpack.encode, FOREIGN)
        return assemble(header, [*bodies[:at], body, *bodies[at + 1 :]])

    fuzz(1000, make, records.read, ValueError)


def test_snapshots(journal):
    core = msgpack.decode(msgpack.decode(journal[1][0])["core"][0])

    def make(rng):
        return mutate_encoded(rng, core, msgpack.encode, NODES + FOREIGN)

    fuzz(300, make, graph.decode, ValueError)


def test_a_successor_takes_a_prefix_of_damaged_bytes_or_ends_the_run(journal):
    whole = assemble(*journal)
    snapshot, inputs = records.read(whole)

    def read(data):
        successor = Journaled(Memory(data), Cluster(Scenario(), 2).coordinator)
        if (outcome := successor.core.outcome) and "cannot be read" in str(outcome.failure):
            raise Unreadable
        first, rest = records.read(data)
        assert (first, rest) == (snapshot, inputs[: len(rest)])

    def make(rng):
        start = rng.choice([0, len(assemble(journal[0], journal[1][:1]))])
        return whole[:start] + mutate_bytes(rng, whole[start:])

    fuzz(200, make, read, Unreadable)
