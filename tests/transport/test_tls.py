import datetime
import random
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from shutil import which

import pytest
import trustme
from transport.links import Relay, Served, tls_file

from paceline.coordinator.messages import Remark
from paceline.errors import ProtocolError
from paceline.net.addresses import listen
from paceline.net.connection import Connection
from paceline.net.handshake import dial
from paceline.net.hub import Closed
from paceline.net.messages import Push
from paceline.net.secret import Secret
from paceline.net.tls import Sealed

KEY = b"the secret of this run"
PAST = {"not_after": datetime.datetime(2020, 1, 1)}


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def sealed(stack, tmp_path, authority):
    return Served(stack, Secret(KEY, tls_file(tmp_path / "own.pem", authority)))


def test_a_relay_reads_all_of_a_plain_link_and_nothing_of_one_with_tls(served):
    relay = Relay(served.endpoint)
    client = served.client("a word to the listener", relay.endpoint)
    served.hub.send(served.senders[0], Remark("a word to the dialler"))
    served.until(client.pump)
    for record in relay.up, relay.down:
        assert (b"a word to the" in record) == (not served.secret.encrypted)


def test_machines_may_have_their_own_certificates(sealed, tmp_path, authority):
    sealed.client("other", secret=Secret(KEY, tls_file(tmp_path / "other.pem", authority)))


@pytest.mark.skipif(not which("openssl"), reason="needs openssl")
def test_the_self_signed_certificate_of_the_docs(stack, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -days 365 -subj /CN=paceline"
    file = str(tmp_path / "tls.pem")
    subprocess.run([*command.split(), "-keyout", file, "-out", file], check=True)
    Served(stack, Secret(KEY, file)).client("self-signed")


def test_certificates_that_are_refused(sealed, stack, tmp_path, authority):
    foreign = Secret(KEY, tls_file(tmp_path / "foreign.pem"))
    trusting = Secret(KEY, tls_file(tmp_path / "trusting.pem", trusted=[authority]))
    expired = Secret(KEY, tls_file(tmp_path / "expired.pem", authority, **PAST))
    for served, secret, complaint in [
        (sealed, foreign, "is not trusted here"),
        (sealed, trusting, "refuses this machine's certificate: .*unknown ca"),
        (sealed, expired, "refuses this machine's certificate: .*expired"),
        (Served(stack, expired), sealed.secret, "is not trusted here: .*expired"),
    ]:
        with pytest.raises(ProtocolError, match=complaint):
            served.call(dial, served.endpoint, secret)
        assert not served.heard


def test_a_trusted_certificate_is_not_enough_to_stand_in_between(sealed, tmp_path, authority):
    file = tls_file(tmp_path / "between.pem", authority)

    def pass_the_proof_on(listener):
        near, far = listener.accept()[0], socket.create_connection(sealed.endpoint)
        near.sendall(far.recv(97, socket.MSG_WAITALL))
        with Sealed(near, file, True) as near, Sealed(far, file, False) as far:
            near.negotiate()
            far.negotiate()
            far.sendall(near.recv(64))
            near.sendall(verdict := far.recv(32))
        return verdict

    with listen() as listener, ThreadPoolExecutor(1) as pool:
        between = pool.submit(pass_the_proof_on, listener)
        with pytest.raises(ProtocolError, match="another secret"):
            sealed.call(dial, listener.getsockname(), sealed.secret)
        assert between.result() == bytes(32)


def test_a_flipped_bit_ends_the_connection(sealed):
    relay = Relay(sealed.endpoint)
    client = sealed.client("first", relay.endpoint)
    relay.edit = lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]
    client.queue(Remark("second"))
    client.drain()
    sealed.until(lambda: len(sealed.heard) == 2)
    assert isinstance(sealed.heard[1], Closed)


def cut(data, noise):
    count = noise.choice([0, 1, 5, 2000])
    bounds = [0, *sorted(noise.randint(0, len(data)) for _ in range(count)), len(data)]
    return [memoryview(data)[start:stop] for start, stop in pairwise(bounds)]


@pytest.mark.parametrize("buffer", [1 << 15, 1 << 22])
def test_both_ends_send_on_one_thread_and_read_on_another_only_when_polled(sealed, buffer):
    """The two ends cut each payload differently. A byte that was held back would hang this."""
    ends = [sealed.client("first"), sealed.senders[0]]
    noise = random.Random(buffer)
    sizes = [0, 1, 100, 16_383, 16_384, 16_385, 40_000, 262_144, 700_001]
    payloads = [noise.randbytes(noise.choice(sizes)) for _ in range(50)]
    messages = [Push([n], coded={0: bytes(noise.choice(sizes))}) for n in range(len(payloads))]

    def send(end):
        noise = random.Random(1)
        end.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer)
        for message, payload in zip(messages, payloads, strict=True):
            end.queue(message, cut(payload, noise))
            if noise.random() < 0.5:
                end.drain()
            elif not end.flush():
                end.detach()
        end.drain()

    def receive(end: Connection):
        noise, heard, targets = random.Random(2), [], [bytearray(len(p)) for p in payloads]
        end.destination = lambda message: cut(targets[message.indices[0]], noise)
        while len(heard) < len(messages):
            assert select.select([end.fd], [], [], 60)[0]
            heard += end.pump()
        return heard == messages and targets == payloads

    with ThreadPoolExecutor(4) as pool:
        sent, received = pool.map(send, ends), pool.map(receive, ends)
        try:
            assert list(received) == [True, True]
        finally:
            for end in ends:
                end.shut_down()
        list(sent)
