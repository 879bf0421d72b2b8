"""The free memory of a group's processes and the links between them. It needs no weights."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace

from paceline.cluster.description import NetworkLink
from paceline.net.shared import LOCAL_WORKERS, host_identity
from paceline.parallel.base import LEAD, Station
from paceline.parallel.mail import Mail
from paceline.parallel.placement.costs import Device, MemoryPool, devices_of, pooled
from paceline.state.absent import is_absent
from paceline.state.free_memory import OWN, free_memory

_PINGS = 3
_ALIKE = 1.2
_PROBES = [1 << n for n in range(16, 23)]  # bytes. They double, as TCP's window does
_LONG_ENOUGH = 0.1  # seconds for which a probe fills the link


def measure(station: Station, links: bool = True) -> list[Device]:
    """All processes call it together. What a cluster file states is not measured."""
    mail = station.mail
    devices = devices_of(station.machines) or [Device()] * mail.size
    hosts = mail.all_gather(host_identity())
    devices = with_memory(devices, mail.all_gather(_memory(station, hosts)))
    if station.machines or not links or len(set(hosts)) == 1:
        return devices
    return _with_links(devices, mail, [hosts.index(host) for host in hosts])


def with_memory(
    devices: Sequence[Device], reports: Sequence[tuple[dict[str, int], int]]
) -> list[Device]:
    """Each report has a process's free bytes by limit, and those that its weights take already."""
    members = defaultdict(list)
    for position, (limits, _) in enumerate(reports):
        for name in limits if devices[position].memory is None else ():
            members[position if name == OWN else name, name].append(position)
    pools = [
        MemoryPool(
            max(1, min(reports[n][0][name] for n in own) + sum(reports[n][1] for n in own)),
            tuple(own),
        )
        for (_, name), own in members.items()
    ]
    found = []
    for position, device in enumerate(devices):
        own = [pool for pool in pools if position in pool.members]
        least = min((pool.size for pool in own), default=device.memory)
        found.append(replace(device, memory=least, pools=tuple(p for p in own if p.members[1:])))
    return found


def _memory(station: Station, hosts: list[str]) -> tuple[dict[str, int], int]:
    """Other groups on the machine will want as much for each of their processes."""
    device, limits = station.device, free_memory(station.device)
    ours = hosts.count(hosts[station.mail.position])
    workers = int(os.environ.get(LOCAL_WORKERS) or os.environ.get("LOCAL_WORLD_SIZE") or ours)
    share = min(1, ours / max(1, workers)) if device.type == "cpu" else 1
    held = [p for p in station.model.parameters() if not is_absent(p)]
    return (
        {name: free if name == OWN else int(free * share) for name, free in limits.items()},
        sum(p.nbytes for p in held if p.device.type == device.type),
    )


def _with_links(devices: list[Device], mail: Mail, speakers: list[int]) -> list[Device]:
    """`speakers` has, for each process, the first on its machine. Only those are timed.

    The latency is timed between each two, since the head may relay for some. Bandwidth is timed
    for one at a time, from it to the lead, or from the lead to its nearest.
    """
    me, everyone = mail.position, sorted(set(speakers))
    trips = [math.inf] * mail.size
    for peer in everyone if me in everyone else ():  # in one order, so that no circle can wait
        if peer < me:
            _echo(mail, peer)
        elif peer > me:
            trips[peer] = _probing(mail, peer, lambda trip: min(map(trip, [0] * _PINGS)))
    # Times that differ only by noise become equal, so that they do not move the stages.
    settled = pooled([trip for row in mail.all_gather(trips) for trip in row], _ALIKE)
    table = [settled[start : start + mail.size] for start in range(0, len(settled), mail.size)]

    def round_trip(a: int, b: int) -> float:
        return table[min(a, b)][max(a, b)]

    rates = {}
    for sender in everyone:
        receiver = LEAD if sender != LEAD else table[LEAD].index(min(table[LEAD]))
        rate = 0.0
        if me == sender:
            empty = round_trip(sender, receiver)
            rate = _probing(mail, receiver, lambda trip, empty=empty: _bandwidth(trip, empty))  # type: ignore[misc]
        elif me == receiver:
            _echo(mail, sender)
        rates[sender] = mail.all_gather(rate)[sender]
    found = []
    for device, own in zip(devices, speakers, strict=True):
        ways = [None if each == own else round(round_trip(own, each) / 2, 3) for each in speakers]
        usual = statistics.median(way for way in ways if way is not None)
        link = NetworkLink(2.0 ** (round(2 * math.log2(rates[own])) / 2), usual / 2)
        found.append(replace(device, link=link, latencies=tuple(ways)))
    return found


def _bandwidth(trip: Callable[[int], float], empty: float) -> float:
    """`empty` is the round trip without any bytes."""
    rates = []
    for size in _PROBES:
        full = trip(size)
        rates.append(size / max(full - empty, full / 4))
        if full - empty > max(_LONG_ENOUGH, 2 * empty):
            break
    return max(rates[-2:])


def _probing(mail: Mail, peer: int, job: Callable[[Callable[[int], float]], float]) -> float:
    """The job is given a function that times so many bytes and their answer. The peer echoes."""

    def trip(size: int) -> float:
        probe, start = torch.zeros(size, dtype=torch.uint8, device="cpu"), time.perf_counter()
        mail.post(peer, "probe", probe)
        mail.take(peer, "echo")
        return time.perf_counter() - start

    result = job(trip)
    mail.post(peer, "probe", None)
    return result


def _echo(mail: Mail, peer: int) -> None:
    while mail.take(peer, "probe") is not None:
        mail.post(peer, "echo", None)
