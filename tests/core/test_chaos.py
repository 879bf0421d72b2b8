"""The real protocols under random faults, and proof that the checks would notice a bug.

`python tests/chaos.py 10000` runs more seeds.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from core.chaos.bugs import BUGS
from core.chaos.cluster import simulate
from core.chaos.scenario import VARIANTS

from paceline.strategies import STRATEGIES, as_strategy
from paceline.strategies.background import Background

ALLREDUCE = "^sync(?!.*server)"  # whose windows have the most states
SEEDS = [n for n in range(1500) if n < 200 or re.search(ALLREDUCE, VARIANTS[n % len(VARIANTS)])]

FAULTS = {
    *("killed worker", "killed server", "raise", "rejoin", "new rank", "late Gone", "old work"),
    *("short freeze", "middling freeze", "long freeze", "endless freeze", "replaced server"),
    *("short partition", "long partition", "endless partition", "coordinator's partition"),
    *(
        "delay",
        "duplicate",
        "reconnection",
        "reset",
        "nan",
        "skip",
        "break",
        "missed pass",
        "catchup_source",
    ),
    *(
        "update in a window",
        "handed-on update",
        "broken link",
        "inner step granted ahead",
        "set aside",
        "new best",
    ),
    *("live join, server", "live join, shared", "live join, gossip"),
    *("killed coordinator", "frozen coordinator", "deposed coordinator", "succession"),
    *("torn journal", "full journal"),
    *("checkpoint", "failed write", "notice", "halt", "too few workers", "resume", "fresh start"),
}


def test_every_strategy_is_drawn():
    """The others have the policy of `sync`. `tests/background` has the faults of their workers."""
    others = {name for name, kind in STRATEGIES.items() if issubclass(kind, Background)}
    assert {as_strategy(variant).name for variant in VARIANTS} == set(STRATEGIES) - others


def test_nothing_is_lost_whatever_happens():
    fired = Counter()
    for seed in SEEDS:
        try:
            fired += simulate(seed)
        except Exception as error:
            error.add_note(f"To see it: python tests/chaos.py --replay {seed}")
            raise
    assert not FAULTS - fired.keys()


def test_a_seed_replays_alike_in_another_process():
    lines = []
    simulate(1, lines.append)
    command = [sys.executable, Path(__file__).parents[1] / "chaos.py", "--replay", "1"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    replay = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert replay.stdout.splitlines() == lines
    assert any("worker 0 -> coordinator 1 #1 Hello(" in line for line in lines)
    assert simulate(1) == simulate(1, lines.append)


def is_caught(seed):
    """By a check, and not merely by an exception in the broken code."""
    try:
        simulate(seed)
    except Exception as error:
        return isinstance(error, AssertionError)
    return False


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    plant, strategies = bug
    plant(monkeypatch)
    assert any(
        is_caught(seed) for seed in SEEDS if re.search(strategies, VARIANTS[seed % len(VARIANTS)])
    )
