"""What `paceline plan` predicts, beside a live run of the command that it prints.

The plan takes each layer's least time while the other core idles, and counts neither scratch nor
what the allocator keeps.
"""

import json
import re
import shlex

from benchmarks import common
from benchmarks.parallel.pipeline import LARGE, MODULE, PIPELINE, SMALL, contest
from paceline.cluster import units

_CASES = {
    "pipeline, 1.7M parameters": (PIPELINE, SMALL | {"timed": 0}),
    "pipeline, 25M": (PIPELINE, LARGE | {"steps": 3}),
    "tensor, 25M": ("tensor:size=2", LARGE | {"steps": 3}),
}


def _figures(spec: str, size: dict[str, int]) -> tuple[float, float, float, float]:
    """Seconds and bytes, each predicted and then measured."""
    order = json.dumps(size | {"by": "paceline", "ways": [spec]})
    planner = common.start(["-m", "paceline", "plan", "--parallel", spec, "-m", MODULE, order])
    try:
        text = planner.communicate(timeout=300)[0]
    finally:
        planner.kill()
    if not (row := re.search(r"this plan +(\S+ m?s) +\S+ +(.+)", text)):
        raise SystemExit(f"paceline plan failed:\n{text}")
    command = shlex.split(text.splitlines()[-1])
    lead, follower = contest("paceline", [command[command.index("--parallel") + 1]], size)
    (live,) = lead["results"]
    peak = max(live["training"] - lead["own"], follower["peak"] - follower["own"])
    return units.seconds(row[1], "the step"), live["seconds"], units.size(row[2], "memory"), peak


def against_live(rounds: int) -> None:
    def row(name: str) -> list[str]:
        figures = zip(*(_figures(*_CASES[name]) for _ in range(rounds)), strict=True)
        scales = 1e3, 1e3, 1e-6, 1e-6
        scaled = zip(figures, scales, strict=True)
        return [name, *(common.spread((x * by for x in each), ".0f") for each, by in scaled)]

    common.table(
        "A transformer on two processes. Memory is the fuller one's, above the interpreter's own.",
        ["split", "ms a step, predicted", "live", "MB, predicted", "live"],
        map(row, _CASES),
    )
