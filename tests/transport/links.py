"""Certificates, a hub, and a relay that stands between two ends."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import trustme

from paceline.coordinator.messages import Remark
from paceline.net.addresses import listen
from paceline.net.connection import Connection
from paceline.net.handshake import dial
from paceline.net.hub import Hub
from paceline.net.secret import new_secret


def _has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


needs_ipv6 = pytest.mark.skipif(not _has_ipv6(), reason="needs IPv6 on loopback")
IPV6 = pytest.param("::1", marks=needs_ipv6)


def tls_file(path, issuer=None, trusted=(), **options):
    """The certificate's name is that of no host."""
    issuer = issuer or trustme.CA()
    own = issuer.issue_cert("machine.invalid", **options).private_key_and_cert_chain_pem
    path.write_bytes(own.bytes() + b"".join(ca.cert_pem.bytes() for ca in [issuer, *trusted]))
    return str(path)


class Served:
    """A hub on loopback, turned by the test's own thread."""

    def __init__(self, stack, secret=None, host="127.0.0.1"):
        self.stack, self.secret, self.heard, self.senders = stack, secret or new_secret(), [], []
        self.pool = stack.enter_context(ThreadPoolExecutor(1))
        listener = listen(host)
        self.endpoint = listener.getsockname()[:2]
        self.hub = stack.enter_context(closing(Hub(listener, self.secret, self._receive)))

    def _receive(self, connection, message):
        self.senders.append(connection)
        self.heard.append(message)

    def until(self, condition):
        while not condition():
            self.hub.serve(0.01)

    def call(self, function, *arguments):
        future = self.pool.submit(function, *arguments)
        self.until(future.done)
        return future.result()

    def client(self, name, endpoint=None, secret=None):
        client = Connection(self.call(dial, endpoint or self.endpoint, secret or self.secret))
        self.stack.callback(client.close)
        client.queue(Remark(name))
        client.drain()
        self.until(lambda: Remark(name) in self.heard)
        return client

    def stranger(self):
        return self.stack.enter_context(socket.create_connection(self.endpoint, timeout=60))


class Relay:
    """Carries one connection and records it. `edit` may change what goes to the listener."""

    def __init__(self, target, near=None):
        self.up, self.down, self.edit = bytearray(), bytearray(), lambda data: data
        self._listener = listen()
        self.endpoint = self._listener.getsockname()
        threading.Thread(target=self._serve, args=(target, near), daemon=True).start()

    def _serve(self, target, near):
        with self._listener, near or self._listener.accept()[0] as near, socket.socket() as far:
            far.connect_ex(target)
            back = threading.Thread(target=self._carry, args=(far, near, self.down), daemon=True)
            back.start()
            self._carry(near, far, self.up)
            back.join()

    def _carry(self, source, sink, record):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(self.edit(data) if record is self.up else data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def read_to_end(sock):
    data = b""
    with suppress(ConnectionResetError):
        while more := sock.recv(4096):
            data += more
    return data
