"""Machines that come and go. Under `sync` none of that may change the weights."""

import os
import signal
import socket
from contextlib import suppress

import psutil
import pytest
from machines.conftest import SECRET, until

from benchmarks import network

SERVER = "--strategy sync:via=server,balance=false"  # which sets no machine aside


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(("host", "flags"), [("127.0.0.1", SERVER), ("[::1]", "")])
def test_machines_join_and_die_in_the_middle_of_a_run(world, host, flags):
    if ":" in host and not has_ipv6():
        pytest.skip("needs IPv6 on loopback")
    head = world.head(f"-n 1 --max-restarts 0 {flags}", host)
    world.goes_on(head)
    first = world.join("b", head, 2)
    head.says("worker [12] has joined", times=2)
    world.goes_on(head)
    for run in (head.address, world.run):
        status = world.start("viewer", f"status {run}")
        assert status.finish() == 0, status.err
        assert "samples/s" in status.out and "b: worker 1, worker 2" in status.out
        assert "the head: worker 0" in status.out

    first.signal(signal.SIGKILL)
    assert first.finish() == -signal.SIGKILL
    head.says("worker [12] is lost", times=2)
    second = world.start("c", head.invitation)
    head.says("worker 1 has joined", times=2)
    world.ends_as_plain(head, second)
    log = (world.run / "logs" / "worker-1.log").read_text()
    assert log == "worker 1 is on b\nworker 1 is on c\n"
    assert head.out == "worker 0 is on head\nthe main worker is on head\n"


@pytest.mark.parametrize("flags", ["", SERVER])
def test_a_main_worker_elsewhere_checkpoints_resumes_and_saves(world, flags, monkeypatch):
    monkeypatch.setenv("BALLAST", size := "1200000")  # a file of several chunks
    head = world.head(f"-n 1 --min-workers 1 --max-restarts 0 {flags}", BALLAST=size)
    agent = world.join("b", head, BALLAST=size)
    head.says("worker 1 has joined")
    os.kill(*head.pids("worker"), signal.SIGKILL)
    head.says("worker 0 is lost")
    world.goes_on(head)
    head.signal(signal.SIGINT)
    assert head.finish() == agent.finish() == 128 + signal.SIGINT
    assert "the run has ended at the head: interrupted by SIGINT" in agent.err
    (checkpoint,) = world.events("checkpoint")

    head = world.head(f"-n 0 --min-workers 2 --resume {flags}", BALLAST=size)
    agents = [world.join(name, head, BALLAST=size) for name in "cc"]
    head.says(f"resuming at step {checkpoint['steps']:,},")
    world.ends_as_plain(head, *agents)
    assert not world.events("joined")[1:]  # both are founders
    assert head.out.endswith("the main worker is on c\n")


def test_machines_that_leave_freeze_or_cannot_run_the_script_do_no_harm(world):
    head = world.head(f"-n 1 --timeout 3 {SERVER}")
    world.goes_on(head)
    broken = world.join("broken", head, files={"broken": ""})
    leaving, freezing = world.join("leaving", head), world.join("freezing", head)
    head.says("has joined", times=2)

    leaving.signal(signal.SIGINT)
    assert leaving.finish() == 128 + signal.SIGINT
    head.says(r"is lost \(it was told to leave")
    assert world.events("checkpoint")

    frozen = freezing.processes()
    for process in frozen:
        process.suspend()
    head.says(r"freezing is lost \(silent for 3 s\)")
    world.goes_on(head)
    for process in frozen:
        with suppress(psutil.NoSuchProcess):  # its launcher has woken first
            process.resume()
    freezing.says("this machine was dropped: silent for 3 s")
    head.says("has joined", times=3)

    assert broken.finish() == 1
    logs = "".join(path.read_text() for path in world.run.glob("logs/*"))
    for text in (head.err, broken.err, logs):
        assert "ImportError: a package is missing on broken" in text
    assert "started again" not in head.err
    world.ends_as_plain(head, freezing)


def test_an_agent_carries_on_through_restarts_and_a_return_to_a_checkpoint(world):
    head = world.head(f"-n 0 --checkpoint-every 10steps {SERVER}")
    agent = world.join("b", head, 2)
    head.says("worker 1 has joined")
    os.kill(max(agent.pids("worker")), signal.SIGKILL)
    head.says("has joined", times=2)
    world.goes_on(head, "checkpoint", 1)
    os.kill(*head.pids("server"), signal.SIGKILL)
    head.says("resuming at step")
    head.says("has joined", times=3)

    agent.signal(signal.SIGTERM)  # and the head waits for another
    assert agent.finish() == 128 + signal.SIGTERM
    head.says("resuming at step", times=2)
    world.ends_as_plain(head, world.join("c", head))


def test_replicas_go_to_different_machines_that_have_room(world):
    head = world.head(f"-n 0 --replicas 2 --servers 2 --max-restarts 0 {SERVER}")
    stores = [world.start(name, f"lend {head.address} 0 4") for name in "st"]
    head.says("has come, with room for 4 servers", times=2)
    agent = world.join("b", head)
    world.goes_on(head)
    assert [len(machine.pids("server")) for machine in (head, *stores)] == [0, 2, 2]
    stores[0].signal(signal.SIGKILL)
    head.says("has 1 of 2 replicas", times=2)
    world.ends_as_plain(head, agent, stores[1])


def test_a_lone_server_moves_by_a_checkpoint_when_its_machine_leaves(world):
    head = world.head(f"-n 1 {SERVER}", SERVERS_ELSEWHERE="")
    first = world.start("s", f"lend {head.address} 0 1")
    world.goes_on(head)
    second = world.start("t", f"lend {head.address} 0 1")
    (first.folder / "drained").touch()
    assert first.finish() == 1
    head.says("server 0 was told to leave, and has no replica: writing a checkpoint")
    head.says("resuming at step")
    world.ends_as_plain(head, second)
    assert [len(machine.pids("server")) for machine in (head, first, second)] == [0, 1, 1]


def test_a_wildcard_serves_each_network_that_the_head_is_on(world):
    if not network.possible():
        pytest.skip("needs root, network namespaces and iproute2")
    with network.spokes(2) as (centre, spokes):
        head = world.head(f"-n 0 --min-workers 2 --servers 2 {SERVER}", "0.0.0.0", NAMESPACE=centre)
        host, port = head.address.split(":")
        assert host in spokes.values()
        agents = [
            world.start(name, f"run --join {host}:{port} train.py", NAMESPACE=name)
            for name, host in spokes.items()
        ]
        world.ends_as_plain(head, *agents)


def test_nothing_outlives_a_killed_head_and_nothing_shows_the_secret(world):
    head = world.head("-n 0", cold=True)
    agent = world.join("b", head, cold=True)
    until(lambda: world.events("epoch"), lambda: head.err + agent.err)
    processes = head.processes() + agent.processes()
    assert len(processes) == 6  # each has a launcher, a fork server and a child
    shown = [" ".join(process.cmdline()).encode() for process in processes]
    head.process.kill()
    agent.says(f"the head at {head.address} is gone")
    until(
        lambda: [each.pid for each in head.processes() + agent.processes()] == [agent.process.pid]
    )
    agent.process.terminate()
    assert agent.process.wait(120) == 128 + signal.SIGTERM
    shown += [path.read_bytes() for path in world.folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in text for text in shown)
