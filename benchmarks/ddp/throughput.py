"""Samples a second: on one host, across a link, and with a slow worker."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from benchmarks import common, network
from benchmarks.ddp.contestants import contest, train

STEPS = {"wide_mlp": 100, "small_cnn": 60, "small_transformer": 50}


def samples_a_second(order: dict[str, Any]) -> None:
    from benchmarks import workloads

    workload, warm_up = workloads.build(order["workload"]), order.get("warm_up", 10)
    stamps: list[tuple[int, float]] = []

    def watch(steps: int) -> None:
        stamps.append((steps, time.perf_counter()))

    train(order, workload, warm_up + order["steps"] + 1, watch)
    if order["rank"] == 0:
        (first, start), *_, (last, end), _ = [stamp for stamp in stamps if stamp[0] >= warm_up]
        common.report((last - first) * workload.batch / (end - start))


def tuned_ddp(**order: Any) -> dict[str, Any]:
    """The order for DDP with whichever bucket size is fastest in a trial."""
    trial = partial(contest, samples_a_second, by="ddp", **order | {"steps": order["steps"] // 3})
    return order | {"bucket": max((1, 8, 25), key=lambda size: trial(bucket=size))}


def on_one_host(name: str) -> dict[str, Callable[[], float]]:
    """The contestants for one workload. DDP is tuned here."""
    order = {"workload": name, "steps": STEPS[name], "workers": 2}
    measure = partial(contest, samples_a_second)
    return {
        "paceline": partial(measure, by="paceline", own_loop=True, **order),
        "run.step": partial(measure, by="paceline", **order),
        "ddp": partial(measure, by="ddp", **tuned_ddp(**order)),
        "alone": partial(measure, by="alone", **order | {"workers": 1}),
    }


def same_host(rounds: int) -> None:
    rows = []
    for name in STEPS:
        rates = common.in_turn(on_one_host(name), rounds)
        ours = rates["paceline"]
        medians = [common.median(values, ",.0f") for values in rates.values()]
        ratios = [common.ratios(ours, rates[peer]) for peer in ("run.step", "ddp", "alone")]
        rows.append([name, *medians, *ratios, common.ratios(rates["run.step"], rates["ddp"])])
    header = ["model", "paceline", "run.step", "DDP", "one process", "ours / run.step"]
    header += ["ours / DDP", "ours / one process", "run.step / DDP"]
    common.table("Same host, 2 workers. Live, samples/s.", header, rows)


def gigabit(rounds: int) -> None:
    rows = []
    with network.two_hosts("1gbit") as namespaces:
        for name in STEPS:
            order = {"workload": name, "steps": 21, "warm_up": 3, "workers": 2}
            order["namespaces"] = namespaces
            measure = partial(contest, samples_a_second)
            rates = common.in_turn(
                {
                    "paceline": partial(measure, by="paceline", **order),
                    "encrypted": partial(measure, by="paceline", encrypted=True, **order),
                    "ddp": partial(measure, by="ddp", **tuned_ddp(**order)),
                },
                rounds,
            )
            medians = [common.median(values, ",.0f") for values in rates.values()]
            ratios = [
                common.ratios(rates[ours], rates["ddp"]) for ours in ("paceline", "encrypted")
            ]
            rows.append([name, *medians, *ratios])
    header = ["model", "plain", "encrypted", "DDP", "plain / DDP", "encrypted / DDP"]
    common.table("1 Gbit/s between two namespaces, 2 workers. Live, samples/s.", header, rows)


def halves(rounds: int, workers: Sequence[int] = (2, 4, 8)) -> None:
    """`fp16` in a script's own loop, against DDP's hook with the faster of two bucket sizes."""
    rows = []
    for count, name in product(workers, ("wide_mlp", "small_transformer")):
        with network.switched(count) as hosts:
            for host in hosts:
                network.shape(host, "1gbit")
            order = {"workload": name, "steps": 16, "warm_up": 5, "workers": count}
            measure = partial(
                contest, samples_a_second, namespaces=list(hosts), compress="fp16", **order
            )
            contestants = {n: partial(measure, by="ddp", bucket=int(n)) for n in ("1", "8")}
            ours = partial(measure, by="paceline", own_loop=True)
            rates = common.in_turn({"paceline": ours, **contestants}, rounds)
        hook = max(rates["1"], rates["8"], key=statistics.median)
        medians = [common.median(values, ",.0f") for values in (rates["paceline"], hook)]
        rows.append([count, name, *medians, common.ratios(rates["paceline"], hook)])
    header = ["workers", "model", "fp16", "DDP's fp16 hook", "ours / hook"]
    common.table("Namespaces that each send 1 Gbit/s. Live, samples/s.", header, rows)


def with_a_slow_worker() -> dict[str, Callable[[], float]]:
    """The contestants. Paceline's shares settle during the warm-up."""
    order = {"workload": "tiny_mlp", "workers": 4, "pace": [0.001, 0.001, 0.001, 0.004]}
    measure = partial(contest, samples_a_second, **order)
    return {
        "paceline": partial(measure, by="paceline", own_loop=True, steps=60, warm_up=24),
        "run.step": partial(measure, by="paceline", steps=60, warm_up=24),
        "ddp": partial(measure, by="ddp", steps=20, warm_up=3),
    }


def paced(rounds: int) -> None:
    rates = common.in_turn(with_a_slow_worker(), rounds)
    medians = [common.median(values, ",.0f") for values in rates.values()]
    common.table(
        "4 workers at 1, 1, 1 and 4 ms a sample, batch 256. Paced, samples/s.",
        ["paceline", "run.step", "DDP", "ours / run.step", "ours / DDP"],
        [[*medians, *(common.ratios(rates["paceline"], rates[p]) for p in ("run.step", "ddp"))]],
    )


def unlaunched(rounds: int) -> None:
    rows = []
    for name, steps in {"small_cnn": 60, "wide_mlp": 100, "tiny_mlp": 3000}.items():
        measure = partial(contest, samples_a_second, workload=name, steps=steps, workers=1)
        rates = common.in_turn(
            {
                "paceline": partial(measure, by="paceline", own_loop=True, unlaunched=True),
                "plain": partial(measure, by="alone"),
            },
            rounds,
        )
        medians = [common.median(values, ",.0f") for values in rates.values()]
        rows.append([name, *medians, common.ratios(*rates.values())])
    header = ["model", "paceline", "plain PyTorch", "ours / plain"]
    common.table("One worker and no launcher. Live, samples/s.", header, rows)
