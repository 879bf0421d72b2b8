"""The scores in `keep=`, such as the best accuracy so far.

A script saves its model when it beats one. If a resume showed it an older score, it would save a
worse model over the best. So a new score brings a checkpoint, and code that runs again on a resume
sees the checkpoint's best scores, whatever else it sees.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.state.stored import loaded
from paceline.worker.resume import kept

_BEST = re.compile(r"best|(?<![a-z])(min|max|top|lowest|highest)(?![a-z])")
# The script may compute such an entry from its old value, as `max_noise`. These it only compares.
_COMPARED = re.compile(
    r"best|lowest|highest|loss|err|acc|score|ppl|perplexity|metric|f1|auc|reward"
)
_MOST_ENTRIES = 100  # of a dict that may hold scores. A longer one holds weights or data

Path = tuple[object, ...]


class Scores:
    def __init__(self, keep: Mapping[str, Any]) -> None:
        self._keep = {
            name: value
            for name, value in keep.items()
            if not isinstance(value, nn.Module | Optimizer | LRScheduler)
        }
        self._seen: dict[Path, object] = {}

    def note(self) -> None:
        """Whatever they are now is not new."""
        self._seen = dict(_marks(kept.states_of(self._keep), ()))

    def changed(self) -> bool:
        """Between passes, where any float counts."""
        before = self._seen
        self.note()
        return any(before.get(path) != mark for path, mark in self._seen.items())

    def best_changed(self) -> bool:
        """Within a pass, where a float of another name is probably a running mean."""
        plain = {name: value for name, value in self._keep.items() if isinstance(value, dict)}
        new = {
            p: mark for p, mark in _marks(plain, ()) if self._seen.get(p) != mark and _is_best(p)
        }
        self._seen |= new
        return bool(new)

    def show_best(self, saved: Mapping[str, Any]) -> None:
        """Give the script the best scores of these states of `keep=`, and change nothing else."""
        present = kept.states_of(self._keep)
        merged = {name: _with_best(state, saved[name], (name,)) for name, state in present.items()}
        changed = {name: state for name, state in merged.items() if state is not present[name]}
        kept.restore(self._keep, changed, copies=False)


@lru_cache(1024)
def _is_best(path: Path) -> bool:
    return any(isinstance(key, str) and _BEST.search(key.lower()) for key in path)


def _marks(state: Any, path: Path) -> Iterator[tuple[Path, object]]:
    """Something for each score that changes with it. No device is waited for."""
    if isinstance(state, dict) and len(state) <= _MOST_ENTRIES:
        for key, value in state.items():
            yield from _marks(value, (*path, key))
    elif isinstance(state, Tensor) and state.numel() == 1 and _is_best(path):
        yield path, repr(state.item()) if state.is_cpu else (id(state), state._version)
    elif isinstance(state, float | np.floating) or (isinstance(state, int) and _is_best(path)):
        yield path, repr(state)


def _with_best(present: Any, saved: Any, path: Path) -> Any:
    """It returns `present` itself if that has no best score."""
    if _is_best(path) and _COMPARED.search(str(path).lower()):
        return loaded(saved)
    if not (isinstance(present, dict) and isinstance(saved, dict)):
        return present
    merged = {
        key: _with_best(present.get(key), value, (*path, key)) for key, value in saved.items()
    }
    taken = {key: value for key, value in merged.items() if value is not present.get(key)}
    return present | taken if taken else present
