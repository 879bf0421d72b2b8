"""Kills or freezes a worker at a logical position, and leaves a file to prove that it did."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from live import cases
from live.launching import address

from paceline.comm import group as groups
from paceline.comm.allreduce import flat, reducer, worker
from paceline.comm.allreduce import generation as group
from paceline.comm.communicator import Communicator
from paceline.comm.gossip import peers
from paceline.comm.server import client
from paceline.worker import result as results

# position: the class, the method, and whether the fault comes after it has run
POSITIONS = {
    "pushed": (client.ServerExchange, "next_grant", False),  # the push is queued, but not sent
    "staged": (client.ServerExchange, "_destination", False),  # the servers have answered
    "handed over": (worker.AllreduceExchange, "submit", True),
    "before the update": (group.AllreduceGroup, "apply", False),
    "in the norm": (flat.FlatOptimizer, "_sum", True),
    "in a chunk": (flat.FlatOptimizer, "_step", True),  # stepped in place, and not yet shared
    "between chunks": (flat._Chunk, "of", False),  # before each of a chunk's reads and writes
    "after the update": (group.AllreduceGroup, "apply", True),
    "summing": (reducer.Reducer, "reduce", False),
    "on the wire": (Communicator, "all_reduce", False),
    "off the wire": (reducer.Reducer, "reduce", True),
    "before the header": (groups.GroupExchange, "gather", False),
    "after the header": (groups.GroupExchange, "gather", True),
    "offering": (group.AllreduceGroup, "__init__", True),
    "forming": (group.AllreduceGroup, "form", True),
    "answering": (peers.GossipPeers, "_answer", True),  # it has moved, and its peer has not
    "saving": (results, "save_model", False),
}


def fired(folder):
    return sorted(int(file.name.split("-")[1]) for file in folder.glob("fired-*"))


class Fault:
    def __init__(self, position, count, how):
        self.position, self.count, self.how = position, count, how
        if position in POSITIONS:
            owner, name, after = POSITIONS[position]
            method = getattr(owner, name)

            def wrapper(*args, **kwargs):
                if not after:
                    self.reached(position)
                result = method(*args, **kwargs)
                if after:
                    self.reached(position)
                return result

            setattr(owner, name, wrapper)

    def reached(self, position):
        self.count -= position == self.position
        if position == self.position and self.count == 0:
            Path(f"fired-{address()}").write_text(str(os.getpid()))
            if self.how == "raise":
                raise OSError("this machine's disk has failed")
            os.kill(os.getpid(), signal.SIGKILL if self.how == "kill" else signal.SIGSTOP)


def train(name, faults, how="kill"):
    """`faults` lists a rank, a position, and which arrival there is the fatal one."""
    mine = [Fault(position, count, how) for rank, position, count in faults if rank == address()]
    waker = 0 if faults[0][0] else 1  # one survivor only, since the woken soon exit
    wakes = how == "freeze" and address() == waker
    steps_when_frozen = []

    def at(place, run):
        for fault in mine:
            fault.reached(place)
        if wakes and place == "forward" and (files := list(Path().glob("fired-*"))):
            steps_when_frozen.append(run.steps)
            if run.steps == steps_when_frozen[0] + 2:  # it has been dropped: let it do its worst
                for file in files:
                    with suppress(ProcessLookupError):  # an earlier piece has woken it
                        os.kill(int(file.read_text()), signal.SIGCONT)

    return cases.train(name, at)
