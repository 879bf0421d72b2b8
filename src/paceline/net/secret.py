"""What a process needs to be let into a run. It comes from the environment, and is never shown."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from paceline.cache import cache_folder
from paceline.errors import UsageError
from paceline.net import tls
from paceline.net.addresses import Endpoint, is_loopback

_SHORTEST = 16
_LONGEST = 4096
_COPY_IT = (
    "Give this machine the head's: the same PACELINE_SECRET, or a copy of the file that the head "
    "names as it starts, with PACELINE_SECRET_FILE set to the copy."
)
_MAKE_ONE = (
    "Make one with `(umask 077; openssl rand -hex 32 > FILE)`, copy it to every machine, and set "
    "PACELINE_SECRET_FILE=FILE there. Or put it in PACELINE_SECRET."
)


HEAD = "head"
"""The id of the head's own machine."""


class Head(Struct, frozen=True):
    """What a process knows of its run's head."""

    endpoint: Endpoint  # its one port, at the address by which this machine reaches it
    machine: str  # the id that it has given to this machine


class Secret(Struct, frozen=True):
    """It may pass between the processes of one machine, but never over paceline's own links."""

    key: bytes
    tls: str | None = None  # this machine's file of key and certificates
    encrypt: bool = False  # listeners use TLS even without that file. Diallers follow the listener
    head: Head | None = None

    @property
    def encrypted(self) -> bool:
        return self.encrypt or bool(self.tls)

    def __repr__(self) -> str:
        return f"Secret(..., tls={self.tls!r})"

    def __rich_repr__(self) -> list[tuple[str, str | None]]:  # type: ignore[override]
        return [("tls", self.tls)]

    def derive(self, salt: bytes) -> "Secret":
        """Another secret, the same for all who have this one. The salt may be public."""
        return replace(self, key=hmac.digest(self.key, b"derive" + salt, "sha256"))


def new_secret() -> Secret:
    """For processes that are all told it by their launcher."""
    return Secret(secrets.token_bytes(32), _tls_file())


def own_secret_file() -> Path:
    """Holds the secret that a user's commands share when none is set."""
    return cache_folder("secret")


def is_set() -> bool:
    return bool(os.environ.get("PACELINE_SECRET") or os.environ.get("PACELINE_SECRET_FILE"))


def secret_for_head_at(host: str) -> Secret:
    """If none is set, this may be the head's own machine, or have a copy of its file."""
    return read_secret(host, not is_set() and os.path.exists(own_secret_file()), _COPY_IT)


def read_secret(host: str, own: bool = False, advice: str = _MAKE_ONE) -> Secret:
    """For listening on `host`, or dialling it.

    If none is set, loopback has the one in `own_secret_file`, and with `own` so has any host.
    """
    value, file = os.environ.get("PACELINE_SECRET"), os.environ.get("PACELINE_SECRET_FILE")
    if value and file:
        raise UsageError("PACELINE_SECRET and PACELINE_SECRET_FILE are both set. Unset one.")
    if value:
        key = _checked(os.fsencode(value), "PACELINE_SECRET")
    elif file:
        key = _checked(_read(file), "the file that PACELINE_SECRET_FILE names")
    elif own or is_loopback(host):
        key = _own()
    else:
        raise UsageError(f"{host} is beyond loopback, so the run needs a secret. {advice}")
    return Secret(key, _tls_file())


def secret_for_ray() -> Secret | None:
    """It passes through Ray in the clear, so it is not the user's own, but follows from that."""
    if is_set():
        return read_secret("localhost").derive(b"ray")
    return None


def _read(file: str) -> bytes:
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            return stream.read(_LONGEST + 1)
    except OSError as error:  # without the name, which may be the secret itself by mistake
        raise UsageError(
            f"the file that PACELINE_SECRET_FILE names cannot be read: {error.strerror}"
        ) from None


def _checked(key: bytes, source: str) -> bytes:
    if len(key) > _LONGEST:
        raise UsageError(f"{source} holds more than {_LONGEST} bytes. {_MAKE_ONE}")
    if len(key.strip()) < _SHORTEST:
        raise UsageError(f"the secret in {source} has under {_SHORTEST} characters. {_MAKE_ONE}")
    return key.strip()


def _own() -> bytes:
    """The file is private, which keeps a machine's other users out."""
    file = own_secret_file()
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
                draft.write(secrets.token_hex(32).encode())
                with suppress(FileExistsError):  # another process was first
                    os.link(draft.name, file)
        return _checked(file.read_bytes(), str(file))
    except OSError as error:
        raise UsageError(f"no secret can be kept: {error}. {_MAKE_ONE}") from None


def _tls_file() -> str | None:
    if not (file := os.environ.get("PACELINE_TLS")):
        return None
    file = os.path.abspath(os.path.expanduser(file))
    tls.identity(file)  # to fail now
    return file
