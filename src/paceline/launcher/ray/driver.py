"""Ray's driver. It keeps an actor requested for every seat, and they all end with it."""

import math
import select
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
from paceline.launcher.nursery import bind_to
from paceline.launcher.ray.actor import Room
from paceline.launcher.ray.connecting import connect, last_line
from paceline.launcher.ray.messages import (
    LARGEST,
    Connected,
    Demand,
    Failure,
    News,
    Remark,
)
from paceline.launcher.ray.seats import Seat, Seats
from paceline.report.view import counted

_TURN = 0.25  # seconds
_FIRST_REMARK, _LATER_REMARKS = 8.0, 30.0
_CROWDED = 5.0  # a server that Ray has not placed by then is given a worker's room
_MOST_FAILURES = 3  # in a row, of a seat's actors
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
        self._seats = Seats(demand.most, demand.shards, demand.replicas)
        self._tenants: dict[Seat, _Tenant] = {}
        self._room: Any = ray.remote(Room)
        self._remark_at = time.monotonic() + _FIRST_REMARK
        self._last_remark = ""

    def run(self) -> None:
        """Until the launcher closes its socket."""
        while not select.select([self._launcher], [], [], 0 if self._tenants else _TURN)[0]:
            self._ask()
            seats = {tenant.call: seat for seat, tenant in self._tenants.items()}
            if seats and ray.wait(list(seats), timeout=_TURN)[0]:
                for call in ray.wait(list(seats), num_returns=len(seats), timeout=0)[0]:
                    self._answered(seats[call])
                self._remark_at = time.monotonic() + _FIRST_REMARK
            self._make_room()
            if time.monotonic() >= self._remark_at:
                self._remark_at = time.monotonic() + _LATER_REMARKS
                self._say_what_is_missing()

    def _ask(self) -> None:
        wanted, crowded_at = self._seats.wanted(), time.monotonic() + _CROWDED
        for seat, tenant in list(self._tenants.items()):
            if not seat.node and (seat not in wanted or wanted[seat] != tenant.selector):
                self._evict(seat)
        for seat, selector in wanted.items():
            if seat not in self._tenants:
                actor = self._room.options(
                    num_cpus=self._demand.cpus,
                    num_gpus=0 if seat.server else self._gpus,
                    label_selector={"ray.io/node-id": selector} if selector else None,
                    scheduling_strategy="SPREAD" if seat.server else "DEFAULT",
                ).remote()
                self._tenants[seat] = _Tenant(actor, actor.node.remote(), selector, crowded_at)

    def _make_room(self) -> None:
        for seat in self._seats.servers:
            tenant = self._tenants.get(seat)
            if seat.node or not tenant or time.monotonic() < tenant.crowded_at:
                continue
            if victim := self._seats.victim(seat, self._demand.least):
                name = _name(victim, self._tenants[victim])
                self._remark(f"Ray has found no room for a server, so {name} gives up its own")
                self._evict(victim)
                tenant.crowded_at = math.inf

    def _evict(self, seat: Seat) -> None:
        ray.kill(self._tenants.pop(seat).actor)
        self._seats.empty(seat)

    def _answered(self, seat: Seat) -> None:
        tenant = self._tenants[seat]
        try:
            answer = ray.get(tenant.call)
        except ray.exceptions.RayError as error:
            if seat.node and isinstance(error, ray.exceptions.RayActorError):
                self._remark(f"Ray has lost {_name(seat, tenant)}, and is asked for another")
                self._evict(seat)
            else:
                self._failed(seat, last_line(error))
            return
        if not seat.node:
            node, tenant.host = answer
            self._seats.fill(seat, node)
            tenant.arrived = time.monotonic()
            tenant.call = tenant.actor.lend.remote(self._invitation, seat.server)
        elif answer.final:
            self._give_up(seat, answer.reason)
        else:
            self._failed(seat, answer.reason)

    def _failed(self, seat: Seat, reason: str) -> None:
        settled = seat.node and time.monotonic() - self._tenants[seat].arrived > _SETTLED
        seat.failures = 1 if settled else seat.failures + 1
        if seat.failures < _MOST_FAILURES:
            self._evict(seat)
        else:
            self._give_up(seat, reason)

    def _give_up(self, seat: Seat, reason: str | None) -> None:
        """With no reason, the run is over."""
        what = f"{_name(seat, self._tenants[seat])} has failed: {reason}"
        self._evict(seat)
        self._seats.remove(seat)
        if reason is None:
            return
        if seat.server:
            raise RunFailed(what)
        if len(self._seats.workers) < self._demand.least:
            raise RunFailed(f"fewer workers are left than -n asks for, since {what}")
        self._remark(f"{what}. It is not replaced")

    def _say_what_is_missing(self) -> None:
        demand, seats = self._demand, self._seats
        placed = sum(bool(seat.node) for seat in seats.workers)
        each = _amounts({"CPU": demand.cpus, "GPU": self._gpus})
        if not all(seat.node for seat in seats.servers):
            text = f"waiting for Ray to start a server with {_amounts({'CPU': demand.cpus})}"
            text += ", on a node with no other replica of its shard" * (demand.replicas > 1)
        elif placed < demand.least:
            text = f"waiting for Ray to start {counted(demand.least, 'worker')} with {each}"
            text += " each" * (demand.least > 1)
            text += f", and it has started {placed}" if placed else ""
        elif placed < len(seats.workers):
            text = f"Ray has started {placed} of {len(seats.workers)} workers with {each} each"
            if text != self._last_remark:
                self._remark(f"{text}. The rest join when it has room")
            self._last_remark = text
            return
        else:
            return
        whole, free = _amounts(ray.cluster_resources()), _amounts(ray.available_resources())
        self._remark(f"{text}. The cluster has {whole}, with {free} free")

    def _remark(self, text: str) -> None:
        _tell(self._launcher, Remark(text))


def _name(seat: Seat, tenant: _Tenant) -> str:
    where = f" on {tenant.host}" if tenant.host else ""
    return f"the actor of a {'server' if seat.server else 'worker'}{where}"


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
