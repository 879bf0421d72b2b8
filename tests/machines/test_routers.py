"""Only the head's one port can be reached, and links come and go."""

import os
import re
import signal
import subprocess

import psutil
import pytest
import torch
from live.test_partitions import possible
from machines import train
from machines.conftest import SEED, until
from machines.routers import HEAD, PORT, cut, homes
from machines.test_joining import SERVER
from safetensors.torch import load_file

from benchmarks import network
from paceline.report.records import read_run

RELAYS = "the head relays for peers that cannot reach"


@pytest.fixture(autouse=True)
def _namespaces():
    if not possible():
        pytest.skip("needs root, network namespaces and nft: apt-get install iproute2 nftables")


def start_head(world, namespace, flags, **variables):
    head = world.head(flags, "0.0.0.0", PORT, NAMESPACE=namespace, **variables)
    assert head.address == f"{HEAD}:{PORT}"
    return head


def join(world, name, namespace, **variables):
    return world.start(name, f"run --join {HEAD}:{PORT} train.py", NAMESPACE=namespace, **variables)


def ends_near_plain(world, head, *others):
    """For strategies that are not exact: the weights have gone the way that plain PyTorch's do."""
    world.goes_on(head)
    (world.folder / "enough").touch()
    for machine in (head, *others):
        assert machine.finish() == 0, machine.err
    epochs = len(world.events("epoch"))
    start, plain = (train.plain(SEED, steps)["2.weight"] for steps in (0, 4 * epochs))
    moved = load_file(world.run / "model.safetensors")["2.weight"] - start
    assert torch.cosine_similarity(moved.flatten(), (plain - start).flatten(), 0) > 0.8


@pytest.mark.parametrize("flags", [SERVER, f"{SERVER} --servers 2 --trust-network"])
def test_the_coordinator_and_servers_are_reached_at_the_one_port(world, flags):
    with homes(1, 1) as (centre, ([first], [second])):
        head = start_head(world, centre, f"-n 0 {flags}")
        founder = join(world, "b", first)
        world.goes_on(head)
        joiner = join(world, "c", second)
        head.says("worker 1 has joined")
        world.ends_as_plain(head, founder, joiner)
    assert RELAYS not in head.err and not world.events("lost")
    assert founder.read("trusted") == str("--trust-network" in flags)


EVEN = "--strategy sync:balance=false"


@pytest.mark.parametrize(("flags", "width"), [("-n 1", 2000), ("-n 0 --compress factors", 16)])
def test_an_allreduce_goes_through_the_head_and_no_machine_is_lost(
    world, monkeypatch, flags, width
):
    """With a worker on the head and a large sum, that worker adds for all."""
    with homes(1, 1) as (centre, ([first], [second])):
        monkeypatch.setenv("WIDTH", str(width))
        variables = {"WIDTH": str(width), "PACELINE_LOG": "debug"}
        head = start_head(world, centre, f"{flags} {EVEN}", **variables)
        founder = join(world, "b", first, **variables)
        head.says("worker 1 has joined" if "-n 1" in flags else "worker 0 is pid")
        world.goes_on(head)
        joiner = join(world, "c", second, **variables)
        head.says(f"worker {1 + ('-n 1' in flags)} has joined")
        head.says(RELAYS)
        world.ends_as_plain(head, founder, joiner)
    assert not world.events("lost")
    assert ("root=0," in head.err) == ("-n 1" in flags)
    links = [link for link in read_run(world.run).links if link.worker == 1]
    assert links and all(link.round_trip for link in links)
    assert any(link.bandwidth for link in links) == (width == 2000)  # small messages are not timed


def test_workers_sum_directly_until_their_path_is_cut_and_then_all_stay(world):
    with homes(2) as (centre, (home,)):
        head = start_head(world, centre, f"-n 1 --min-workers 3 --timeout 2 {EVEN}")
        agents = [join(world, name, namespace) for name, namespace in zip("bc", home, strict=True)]
        world.goes_on(head, count=4)
        assert RELAYS not in head.err
        with cut(*home, match="ip saddr 192.168.1.0/24"):
            head.says(RELAYS)
            world.ends_as_plain(head, *agents)
    assert not world.events("lost")


def test_a_split_model_across_two_routers(world):
    with homes(1, 1) as (centre, ([first], [second])):
        flags = "-n 0 --min-workers 2 --parallel pipeline:cut=even,micro_batches=2"
        head = start_head(world, centre, flags)
        agents = join(world, "b", first), join(world, "c", second)
        head.says(RELAYS)
        world.ends_as_plain(head, *agents)


def test_stages_behind_routers_are_placed_by_their_measured_links(world):
    with homes(1, 1) as (centre, ([first], [second])):
        head = start_head(world, centre, "-n 1 --min-workers 3 --parallel pipeline:stages=3")
        agents = join(world, "b", first), join(world, "c", second)
        head.says(RELAYS)
        head.says(r"pipeline:stages=3,\S*cut=")
        world.ends_as_plain(head, *agents)
    assert not world.events("lost")


def test_a_machine_whose_link_costs_too_much_waits_and_is_used_when_another_goes(world):
    with homes(1) as (centre, ([home],)):
        rate = f"tc qdisc replace dev {network.INTERFACE} root tbf rate 1mbit burst 2k latency 1s"
        subprocess.run(["ip", "netns", "exec", centre, *rate.split()], check=True)
        head = start_head(world, centre, "-n 2 --min-workers 3 --max-restarts 1")
        agent = join(world, "b", home)
        head.says("worker 2 waits, since it costs more time than its work brings")
        head.says("--strategy auto would make use of such a link")
        agent.says("runs here", times=2)
        world.goes_on(head, count=8)
        assert not world.events("joined") and "started again" not in head.err
        os.kill(int(head.says(r"worker 1 is pid (\d+)")[1]), signal.SIGKILL)
        head.says("worker 2 has joined")
        world.goes_on(head)
        (world.folder / "enough").touch()
        assert head.finish() == agent.finish() == 0, head.err
    expected = train.plain(SEED, world.events("end")[-1]["steps"])
    torch.testing.assert_close(load_file(world.run / "model.safetensors"), expected)


def test_a_machine_that_is_still_set_aside_at_the_end_reports_no_failure(world):
    with homes(1) as (centre, ([home],)):
        rate = f"tc qdisc replace dev {network.INTERFACE} root tbf rate 1mbit burst 2k latency 1s"
        subprocess.run(["ip", "netns", "exec", centre, *rate.split()], check=True)
        head = start_head(world, centre, "-n 1 --min-workers 2 --strategy local-sgd", WIDTH="256")
        agent = join(world, "b", home, WIDTH="256")
        head.says("worker 1 waits, since it costs more time than its work brings")
        head.says("--strategy auto would make use of such a link")
        agent.says("worker 1: it waits, since it costs more time than its work brings")
        until(lambda: len(agent.pids("worker")) == 2)  # it is at join
        world.goes_on(head, count=20)
        (world.folder / "enough").touch()
        assert head.finish() == agent.finish() == 0, head.err
    logs = "".join(path.read_text() for path in (world.run / "logs").iterdir())
    assert "it waits" in logs and "Traceback" not in logs and "left the run" not in agent.err
    assert [change.kind for change in read_run(world.run).changes] == ["set aside"]


@pytest.mark.parametrize(
    ("workers", "flags"),
    [
        (1, "--strategy ssp:bound=1"),
        (1, "--strategy gossip"),
        (1, "--strategy sync:split=false"),
        (2, "--parallel pipeline:cut=even,micro_batches=2"),
    ],
)
def test_other_strategies_and_splits_set_a_machine_aside_too(world, workers, flags):
    with homes(1) as (centre, ([home],)):
        rate = f"tc qdisc replace dev {network.INTERFACE} root tbf rate 1mbit burst 2k latency 1s"
        subprocess.run(["ip", "netns", "exec", centre, *rate.split()], check=True)
        flags = f"-n {workers} --min-workers {2 * workers} --max-restarts 0 {flags}"
        head = start_head(world, centre, flags, WIDTH="256")
        command = f"run --join {HEAD}:{PORT} -n {workers} train.py"
        agent = world.start("b", command, NAMESPACE=home, WIDTH="256")
        head.says("worker 1 waits, since it costs more time than its work brings")
        until(lambda: len(agent.pids("worker")) == 2 * workers)  # they are at join
        world.goes_on(head, count=20)
        (world.folder / "enough").touch()
        assert head.finish() == agent.finish() == 0, head.err + agent.err
    assert "Traceback" not in head.err + agent.err and "started again" not in head.err
    assert [change.kind for change in read_run(world.run).changes] == ["set aside"]


@pytest.mark.parametrize(
    ("headroom", "micro_batch", "stays"), [(1.05, 0, True), (10, 0, False), (1.05, 8, False)]
)
def test_a_far_group_stays_if_a_gpu_of_the_other_has_no_room(
    world, monkeypatch, headroom, micro_batch, stays
):
    monkeypatch.setenv("WIDTH", "256")
    variables = {"WIDTH": "256", "HEADROOM": str(headroom), "MICRO_BATCH": str(micro_batch)}
    with homes(1) as (centre, ([home],)):
        rate = f"tc qdisc replace dev {network.INTERFACE} root tbf rate 1mbit burst 2k latency 1s"
        subprocess.run(["ip", "netns", "exec", centre, *rate.split()], check=True)
        flags = "-n 2 --min-workers 4 --parallel pipeline:cut=even,micro_batches=2"
        head = start_head(world, centre, flags, **variables)
        command = f"run --join {HEAD}:{PORT} -n 2 train.py"
        agent = world.start("b", command, NAMESPACE=home, **variables)
        head.says("Pass micro_batch= to join" if stays else "worker 1 waits, since")
        world.ends_as_plain(head, agent)
    assert bool(world.events("lost")) != stays


def test_local_sgd_takes_a_late_machine(world):
    with homes(1) as (centre, ([home],)):
        head = start_head(world, centre, "-n 1 --strategy local-sgd:balance=false")
        world.goes_on(head)
        agent = join(world, "b", home)
        head.says("worker 1 has joined")
        ends_near_plain(world, head, agent)
    assert not world.events("lost")


def test_the_head_takes_all_means_of_workers_behind_routers(world, monkeypatch):
    with homes(1, 1) as (centre, ([first], [second])):
        monkeypatch.setenv("WIDTH", "2000")
        flags = "-n 1 --strategy delayed:balance=false"
        head = start_head(world, centre, flags, WIDTH="2000", PACELINE_LOG="debug")
        founder = join(world, "b", first, WIDTH="2000")
        head.says("worker 1 has joined")
        joiner = join(world, "c", second, WIDTH="2000")
        head.says("worker 2 has joined")
        head.says(RELAYS)
        ends_near_plain(world, head, founder, joiner)
    logs = "".join(path.read_text() for path in (world.run / "logs").iterdir())
    assert "worker 0 takes all means" in head.err + logs and not world.events("lost")


def test_peers_with_the_same_private_address_gossip_through_the_head(world):
    with homes(1, 1) as (centre, ([first], [second])):
        head = start_head(world, centre, "-n 0 --strategy gossip:balance=false")
        founder = join(world, "b", first)
        world.goes_on(head)
        joiner = join(world, "c", second)
        head.says("worker 1 has joined")
        head.says(f"{RELAYS} [bc]", times=2)
        ends_near_plain(world, head, founder, joiner)
    assert not world.events("lost")


def test_peers_gossip_directly_until_their_path_is_cut_and_then_both_stay(world):
    with homes(2) as (centre, (home,)):
        flags = "-n 0 --min-workers 2 --timeout 2 --strategy gossip:balance=false"
        head = start_head(world, centre, flags)
        agents = [join(world, name, namespace) for name, namespace in zip("bc", home, strict=True)]
        world.goes_on(head, count=4)
        assert RELAYS not in head.err
        with cut(*home, match="ip saddr 192.168.1.0/24"):
            head.says(RELAYS)
            ends_near_plain(world, head, *agents)
    assert not world.events("lost")


def relayed_ports(namespace, server):
    """Those of a server's connections but the first, which leads to the coordinator."""
    command = ["ip", "netns", "exec", namespace, "ss", "-Htnp", "state", "established"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(rf":(\d+) +{HEAD}:{PORT} .*pid={server},fd=(\d+)", listing)
    return [port for port, _ in sorted(found, key=lambda each: int(each[1]))[1:]]


@pytest.mark.parametrize("only_relayed", [False, True])
def test_a_server_behind_a_router_is_reached_and_its_cut_is_noticed(world, only_relayed):
    with homes(1, 1, 1) as (centre, ([first], [second], [third])):
        flags = f"-n 0 --replicas 2 --timeout 3 --max-restarts 0 {SERVER}"
        head = start_head(world, centre, flags, SERVERS_ELSEWHERE="")
        stores = [
            world.start(name, f"lend {HEAD}:{PORT} 0 1", NAMESPACE=namespace)
            for name, namespace in (("s", first), ("t", second))
        ]
        agent = join(world, "b", third)
        head.says(f"{RELAYS} [st]", times=2)
        world.goes_on(head)
        ports = ", ".join(relayed_ports(first, *stores[0].pids("server")))
        with cut(first, match=f"tcp dport {{ {ports} }}") if only_relayed else cut(first):
            head.says("has 1 of 2 replicas")
            assert not (only_relayed and "s is lost" in head.err)
            world.ends_as_plain(head, agent, stores[1])
    assert not world.events("lost")


@pytest.mark.parametrize("workers", [1, 0], ids=["beside-the-head", "the-last-worker"])
def test_a_machine_comes_back_after_a_cut_and_takes_no_restart(world, workers):
    flags = f"-n {workers} --timeout 2 --max-restarts 0 --checkpoint-every 10steps {SERVER}"
    with homes(1) as (centre, ([home],)):
        head = start_head(world, centre, flags)
        agent = join(world, "b", home)
        agent.says("runs here")
        head.says("worker 1 has joined" if workers else "worker 0 is pid")
        world.goes_on(head, "checkpoint", 1)
        with cut(home):
            head.says(r"b is lost \(silent for 2 s\)")
            agent.says("has been silent for 2 s. This machine keeps calling the head")
            assert not any(map(psutil.pid_exists, agent.pids("worker")))
        head.says("worker 1 has joined" if workers else "resuming at step", times=1 + workers)
        until(lambda: len(agent.pids("worker")) == 2)
        world.ends_as_plain(head, agent)
    assert agent.err.count("keeps calling") == 1
    assert "started again" not in head.err
    assert [event["worker"] for event in world.events("lost")] == [workers]
