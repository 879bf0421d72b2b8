"""Ray's driver. It keeps an actor requested for every booking, and they all end with it.

It is a child of the launcher, because Ray cannot be interrupted while it connects, and ends its
process when it loses the cluster.
"""

import math
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import ray

from paceline.errors import PacelineError, RunFailed
from paceline.launcher.fork_server import bind_to
from paceline.launcher.ray.actor import Room
from paceline.launcher.ray.bookings import Booking, Bookings
from paceline.launcher.ray.connecting import connect, last_line
from paceline.launcher.ray.messages import (
    LARGEST,
    Connected,
    Demand,
    DriverRemark,
    Failure,
    News,
)
from paceline.net.loop import wait_for
from paceline.report.view import counted

_TURN = 0.25  # seconds
_FIRST_REMARK, _LATER_REMARKS = 8.0, 30.0
_CROWDED = 5.0  # a server that Ray has not placed by then is given a worker's room
_MOST_FAILURES = 3  # in a row, of a booking's actors
_SETTLED = 60.0  # an actor that has lasted so long is not one of a row of failures


@dataclass
class _Tenant:
    """An actor, and the call that it is at: first for its node, then for its agent's end."""

    actor: Any
    call: Any
    selector: str | None
    crowded_at: float  # once only, since another of Ray's jobs may take the room
    host: str = ""
    arrived: float = 0.0


class _Driver:
    def __init__(self, launcher: socket.socket, demand: Demand, invitation: bytes) -> None:
        self._launcher = launcher
        self._demand = demand
        self._invitation = invitation
        self._gpus = float("GPU" in ray.cluster_resources()) if demand.gpus is None else demand.gpus
        self._bookings = Bookings(demand.most, demand.shards, demand.replicas)
        self._tenants: dict[Booking, _Tenant] = {}
        self._room: Any = ray.remote(Room)
        self._remark_at = time.monotonic() + _FIRST_REMARK
        self._last_remark = ""

    def run(self) -> None:
        """Until the launcher closes its socket."""
        while not wait_for([self._launcher.fileno()], timeout=0 if self._tenants else _TURN):
            self._ask()
            bookings = {tenant.call: booking for booking, tenant in self._tenants.items()}
            if bookings and ray.wait(list(bookings), timeout=_TURN)[0]:
                for call in ray.wait(list(bookings), num_returns=len(bookings), timeout=0)[0]:
                    self._answered(bookings[call])
                self._remark_at = time.monotonic() + _FIRST_REMARK
            self._make_room()
            if time.monotonic() >= self._remark_at:
                self._remark_at = time.monotonic() + _LATER_REMARKS
                self._say_what_is_missing()

    def _ask(self) -> None:
        wanted, crowded_at = self._bookings.wanted(), time.monotonic() + _CROWDED
        for booking, tenant in list(self._tenants.items()):
            if not booking.node and (booking not in wanted or wanted[booking] != tenant.selector):
                self._evict(booking)
        for booking, selector in wanted.items():
            if booking not in self._tenants:
                actor = self._room.options(
                    num_cpus=self._demand.cpus,
                    num_gpus=0 if booking.server else self._gpus,
                    label_selector={"ray.io/node-id": selector} if selector else None,
                    scheduling_strategy="SPREAD" if booking.server else "DEFAULT",
                ).remote()
                self._tenants[booking] = _Tenant(actor, actor.node.remote(), selector, crowded_at)

    def _make_room(self) -> None:
        for booking in self._bookings.servers:
            tenant = self._tenants.get(booking)
            if booking.node or not tenant or time.monotonic() < tenant.crowded_at:
                continue
            if victim := self._bookings.victim(booking, self._demand.least):
                name = _name(victim, self._tenants[victim])
                self._remark(f"Ray has found no room for a server, so {name} gives up its own")
                self._evict(victim)
                tenant.crowded_at = math.inf

    def _evict(self, booking: Booking) -> None:
        ray.kill(self._tenants.pop(booking).actor)
        self._bookings.empty(booking)

    def _answered(self, booking: Booking) -> None:
        tenant = self._tenants[booking]
        try:
            answer = ray.get(tenant.call)
        except ray.exceptions.RayError as error:
            if booking.node and isinstance(error, ray.exceptions.RayActorError):
                self._remark(f"Ray has lost {_name(booking, tenant)}, and is asked for another")
                self._evict(booking)
            else:
                self._failed(booking, last_line(error))
            return
        if not booking.node:
            node, tenant.host = answer
            self._bookings.fill(booking, node)
            tenant.arrived = time.monotonic()
            tenant.call = tenant.actor.lend.remote(self._invitation, booking.server)
        elif answer.final:
            self._give_up(booking, answer.reason)
        else:
            self._failed(booking, answer.reason)

    def _failed(self, booking: Booking, reason: str) -> None:
        settled = booking.node and time.monotonic() - self._tenants[booking].arrived > _SETTLED
        booking.failures = 1 if settled else booking.failures + 1
        if booking.failures < _MOST_FAILURES:
            self._evict(booking)
        else:
            self._give_up(booking, reason)

    def _give_up(self, booking: Booking, reason: str | None) -> None:
        """With no reason, the run is over."""
        what = f"{_name(booking, self._tenants[booking])} has failed: {reason}"
        self._evict(booking)
        self._bookings.remove(booking)
        if reason is None:
            return
        if booking.server:
            raise RunFailed(what)
        if len(self._bookings.workers) < self._demand.least:
            raise RunFailed(f"fewer workers are left than -n asks for, since {what}")
        self._remark(f"{what}. It is not replaced")

    def _say_what_is_missing(self) -> None:
        demand, bookings = self._demand, self._bookings
        placed = sum(bool(booking.node) for booking in bookings.workers)
        each = _amounts({"CPU": demand.cpus, "GPU": self._gpus})
        if not all(booking.node for booking in bookings.servers):
            text = f"waiting for Ray to start a server with {_amounts({'CPU': demand.cpus})}"
            text += ", on a node with no other replica of its shard" * (demand.replicas > 1)
        elif placed < demand.least:
            text = f"waiting for Ray to start {counted(demand.least, 'worker')} with {each}"
            text += " each" * (demand.least > 1)
            text += f", and it has started {placed}" if placed else ""
        elif placed < len(bookings.workers):
            text = f"Ray has started {placed} of {len(bookings.workers)} workers with {each} each"
            if text != self._last_remark:
                self._remark(f"{text}. The rest join when it has room")
            self._last_remark = text
            return
        else:
            return
        whole, free = _amounts(ray.cluster_resources()), _amounts(ray.available_resources())
        self._remark(f"{text}. The cluster has {whole}, with {free} free")

    def _remark(self, text: str) -> None:
        _tell(self._launcher, DriverRemark(text))


def _name(booking: Booking, tenant: _Tenant) -> str:
    where = f" on {tenant.host}" if tenant.host else ""
    return f"the actor of a {'server' if booking.server else 'worker'}{where}"


def _amounts(resources: dict[str, float]) -> str:
    found = [(kind, amount) for kind in ("CPU", "GPU") if (amount := resources.get(kind))]
    return " and ".join(f"{n:g} {kind}{'s' * (n != 1)}" for kind, n in found) or "nothing"


def _tell(launcher: socket.socket, news: News) -> None:
    with suppress(ConnectionError):
        launcher.send(msgspec.msgpack.encode(news))


def main() -> None:
    bind_to(int(sys.argv[2]))
    with socket.socket(fileno=int(sys.argv[1])) as launcher, suppress(ConnectionResetError):
        demand = msgspec.msgpack.decode(launcher.recv(LARGEST), type=Demand)
        try:
            host = connect(demand)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the last checkpoint has no workers
            _tell(launcher, Connected(host))
            if invitation := launcher.recv(LARGEST):
                _Driver(launcher, demand, invitation).run()
        except PacelineError as error:
            _tell(launcher, Failure(str(error)))
            launcher.recv(1)  # so that the workers are wound up before Ray kills them


if __name__ == "__main__":
    main()
