"""A message as MessagePack, and how large it may be."""

import msgspec

from paceline.coordinator.messages import Message
from paceline.errors import UsageError

LARGEST_MESSAGE = 1 << 37
"""One may hold a model and its optimizer's state. This is more than fits on a GPU of 141 GB beside
their gradients."""

MALFORMED = (msgspec.DecodeError, ArithmeticError, RecursionError, TypeError, ValueError)
"""What decoding may raise."""

_SLICE = 1 << 30


def encode(message: Message) -> bytes:
    """Raises `UsageError` for a message that its receiver would refuse."""
    try:
        data = msgspec.msgpack.encode(message)
    except msgspec.EncodeError as error:
        if "2**32" not in str(error):
            raise
        raise UsageError(
            "a tensor of 4 GiB or more cannot travel between processes as part of their state. "
            "Split it into smaller ones."
        ) from None
    if len(data) > LARGEST_MESSAGE:
        raise UsageError(
            f"{len(data):,} bytes of state would have to travel in one message, and the limit is "
            f"{LARGEST_MESSAGE:,}. Make the model, the optimizer's state or keep= smaller."
        )
    return data


def sliced(data: bytes | memoryview) -> list[bytes]:
    """So that it can go inside another message, where one string of bytes ends at 4 GiB."""
    return [bytes(data[start : start + _SLICE]) for start in range(0, len(data), _SLICE)]
