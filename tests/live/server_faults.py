"""Kills or freezes servers at logical positions, one after another, and leaves files as proof."""

import os
import signal
from pathlib import Path

from live.launching import address
from live.test_interleavings import around, wait_for

from paceline.comm.server import shard
from paceline.comm.server.shard import Shard
from paceline.comm.server.store import Store
from paceline.coordinator.messages import server_address
from paceline.net.hub import Hub
from paceline.worker import placement
from paceline.worker.serving import Server

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "preempt": signal.SIGTERM}


def _always(*arguments):
    return True


def _hears(name):
    return lambda server, message: type(message).__name__ == name


# position: the owner and the method before which it lies, and which of its calls count
POSITIONS = {
    "starting": (Server, "__init__", _always),
    "welcomed": (Server, "from_coordinator", _hears("Welcome")),
    "attaching": (Shard, "_attach", _always),
    "mid-push": (Shard, "_stage", lambda shard, peer, push: not push.contribution),
    "staging": (Shard, "_stage", lambda shard, peer, push: push.contribution),
    "committed": (Server, "from_coordinator", _hears("Update")),  # it owes its norm or measure
    "answered": (Store, "hear", _always),
    "mid-reply": (Store, "_step", lambda store, gradients: min(gradients) > 2),  # layers have left
    "releasing": (Shard, "_release", _always),
    "last grant": (Shard, "_release", lambda shard, release, sent: not release.grant.span),
    "peeking": (Shard, "_send", lambda shard, peer, values, grant, *deltas: grant is None),
    "edited": (Server, "from_coordinator", _hears("Parts")),
    "asked for state": (shard, "optimizer_part", _always),
    "inheriting": (Server, "from_coordinator", _hears("Inherit")),
}


def count(kind, folder=Path()):
    return len(list(folder.glob(f"{kind}-*")))


def plant(faults, how="kill", replaced=False):
    """`faults` lists a server, a position, and which arrival there is the fatal one.

    If servers are `replaced`, each fault waits until the last one's has been, and workers wait for
    it to say Hello. Returns what workers must call for that in their loops.
    """
    if address() < 0:
        for number, (server, position, arrival) in enumerate(faults):
            if server == server_address(address()):
                _plant(number, position, arrival, how, replaced)
        if placement.current.life:
            number = count("fired")
            around(Hub, "serve", lambda *_: Path(f"knocked-{number}").touch())
            around(Shard, "_release", lambda *_: Path(f"replaced-{number}").touch())

    def at(place, run):
        if replaced and (fired := count("fired")):
            wait_for(f"knocked-{fired}")

    return at


def _plant(number, position, arrival, how, replaced):
    owner, name, counts = POSITIONS[position]
    left, proof = [arrival], Path(f"fired-{number}")

    def reached(*arguments):
        due = not (replaced and number) or Path(f"replaced-{number}").exists()
        if position == "inheriting":
            due = count("fired") == number
        if due and counts(*arguments) and not proof.exists():
            left[0] -= 1
            if not left[0]:
                proof.write_text(str(os.getpid()))
                os.kill(os.getpid(), _SIGNALS[how])

    around(owner, name, reached)
