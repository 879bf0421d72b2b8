"""A Ray cluster of several nodes on this machine, which can reach nothing outside itself.

Left alone, Ray asks cloud metadata addresses where it is, and finds its own address by way of a
public one. Here both are switched off, and its network has only loopback. It also has its own
process ids, so that all of it ends with the process that keeps it: this file, as a program.
"""

import functools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import psutil

_APART = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_PRECAUTIONS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_HASTE = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


@functools.cache
def possible() -> bool:
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        return False
    trial = [*_APART, "ip", "link", "set", "lo", "up"]
    return subprocess.run(trial, capture_output=True).returncode == 0


class Cluster:
    def __init__(
        self, keeper: subprocess.Popen[str], environment: dict[str, str], cpus: int
    ) -> None:
        self._keeper = keeper
        self.environment = environment
        self.nodes: set[str] = set()  # but for the head
        self.address = self._ask(None, {"num_cpus": cpus, "include_dashboard": False})

    def add(self, name: str, cpus: int, gpus: int = 0) -> None:
        """It passes for a machine of its own. Ray counts GPUs that are not there, if told to."""
        self.nodes.add(name)
        node = {"num_cpus": cpus, "num_gpus": gpus, "env_vars": {"PACELINE_HOST": name}}
        # Or it would replace the shipped folder in which another node's processes run.
        self._ask(name, node | {"runtime_env_dir_name": f"shipped-{name}"})

    def remove(self, name: str) -> None:
        """Without warning."""
        self.nodes.remove(name)
        self._ask(name, None)

    def on_the_head(self, command: Sequence[object], folder: Path) -> list[str]:
        """A command that runs that one as its child. Give it `environment`."""
        (inside,) = psutil.Process(self._keeper.pid).children()
        enter = ["nsenter", f"--target={inside.pid}", "--net", "--pid", "--mount"]
        return [*enter, "env", f"--chdir={folder}", *map(str, command)]

    def _ask(self, name: str | None, node: dict[str, object] | None) -> str:
        print(json.dumps([name, node]), file=self._keeper.stdin, flush=True)
        if not (address := self._keeper.stdout.readline().strip()):
            raise RuntimeError("the Ray cluster has failed, and has said why on standard error")
        return address


@contextmanager
def cluster(cpus: int) -> Iterator[Cluster]:
    """Of a head alone at first, with that many CPUs."""
    # Not under TMPDIR, which may be too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # then it asks no cloud
        ours = ("RAY_", "PACELINE_", "CUDA_VISIBLE_DEVICES")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        environment |= _PRECAUTIONS | _HASTE | {"HOME": home, "RAY_TMPDIR": home}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        shell = 'ip link set lo up && "$0" -P "$1"; exit'  # it stays, to reap orphans
        with subprocess.Popen(
            [*_APART, "sh", "-c", shell, sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=environment,
        ) as keeper:
            try:
                yield Cluster(keeper, environment, cpus)
            finally:  # a fork of this process may hold the pipe open, so an empty line ends it
                with suppress(BrokenPipeError):
                    print(file=keeper.stdin, flush=True)


def _keep() -> None:
    sealed = all(name == "lo" or not _is_up(name) for _, name in socket.if_nameindex())
    if not (sealed and _PRECAUTIONS.items() <= os.environ.items()):
        raise SystemExit("Ray is started only through `cluster`")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    made, nodes = Cluster(shutdown_at_exit=False), {}
    for name, node in map(json.loads, takewhile(str.strip, sys.stdin)):
        if node:
            nodes[name] = made.add_node(**node, no_monitor=True, include_log_monitor=False)
        else:
            made.remove_node(nodes.pop(name), allow_graceful=False)
        print(made.address, file=answers, flush=True)
    os._exit(0)


def _is_up(interface: str) -> bool:
    return psutil.net_if_stats()[interface].isup


if __name__ == "__main__":
    _keep()
