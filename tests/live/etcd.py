"""A real etcd of three members on loopback."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import requests

from paceline.recovery.journal.etcd import Etcd


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [sock.getsockname()[1] for sock in sockets]


def fetch(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, timeout=10).text


def requests_to(endpoints):
    """By method, as the members themselves have counted them."""
    counts = {}
    pattern = r'^grpc_server_started_total\{grpc_method="(\w+)".*\} (\d+)$'
    for endpoint in endpoints:
        for method, count in re.findall(pattern, fetch(f"{endpoint}/metrics"), re.MULTILINE):
            counts[method] = counts.get(method, 0) + int(count)
    return counts


def raft_leader(endpoints):
    leads = ["\netcd_server_is_leader 1" in fetch(f"{url}/metrics") for url in endpoints]
    return leads.index(True)


@contextmanager
def cluster(folder):
    """Yields the members' endpoints and their processes."""
    program = shutil.which("etcd") or shutil.which("etcd", path=Path(sys.executable).parent)
    if not program:
        pytest.skip("needs etcd: run make etcd")
    urls = [f"http://127.0.0.1:{port}" for port in free_ports(6)]
    endpoints, peers = urls[:3], urls[3:]
    members = []
    try:
        for number, (endpoint, peer) in enumerate(zip(endpoints, peers, strict=True)):
            flags = {
                "name": number,
                "data-dir": folder / f"etcd-{number}",
                "listen-client-urls": endpoint,
                "advertise-client-urls": endpoint,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": ",".join(f"{n}={url}" for n, url in enumerate(peers)),
                "unsafe-no-fsync": "true",
            }
            command = [program, *(f"--{key}={value}" for key, value in flags.items())]
            with (folder / f"etcd-{number}.log").open("w") as log:
                members.append(psutil.Popen(command, env={}, stdout=log, stderr=subprocess.STDOUT))
        deadline = time.monotonic() + 60
        for endpoint in endpoints:
            while not _answers(endpoint):
                assert time.monotonic() < deadline, (folder / "etcd-0.log").read_text()
                time.sleep(0.05)
        yield endpoints, members
    finally:
        for member in members:
            if member.poll() is None:
                member.kill()
            member.wait()


def _answers(endpoint):
    try:
        Etcd([endpoint], "ready").holder()
    except ConnectionError:
        return False
    return True
