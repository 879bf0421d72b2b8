"""The real core and journal under random faults, and proof that the checks would notice a bug.

`python tests/chaos.py 10000` runs more seeds.
"""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from core.chaos.cluster import simulate
from core.chaos.scenario import VARIANTS

from paceline.core.coordinator import Coordinator
from paceline.core.fleet import Fleet
from paceline.core.interludes import Interludes
from paceline.core.ledger import Ledger
from paceline.core.policies import STRATEGIES, as_strategy
from paceline.core.policies.ssp import SSPPolicy
from paceline.core.policies.sync import SyncPolicy
from paceline.core.routes.gossip import GossipRoute
from paceline.core.routes.server import ServerRoute
from paceline.core.saving import Saving
from paceline.core.team import Team
from paceline.core.training import Training
from paceline.core.watch import Watch
from paceline.journal.journaled import Journaled

SEEDS = range(200)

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
        "tutor",
    ),
    *("side door, server", "side door, shared", "side door, gossip"),
    *("killed coordinator", "frozen coordinator", "deposed coordinator", "succession"),
    *("torn journal", "full journal"),
    *("checkpoint", "failed write", "notice", "halt", "too few workers", "resume", "fresh start"),
}

# A method, a piece of it, what takes its place, and a pattern for the strategies concerned.
BUGS = {
    "a lost worker's lease is forgotten": (Ledger.lose, "self.give_back(lease.span)", "pass", ""),
    "a lost worker's gradient stays in the round": (
        Training.lose,
        "self._withdraw(worker)",
        "pass",
        "^sync(?!.*server)",
    ),
    "the staleness bound is one too high": (
        Training._stage,
        "> policy.max_staleness",
        "> policy.max_staleness + 1",
        "max_staleness",
    ),
    "ssp's bound is one too high": (SSPPolicy._held, "> self._bound", "> self._bound + 1", "ssp"),
    "a round of sync shrinks with the team": (
        SyncPolicy._open_round,
        "range(team.founders)",
        "range(len(live))",
        "split=false",
    ),
    "a resumed pass begins again": (Training.__init__, "= bookmark.batches,", "= 0,", ""),
    "a checkpoint does without a lost writer": (
        Saving.lose,
        "address in self._needed",
        "False",
        "",
    ),
    "a failed write is overlooked": (Saving.hear, "or saved.failure", "", ""),
    "a pass pauses with spans in the queue": (
        Ledger.drained.fget,
        "(self.halted or self.spent) and",
        "self.halted or self.spent and",
        "",
    ),
    "a pause waits for the dead": (Interludes.lose, "self.missing.discard(address)", "pass", ""),
    "a join unseats the main worker": (Team.admit, "self._joined += 1", "self.main = rank", ""),
    "nobody hears of a peer that has stepped in": (
        GossipRoute.step_in,
        ".add(worker)",
        "",
        "gossip",
    ),
    "a late Gone hits the next life": (Coordinator._from_anyone, "if life < ", "if 0 > ", ""),
    "one replica's word is enough": (
        ServerRoute._enter,
        "set(fleet.live)",
        "set(fleet.seniors)",
        "",
    ),
    "a new replica copies the wrong shard": (Fleet.replace, "seniors[shard]", "seniors[0]", ""),
    "a coordinator blames others for its own freeze": (Watch.silent, "self.timeout / 2", "1e9", ""),
    "a duplicate is heard": (Journaled.hear, "== line.received + 1", "<= line.received + 1", ""),
    "a deposed coordinator goes on": (Journaled.commit, "self._storage.fenced()", "False", ""),
    "the last input is not replayed": (Journaled._recover, "in inputs:", "in inputs[:-1]:", ""),
}


def test_every_strategy_is_drawn():
    assert {as_strategy(variant).name for variant in VARIANTS} == set(STRATEGIES)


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


def plant(monkeypatch, method, right, wrong):
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1, f"{method.__qualname__} has changed. Plant the bug anew."
    made = {}
    exec(source.replace(right, wrong), method.__globals__, made)
    (broken,) = made.values()
    monkeypatch.setattr(method, "__code__", getattr(broken, "fget", broken).__code__)


def is_caught(seed):
    """By a check, and not merely by an exception in the broken code."""
    try:
        simulate(seed)
    except Exception as error:
        return isinstance(error, AssertionError)
    return False


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *edit, strategies = bug
    plant(monkeypatch, *edit)
    assert any(
        is_caught(seed) for seed in SEEDS if re.search(strategies, VARIANTS[seed % len(VARIANTS)])
    )
