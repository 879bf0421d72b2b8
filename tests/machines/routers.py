"""Network namespaces: a head with one open port, and homes whose routers let nothing in."""

import subprocess
from contextlib import contextmanager

from live.test_partitions import ip, nft

from benchmarks import network

HEAD, PORT = "10.77.0.1", 7000
INCOMING = "tcp flags & (syn | ack) == syn"


def drop(namespace, table, match):
    rule = f"type filter hook input priority 0; {match} drop"
    nft(namespace, f"table inet {table} {{ chain in {{ {rule}; }}; }}")


@contextmanager
def cut(*namespaces, match=f"iifname {network.INTERFACE}"):
    """Those namespaces drop what arrives, in silence."""
    for name in namespaces:
        drop(name, "cut", match)
    yield
    for name in namespaces:
        nft(name, "delete table inet cut")


@contextmanager
def homes(*sizes):
    """Gives the head's namespace, and those of each home's machines.

    In every home the machines have the addresses 192.168.1.2 and up, and can reach each other.
    """
    with network.switched(1 + len(sizes)) as hosts, network.namespaces(sum(sizes)) as names:
        (head, *routers), spare = hosts, iter(names)
        drop(head, "firewall", f"iifname {network.INTERFACE} tcp dport != {PORT} {INCOMING}")
        yield (
            head,
            [
                _home(r, [next(spare) for _ in range(n)])
                for r, n in zip(routers, sizes, strict=True)
            ],
        )


def _home(router, machines):
    ip(f"-n {router} link add lan up type bridge")
    ip(f"-n {router} address add 192.168.1.1/24 dev lan")
    forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"
    subprocess.run(["ip", "netns", "exec", router, "sh", "-c", forward], check=True)
    rule = f"type nat hook postrouting priority 100; oifname {network.INTERFACE} masquerade"
    nft(router, f"table ip nat {{ chain out {{ {rule}; }}; }}")
    for number, name in enumerate(machines, 2):
        network._wire(router, f"to{number}", name, f"192.168.1.{number}")
        ip(f"-n {router} link set to{number} master lan")
        ip(f"-n {name} route add default via 192.168.1.1")
    return machines
