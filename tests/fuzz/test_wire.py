"""What arrives from another process: frames, encoded state and codecs' payloads."""

import runpy
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec import Raw, inspect, msgpack
from state.trees import LEAVES, random_tree

from paceline.codecs import decoding, kernels, plain
from paceline.coordinator.messages import Message
from paceline.errors import ProtocolError
from paceline.net.connection import Connection
from paceline.net.messages import Push
from paceline.state import tree

from .fuzzing import EDGES, fuzz, mutate_bytes, mutate_encoded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The name of its folder is taken by the standard library.
rows = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "codecs" / "rows.py"))

NODES = [["range", 0, 2**62, 1], ["int", "f" * 5000], ["float", "nan"], ["bytes", 0], [2**40, 0]]
NODES += ["csr", "sparse", "deque", "set", "tuple", "Counter", "array", "tensor", "device", "path"]
NODES += ["qint8", "bits8", "uint1", "bool", "complex32", "|O8", "<U999999999", "<f16", "meta"]
FOREIGN = [b"\xff", msgpack.Ext(1, b"a"), Raw(b"\xc7\x0c\xff" + b"\x00" * 4 + b"\x7f" * 8)]
FOREIGN += [Raw(data) for data in (b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff")]
FOREIGN += [Raw(data) for data in (b"\xc6\xff\xff\xff\xff", b"\x81\x80\x00", b"\xa1\xff")]


def example(rng, kind):
    """A value of a type, as MessagePack has it. So a new message is fuzzed without a word here."""
    match kind:
        case inspect.StructType():
            fields = {field.encode_name: example(rng, field.type) for field in kind.fields}
            if kind.array_like:
                return [kind.tag] * (kind.tag is not None) + list(fields.values())
            return fields | ({kind.tag_field: kind.tag} if kind.tag_field else {})
        case inspect.NamedTupleType():
            return [example(rng, field.type) for field in kind.fields]
        case inspect.TupleType():
            return [example(rng, item) for item in kind.item_types]
        case inspect.CollectionType():
            return [example(rng, kind.item_type) for _ in range(rng.randrange(3))]
        case inspect.DictType():
            return {example(rng, kind.key_type): example(rng, kind.value_type)}
        case inspect.UnionType():
            return example(rng, rng.choice(kind.types))
        case inspect.LiteralType():
            return rng.choice(kind.values)
    simple = {inspect.IntType: 1, inspect.FloatType: 0.5, inspect.BoolType: True}
    simple |= {inspect.StrType: "a", inspect.BytesType: b"b", inspect.AnyType: {"a": [1]}}
    return simple.get(type(kind))


def test_frames():
    kinds = sorted(Message.__subclasses__(), key=lambda kind: kind.__name__)
    kinds = inspect.multi_type_info(kinds)
    open_ended = [kind for kind in kinds if "AnyType" in repr(kind)]

    def frame(rng, mutated):
        message = example(rng, rng.choice(rng.choice([kinds, open_ended])))
        payload = b"12345678" * (message[0] == "Push")
        text = msgpack.encode(message)
        if mutated:
            text = mutate_encoded(rng, message, msgpack.encode, FOREIGN)
        sizes = [len(text), len(payload)]
        if mutated and rng.random() < 0.1:
            sizes[rng.randrange(2)] = rng.choice([0, *EDGES])
        return struct.pack("<QQ", *sizes) + text + payload

    def make(rng):
        stream = frame(rng, False) + frame(rng, True) + frame(rng, False)
        return mutate_bytes(rng, stream) if rng.random() < 0.1 else stream, rng.choice([50, 9000])

    def read(given):
        stream, step = given
        room = bytearray(24)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            connection, views = Connection(ours), [memoryview(room)[8:16]]
            connection.destination = lambda message: views if isinstance(message, Push) else ()
            for start in range(0, len(stream), step):
                theirs.sendall(stream[start : start + step])
                assert all(isinstance(message, Message) for message in connection.pump())
        assert not any(room[:8] + room[16:])

    fuzz(3000, make, read, ProtocolError)


def test_encoded_state():
    sparse = [
        leaf for leaf in LEAVES.values() if getattr(leaf, "layout", torch.strided) != torch.strided
    ]

    def make(rng):
        state = rng.choice(sparse) if rng.random() < 0.3 else random_tree(rng, rng.randrange(3))
        bones, *leaves = tree.encode(state)
        if leaves and rng.random() < 0.3:
            at = rng.randrange(len(leaves))
            leaves[at] = mutate_bytes(rng, leaves[at])
        else:
            bones = mutate_encoded(rng, msgpack.decode(bones), msgpack.encode, NODES + FOREIGN)
        return [bones, *leaves]

    fuzz(6000, make, tree.decode, ProtocolError)


@pytest.mark.parametrize("loops", ["kernels", "plain"])
def test_payloads(loops, monkeypatch):
    if loops == "plain":
        monkeypatch.setattr(kernels, "choose", lambda family, tensor: plain)
    samples = []
    for text in rows.ROWS:
        for size in (0, 1, 9, 700):
            gradient = rows.noise(size)
            payload = rows.encoder_for(text, gradient).encode(gradient, 1.0, rows.LATE)
            decoding.add(payload, torch.zeros(size), 1.0)  # compiles, outside the bounds
            samples.append((payload, size))

    def make(rng):
        payload, size = rng.choice(samples)
        stride = rng.choice([1, 2])
        if rng.random() < 0.4:
            return mutate_bytes(rng, payload), size, stride
        data = bytearray(payload)
        header = 16 * rng.randrange(2 if data[0] == 6 else 1)  # a sparse one has two
        at, width = rng.choice([(0, 1), (1, 1), (2, 2), (4, 4), (8, 8)])
        number = rng.choice([rng.randrange(18), 8 * rng.randrange(99), size, rng.choice(EDGES)])
        data[header + at : header + at + width] = (number % 256**width).to_bytes(width, "little")
        length = rng.choice([len(data), len(data), header + 16 + size * rng.randrange(33) // 8])
        return bytes(data[:length].ljust(length, b"\xff")), size, stride

    def read(given):
        payload, size, stride = given
        room = torch.zeros(stride * size + 128)
        out = room[64:-64:stride]
        try:
            decoding.add(payload, out, 1.0)
            out.zero_()
        finally:
            assert not room.any()

    fuzz(4000, make, read, ProtocolError)
