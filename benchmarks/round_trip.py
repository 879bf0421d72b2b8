"""Push a gradient to a server, apply it, and pull the weights: paceline, Ray and a bare socket.

Every contestant has two processes with one thread each, one float32 tensor, and plain SGD.
Paceline is timed through its public loop, checks and all. Ray runs in two ways. With "tensors" it
passes torch tensors and copies the reply into a model, as a PyTorch script would. With "arrays" it
is at its best: NumPy arrays, and a reply that stays a read-only view of its object store.
"""

import argparse
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

from benchmarks import common, network

SIZES = (25_000, 1_000_000, 11_700_000)
RATE = 0.01


def timed(size: int, loop: Callable[[range], Iterable[object]], trip: Callable[[], object]) -> None:
    """Report the median milliseconds of a trip, after a warm-up."""
    stamps = []
    for _ in loop(range(max(40, min(2000, 400_000_000 // size)))):
        trip()
        stamps.append(time.perf_counter())
    stamps = stamps[len(stamps) // 4 :]
    common.report(1000 * statistics.median(map(float.__sub__, stamps[1:], stamps)))


def with_paceline(size: int, tcp: bool = False) -> None:
    import torch

    import paceline

    if tcp:
        os.environ["PACELINE_HOST"] = paceline.role()
    model = torch.nn.Linear(size, 1, bias=False)
    gradient = torch.randn_like(model.weight)
    with paceline.join(model, torch.optim.SGD(model.parameters(), RATE), strategy="async") as run:

        def trip() -> None:
            model.weight.grad = gradient
            run.step(0.0)

        timed(size, partial(run.batches, local=True), trip)


def with_ray(size: int, arrays: bool = False) -> None:
    import ray
    import torch

    from paceline.state.layout import keep_freed_memory

    @ray.remote
    class Server:
        def __init__(self) -> None:
            keep_freed_memory()  # as join does, so that Ray is at its best too
            self.weights = torch.zeros(size)

        def push(self, gradient: object) -> object:
            self.weights.add_(torch.as_tensor(gradient), alpha=-RATE)
            return self.weights.numpy() if arrays else self.weights

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    keep_freed_memory()
    server, gradient, model = Server.remote(), torch.randn(size), torch.zeros(size)
    if arrays:
        timed(size, iter, lambda: ray.get(server.push.remote(gradient.numpy())))
    else:
        timed(size, iter, lambda: model.copy_(ray.get(server.push.remote(gradient))))
    ray.shutdown()


def with_a_socket(size: int) -> None:
    import torch

    weights, gradient = torch.zeros(size), torch.randn(size)
    weight_bytes, gradient_bytes = (t.numpy().data.cast("B") for t in (weights, gradient))
    listener = socket.create_server(("127.0.0.1", 0))
    if (server := os.fork()) == 0:
        link, _ = listener.accept()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while link.recv_into(gradient_bytes, 0, socket.MSG_WAITALL):
            weights.add_(gradient, alpha=-RATE)
            link.sendall(weight_bytes)
        os._exit(0)
    with socket.create_connection(listener.getsockname()) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def trip() -> None:
            link.sendall(gradient_bytes)
            link.recv_into(weight_bytes, 0, socket.MSG_WAITALL)

        timed(size, iter, trip)
    os.waitpid(server, 0)


ROLES = {
    "shared": with_paceline,
    "tcp": partial(with_paceline, tcp=True),
    "tensors": with_ray,
    "arrays": partial(with_ray, arrays=True),
    "socket": with_a_socket,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    common.describe_machine()
    inside, across = [], []
    with network.only_loopback() as quiet:

        def contest(role: str, size: int) -> float:
            arguments = [__spec__.name, "--as", role, size]
            if role in ("shared", "tcp"):
                return common.result_of(common.launch([], *arguments))
            return common.result_of(common.start(["-m", *arguments], quiet))

        for size in SIZES:
            ms = common.in_turn({role: partial(contest, role, size) for role in ROLES}, rounds)
            medians = {role: common.median(values) for role, values in ms.items()}
            peers = ("tensors", "arrays")
            against = [f"{medians[p]}: {common.ratios(ms[p], ms['shared'])}" for p in peers]
            inside.append([f"{size:,}", medians["shared"], *against])
            ratio = common.ratios(ms["tcp"], ms["socket"])
            across.append([f"{size:,}", medians["tcp"], medians["socket"], ratio])
    header = ["floats", "paceline", "Ray, tensors: Ray / ours", "Ray, arrays: Ray / ours"]
    common.table("Inside a host. Live, ms a round trip.", header, inside)
    header = ["floats", "paceline", "bare socket", "ours / socket"]
    common.table("Over TCP on loopback. Live, ms a round trip.", header, across)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as"]:
        ROLES[sys.argv[2]](int(sys.argv[3]))
    else:
        main()
