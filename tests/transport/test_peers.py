"""A head, and listeners on three machines, all on loopback."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest
from msgspec.structs import replace
from transport.links import Relay as Recorder
from transport.links import Served, read_to_end

from paceline.coordinator.messages import Remark
from paceline.errors import ProtocolError, Unreachable
from paceline.net import dial_peer, has_relay, listen_for_peers, on_head, peers
from paceline.net.addresses import listen
from paceline.net.connection import Connection
from paceline.net.handshake import dial, request_relay
from paceline.net.hub import Hub
from paceline.net.messages import BandwidthProbe
from paceline.net.relay import Relay, call_back
from paceline.net.secret import HEAD, Head, Secret

USERS = Secret(b"the secret of the user", encrypt=True)


class Run:
    """Every listener is served by a thread, and sends back what it is sent."""

    def __init__(self, stack):
        self._stack, self.asked = stack, []
        self.relay = Relay(60, self._ask)
        stack.callback(self.relay.drop)
        listener = listen()
        self.port = listener.getsockname()
        self.relay.secret = self.secret(HEAD)
        self._serve(listener, USERS, self.relay)

    def secret(self, machine):
        return replace(USERS.derive(b"salt"), head=Head(self.port, machine))

    def listen(self, machine):
        listener, endpoint = listen_for_peers("127.0.0.1", self.secret(machine))
        self._serve(listener, self.secret(machine))
        return endpoint

    def dial(self, endpoint, way="any", secret=None):
        connection = Connection(dial_peer(endpoint, secret or self.secret("a"), 60, way))
        return self._stack.enter_context(closing(connection))

    def _ask(self, machine, order):
        self.asked.append(machine)
        if machine in ("a", "b"):
            call_back(order, self.secret(machine), 60)
        return machine in ("a", "b")

    def _serve(self, listener, secret, relay=None):
        def echo(connection, message):
            if not isinstance(message, tuple):
                hub.send(connection, message)

        def serve():
            with closing(hub):
                while not over.is_set():
                    hub.serve(0.01)

        hub, over = Hub(listener, secret, echo, relay), threading.Event()
        (thread := threading.Thread(target=serve)).start()
        self._stack.callback(thread.join)
        self._stack.callback(over.set)


def echoes(connection, message=None):
    connection.queue(message := message or Remark("a word to the peer"))
    connection.drain()
    while not (answers := connection.pump()):
        assert select.select([connection.fd], [], [], 60)[0]
    return answers == [message]


@pytest.fixture
def run(stack, monkeypatch):
    monkeypatch.setattr(peers, "_relayed", set())
    return Run(stack)


@pytest.mark.parametrize(
    ("machine", "way", "relayed"),
    [
        *((HEAD, way, False) for way in ("any", "direct", "relay")),
        *((machine, way, way == "relay") for machine in "ab" for way in ("any", "direct", "relay")),
    ],
)
def test_each_way_to_each_machine(run, machine, way, relayed):
    connection = run.dial(endpoint := run.listen(machine), way)
    assert echoes(connection, BandwidthProbe(os.urandom(1 << 20)))
    assert run.relay.used == ({machine} if relayed else set())
    assert (connection.socket.getpeername() == run.port) == (relayed or machine == HEAD)
    assert on_head(endpoint, run.secret("a")) == (machine == HEAD)


def test_without_a_head_there_is_only_the_direct_way(stack):
    served = Served(stack)
    assert not has_relay(served.secret) and not on_head(served.endpoint, served.secret)
    served.call(dial_peer, served.endpoint, served.secret, 60).close()
    with pytest.raises(Unreachable, match="no relay"):
        dial_peer(served.endpoint, served.secret, 60, "relay")


def test_a_plain_listener_does_not_import_cryptography():
    code = """
import sys
from paceline.launcher import local
from paceline.net import hub, listen_for_peers, secret
plain = secret.new_secret()
hub.Hub(listen_for_peers("127.0.0.1", plain)[0], plain, print)
assert "cryptography" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("holder", ["nobody", "a silent service", "another process of the run"])
def test_a_private_address_that_leads_elsewhere_falls_back_on_the_relay(run, stack, holder):
    other = stack.enter_context(socket.socket())
    other.bind(("127.0.0.1", 0))
    if holder == "a silent service":
        other.listen()
    port = run.listen("a")[1] if "run" in holder else other.getsockname()[1]
    endpoint = run.listen("b")[0], port
    assert echoes(run.dial(endpoint))
    assert run.relay.used == peers._relayed == {"b"}
    with pytest.raises(Unreachable, match="another process" if "run" in holder else None):
        dial_peer(endpoint, run.secret("a"), 60 if "run" in holder else 0.1, "direct")


def test_only_the_first_fallback_waits_for_the_direct_way(run, stack, monkeypatch):
    endpoint = run.listen("b")[0], stack.enter_context(listen()).getsockname()[1]
    monkeypatch.setattr(peers, "_HEAD_START", 0.01)
    assert echoes(run.dial(endpoint))
    monkeypatch.setattr(peers, "_HEAD_START", 30)
    start = time.monotonic()
    assert echoes(run.dial(endpoint))
    assert time.monotonic() - start < 20


@pytest.mark.parametrize("machine", [HEAD, "b"])
def test_the_way_to_the_head_shows_no_word(run, machine):
    recorder = Recorder(run.port)
    secret = replace(run.secret("a"), head=Head(recorder.endpoint, "a"))
    assert echoes(run.dial(run.listen(machine), "relay", secret))
    assert len(recorder.up) > 64 and b"a word to the" not in recorder.up + recorder.down


def test_the_relay_serves_only_the_run_and_leads_only_to_its_listeners(run, stack):
    endpoint, earlier = run.listen("b"), replace(run.secret("a"), key=b"an earlier attempt's")
    with pytest.raises(Unreachable, match="closed the connection"):
        run.dial(endpoint, "relay", earlier)
    assert not run.asked

    theirs = replace(earlier, head=Head(run.port, HEAD))
    foreign, (host, _) = listen_for_peers("127.0.0.1", theirs)
    stack.enter_context(foreign)
    name = host.rpartition("/")[2]
    for target in f"{HEAD}/{name}", f"b/{name}", f"gone/{name}", f"back/{name}", "127.0.0.1:1", "":
        with request_relay(target, run.secret("a"), time.monotonic() + 60) as sock:
            assert read_to_end(sock) == b""
    assert not select.select([foreign, foreign.inbox], [], [], 0)[0]
    assert echoes(run.dial(endpoint, "relay"))


def test_a_peer_that_does_not_read_holds_up_no_other_and_ends_with_its_machine(run):
    stalled, other = (run.dial(run.listen(machine), "relay") for machine in "ba")
    stalled.queue(BandwidthProbe(bytes(32 << 20)))
    stalled.drain()
    assert select.select([stalled.fd], [], [], 60)[0]
    assert echoes(other)
    run.relay.drop("b")
    with pytest.raises(OSError):
        while select.select([stalled.fd], [], [], 60)[0]:
            stalled.pump()
    assert echoes(other)


def test_an_inbox_ignores_what_is_not_a_socket(run, stack):
    listener, endpoint = listen_for_peers("127.0.0.1", run.secret(HEAD))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, open(os.devnull) as file:
        sender.connect(listener.inbox.getsockname())
        sender.send(b"no descriptor")
        socket.send_fds(sender, [b"+"], [file.fileno()])
    run._serve(listener, run.secret(HEAD))
    assert echoes(run.dial(endpoint))


def test_a_greeting_that_is_changed_to_plain_gets_nobody_in(stack):
    """The dialler follows the listener's choice, so that choice must be covered by the proof."""
    served = Served(stack, USERS)

    def offer_plain(listener):
        with listener.accept()[0] as near, socket.create_connection(served.endpoint) as far:
            greeting = bytearray(far.recv(97, socket.MSG_WAITALL))
            greeting[48] = 0
            near.sendall(greeting)
            far.sendall(near.recv(64, socket.MSG_WAITALL))
            far.shutdown(socket.SHUT_WR)
            near.sendall(read_to_end(far).ljust(32))

    with listen() as listener:
        (between := threading.Thread(target=offer_plain, args=(listener,))).start()
        with pytest.raises(ProtocolError, match="another secret"):
            served.call(dial, listener.getsockname(), Secret(USERS.key))
        between.join()
    served.client("follows the listener", secret=Secret(USERS.key))
    assert served.senders[0].socket._tls.version() == "TLSv1.3"
    assert len(served.heard) == 1
