"""Who leads, as etcd has it: one key, which lasts as long as its holder renews a lease.

etcd only decides when a standby takes over, and says where it is. The journal's fence keeps two
coordinators apart, so one that cannot reach etcd goes on. Requests follow the clock, not the steps.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from paceline.errors import UsageError
from paceline.extras import require

LEASE = 3  # seconds
_RENEW_EVERY = 0.75
_LOOK_EVERY = 0.25
_ANSWER_WITHIN = 0.75
_FIRST_ANSWER_WITHIN = 4.0

T = TypeVar("T")


class Leader(msgspec.Struct, frozen=True):
    term: int
    endpoint: tuple[str, int]


def parse_endpoints(text: str) -> tuple[str, ...]:
    urls = []
    for item in map(str.strip, text.split(",")):
        try:
            url = urlsplit(item if "://" in item else f"http://{item}")
            plain = not (url.path.strip("/") or url.query or url.fragment or "@" in url.netloc)
            valid = plain and url.scheme in ("http", "https") and bool(url.hostname)
            valid = valid and url.port != 0 and not url.netloc.endswith(":")
        except ValueError:
            valid = False
        if not valid:
            raise UsageError(
                f"{item!r} in --etcd is not an endpoint. Write HOST:PORT or https://HOST:PORT, "
                "with commas between the members."
            )
        urls.append(f"{url.scheme}://{url.netloc}{'' if url.port else ':2379'}")
    return tuple(urls)


class Etcd:
    """One key, through whichever member answers. Raises `ConnectionError` if none does."""

    def __init__(self, endpoints: Sequence[str], key: str) -> None:
        require("etcd3gw", "--etcd")
        from etcd3gw.client import Etcd3Client

        self._key = key
        self._members = []
        for endpoint in endpoints:
            url = urlsplit(endpoint)
            client = Etcd3Client(
                url.hostname or "",
                url.port or 0,
                url.scheme,
                timeout=_ANSWER_WITHIN,
                api_path="/v3/",
            )
            client.session.trust_env = False  # no proxy, and no .netrc
            self._members.append((endpoint, client))

    def require(self) -> None:
        """Refuse a cluster that cannot be reached, or has no quorum."""
        deadline = time.monotonic() + _FIRST_ANSWER_WITHIN
        while True:
            try:
                self.holder()
                return
            except ConnectionError as error:
                if time.monotonic() + _ANSWER_WITHIN > deadline:
                    raise UsageError(
                        f"{error}. Check that --etcd names the client ports of a cluster most of "
                        "whose members are up."
                    ) from None
            time.sleep(_LOOK_EVERY)

    def holder(self) -> bytes | None:
        values = self._ask(lambda client: client.get(self._key))
        return values[0] if values else None

    def leader(self) -> Leader | None:
        """None also while the winner has yet to fence the journal, or if etcd does not answer."""
        with suppress(ConnectionError, msgspec.DecodeError):
            return msgspec.json.decode(self.holder() or b"", type=Leader)
        return None

    def grant(self) -> int:
        return int(self._ask(lambda client: client.lease(LEASE).id))

    def renew(self, lease: int) -> bool:
        """False if it has expired."""
        return bool(self._ask(lambda client: _lease(lease, client).refresh()) > 0)

    def create(self, value: bytes, lease: int) -> bool:
        return self._ask(lambda client: client.create(self._key, value, _lease(lease, client)))

    def put(self, value: bytes, lease: int) -> None:
        """It fails if the lease has expired, and so never takes the key from another."""
        self._ask(lambda client: client.put(self._key, value, _lease(lease, client)))

    def _ask(self, request: Callable[[Any], T]) -> T:
        from etcd3gw.exceptions import Etcd3Exception

        failures = []
        for _ in self._members[:]:
            endpoint, client = self._members[0]
            try:
                return request(client)
            except (Etcd3Exception, OSError, ValueError, LookupError, TypeError) as error:
                failures.append(f"{endpoint} ({_describe(error)})")
                self._members.append(self._members.pop(0))
        raise ConnectionError(f"etcd does not answer at {', '.join(failures)}")


class Candidate:
    """Campaigns from a thread for as long as its process lives, also after losing the key."""

    def __init__(self, etcd: Etcd, name: str) -> None:
        self.elected = threading.Event()
        self._etcd = etcd
        self._value = name.encode()  # unlike any other candidate's
        self._changed = threading.Event()
        threading.Thread(target=self._campaign, name="paceline-etcd", daemon=True).start()

    def publish(self, leader: Leader) -> None:
        self._value = msgspec.json.encode(leader)
        self._changed.set()

    def _campaign(self) -> None:
        while True:
            with suppress(ConnectionError):
                if self._etcd.holder() is None:
                    lease, value = self._etcd.grant(), self._value
                    # An answer may be lost, and the next member then finds the key there.
                    if self._etcd.create(value, lease) or self._etcd.holder() == value:
                        self.elected.set()
                        self._hold(lease, value)
            time.sleep(_LOOK_EVERY)

    def _hold(self, lease: int, published: bytes) -> None:
        while True:
            self._changed.wait(_RENEW_EVERY)
            self._changed.clear()
            with suppress(ConnectionError):
                if not self._etcd.renew(lease):
                    return
                if (value := self._value) != published:
                    self._etcd.put(value, lease)
                    published = value


def _lease(number: int, client: Any) -> Any:
    from etcd3gw.lease import Lease

    return Lease(number, client)


def _describe(error: Exception) -> str:
    known = {"ConnectionFailedError": "no connection", "ConnectionTimeoutError": "timed out"}
    return known.get(type(error).__name__, "not an answer of a working etcd")
