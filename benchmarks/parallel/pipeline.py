"""Pipelines of two processes, each on a core: speed, memory, and the cut for unequal devices."""

import json
import math
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import common

MODULE = "benchmarks.parallel.transformer"
SMALL = {"width": 128, "blocks": 8, "length": 128, "batch": 32, "steps": 6, "timed": 1}
LARGE = {"width": 512, "blocks": 8, "length": 32, "batch": 16, "steps": 2}
PIPELINE = "pipeline:stages=2,micro_batches=8"
# Layer 0 is the embedding, so 5 is the middle of the blocks.
_TWO_STAGES = [("GPipe", [5]), ("1F1B", [5]), ("1F1B", [4]), ("1F1B", [6])]
_FOUR_STAGES = [
    (n, [3, 5, 7]) for n in ("Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
]
_UNEQUAL = f"[[workers]]\n\n[[workers]]\nspeed = {1 / 3}\n"


def contest(by: str, ways: list[Any], size: dict[str, int], cluster: str = "") -> list[Any]:
    """What each process has found. They train in each of the ways in turn."""
    with tempfile.TemporaryDirectory() as folder:
        order = size | {"by": by, "ways": ways, "folder": folder}
        if by == "paceline":
            Path(folder, "cluster.toml").write_text(cluster)
            flags = ["--cluster", f"{folder}/cluster.toml"] if cluster else ["-n", 2]
            flags += ["--parallel", ways[0], "--out", f"{folder}/run"]
            flags += [] if size.get("checkpoint") else ["--checkpoint-every", "never"]
            processes = [common.launch(flags, MODULE, json.dumps(order))]
        else:
            processes = [
                common.start(
                    ["-m", MODULE, json.dumps(order | {"rank": rank})],
                    {"GLOO_SOCKET_IFNAME": "lo"},
                )
                for rank in range(1 + (by == "pipelining"))
            ]
        common.results_of(*processes)
        return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("?.json"))]


def _timing(by: str, way: Any, cluster: str = "", size: dict[str, int] = SMALL) -> Any:
    return contest(by, [way], size, cluster)[0]["results"][0]


def _best(by: str, ways: list[Any]) -> Any:
    trials = contest(by, ways, SMALL | {"steps": 3})[0]["results"]
    seconds = [trial["seconds"] for trial in trials]
    tried = (f"{way} {1e3 * took:.0f} ms" for way, took in zip(ways, seconds, strict=True))
    print(f"Trials of {by}: {', '.join(tried)}\n", flush=True)
    return ways[seconds.index(min(seconds))]


def _compare(title: str, contestants: dict[str, Any], rounds: int) -> None:
    """Against the first. All must end with its loss."""
    results = common.in_turn(contestants, rounds)
    first, rows = next(iter(results.values())), []
    for name, runs in results.items():
        if not all(math.isclose(run["loss"], first[0]["loss"], rel_tol=1e-4) for run in runs):
            raise SystemExit(f"{name} ends with another loss: {runs} against {first}")
        theirs, ours = ([1e3 * run["seconds"] for run in each] for each in (first, runs))
        rows.append([name, common.spread(ours, ".0f"), common.ratios(theirs, ours)])
    common.table(title, ["contestant", "ms a step", "speed-up"], rows)


def speed(rounds: int) -> None:
    parts = _best("plain", [1, 2, 4, 8, 16])
    two, four = _best("pipelining", _TWO_STAGES), _best("pipelining", _FOUR_STAGES)
    interleaved = f"{PIPELINE},cut=3/5/7,on=1/0/1/0"
    contestants = {
        f"one process, the batch in {parts}": partial(_timing, "plain", parts),
        "paceline, 1f1b, automatic cut": partial(_timing, "paceline", PIPELINE),
        "paceline, 1f1b, learned cut": partial(_timing, "paceline", f"{PIPELINE},cut=learned"),
        f"pipelining, {two[0]}, cut at {two[1]}": partial(_timing, "pipelining", two),
        "paceline, two stages a process": partial(_timing, "paceline", interleaved),
        f"pipelining, two stages a process, {four[0]}": partial(_timing, "pipelining", four),
    }
    _compare("A transformer of 1.7M parameters, 8 micro-batches. Live.", contestants, rounds)


def unequal(rounds: int) -> None:
    timing = partial(_timing, "paceline", cluster=_UNEQUAL, size=SMALL | {"steps": 5})
    contestants = {f"cut={c}": partial(timing, f"{PIPELINE},cut={c}") for c in ("even", "auto")}
    _compare("The same, with one process paced to a third of its speed.", contestants, rounds)


def rounding(rounds: int) -> None:
    """It repeats exactly, so one round is enough."""
    size = {"width": 64, "blocks": 4, "length": 64, "batch": 16, "steps": 500, "english": 1}
    spec = "pipeline:micro_batches=2,cut=2/3/4,on=1/0/1/0"
    ways = {"exact": spec, "bits=16": f"{spec},bits=16", "bits=8": f"{spec},bits=8"}
    rows = (
        [name, f"{_timing('paceline', way, size=size)['loss']:.4f}"] for name, way in ways.items()
    )
    common.table(
        "The mean loss of the last 50 of 500 steps, on four stages. Live.", ["run", "loss"], rows
    )


def memory(rounds: int) -> None:
    def peaks(by: str, way: Any, **more: int) -> list[float]:
        """Each process's while it trains, and last the first's over its whole life."""
        first, *others = contest(by, [way], LARGE | more)
        sizes = [
            (first["results"][0]["training"], first),
            *((x["peak"], x) for x in [*others, first]),
        ]
        return [(size - each["own"]) / 1e6 for size, each in sizes]

    def rows() -> Iterator[list[str]]:
        whole, parted = peaks("plain", 1), peaks("plain", 8)

        def row(name: str, sizes: list[float]) -> list[str]:
            *training, life = sizes
            shares = (f"{max(training) / unsplit[0]:.0%}" for unsplit in (whole, parted))
            return [name, ", ".join(f"{size:.0f}" for size in training), *shares, f"{life:.0f}"]

        yield row("one process", whole)
        yield row("one process, the batch in 8", parted)
        for way in ("schedule=1f1b", "schedule=gpipe", "schedule=gpipe,recompute=true"):
            yield row(way, peaks("paceline", f"{PIPELINE},{way}"))
        yield row("schedule=1f1b, and a checkpoint", peaks("paceline", PIPELINE, checkpoint=1))

    common.table(
        "Peak resident memory above the interpreter's own, in MB, for a transformer of 102 MB "
        "under AdamW. Training includes profiling. Live.",
        [
            "run",
            "each process, training",
            "of one process",
            "of one, batch in 8",
            "first, at the end",
        ],
        rows(),
    )
