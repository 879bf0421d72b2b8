"""Machines that use TLS, each with a certificate of its own."""

import os
import signal
import subprocess

import pytest
import trustme
from machines.test_joining import SERVER
from transport.links import needs_ipv6, tls_file

from benchmarks import network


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
