"""What protects the links between machines: TLS, certificates and the secret."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import trustme
from machines.conftest import SECRET
from machines.test_joining import SERVER
from transport.links import Relay, needs_ipv6, tls_file

from benchmarks import network
from paceline.net.addresses import listen, parse_endpoint


@pytest.fixture
def issued(tmp_path):
    authority = trustme.CA()
    return lambda name: {"PACELINE_TLS": tls_file(tmp_path / f"{name}.pem", authority)}


def test_joining_checkpoints_and_the_loss_of_a_server(world, issued):
    flags = f"-n 0 --servers 1 --replicas 2 --checkpoint-every 20steps {SERVER}"
    head = world.head(flags, **issued("head"))
    plain = world.join("plain", head)
    assert plain.finish() and "PACELINE_TLS is set at" in plain.err
    first = world.join("b", head, **issued("b"))
    world.goes_on(head, "checkpoint", 1)
    second = world.join("c", head, **issued("c"))
    head.says("worker 1 has joined")
    os.kill(head.pids("server")[0], signal.SIGKILL)
    head.says("server .* is lost")
    world.ends_as_plain(head, first, second)


@needs_ipv6
@pytest.mark.parametrize("sealed", [True, False])
def test_ipv6_between_namespaces_from_a_wildcard_and_a_named_interface(world, issued, sealed):
    if not network.possible():
        pytest.skip("needs root, network namespaces and iproute2")
    with network.two_hosts("1gbit") as names:
        for number, name in enumerate(names, 1):
            command = f"ip -n {name} address add fd77::{number}/64 dev {network.INTERFACE} nodad"
            subprocess.run(command.split(), check=True)
        here, there = ({"NAMESPACE": name, **(issued(name) if sealed else {})} for name in names)
        flags = f"--servers 2 {SERVER}" if sealed else ""
        head = world.head(f"-n 1 --min-workers 2 {flags}", "[::]", **here)
        assert head.address.startswith("[fd77::1]:")
        agent = world.join("b", head, PACELINE_INTERFACE=network.INTERFACE, **there)
        world.ends_as_plain(head, agent)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_joiner_follows_the_head_and_needs_only_a_tunnel_to_its_port(world, trusted):
    head = world.head(f"-n 0 {SERVER}" + " --trust-network" * trusted)
    with listen() as tunnel:
        target, links = parse_endpoint(head.address), []

        def forward():
            with suppress(OSError):
                while True:
                    links.append(Relay(target, tunnel.accept()[0]))

        threading.Thread(target=forward, daemon=True).start()
        agent = world.start("b", f"run --join 127.0.0.1:{tunnel.getsockname()[1]} train.py")
        world.ends_as_plain(head, agent)
        tunnel.shutdown(socket.SHUT_RDWR)
    heard = b"".join(link.up + link.down for link in links)
    for word in b"Register", b"Hello", b"Push", b"Deposit":
        assert (word in heard) == trusted
    assert SECRET.encode() not in heard
    assert agent.read("trusted") == head.read("trusted") == str(trusted)


def test_a_head_without_a_secret_makes_one_and_keeps_it(world, tmp_path):
    if not network.possible():
        pytest.skip("needs root, network namespaces and iproute2")
    with network.spokes(1) as (centre, spokes):
        unset = {"PACELINE_SECRET": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        options = {"host": "0.0.0.0", "port": 7000, "NAMESPACE": centre, **unset}
        head = world.head(f"-n 0 {SERVER}", **options)
        file = Path(head.says("no secret is set, so the run has the one in (.*)\n")[1])
        assert file.stat().st_mode & 0o777 == 0o600
        copy = {
            "PACELINE_SECRET": "",
            "PACELINE_SECRET_FILE": shutil.copy(file, f"{tmp_path}/copy"),
        }
        agent = world.join("b", head, NAMESPACE=next(iter(spokes)), **copy)
        world.goes_on(head)
        viewer = world.start("viewer", f"status {world.run}", NAMESPACE=centre, **unset)
        assert viewer.finish() == 0, viewer.err
        head.signal(signal.SIGTERM)
        assert head.finish() == 128 + signal.SIGTERM
        resumed = world.head(f"-n 0 --resume {SERVER}", **options)
        world.ends_as_plain(resumed, agent)
    assert file.read_text() not in head.err + head.out + resumed.err + agent.err
