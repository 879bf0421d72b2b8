"""A placement as the `cut=` and `on=` of a pipeline's spec.

`cut` names the layers with which the later stages begin. A module's name stands for its first
layer, and @N for the layer at position N, counted from 0.
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from paceline.errors import UsageError
from paceline.parallel.placement.costs import StagePlacement, lead_last
from paceline.parallel.splits import Pipeline

SEARCHED = ("auto", "learned")
CHOSEN = (*SEARCHED, "even")
WHOLE = "none"  # one stage


def read(split: Pipeline, names: Sequence[str]) -> StagePlacement:
    """For a `cut` that is not in `CHOSEN`. `names` are the layers', in order."""
    words = [] if split.cut == WHOLE else [word.strip() for word in split.cut.split("/")]
    edges = [0, *(_position(word, names) for word in words), len(names)]
    for word, (before, edge) in zip(words, pairwise(edges), strict=False):
        if edge <= before:
            raise UsageError(
                f"pipeline:cut is {split.cut!r}, which leaves the stage before {word} empty. Name "
                "the layers with which the second and later stages begin, in the order that "
                "they run."
            )
    holders = read_holders(split)
    if len(edges) - 1 != len(holders):
        other = f"on={split.on} places {len(holders)}" if split.on else f"stages is {split.stages}"
        raise UsageError(
            f"pipeline:cut is {split.cut!r}, which makes {len(edges) - 1} stages, but {other}. "
            "Name one layer for each stage after the first."
        )
    return StagePlacement.of(edges, holders)


def read_holders(split: Pipeline) -> list[tuple[int, ...]]:
    """Of each stage."""
    if split.on is None:
        return lead_last(split.stages)
    text, where = "".join(split.on.split()), f"pipeline:on is {split.on!r}"
    if not re.fullmatch(r"[0-9]{1,6}([+/][0-9]{1,6})*", text):
        raise UsageError(f"{where}. Write each stage's processes, as in 1/0 or 1+2/0.")
    holders = [tuple(sorted(map(int, stage.split("+")))) for stage in text.split("/")]
    if any(len(set(held)) < len(held) for held in holders):
        raise UsageError(f"{where}, which names a process twice for one stage. Keep one.")
    if {process for held in holders for process in held} != set(range(split.stages)):
        raise UsageError(
            f"{where}, but stages is {split.stages}. Give a stage to each of the processes 0 to "
            f"{split.stages - 1}, and to no other."
        )
    return holders


def spell(split: Pipeline, placement: StagePlacement, names: Sequence[str]) -> Pipeline:
    """The spec that `read` turns into this placement."""
    cut = "/".join(_word(edge, names) for edge in placement.edges[1:-1]) or WHOLE
    on = "/".join("+".join(map(str, held)) for held in placement.holders)
    usual = placement.holders == lead_last(split.stages)
    ahead = "/".join(map(str, placement.ahead)) or (None if split.ahead is None else 0)
    behind = placement.behind or split.behind
    return replace(split, cut=cut, on=None if usual else on, ahead=ahead, behind=behind)


def _find(word: str, names: Sequence[str]) -> int | None:
    if re.fullmatch(r"@[0-9]{1,9}", word):
        return int(word[1:]) if int(word[1:]) < len(names) else None
    if word in names:
        return names.index(word)
    return next((n for n, name in enumerate(names) if name.startswith(f"{word}.")), None)


def _position(word: str, names: Sequence[str]) -> int:
    if (position := _find(word, names)) is not None:
        return position
    close = difflib.get_close_matches(word, names, n=1)
    shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
    raise UsageError(
        f"pipeline:cut names {word!r}, but the model has no such layer. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Its {len(names)} layers are {', '.join(shown)}."
    )


def _word(position: int, names: Sequence[str]) -> str:
    """The shortest that a spec can carry."""
    parts = names[position].split(".")
    for word in (".".join(parts[: n + 1]) for n in range(len(parts))):
        plain = re.fullmatch(r"[^\s/,]+", word) and word not in (*CHOSEN, WHOLE)
        if plain and _find(word, names) == position:
            return word
    return f"@{position}"
