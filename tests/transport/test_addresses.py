import socket
from types import SimpleNamespace

import psutil
import pytest
from transport.links import IPV6, needs_ipv6

from paceline.errors import UsageError
from paceline.net.addresses import (
    endpoint_of,
    format_endpoint,
    is_loopback,
    listen,
    own_host,
    parse_endpoint,
)


@pytest.fixture(autouse=True)
def bare(monkeypatch):
    monkeypatch.delenv("PACELINE_INTERFACE", raising=False)


def bound_to(host):
    """A stand-in, so that no test listens beyond loopback."""
    return SimpleNamespace(getsockname=lambda: (host, 7000))


def test_endpoints_are_read_and_written():
    for text, endpoint in {
        "node-1.lab:7000": ("node-1.lab", 7000),
        "10.0.0.1:0": ("10.0.0.1", 0),
        "[fd00::1]:65535": ("fd00::1", 65535),
        "[::]:1": ("::", 1),
    }.items():
        assert parse_endpoint(text) == endpoint
        assert format_endpoint(endpoint) == text
    wrong = "", "a", "7000", ":1", "a:", "a:x", "a:-1", "a:²", "a:65536", "::1:7000", "[::1]"
    for text in *wrong, "[a]:1", "[]:1", "[10.0.0.1]:1", "[::1:1", "http://a:1", "a b:1":
        with pytest.raises(UsageError, match="is not HOST:PORT"):
            parse_endpoint(text)
    with pytest.raises(UsageError, match="link-local"):
        parse_endpoint("[fe80::1%eth0]:1")


@pytest.mark.parametrize("host", ["127.0.0.2", IPV6])
def test_a_port_is_taken_once_and_is_free_as_soon_as_it_is_closed(host):
    with listen(host) as listener, socket.create_connection(endpoint := endpoint_of(listener)):
        assert endpoint[0] == host
        with pytest.raises(UsageError, match="the port is in use"):
            listen(*endpoint)
        listener.accept()[0].close()
    listen(*endpoint).close()


@pytest.mark.parametrize(
    ("wildcard", "family"),
    [("0.0.0.0", socket.AF_INET), pytest.param("::", socket.AF_INET6, marks=needs_ipv6)],
)
def test_a_wildcard_gives_way_to_an_address_of_this_machine(wildcard, family):
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    entries = [entry for name in up for entry in psutil.net_if_addrs().get(name, [])]
    own = {entry.address for entry in entries if entry.family == family}
    outward = {host for host in own if not is_loopback(host) and not host.startswith("fe80")}
    assert endpoint_of(bound_to(wildcard))[0] in (outward or own)


@needs_ipv6
def test_the_override(monkeypatch):
    assert own_host("10.0.0.1") == "10.0.0.1"
    monkeypatch.setenv("PACELINE_INTERFACE", "lo")
    assert (own_host("10.0.0.1"), own_host("fd00::1")) == ("127.0.0.1", "::1")
    monkeypatch.setenv("PACELINE_INTERFACE", "127.0.0.2")
    assert endpoint_of(bound_to("0.0.0.0")) == ("127.0.0.2", 7000)
    assert endpoint_of(bound_to("127.0.0.1")) == ("127.0.0.1", 7000)
    with pytest.raises(UsageError, match=r"Listen on 0\.0\.0\.0"):
        endpoint_of(bound_to("::"))
    for wrong in "nosuch0", "0.0.0.0", "192.0.2.77", "x" * 99:
        monkeypatch.setenv("PACELINE_INTERFACE", wrong)
        with pytest.raises(UsageError, match=r"neither .* lo \(127\.0\.0\.1"):
            own_host("127.0.0.1")


def test_only_a_listener_may_leave_out_its_host():
    assert parse_endpoint(":7000", "0.0.0.0") == ("0.0.0.0", 7000)
    for arguments in [(":7000",), ("7000", "0.0.0.0")]:
        with pytest.raises(UsageError, match="is not HOST:PORT"):
            parse_endpoint(*arguments)
