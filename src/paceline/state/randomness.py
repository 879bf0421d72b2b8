"""The global random generators of torch, NumPy and Python, as one stream."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from paceline.state.devices import gpus_in_use

Stream = dict[str, Any]
NAMES = {"torch": "torch", "NumPy": "numpy", "random": "python"}  # and their keys in a stream


def capture() -> Stream:
    stream = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }
    return stream | {name: each.get_rng_state() for name, each in gpus_in_use().items()}


def restore(stream: Stream) -> None:
    torch.set_rng_state(stream["torch"])
    np.random.set_state(stream["numpy"])
    random.setstate(stream["python"])
    for name, each in gpus_in_use().items():
        if name in stream:
            each.set_rng_state(stream[name])


@contextmanager
def preserved() -> Iterator[None]:
    stream = capture()
    try:
        yield
    finally:
        restore(stream)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_cpu(seed: int) -> None:
    """Takes a few microseconds, and leaves the GPU's generator alone."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 30 & 0xFFFFFFFF)  # torch uses the low bits, with the same algorithm
    random.seed(seed)


def derive(*parts: object) -> int:
    """A seed that follows from these numbers and strings, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def seed_of(stream: Stream, *salt: object) -> int:
    """A seed that follows from torch's seed, position and first words. Nothing is drawn."""
    return derive(stream["torch"][:56].tolist(), *salt)


def reseed(*salt: object) -> None:
    """Branch off the present stream."""
    seed_all(seed_of(capture(), *salt))


def origins() -> dict[str, tuple[object, bool]]:
    """For each generator, something that only seeding or many draws change, and whether it has
    been drawn from since."""
    state, words = np.random.get_state(legacy=False)["state"], random.getstate()[1]
    drawn = bool(torch.get_rng_state()[16:24].any())  # its position
    drawn |= any(each.get_rng_state()[8:].any() for each in gpus_in_use().values())
    found: dict[str, tuple[object, bool]] = {
        "torch": (torch.initial_seed(), drawn),
        "random": (words[:3], words[-1] != len(words) - 1),
    }
    if "pos" in state:  # unless the script has installed another algorithm
        found["NumPy"] = state["key"][:3].tolist(), state["pos"] != len(state["key"])
    return found


class Streams:
    """A worker's own stream, and the run's, which is the one that a single process would have.

    The main worker uses the run's stream outside of passes, and draws the order of samples from
    it. So the order depends neither on how many workers there are, nor on what they draw for
    dropout and augmentation, nor on which of them is main.
    """

    def __init__(self, rank: int) -> None:
        self.run = capture()
        reseed(rank)
        self._own = capture()
        self._leading = False

    def lead(self, leading: bool) -> None:
        """Switch the global generators to the run's stream, or back to this worker's."""
        if leading and not self._leading:
            self._own = capture()
            restore(self.run)
        elif self._leading and not leading:
            self.run = capture()
            restore(self._own)
        self._leading = leading

    @contextmanager
    def shared(self) -> Iterator[None]:
        """The run's stream, for code that every worker runs alike, as the optimizer's step."""
        before = self._leading
        self.lead(True)
        try:
            yield
        finally:
            self.lead(before)

    def inherit(self, stream: Stream) -> None:
        """Note where the run's stream has got to, in case this worker is or becomes main."""
        self.run = stream
        if self._leading:
            restore(stream)
