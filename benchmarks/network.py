"""Network namespaces that a benchmark makes for itself. These need root and iproute2."""

import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "wire"
_numbers = itertools.count()


def require_root() -> None:
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise SystemExit("this benchmark makes network namespaces: run it as root, with iproute2")


def possible() -> bool:
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare"))):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


@contextmanager
def only_loopback() -> Iterator[dict[str, str]]:
    """Cut this process off from every network, and give the variables that keep Ray quiet.

    Unless its home has a bootstrap file, Ray asks cloud metadata addresses where it is.
    """
    require_root()
    _call("unshare", _CLONE_NEWNET)
    _run("ip link set lo up")
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        yield {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }


@contextmanager
def two_hosts(rate: str) -> Iterator[list[str]]:
    """Two namespaces joined by one link, shaped to `rate` in each direction. Gives their names."""
    with namespaces(2) as names:
        _run(
            f"ip link add {INTERFACE} netns {names[0]} type veth "
            f"peer name {INTERFACE} netns {names[1]}"
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            shape(name, rate)
        yield names


def shape(name: str, rate: str) -> None:
    """Limit what a namespace sends."""
    _run(f"tc -n {name} qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms")


@contextmanager
def namespaces(count: int) -> Iterator[list[str]]:
    """Each has only loopback. Gives their names."""
    require_root()
    names = [f"paceline-{os.getpid()}-{next(_numbers)}" for _ in range(count)]
    with ExitStack() as stack:
        for name in names:
            stack.callback(_delete, name)  # first, as a signal may come at any point
            _run(f"ip netns add {name}")
            _run(f"ip -n {name} link set lo up")
        yield names


def _delete(name: str) -> None:
    if Path("/run/netns", name).exists():
        _run(f"ip netns delete {name}")


def _wire(centre: str, port: str, name: str, address: str) -> None:
    _run(f"ip -n {centre} link add {port} up type veth peer name {INTERFACE} netns {name}")
    _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
    _run(f"ip -n {name} link set {INTERFACE} up")


@contextmanager
def switched(count: int) -> Iterator[dict[str, str]]:
    """Namespaces on one bridge. Gives each one's address, by name."""
    with namespaces(count + 1) as (switch, *names):
        hosts = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        _run(f"ip -n {switch} link add hub up type bridge")
        for number, (name, address) in enumerate(hosts.items()):
            _wire(switch, f"to{number}", name, address)
            _run(f"ip -n {switch} link set to{number} master hub")
        yield hosts


@contextmanager
def spokes(count: int) -> Iterator[tuple[str, dict[str, str]]]:
    """A centre, and namespaces that reach only it. Gives its name, and its address from each."""
    with namespaces(count + 1) as (centre, *names):
        for number, name in enumerate(names):
            _wire(centre, f"to{number}", name, f"10.77.{number}.2")
            _run(f"ip -n {centre} address add 10.77.{number}.1/24 dev to{number}")
        yield centre, {name: f"10.77.{number}.1" for number, name in enumerate(names)}


def enter(name: str) -> None:
    """Move this thread, and those that it starts, into a namespace."""
    with open(f"/run/netns/{name}") as namespace:
        _call("setns", namespace.fileno(), _CLONE_NEWNET)
