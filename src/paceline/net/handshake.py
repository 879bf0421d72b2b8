"""Both ends of a connection prove that they know the run's secret, without sending it.

    listener: magic, version, which kind of TLS, its name, nonce
    both: TLS's own handshake, if any
    dialler: nonce, proof
    listener: proof, or zeros

A proof covers the greeting and the listener's certificate, so nobody in between can change either.
The dialler can therefore follow the listener's choice of TLS. Every part has a fixed length, so
without TLS a stranger makes the listener hold 64 bytes and parse none.

At the head's port a dialler may answer the greeting with a *relay request*: a target and a proof.
The next bytes are then the greeting of that target, with which it shakes hands as above.
"""

import errno
import hmac
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from paceline.errors import ProtocolError, Unreachable
from paceline.net.addresses import Endpoint, format_endpoint
from paceline.net.secret import Secret
from paceline.net.tls import Sealed
from paceline.version import __version__

FIRST_CONTACT = 5.0
"""Seconds to allow a listener that is never busy, at an address that may be wrong."""

_FAMILY = b"paceline-wire-"
_MAGIC = _FAMILY + b"3\n"
_SIZE = 32
_NAME = 16  # characters
_GREETING = len(_MAGIC) + _SIZE + 1 + _NAME + _SIZE
_PLAIN, _OWN_CERTIFICATE, _SELF_SIGNED = range(3)
_RELAY = b"R"  # neither a dialler's nonce nor a TLS record starts with it

Prepare = Callable[[socket.socket], None]
"""Sets a socket's options before it connects."""


def new_name() -> str:
    """For a listener. It tells apart listeners that have the same private address and port."""
    return secrets.token_hex(_NAME // 2)


def dial(endpoint: Endpoint, secret: Secret, timeout: float | None = None) -> socket.socket:
    """Connect. With no timeout, wait for as long as the listener keeps the connection open.

    Raises:
        Unreachable: nothing has answered, though it may later.
        ProtocolError: what has answered is not this run.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    return shake_hands(connect(endpoint, deadline), endpoint, secret, deadline)


def shake_hands(
    sock: socket.socket,
    endpoint: Endpoint,
    secret: Secret,
    deadline: float | None = None,
    name: str = "",
) -> socket.socket:
    """The dialler's half. Use the socket that is returned. If it fails, the socket is closed."""
    where, greeting = format_endpoint(endpoint), b""
    try:
        try:
            greeting = said = _greeting(sock, where, secret, deadline)
            if not _is_from(greeting, name):
                raise Unreachable(f"another process than the one that was dialled has {where}")
            if greeting[len(_MAGIC) + _SIZE] != _PLAIN:
                sock = Sealed(sock, secret.tls, listening=False)
                sock.negotiate()
                said += sock.binding
            nonce = b"\0" + secrets.token_bytes(_SIZE - 1)
            with suppress(ConnectionError):  # what it said last may say why it has gone
                sock.sendall(nonce + _proof(secret, b"dialler", said + nonce), socket.MSG_NOSIGNAL)
            proof = _read(sock, _SIZE, deadline)
        except OSError as error:
            raise _explain(error, where, bool(greeting)) from None
        if not hmac.compare_digest(proof, _proof(secret, b"listener", said + nonce)):
            raise ProtocolError(
                f"{where} has another secret. Set PACELINE_SECRET_FILE or PACELINE_SECRET as it is "
                "set there, and check that the port is this run's."
            )
    except BaseException:
        sock.close()
        raise
    sock.settimeout(None)
    return sock


def request_relay(
    target: str, secret: Secret, deadline: float | None, prepare: Prepare | None = None
) -> socket.socket:
    """A connection to the head's port that leads on to `target`, or else is closed."""
    assert secret.head
    where = format_endpoint(secret.head.endpoint)
    request = (_RELAY + target.encode()).ljust(_SIZE)
    with ExitStack() as stack:
        sock = stack.enter_context(connect(secret.head.endpoint, deadline, prepare))
        try:
            said = _greeting(sock, where, secret, deadline) + request
            sock.sendall(request + _proof(secret, b"relay", said), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise _explain(error, where, greeted=False) from None
        stack.pop_all()
    return sock


def greets_as(sock: socket.socket, name: str, seconds: float) -> bool:
    """Whether the listener of that name has greeted within `seconds`. The greeting stays unread."""
    sock.settimeout(seconds)
    try:
        return _is_from(sock.recv(_GREETING, socket.MSG_PEEK), name)
    except OSError:
        return False


class Challenge:
    """The listener's half, for a socket that must not block. Raises `OSError` on a stranger.

    Args:
        relay_secret: what a relay request must prove, if this listener takes those.
    """

    def __init__(
        self, sock: socket.socket, secret: Secret, name: str, relay_secret: Secret | None
    ) -> None:
        self._secret, self._relay_secret = secret, relay_secret
        kind = _OWN_CERTIFICATE if secret.tls else _SELF_SIGNED if secret.encrypt else _PLAIN
        self._said = _MAGIC + _version() + bytes([kind]) + name.encode().ljust(_NAME)
        self._said += secrets.token_bytes(_SIZE)
        self._answer = self._first = b""
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(self._said, socket.MSG_NOSIGNAL)
        self.socket = sock
        self._negotiating: Sealed | None = None
        if kind != _PLAIN:
            self.socket = self._negotiating = Sealed(sock, secret.tls, listening=True)
        self.asked = time.monotonic()  # since when it has been the dialler's turn
        self.target: str | None = None  # of a relay request that has passed

    def passed(self) -> bool:
        """Read what has arrived. False, or `BlockingIOError`, while the answer is incomplete."""
        if self._relay_secret:
            beneath_tls = partial(socket.socket.recv, self.socket)
            self._first = self._first or beneath_tls(1, socket.MSG_PEEK)
            if self._first == _RELAY:
                if self._proves(beneath_tls, self._relay_secret, b"relay"):
                    self.target = self._answer[1:_SIZE].decode(errors="replace").rstrip()
                return self.target is not None
        if sealed := self._negotiating:
            flights = sealed.flights
            try:
                sealed.negotiate()
            finally:
                if sealed.flights > flights:
                    self.asked = time.monotonic()
            self._said += sealed.binding
            self._negotiating, self.asked = None, time.monotonic()
        try:
            if not self._proves(self.socket.recv, self._secret, b"dialler"):
                return False
        except PermissionError:
            self.socket.sendall(bytes(_SIZE), socket.MSG_NOSIGNAL)
            raise
        said = self._said + self._answer[:_SIZE]
        self.socket.sendall(_proof(self._secret, b"listener", said), socket.MSG_NOSIGNAL)
        return True

    def _proves(self, receive: Callable[[int], bytes], secret: Secret, role: bytes) -> bool:
        if not (data := receive(2 * _SIZE - len(self._answer))):
            raise ConnectionResetError("the connection was closed")
        self._answer += data
        if len(self._answer) < 2 * _SIZE:
            return False
        expected = _proof(secret, role, self._said + self._answer[:_SIZE])
        if not hmac.compare_digest(self._answer[_SIZE:], expected):
            raise PermissionError("no proof of the secret")
        return True


def connect(
    endpoint: Endpoint, deadline: float | None, prepare: Prepare | None = None
) -> socket.socket:
    found = _resolve(endpoint, deadline)
    errors: list[OSError] = []
    for tried, (family, *_, address) in enumerate(found):
        sock = None
        try:
            sock = socket.socket(family)
            if prepare:
                prepare(sock)
            left = _left(deadline)
            sock.settimeout(left and left / (len(found) - tried))
            sock.connect(address)
            return sock
        except OSError as error:
            errors.append(error)
            if sock:
                sock.close()
    where = format_endpoint(endpoint)
    if any(isinstance(error, ConnectionRefusedError) for error in errors):
        raise Unreachable(
            f"nothing listens at {where}: the connection was refused. Check the port, and that "
            "the run has started and is not over."
        )
    raise Unreachable(
        f"{where} cannot be reached: {errors[0].strerror or 'no answer came'}. Check the address, "
        "and any firewall on the way."
    )


def _resolve(endpoint: Endpoint, deadline: float | None) -> list[Any]:
    """A name is looked up on a thread, since a resolver takes no timeout."""
    host, port = endpoint[:2]
    found: Future[list[Any]] = Future()

    def look_up(flags: int) -> None:
        try:
            found.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))
        except (OSError, UnicodeError) as error:
            if not flags:
                found.set_exception(error)

    look_up(socket.AI_NUMERICHOST)
    if not found.done():
        threading.Thread(target=look_up, args=(0,), name="paceline-resolve", daemon=True).start()
    try:
        return found.result(_left(deadline))
    except (OSError, UnicodeError) as error:
        reason = "the name server is silent" if isinstance(error, TimeoutError) else "it is unknown"
        raise Unreachable(
            f"the name {host} cannot be resolved: {reason}. Check it, or use an address."
        ) from None


def _greeting(sock: socket.socket, where: str, secret: Secret, deadline: float | None) -> bytes:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    magic = b""
    while len(magic) < len(_MAGIC):  # another service may say less, and wait
        magic += _read(sock, 1, deadline)
        if not _FAMILY.startswith(magic[: len(_FAMILY)]):
            raise ProtocolError(f"what listens at {where} is not paceline. Check the port.")
    version = _read(sock, _SIZE, deadline) if magic == _MAGIC else b""
    if version != _version():
        named = "".join(chr(byte) for byte in version if 32 < byte < 127) or "another version"
        raise ProtocolError(
            f"{where} runs another version of paceline: {named} there, {__version__} here. "
            "Install the same on every machine."
        )
    rest = _read(sock, 1 + _NAME + _SIZE, deadline)
    if (rest[0] == _OWN_CERTIFICATE) != bool(secret.tls):
        sides = f"here, and not at {where}" if secret.tls else f"at {where}, and not here"
        raise ProtocolError(f"PACELINE_TLS is set {sides}. Set it on both machines or on neither.")
    return magic + version + rest


def _is_from(greeting: bytes, name: str) -> bool:
    return greeting[_GREETING - _SIZE - _NAME :][:_NAME] == name.encode().ljust(_NAME)


def _explain(error: OSError, where: str, greeted: bool) -> Exception:
    fix = "Every machine's PACELINE_TLS needs the same certificate, or the same authority's."
    if isinstance(error, Unreachable):
        return error
    if isinstance(error, ssl.SSLCertVerificationError):
        return ProtocolError(
            f"the certificate of {where} is not trusted here: {error.verify_message}. {fix}"
        )
    if isinstance(error, ssl.SSLError):
        reason = (getattr(error, "reason", None) or "no reason").lower().replace("_", " ")
        if "alert" in reason:
            return ProtocolError(f"{where} refuses this machine's certificate: {reason}. {fix}")
        return ProtocolError(f"TLS with {where} has failed: {reason}")
    if isinstance(error, ConnectionError):
        cause = "the run is over" if greeted else "the run is over, or that is not paceline"
        return Unreachable(f"{where} closed the connection during the handshake: {cause}")
    if isinstance(error, TimeoutError) and error.errno != errno.ETIMEDOUT:  # not the kernel's
        cause = "it is frozen" if greeted else "it is frozen, or is not paceline. Check the port."
        return Unreachable(f"{where} takes connections, but does not answer: {cause}")
    return Unreachable(f"{where} cannot be reached: {error.strerror}")


def _version() -> bytes:
    return __version__.encode()[:_SIZE].ljust(_SIZE, b"\0")


def _proof(secret: Secret, role: bytes, said: bytes) -> bytes:
    return hmac.digest(secret.key, role + said, "sha256")


def _left(deadline: float | None) -> float | None:
    """Never none at all, so that a process that has been frozen still finds what has come."""
    return None if deadline is None else max(deadline - time.monotonic(), 0.05)


def _read(sock: socket.socket, size: int, deadline: float | None) -> bytes:
    data = b""
    while len(data) < size:
        sock.settimeout(_left(deadline))
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
