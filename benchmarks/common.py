"""Starting contestants, and printing what they measured.

A shared machine's speed wanders, so contestants run in turn, and a ratio is the median of the
rounds' own ratios. It can differ from the ratio of two medians.
"""

import json
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

RESULT = "RESULT "
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def describe_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    print(f"{len(os.sched_getaffinity(0))} cores of {processor}, torch {version('torch')}\n")


def unwind_on_signals() -> None:
    """Leave by an exception, so that contestants, namespaces and folders are cleared away."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def leave(number: int, frame: object) -> None:
        for each in numbers:  # a second would cut that short
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in numbers:
        signal.signal(number, leave)


def report(value: object) -> None:
    """In a contestant's process: hand a result to `result_of`."""
    print(f"{RESULT}{json.dumps(value)}\n", end="", flush=True)  # one write, as ranks share a pipe


def with_every_worker(strategy: str | None) -> str:
    """Keep a strategy from setting a machine aside, where the benchmark is of the link to it."""
    strategy = strategy or "sync"
    if "balance" in strategy:
        return strategy
    return f"{strategy}{',' if ':' in strategy else ':'}balance=false"


def start(command: Sequence[object], environment: Mapping[str, str] = {}) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | ONE_THREAD | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def results_of(*processes: subprocess.Popen[str], timeout: float = 900) -> list[Any]:
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if any(process.returncode for process in processes):
        raise SystemExit(f"a contestant failed:\n{''.join(outputs)[-4000:]}")
    lines = "\n".join(outputs).splitlines()
    return [json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT)]


def result_of(*processes: subprocess.Popen[str]) -> Any:
    return results_of(*processes)[-1]


def launch(flags: Iterable[object], module: str, *arguments: object) -> subprocess.Popen[str]:
    return start(["-m", "paceline", "run", *flags, "-m", module, *arguments])


def launched_address() -> int:
    """A launched process's rank, or a negative number on a server, before it has joined."""
    from paceline.worker import placement

    return placement.current.address if placement.current else 0


def pin(core: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[core % len(cores)]})


def in_turn(contestants: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Every contestant once a round, in rotating order, so that drift touches all alike."""
    names = list(contestants)
    results: dict[str, list[Any]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contestants[name]())
    return results


def spread(values: Iterable[float], style: str = ".2f") -> str:
    """The median, with the least and the greatest."""
    values = list(values)
    return f"{statistics.median(values):{style}} ({min(values):{style}}-{max(values):{style}})"


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    return spread(a / b for a, b in zip(numerators, denominators, strict=True))


def median(values: Iterable[float], style: str = ".3g") -> str:
    return f"{statistics.median(values):{style}}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
