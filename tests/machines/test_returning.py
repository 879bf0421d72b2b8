"""A machine comes back after a silence, and waits for a head that has yet to start."""

import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest
from machines.test_joining import SERVER

WAITING = "keeps calling the head"


def test_a_machine_comes_before_the_head_and_outlives_a_killed_and_a_preempted_one(world):
    flags = f"-n 0 --resume --max-restarts 0 --checkpoint-every 10steps {SERVER}"
    with socket.socket() as reserved:  # the port is nobody else's, and refuses connections
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        agent = world.start("b", f"run --join 127.0.0.1:{port} train.py")
        agent.says(f"nothing listens .* {WAITING}")

        head = world.head(flags, port=port)
        world.goes_on(head, "checkpoint", 1)
        head.signal(signal.SIGKILL)
        assert head.finish() == -signal.SIGKILL
        agent.says(f"is gone. .*{WAITING}")

        head = world.head(flags, port=port)
        head.says("resuming at step")
        world.goes_on(head)
        head.signal(signal.SIGTERM)
        assert head.finish() == 128 + signal.SIGTERM
        agent.says(f"interrupted by SIGTERM. .*{WAITING}")
        assert not any(map(psutil.pid_exists, agent.pids("worker")))

        head = world.head(flags, port=port)
        head.says("resuming at step")
        world.ends_as_plain(head, agent)
    assert agent.err.count(WAITING) == agent.err.count("joined the run") == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_machine_in_the_middle_of_a_call(world, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        agent = world.start("b", f"run --join 127.0.0.1:{silent.getsockname()[1]} train.py")
        with silent.accept()[0]:
            start = time.monotonic()
            agent.signal(number)
            assert agent.finish() == 128 + number
    assert time.monotonic() - start < 4  # the call itself has 5 s


def test_a_silence_that_loses_a_worker_but_not_its_machine_takes_no_restart(world):
    head = world.head(f"-n 1 --timeout 2 --max-restarts 0 {SERVER}")
    agent = world.join("b", head)
    head.says("worker 1 has joined")
    for process in (frozen := agent.processes()):
        process.suspend()
    head.says(r"worker 1 is lost \(silent")  # a second before the machine would be
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    head.says("worker . has joined", times=2)
    world.ends_as_plain(head, agent)
    assert "started again" not in head.err


def test_a_preempted_head_that_cannot_be_resumed_ends_its_machines(world):
    head = world.head(f"-n 0 --checkpoint-every never {SERVER}")
    agent = world.join("b", head)
    agent.says("runs here")
    head.signal(signal.SIGTERM)
    assert head.finish() == agent.finish() == 128 + signal.SIGTERM
