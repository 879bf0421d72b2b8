"""Workers in network namespaces of their own, between which nftables drops packets in silence.

The launcher, the coordinator and the servers are in one more, which holds the bridge.
"""

import functools
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from live import cases
from live.interrupting import assert_ends_as_plain, once, wait_for
from live.launching import address, launch
from live.test_joins import announce_join_request, changes

from benchmarks import network
from paceline.worker import placement

WORKERS = 3
CENTRE = "10.77.0.100"
TIMEOUT = 2


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def host_of(rank):
    return f"10.77.0.{rank + 1}"


@functools.cache
def possible():
    trial = ["unshare", "--net", "nft", "add", "table", "inet", "trial"]
    if not all(map(shutil.which, ("ip", "nft", "unshare"))):
        return False
    return subprocess.run(trial, capture_output=True).returncode == 0


@pytest.fixture
def hosts():
    """The name of the centre's namespace. A worker's has its rank appended."""
    if not possible():
        pytest.skip("needs root, network namespaces and nft: apt-get install iproute2 nftables")
    centre = f"paceline-test-{os.getpid()}"
    with ExitStack() as stack:
        for name in [centre, *(f"{centre}-{rank}" for rank in range(WORKERS))]:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {centre} link add hub up type bridge")
        ip(f"-n {centre} address add {CENTRE}/24 dev hub")
        for rank in range(WORKERS):
            name = f"{centre}-{rank}"
            ip(f"-n {centre} link add to{rank} up master hub type veth peer name wire netns {name}")
            ip(f"-n {name} address add {host_of(rank)}/24 dev wire")
            ip(f"-n {name} link set wire up")
        yield centre


def nft(namespace, commands):
    subprocess.run(["ip", "netns", "exec", namespace, "nft", commands], check=True)


def cut(namespace, matches):
    """Packets are dropped on arrival, so that no sender sees an error."""
    rules = "".join(f"{match} drop; " for match in matches)
    nft(
        namespace, f"table inet cut {{ chain in {{ type filter hook input priority 0; {rules}}}; }}"
    )


class Partition:
    def __init__(self, centre, victim, kind):
        own, peers = f"{centre}-{victim}", [rank for rank in range(WORKERS) if rank != victim]
        self.rules = {}
        if kind in ("everything", "peers"):
            self.rules[own] = [f"ip saddr {host_of(rank)}" for rank in peers]
            self.rules |= {f"{centre}-{rank}": [f"ip saddr {host_of(victim)}"] for rank in peers}
        if kind in ("everything", "servers"):
            port = placement.current.coordinator[1]
            spared = kind == "servers"
            mine = f"ip saddr {CENTRE}" + f" tcp sport != {port}" * spared
            self.rules.setdefault(own, []).append(mine)
            self.rules[centre] = [f"ip saddr {host_of(victim)}" + f" tcp dport != {port}" * spared]

    def begin(self):
        for namespace, matches in self.rules.items():
            cut(namespace, matches)

    def heal(self):
        for namespace in self.rules:
            nft(namespace, "delete table inet cut")


def partitioned(centre, name, victim, kind, heals_after):
    """The victim is cut off with a lease in hand. It heals when it has been lost so many times."""
    if address() >= 0:
        network.enter(f"{centre}-{address()}")
    partition, life = Partition(centre, victim, kind), placement.current.life
    if address() == victim and life and life == heals_after and kind != "everything":
        partition.heal()

    def at(place, run):
        if place == "backward" and address() == victim and run.steps >= 1 and once("cut"):
            partition.begin()
            Path("cutting").write_text(str(run.steps))
            Path("cutting").rename("cut")
        if place != "forward" or not heals_after or not Path("cut").exists() or address() == victim:
            return
        # A step has been made without it, so what it now delivers is old.
        if run.steps >= int(Path("cut").read_text()) + 2:
            if kind == "everything" and once("healed"):
                partition.heal()
            wait_for(Path("called").exists)
        if run.steps >= int(Path("cut").read_text()) + 4:
            wait_for(Path("knocked").exists)

    announce_join_request()
    return cases.train(name, at)


def run(tmp_path, centre, flags, name="momentum", victim=1, kind="everything", heals_after=1):
    flags = ("--strategy", "sync:balance=false", *flags.split())  # nobody is set aside
    flags = (*flags, "--timeout", TIMEOUT, "--max-restarts", heals_after)
    arguments = {"name": name, "victim": victim, "kind": kind, "heals_after": heals_after}
    launched = launch(
        tmp_path,
        partitioned,
        WORKERS,
        *flags,
        hosts="bcd",
        environment={"TEST_NAMESPACE": f"{centre} {CENTRE}"},
        centre=centre,
        **arguments,
    )
    assert (tmp_path / "cut").exists(), launched.stderr
    return launched.finished()


@pytest.mark.parametrize(
    ("kind", "victim", "flags", "reason"),
    [
        ("everything", 1, "", "silent for 2 s"),
        ("everything", 0, "--strategy sync:via=server,balance=false", "silent for 2 s"),
        (
            "servers",
            1,
            "--strategy sync:via=server,balance=false --servers 2",
            "no packet has come",
        ),
    ],
    ids=["from-all", "from-all-with-a-server", "from-servers"],
)
def test_a_cut_off_worker_is_dropped_and_rejoins(tmp_path, hosts, kind, victim, flags, reason):
    launched = run(tmp_path, hosts, flags, victim=victim, kind=kind)
    assert changes(launched) == [("lost", victim), ("joined", victim)], launched.stderr
    (lost,), (joined,) = launched.events("lost"), launched.events("joined")
    assert reason in lost["reason"]
    meanwhile = [u for u in launched.events("update") if lost["time"] < u["time"] < joined["time"]]
    assert meanwhile and victim not in {c["worker"] for u in meanwhile for c in u["contributions"]}
    assert len(launched.results) == WORKERS
    assert_ends_as_plain(launched.results, "momentum")


def test_a_worker_is_dropped_for_as_long_as_it_cannot_reach_its_peers(tmp_path, hosts):
    launched = run(tmp_path, hosts, "--min-workers 3", victim=0, kind="peers", heals_after=2)
    assert changes(launched) == [("lost", 0), ("joined", 0)] * 2, launched.stderr
    assert {e["reason"] for e in launched.events("lost")} == {"it cannot reach worker 1, worker 2"}
    assert_ends_as_plain(launched.results, "momentum")


def test_a_partition_that_never_heals_holds_up_nobody(tmp_path, hosts):
    launched = run(tmp_path, hosts, "", name="wide", heals_after=0)
    assert changes(launched) == [("lost", 1)]
    assert_ends_as_plain(launched.results, "wide")
