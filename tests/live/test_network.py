"""Real runs with TLS, over IPv6, on a chosen interface, and among strangers."""

import os
import random
import socket
from contextlib import suppress

import psutil
import pytest
from live import cases, test_gossip
from live.launching import address, launch
from transport.links import Relay, needs_ipv6, tls_file

SERVER = "sync:via=server"


@pytest.fixture
def tls(tmp_path):
    return {"PACELINE_TLS": tls_file(tmp_path / "tls.pem")}


def ports():
    """Of this run's processes, which are all the fork server's children."""
    found = set()
    for process in psutil.Process(os.getppid()).children():
        found |= {tuple(c.laddr) for c in process.net_connections("tcp") if c.status == "LISTEN"}
    return sorted(found)


def overheard(name):
    """Each connection of a worker goes through a relay, which looks for words and weights."""
    relays, connect = [], socket.socket.connect

    def detour(sock, target):
        relays.append(Relay(target))
        connect(sock, relays[-1].endpoint)

    socket.socket.connect = detour
    result = cases.train(name) if name else test_gossip.marking(400_000)
    weights = [t.flatten()[:3].numpy().tobytes() for t in result.get("model", {}).values()]
    links = [relay.up + relay.down for relay in relays]
    seen = {any(word in link for link in links) for word in (b"Hello", b"Attach", *weights[-2:])}
    return result | {"heard": (len(links), list(seen))}


@pytest.mark.parametrize(
    ("name", "servers", "sealed"), [("adamw", 1, False), ("adamw", 1, True), ("wide", 2, True)]
)
def test_tls_gives_plain_pytorchs_result_and_hides_it(tmp_path, tls, name, servers, sealed):
    flags = ["--strategy", SERVER, "--servers", servers]
    options = {"hosts": "bc", "environment": tls if sealed else {}, "name": name}
    results = launch(tmp_path, overheard, 2, *flags, **options).finished().results
    assert [result.pop("heard") for result in results.values()] == [(1 + servers, [not sealed])] * 2
    cases.assert_matches_plain(results, name)


def test_gossip_under_tls(tmp_path, tls):
    run = launch(tmp_path, overheard, 2, "--strategy", "gossip", environment=tls, name=None)
    for result in run.finished().results.values():
        assert result["means"][-1].tolist() == pytest.approx([12, 12, 0, 0])
        links, seen = result["heard"]
        assert links > 1 and seen == [False]


def test_an_allreduce_under_tls(tmp_path, tls):
    run = launch(tmp_path, overheard, 2, hosts="bc", environment=tls, name="momentum")
    results = run.finished().results
    links, seen = zip(*[result.pop("heard") for result in results.values()], strict=True)
    assert sum(links) >= 3 and seen == ([False], [False])
    cases.assert_matches_plain(results, "momentum")


def among_strangers():
    """In the first step, each port gets a silent caller, a halting one, and garbage."""
    knocked, strangers = [], []

    def at(place, run):
        if address() == 0 and not knocked:
            knocked.extend(ports())
            for endpoint in knocked:
                for words in b"", b"GET", random.Random(0).randbytes(5000):
                    strangers.append(socket.create_connection(endpoint))
                    with suppress(ConnectionError):
                        strangers[-1].sendall(words)

    return cases.train("momentum", at) | {"ports": knocked}


@needs_ipv6
@pytest.mark.parametrize(
    ("strategy", "coordinator", "interface", "expected"),
    [
        (SERVER, "::1", "", ["::1"] * 3),
        ("sync", "::1", "", ["::1"] * 3),
        (SERVER, "::1", "127.0.0.2", ["127.0.0.2"] * 2 + ["::1"]),
        ("sync", "127.0.0.1", "127.0.0.2", ["127.0.0.1"] + ["127.0.0.2"] * 2),
    ],
)
def test_where_a_run_listens_and_that_strangers_change_nothing(
    tmp_path, strategy, coordinator, interface, expected
):
    flags = ["--strategy", strategy, *(["--servers", 2] if strategy == SERVER else [])]
    environment = {"TEST_LISTEN": coordinator, "PACELINE_INTERFACE": interface}
    run = launch(tmp_path, among_strangers, 2, *flags, hosts="bc", environment=environment)
    results = run.finished().results
    assert [host for result in results.values() for host, _ in result.pop("ports")] == expected
    assert not run.events("remark")
    cases.assert_matches_plain(results, "momentum")
