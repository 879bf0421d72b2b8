"""A payload that is cut short or altered gives an error, or at worst wrong values in its tensor."""

import random

import numpy as np
import pytest
import torch

from paceline.codecs import decoding
from paceline.codecs.formats import Format, Header
from paceline.errors import ProtocolError

from .rows import LATE, ROWS, encoder_for, noise

every = pytest.mark.parametrize("text", ROWS)


def payload_of(text, size):
    gradient = noise(size)
    return encoder_for(text, gradient).encode(gradient, 1.0, LATE)


@every
def test_every_truncation_and_extension_is_refused(text, device):
    for size in (0, 1, 203):
        payload, out = payload_of(text, size), torch.zeros(size, device=device)
        damaged = [payload[:length] for length in range(len(payload))]
        for each in damaged + [payload + tail for tail in (b"\0", b"\0\0", b"\xff", b"\xff\xff")]:
            with pytest.raises(ProtocolError):
                decoding.add(each, out, 1.0)
        assert not out.any()


@every
@pytest.mark.parametrize("size", [0, 202, 204])
def test_a_payload_for_another_size_is_refused(text, size):
    with pytest.raises(ProtocolError, match=f"203 entries, but its tensor has {size}"):
        decoding.add(payload_of(text, 203), torch.zeros(size), 1.0)


@every
def test_corruption_stays_within_the_tensor(text, device):
    chance, refused = random.Random(0), 0
    for size in (5, 1203):
        payload = payload_of(text, size)
        for _ in range(150):
            damaged = bytearray(payload)
            for _ in range(chance.randint(1, 3)):
                span = chance.choice([range(len(payload)), range(len(payload))[:32], range(-8, 0)])
                at = chance.choice(span)
                flipped = damaged[at] ^ 1 << chance.randrange(8)
                damaged[at] = chance.choice([0, 255, flipped, chance.randrange(17)])
            room = torch.zeros(size + 128, device=device)
            try:
                decoding.add(bytes(damaged), room[64:-64], 1.0)
            except ProtocolError:
                refused += 1
                assert not room.any()
            assert not room[:64].any() and not room[-64:].any()
    assert 0 < refused < 300


def sparse(width, count, gaps):
    values = Header(Format.FP32, count).before(np.ones(count, np.float32))
    return Header(Format.SPARSE, 10, width).before(values, bytes(gaps))


@pytest.mark.parametrize(
    "payload",
    [
        pytest.param(sparse(8, 1, [10]), id="one past the end"),
        pytest.param(sparse(8, 2, [4, 5]), id="a sum past the end"),
        pytest.param(sparse(16, 1, [255, 255, 0, 0]), id="an escape past the end"),
        pytest.param(sparse(8, 1, [0, 0]), id="more gaps than values"),
        pytest.param(sparse(8, 2, [0]), id="more values than gaps"),
        pytest.param(sparse(8, 11, [0] * 11), id="more values than entries"),
        pytest.param(sparse(16, 1, [0, 0, 0]), id="half a gap"),
        pytest.param(sparse(0, 9, []), id="no gaps for too few values"),
        pytest.param(sparse(4, 1, [0]), id="an unknown width"),
        pytest.param(Header(Format.SPARSE, 10).before(sparse(8, 1, [0])), id="nested"),
        pytest.param(Header(Format.SIGNS, 10).before(bytes(10)), id="blocks of nothing"),
        pytest.param(Header(Format.FIXED, 10).before(), id="no bits"),
        pytest.param(Header(Format.FP16, 10, 0, 2000).before(bytes(20)), id="a vast exponent"),
    ],
)
def test_an_inconsistent_payload_is_refused(payload, device):
    with pytest.raises(ProtocolError):
        decoding.add(payload, torch.zeros(10, device=device), 1.0)
