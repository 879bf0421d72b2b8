"""TLS on a socket that need not block, with nothing held back that a poll would miss.

Two rules see to that. A record never spans two frames, so its reader always has room for all of
it. And the socket is read no further than the next record's header, so whatever else has arrived
is still the kernel's, and keeps the socket readable.
"""

import datetime
import functools
import hashlib
import re
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from paceline import linux
from paceline.errors import UsageError

_HEADER = 5
_RECORD = 16 * 1024  # the most that one holds
_BATCH = 256 * 1024  # encrypted at a time

BREAK = memoryview(b"")
"""Among the views that are sent, it ends a record."""


class Identity(NamedTuple):
    listening: ssl.SSLContext
    dialling: ssl.SSLContext
    fingerprint: bytes


@functools.cache
def identity(file: str | None) -> Identity:
    """The file has a key, its certificate, and then any others that vouch for peers.

    Without a file the process makes a certificate for itself, and accepts any from a listener. The
    proof of the secret, which covers the listener's certificate, then authenticates both ends.
    """
    listening, dialling = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    for context in listening, dialling:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the handshake ties the certificate to the secret
        context.verify_mode = ssl.CERT_REQUIRED if file else ssl.CERT_NONE
    listening.num_tickets = 0
    certificate = _load(file, listening, dialling) if file else _self_sign(listening)
    return Identity(listening, dialling, hashlib.sha256(certificate).digest())


def _self_sign(context: ssl.SSLContext) -> bytes:
    """Give the context a new key, which never touches a disk. Returns its certificate."""
    from cryptography import x509  # a run on one machine does not pay for these imports
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now = Ed25519PrivateKey.generate(), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=paceline")
    certificate = x509.CertificateBuilder(  # nobody checks its name or its dates
        name, name, key.public_key(), x509.random_serial_number(), now, now
    ).sign(key, None)
    with open(linux.memory_file("paceline-key"), "wb", buffering=0) as memory:
        memory.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        memory.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(linux.path_of(memory.fileno()))  # it takes only a path
    return certificate.public_bytes(Encoding.DER)


def _load(file: str, *contexts: ssl.SSLContext) -> bytes:
    """Returns the certificate of the file's key."""

    def password() -> NoReturn:  # or OpenSSL would wait at the terminal
        raise UsageError(f"the key in PACELINE_TLS={file} has a password. Store it without one.")

    try:
        for context in contexts:
            context.load_cert_chain(file, password=password)
            context.load_verify_locations(file)
        text = Path(file).read_text(errors="replace")
        own = re.findall(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", text, re.DOTALL)[0]
    except (ssl.SSLError, IndexError):
        raise UsageError(
            f"PACELINE_TLS={file} must hold, as PEM, a private key, that key's certificate, and "
            "then the authority's certificate, unless the first is self-signed"
        ) from None
    except OSError as error:
        raise UsageError(f"PACELINE_TLS={file} cannot be read: {error.strerror}") from None
    return ssl.PEM_cert_to_DER_cert(own)


class Sealed(socket.socket):
    """Takes over a connected socket. One thread may send while another receives."""

    send = sendfile = recv_into = None  # type: ignore[assignment]  # they would bypass TLS

    def __init__(self, sock: socket.socket, file: str | None, listening: bool) -> None:
        own, timeout = identity(file), sock.gettimeout()
        super().__init__(fileno=sock.detach())
        self.settimeout(timeout)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = own.listening if listening else own.dialling
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=listening)
        self._lock = threading.Lock()
        self._arrived = b""  # of the next record
        self._unsent = BREAK
        self._taken = 0  # bytes of plain text that `_unsent` stands for
        self.binding = own.fingerprint if listening else b""  # of the listener's certificate
        self.flights = 0  # times that the handshake has spoken

    def negotiate(self) -> None:
        """After `BlockingIOError`, call it again."""
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:  # an alert, too, so that the peer can say what is wrong
                if flight := self._outgoing.read():
                    self.flights += 1
                    super().sendall(flight, socket.MSG_NOSIGNAL)
            self._incoming.write(self._next_record())
        self.binding = self.binding or hashlib.sha256(self._tls.getpeercert(True) or b"").digest()

    def sendall(self, data: Any, flags: int = 0) -> None:
        """For the handshake's few bytes."""
        with self._lock:
            self._tls.write(data)
            sealed = self._outgoing.read()
        super().sendall(sealed, flags)

    def sendmsg(self, views: Iterable[memoryview], _: Any = (), flags: int = 0) -> int:  # type: ignore[override]
        """Bytes count as sent once all of their records are. Until then, offer the same again."""
        if not self._taken:
            with self._lock:
                self._taken = self._seal(views)
                self._unsent = memoryview(self._outgoing.read())
        while self._unsent:
            self._unsent = self._unsent[super().send(self._unsent, flags) :]
        taken, self._taken = self._taken, 0
        return taken

    def recv(self, size: int, flags: int = 0) -> bytes:
        """Whole records, and so perhaps more than `size`."""
        parts = [self._open()]
        with suppress(OSError):  # the next call meets it again
            while (size := size - len(parts[-1])) > 0:
                parts.append(self._open())
        return b"".join(parts)

    def recvmsg_into(self, views: Iterable[memoryview]) -> tuple[int]:  # type: ignore[override]
        """One record, or as many as surely fit the first view."""
        views = iter(views)
        first, filled = next(views), 0
        try:
            while len(first) - filled >= _RECORD:
                filled += self._open(first[filled:])
        except OSError:
            if not filled:
                raise
        if filled:
            return (filled,)
        rest = data = memoryview(self._open())
        while len(rest) > len(first):
            first[:], rest = rest[: len(first)], rest[len(first) :]
            if not (first := next(views, BREAK)):
                raise ConnectionAbortedError("a TLS record runs past the end of its frame")
        first[: len(rest)] = rest
        return (len(data),)

    def _seal(self, views: Iterable[memoryview]) -> int:
        """Short views share records."""
        taken = 0
        short: list[memoryview] = []
        for view in views:
            if short and not 0 < len(view) < _RECORD:
                self._tls.write(b"".join(short))
                short = []
            if len(view) >= _RECORD:
                taken += self._tls.write(view[:_BATCH])
            elif view:
                short.append(view)
                taken += len(view)
            if taken >= _BATCH:
                break
        if short:
            self._tls.write(b"".join(short))
        return taken

    def _open(self, into: memoryview | None = None) -> Any:
        """The next record's bytes, or their number if they go `into` a view."""
        while True:
            record = self._next_record()
            with self._lock:
                self._incoming.write(record)
                try:
                    if opened := self._tls.read(_RECORD, into):  # type: ignore[arg-type]
                        return opened
                    raise ssl.SSLZeroReturnError("the connection was closed")
                except ssl.SSLWantReadError:
                    pass  # it was for TLS itself
                except ssl.SSLError:
                    with suppress(OSError):  # so that every later poll and read meets an end
                        self.shutdown(socket.SHUT_RDWR)
                    raise

    def _next_record(self) -> bytes:
        while True:
            arrived = self._arrived
            end = _HEADER + (int.from_bytes(arrived[3:_HEADER]) if len(arrived) >= _HEADER else 0)
            if len(arrived) >= end:
                self._arrived = arrived[end:]
                return arrived[:end]
            if not (more := super().recv(end + _HEADER - len(arrived))):
                raise ConnectionResetError("the connection was closed")
            self._arrived += more
