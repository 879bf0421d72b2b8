"""Network namespaces that are far apart, on a kernel without netem.

A relay process carries each packet from one TUN device to another, and holds it for as long as the
link would. The relay also owns the namespaces, so they go even if its parent is killed outright.
"""

import fcntl
import os
import select
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from benchmarks import common, network

T = TypeVar("T")
_TUNSETIFF, _BARE_IP_PACKETS = 0x400454CA, 0x1001
_LARGEST_PACKET = 65000


def _address(number: int) -> str:
    return f"10.77.0.{number + 1}"


@contextmanager
def far_hosts(
    count: int, round_trip_ms: float, mbit: float, stock_buffers: bool = False, cubic: bool = False
) -> Iterator[dict[str, str]]:
    """Give each host's address, by the name of its namespace.

    Any two hosts are `round_trip_ms` apart. Each sends `mbit` Mbit/s in all, and receives at any
    rate. Traffic within a host is not slowed. TCP's buffers are as large as the link needs, as on a
    machine that root has tuned, unless `stock_buffers` is set. With `cubic`, TCP uses that,
    which is Linux's default, whatever this machine uses.
    """
    network.require_root()
    command = [sys.executable, "-m", __name__, str(count), str(round_trip_ms), str(mbit)]
    command.append(str(4 << 20 if stock_buffers else 1 << 27))
    # Leaving this block closes the relay's input and waits for it. It has a session of its own so
    # that a signal to the whole process group cannot interrupt its cleaning up.
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as relay:
        names = relay.stdout.readline().split()
        if not names:
            raise SystemExit("the relay did not start")
        try:
            for name in names if cubic else ():
                route = f"route replace {_address(-1)}/24 dev {network.INTERFACE} congctl cubic"
                subprocess.run(["ip", "-netns", name, *route.split()], check=True)
            yield {name: _address(number) for number, name in enumerate(names)}
        finally:
            relay.communicate()
            for name in names:  # These are left only if the relay itself was killed.
                if Path("/run/netns", name).exists():
                    subprocess.run(["ip", "netns", "delete", name], check=True)


def measure(hosts: dict[str, str]) -> tuple[float, float]:
    """Give the round trip in ms, and the Mbit/s of one TCP stream, between the first two hosts."""
    first, second, *_ = hosts
    with (
        _inside(first, lambda: socket.create_server((hosts[first], 0))) as listener,
        _inside(second, lambda: socket.create_connection(listener.getsockname(), 30)) as sender,
        listener.accept()[0] as receiver,
    ):
        receiver.settimeout(30)
        round_trip = statistics.median(_echo(sender, receiver) for _ in range(5))
        _stream(sender, receiver, 0.3 + 12 * round_trip)  # TCP needs this long to reach the rate.
        rate = statistics.median(_stream(sender, receiver, 0.3) for _ in range(3))
        return 1000 * round_trip, rate * 8 / 1e6


def _echo(sender: socket.socket, receiver: socket.socket) -> float:
    start = time.monotonic()
    sender.send(b"?")
    receiver.send(receiver.recv(1))
    sender.recv(1)
    return time.monotonic() - start


def _stream(sender: socket.socket, receiver: socket.socket, seconds: float) -> float:
    """Keep the link full, and give the bytes that arrived in a second."""
    block, received, start = bytearray(1 << 20), 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        readable, writable, _ = select.select([receiver], [sender], [], 0.01)
        if writable:
            sender.send(block)
        if readable:
            received += receiver.recv_into(block)
    return received / elapsed


def _inside(name: str, function: Callable[[], T]) -> T:
    """Call a function in a namespace. The sockets and devices that it opens stay there."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(network.enter, name).result()
        return thread.submit(function).result()


def _plug_in(name: str, address: str, mtu: int, buffers: int) -> int:
    """Give a namespace its interface, which lasts as long as the descriptor that is returned."""

    def make() -> int:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        request = struct.pack("16sH22x", network.INTERFACE.encode(), _BARE_IP_PACKETS)
        fcntl.ioctl(device, _TUNSETIFF, request)
        for command in (
            f"ip address add {address}/24 dev {network.INTERFACE}",
            f"ip link set {network.INTERFACE} up mtu {mtu} txqueuelen 10000",
        ):
            subprocess.run(command.split(), check=True)
        # These two settings belong to the namespace. The usual limit of 4 MB would hold a stream to
        # 160 Mbit/s at 200 ms, and the first window must hold its usual 87 packets, or TCP stalls.
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text(f"4096 16384 {buffers}")
        Path("/proc/sys/net/ipv4/tcp_rmem").write_text(f"4096 {87 * mtu} {buffers * 3 // 2}")
        return device

    return _inside(name, make)


def _carry(devices: dict[bytes, int], round_trip: float, rate: float) -> None:
    """Move packets until the standard input closes. Units are seconds and bytes."""
    on_the_way: dict[int, deque[tuple[float, int, bytes]]] = {d: deque() for d in devices.values()}
    busy_until = dict.fromkeys(on_the_way, 0.0)
    longest_wait = max(2 * round_trip, 0.1)  # An uplink drops what would queue for longer.
    while True:
        due = [packets[0][0] for packets in on_the_way.values() if packets]
        timeout = max(0.0, min(due) - time.monotonic()) if due else None
        for source in select.select([sys.stdin, *on_the_way], [], [], timeout)[0]:
            if source is sys.stdin:
                return
            packet, now = os.read(source, _LARGEST_PACKET), time.monotonic()
            target = devices.get(packet[16:20]) if packet[0] >> 4 == 4 else None
            if target is not None and busy_until[source] < now + longest_wait:
                busy_until[source] = max(now, busy_until[source]) + len(packet) / rate
                on_the_way[source].append((busy_until[source] + round_trip / 2, target, packet))
        now = time.monotonic()
        for packets in on_the_way.values():
            while packets and packets[0][0] <= now:
                os.write(*packets.popleft()[1:])


def _relay(count: int, round_trip_ms: float, mbit: float, buffers: int) -> None:
    common.unwind_on_signals()
    with suppress(PermissionError):
        os.nice(-10)  # A relay that waited for a core would add to the delay.
    rate = mbit * 1e6 / 8
    # A packet lasts about half a millisecond, so that a fast link costs the relay no more packets.
    mtu = min(max(1500, int(rate / 2000)), _LARGEST_PACKET)
    with network.namespaces(count) as names:
        devices = {
            socket.inet_aton(_address(number)): _plug_in(name, _address(number), mtu, buffers)
            for number, name in enumerate(names)
        }
        print(*names, flush=True)
        _carry(devices, round_trip_ms / 1000, rate)


if __name__ == "__main__":
    _relay(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
