"""The allreduce by itself: shared memory against gloo, and the algorithms between hosts."""

import json
import os
import secrets
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from benchmarks import common, network
from benchmarks.ddp.contestants import contest

SIZES = (25_000, 1_000_000, 11_700_000)


def _milliseconds(repeats: int, action: Callable[[], object]) -> float:
    stamps = []
    for _ in range(repeats + 3):
        action()
        stamps.append(time.perf_counter())
    return 1000 * statistics.median(map(float.__sub__, stamps[3:], stamps[2:]))


def _gloo(order: dict[str, Any]) -> tuple[Any, Any]:
    import torch.distributed as dist

    store = dist.FileStore(order["store"], order["workers"])
    return store, dist.ProcessGroupGloo(
        store, order["rank"], order["workers"], timedelta(minutes=2)
    )


def in_one_host(order: dict[str, Any]) -> None:
    """Both start with each worker's vector in its buffer, and end with a sum that each can read."""
    import itertools

    import msgspec
    import torch

    from paceline.comm.allreduce.host import Flag, Host, Number, mark
    from paceline.comm.allreduce.reducer import Reducer, make_buckets
    from paceline.comm.communicator import Communicator
    from paceline.coordinator.rounds import Handle, Reduce
    from paceline.state.layout import Layout

    rank, ranks, size = order["rank"], list(range(order["workers"])), order["size"]
    store, gloo = _gloo(order)
    vector = torch.zeros(size)
    layout = Layout([("vector", vector, 0)])
    host = Host(rank, ranks, layout, None)
    store.set(f"handle {rank}", msgspec.msgpack.encode(host.handle))
    handles = {r: msgspec.msgpack.decode(store.get(f"handle {r}"), type=Handle) for r in ranks}
    host.meet(handles, flat=False)
    host.reserve_gradients(with_total=True)
    host.mine.gradients.tensors[0].fill_(rank + 1)
    host.mine.numbers[Number.UNIT] = 1.0
    gloo.barrier().wait()
    reducer, buckets = Reducer(host, Communicator(None, [None], 0), None), make_buckets(layout, [0])
    serials = itertools.count(1)

    def ours() -> None:
        serial = next(serials)
        host.post(Flag.READY, mark(serial))
        reducer.reduce(Reduce(serial, ranks, [0], 1.0, False), buckets, serial)
        host.wait(Flag.SUMMED, mark(serial, len(buckets)), ranks, tuple)

    repeats = max(30, min(2000, 200_000_000 // size))
    times = [_milliseconds(repeats, f) for f in (ours, lambda: gloo.allreduce([vector]).wait())]
    assert (host.leader.total.tensors[0] == sum(ranks) + len(ranks)).all()
    if rank == 0:
        common.report(times)


def inside(rounds: int) -> None:
    rows = []
    for size in SIZES:
        trials = [contest(in_one_host, by="ranks", workers=2, size=size) for _ in range(rounds)]
        ours, gloo = zip(*trials, strict=True)
        rows.append(
            [f"{size:,}", common.median(ours), common.median(gloo), common.ratios(gloo, ours)]
        )
    header = ["floats", "shared memory", "gloo", "gloo / ours"]
    common.table("Allreduce inside a host, 2 processes. Live, ms.", header, rows)


def by_algorithm(order: dict[str, Any]) -> None:
    import torch

    from paceline.comm.communicator import Communicator
    from paceline.comm.schedules import SCHEDULES
    from paceline.net.addresses import own_host
    from paceline.net.mesh import Mesh
    from paceline.net.secret import Secret

    (store, gloo), rank = _gloo(order), order["rank"]
    os.environ["PACELINE_INTERFACE"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    mesh = Mesh(own_host("127.0.0.1"), Secret(order["secret"].encode()), 60)
    store.set(f"endpoint {rank}", json.dumps(mesh.endpoint))
    others = [other for other in range(order["workers"]) if other != rank]
    peers = mesh.connect(1, [tuple(json.loads(store.get(f"endpoint {r}"))) for r in others], False)
    ours = Communicator(mesh, [*peers[:rank], None, *peers[rank:]], 1)
    sums = {
        name or "default": lambda vector, name=name: ours.all_reduce(vector, name).result()
        for name in (None, *SCHEDULES)
    }
    sums["gloo"] = lambda vector: gloo.allreduce([vector]).wait()
    times = {}
    for size in order["sizes"]:
        vector, repeats = torch.zeros(size), max(3, min(60, 4_000_000 // size))
        trials = {
            name: partial(_milliseconds, repeats, partial(add, vector))
            for name, add in sums.items()
        }
        results = common.in_turn(trials, order["rounds"])
        times[f"{size:,}"] = {name: common.median(values) for name, values in results.items()}
    gloo.barrier().wait()
    mesh.close()
    if rank == 0:
        common.report(times)


def algorithms(rounds: int) -> None:
    sizes = [1_000, 30_000, 250_000, 4_000_000]
    measure = partial(
        contest, by_algorithm, by="ranks", sizes=sizes, rounds=rounds, secret=secrets.token_hex()
    )
    with network.two_hosts("1gbit") as namespaces:
        settings = {"2 at 1 Gbit/s": measure(workers=2, namespaces=namespaces)}
    settings |= {f"{workers} on loopback": measure(workers=workers) for workers in (4, 7)}
    rows = [
        [setting, size, *times.values()]
        for setting, by_size in settings.items()
        for size, times in by_size.items()
    ]
    names = list(settings["4 on loopback"]["1,000"])
    common.table("Allreduce between hosts. Live, ms.", ["processes", "floats", *names], rows)
