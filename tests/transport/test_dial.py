"""Each way for a first contact to fail has a message of its own."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transport.links import IPV6, Relay, Served, needs_ipv6, read_to_end, tls_file

from paceline.errors import ProtocolError, Unreachable
from paceline.net.addresses import listen
from paceline.net.handshake import dial
from paceline.net.secret import Secret, new_secret
from paceline.version import __version__

GREETING = b"paceline-wire-3\n" + __version__.encode().ljust(33, b"\0") + b" " * 16 + bytes(32)


@pytest.mark.parametrize("host", ["127.0.0.2", IPV6, "localhost"])
def test_addresses_and_names(stack, host):
    served = Served(stack, host=host)
    served.client("here", (host, served.endpoint[1]))


def test_another_secret(served):
    for secret in Secret(b"another", served.secret.tls), served.secret.derive(b"salt"):
        with pytest.raises(ProtocolError, match="has another secret"):
            served.call(dial, served.endpoint, secret)
    served.client("proper")
    assert len(served.heard) == 1


def test_tls_on_one_side(served, tmp_path):
    file = None if served.secret.tls else tls_file(tmp_path / "other.pem")
    with pytest.raises(ProtocolError, match="is set here" if file else "and not here"):
        served.call(dial, served.endpoint, Secret(served.secret.key, file))


def test_a_recorded_handshake_is_of_no_use(stack):
    served = Served(stack)
    relay = Relay(served.endpoint)
    served.client("once", relay.endpoint)
    assert served.secret.key not in relay.up + relay.down
    (stranger := served.stranger()).sendall(relay.up)
    served.call(read_to_end, stranger)
    assert len(served.heard) == 1


@pytest.mark.parametrize(
    ("greeting", "complaint"),
    [
        (GREETING + b"p" * 32, "another secret"),
        (b"SSH-2.0\r\n", "is not paceline"),
        (b"paceline-wire-1\n" + bytes(32), "another version of paceline"),
        (GREETING[:16] + b"99.1\x1b".ljust(65, b"\0"), f": 99.1 there, {__version__} here"),
    ],
)
def test_a_listener_that_is_not_the_runs(greeting, complaint):
    secret = new_secret()
    with ThreadPoolExecutor(1) as pool, listen() as listener:
        dialled = pool.submit(dial, listener.getsockname(), secret)
        with listener.accept()[0] as sock:
            sock.sendall(greeting)
            assert secret.key not in read_to_end(sock)
        with pytest.raises(ProtocolError, match=complaint):
            dialled.result()


@needs_ipv6
def test_a_port_that_is_closed():
    with socket.socket(socket.AF_INET6) as bound:
        bound.bind(("::1", 0))
        with pytest.raises(Unreachable, match=r"nothing listens at \[::1\]:\d+"):
            dial(bound.getsockname()[:2], new_secret(), 5)


def test_a_listener_that_is_silent_and_an_address_that_drops_packets():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        with pytest.raises(Unreachable, match="takes connections, but does not answer"):
            dial(listener.getsockname(), new_secret(), 0.1)
        with pytest.raises(Unreachable, match="cannot be reached: no answer came"):
            dial(listener.getsockname(), new_secret(), 0.1)  # the backlog is full


def test_a_listener_that_hangs_up():
    with ThreadPoolExecutor(1) as pool, listen() as listener:
        dialled = pool.submit(dial, listener.getsockname(), new_secret())
        listener.accept()[0].close()
        with pytest.raises(Unreachable, match="closed the connection"):
            dialled.result()


@pytest.mark.parametrize("silent", [False, True])
def test_a_name_that_cannot_be_resolved(monkeypatch, stack, silent):
    over = threading.Event()
    stack.callback(over.set)

    def resolver(*_, flags, **__):
        if silent and not flags:
            over.wait()
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    with pytest.raises(Unreachable, match="node1 cannot be resolved.*" + ("silent" * silent)):
        dial(("node1", 7000), new_secret(), 0.1 if silent else 60)
