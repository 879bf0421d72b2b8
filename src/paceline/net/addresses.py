"""Where to listen, and what to tell others of it."""

import errno
import ipaddress
import os
import socket

from paceline.errors import UsageError
from paceline.linux import network_table

Endpoint = tuple[str, int]
"""A host and a port. In a run with a head, a peer's host is `ADDRESS/MACHINE/NAME`."""

_UNUSABLE = 0x48  # an IPv6 address that is tentative, or a duplicate


def parse_endpoint(text: str, default_host: str = "") -> Endpoint:
    """`HOST:PORT`, with an IPv6 address in brackets. With a default it may be `:PORT`."""
    host, colon, port = text.rpartition(":")
    host = host or (default_host if colon else "")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    address = _address(host)
    ipv6 = isinstance(address, ipaddress.IPv6Address)
    named = host and all(letter.isalnum() or letter in "-._" for letter in host)
    numbered = port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16
    if not (numbered and (ipv6 if bracketed else named)):
        raise UsageError(
            f"{text!r} is not HOST:PORT, as are node1:7000, 10.0.0.1:7000 and [fd00::1]:7000"
        )
    if ipv6 and address and address.is_link_local:
        raise UsageError(f"{host} is link-local, and so differs by machine. Use another address.")
    return host, int(port)


def format_endpoint(endpoint: Endpoint) -> str:
    host, port = endpoint[0].partition("/")[0], endpoint[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Of names, only `localhost` counts: what another stands for may differ by machine."""
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def listen(host: str = "127.0.0.1", port: int = 0) -> socket.socket:
    """A listener, by default on a free port."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"cannot listen on {host}: no address is known for that name") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        reason = {
            errno.EADDRINUSE: "the port is in use. Choose another, or 0 for any.",
            errno.EADDRNOTAVAIL: "it is not an address of this machine. Use one, or 0.0.0.0.",
            errno.EACCES: "the port is privileged. Choose one above 1023.",
        }.get(error.errno or 0, os.strerror(error.errno or 0))
        raise UsageError(f"cannot listen on {format_endpoint((host, port))}: {reason}") from None


def endpoint_of(listener: socket.socket) -> Endpoint:
    """Where others find it. A wildcard gives way to one of this machine's addresses."""
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_unspecified:
        return host, port
    ipv6 = ":" in host
    chosen = own_host(_outward(ipv6))
    if (":" in chosen) != ipv6:
        raise UsageError(
            f"PACELINE_INTERFACE gives {chosen}, which a listener on {host} does not serve. "
            f"Listen on {'0.0.0.0' if ipv6 else '[::]'}."
        )
    return chosen, port


def own_host(routed: str) -> str:
    """The address for this process's listeners: `routed`, unless `PACELINE_INTERFACE` is set."""
    if not (wanted := os.environ.get("PACELINE_INTERFACE")):
        return routed
    if (address := _address(wanted.strip("[]"))) and not address.is_unspecified:
        try:
            listen(str(address)).close()
            return str(address)
        except UsageError:
            pass
    elif host := _host_on(wanted, ":" in routed) or _host_on(wanted, ":" not in routed):
        return host
    known = [
        f"{name} ({', '.join(hosts)})"
        for _, name in socket.if_nameindex()
        if (hosts := [host for ipv6 in (False, True) if (host := _host_on(name, ipv6))])
    ]
    raise UsageError(
        f"PACELINE_INTERFACE={wanted} is neither a working interface nor an address of this "
        f"machine, which has {', '.join(known)}"
    )


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _outward(ipv6: bool) -> str:
    """On the interface of the default route, or else on the first that leads anywhere."""
    if ipv6:
        routes = [
            (int(row[5], 16), row[9]) for row in network_table("ipv6_route") if row[1] == "00"
        ]
    else:
        routes = [(int(row[6]), row[0]) for row in network_table("route") if row[7] == "00000000"]
    for _, name in sorted(routes) + socket.if_nameindex():
        if (host := _host_on(name, ipv6)) and not is_loopback(host):
            return host
    return "::1" if ipv6 else "127.0.0.1"


def _host_on(interface: str, ipv6: bool) -> str | None:
    import psutil  # here, so that the command starts sooner

    state = psutil.net_if_stats().get(interface)
    if not (state and state.isup):
        return None
    if not ipv6:
        addresses = psutil.net_if_addrs().get(interface, ())
        return next((each.address for each in addresses if each.family == socket.AF_INET), None)
    # Only this table says whether an address can be used yet.
    for digits, _, _, _, flags, name in network_table("if_inet6"):
        address = ipaddress.IPv6Address(int(digits, 16))
        if name == interface and not address.is_link_local and not int(flags, 16) & _UNUSABLE:
            return str(address)
    return None
