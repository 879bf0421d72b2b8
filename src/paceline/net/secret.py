"""What a process needs to be let into a run. It comes from the environment, and is never shown."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress

from msgspec import Struct

from paceline.cache import cache_folder
from paceline.errors import UsageError
from paceline.net import tls
from paceline.net.addresses import is_loopback

_SHORTEST = 16
_LONGEST = 4096
_MAKE_ONE = (
    "Make one with `(umask 077; openssl rand -hex 32 > FILE)`, copy it to every machine, and set "
    "PACELINE_SECRET_FILE=FILE there. Or put it in PACELINE_SECRET."
)


class Secret(Struct, frozen=True):
    """It may pass between the processes of one machine, but never over paceline's own links."""

    key: bytes
    tls: str | None = None  # this machine's file of key and certificates

    def __repr__(self) -> str:
        return f"Secret(..., tls={self.tls!r})"

    def __rich_repr__(self) -> list[tuple[str, str | None]]:  # type: ignore[override]
        return [("tls", self.tls)]

    def derive(self, salt: bytes) -> "Secret":
        """Another secret, the same for all who have this one. The salt may be public."""
        return Secret(hmac.digest(self.key, b"derive" + salt, "sha256"), self.tls)


def new_secret() -> Secret:
    """For processes that are all told it by their launcher."""
    return Secret(secrets.token_bytes(32), _tls_file())


def read_secret(host: str) -> Secret:
    """For listening on `host`, or dialling it. Loopback needs none to be set."""
    value, file = os.environ.get("PACELINE_SECRET"), os.environ.get("PACELINE_SECRET_FILE")
    if value and file:
        raise UsageError("PACELINE_SECRET and PACELINE_SECRET_FILE are both set. Unset one.")
    if value:
        key = _checked(os.fsencode(value), "PACELINE_SECRET")
    elif file:
        key = _checked(_read(file), "the file that PACELINE_SECRET_FILE names")
    elif is_loopback(host):
        key = _own()
    else:
        raise UsageError(f"{host} is beyond loopback, so the run needs a secret. {_MAKE_ONE}")
    return Secret(key, _tls_file())


def secret_for_ray() -> Secret | None:
    """It passes through Ray in the clear, so it is not the user's own, but follows from that."""
    if os.environ.get("PACELINE_SECRET") or os.environ.get("PACELINE_SECRET_FILE"):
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
    """One for each user, which keeps a machine's other users out."""
    file = cache_folder("loopback-secret")
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
                draft.write(secrets.token_hex(32).encode())
                with suppress(FileExistsError):  # another process was first
                    os.link(draft.name, file)
        return _checked(file.read_bytes(), str(file))
    except OSError as error:
        raise UsageError(f"no secret can be kept for loopback: {error}. {_MAKE_ONE}") from None


def _tls_file() -> str | None:
    if not (file := os.environ.get("PACELINE_TLS")):
        return None
    file = os.path.abspath(os.path.expanduser(file))
    tls.identity(file)  # to fail now
    return file
