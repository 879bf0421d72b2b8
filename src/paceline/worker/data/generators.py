"""The random generators that a dataset has of its own, such as `self.rng = default_rng(0)`.

Every worker builds them in the same state, and so would draw the same augmentation.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from paceline.state import tree
from paceline.worker.data.reachable import reachable

_KINDS = (torch.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_GLOBAL = (torch.default_generator, np.random.mtrand._rand, random.seed.__self__)  # type: ignore[attr-defined]


def own_generators(*owners: object) -> list[Any]:
    return [
        found
        for found in reachable(owners, _KINDS, code=True)
        if not isinstance(found, random.SystemRandom) and all(found is not g for g in _GLOBAL)
    ]


@contextmanager
def seeded(generators: list[Any], seeds: Iterable[int]) -> Iterator[None]:
    """Seeds each for the block, and then puts its state back, since the script may use it too."""
    states = [get_state(generator) for generator in generators]
    try:
        for generator, seed in zip(generators, seeds, strict=False):
            _seed(generator, seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        fresh = np.random.RandomState(type(generator._bit_generator)(seed))
        generator.set_state(fresh.get_state(legacy=False))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.seed(seed)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def has_moved(generator: Any, state: Any) -> bool:
    return tree.digest(get_state(generator)) != tree.digest(state)
