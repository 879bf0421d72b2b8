"""Kill and freeze workers, servers and the coordinator at random over one MNIST run under sync.

Each that is lost is started again and joins. The status is 1 unless every fault has fired and the
weights are those of a plain PyTorch loop. The seed fixes the faults, but not where a signal lands.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks import common
from benchmarks.board import Board
from benchmarks.chaos import script
from benchmarks.chaos.storm import Storm, draw
from paceline.recipes import mnist
from paceline.recipes.data.download import download

TOLERANCE = 1e-9
TIMEOUT = 2.0
SETUPS = {
    "servers": ["--strategy", "sync:via=server", "--servers", 2, "--replicas", 2],
    "allreduce": [],
    "links": [],
}


def weather(setup: str, task: script.Task, expected: dict[str, torch.Tensor]) -> dict[str, object]:
    """Run one job through its faults. Its folder is kept if it goes wrong."""
    folder = Path(tempfile.mkdtemp(prefix="paceline-chaos-"))
    roles = ["worker", "coordinator", *["server"] * (setup == "servers")]
    faults = draw(options.seed, options.faults, task.steps, roles, TIMEOUT)
    flags = ["-n", 4, *SETUPS[setup], "--timeout", TIMEOUT, "--max-restarts", 10 * len(faults)]
    flags += ["--checkpoint-every", "100steps", *(["--etcd", options.etcd] if options.etcd else [])]
    flags += script.arguments(task, folder, apart=setup == "links")
    command = [sys.executable, "-m", "paceline", "run", *map(str, flags)]
    with (folder / "output").open("w") as output:
        environment = os.environ | common.ONE_THREAD
        launcher = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    board, began = Board(folder), time.monotonic()
    storm = Storm(board, lambda: launcher.poll() is None)
    try:
        storm.blow(faults)
    except TimeoutError as error:
        raise SystemExit(f"{setup}: {error}. See {folder}") from None
    finally:
        launcher.kill()
        (folder / "faults").write_text("\n".join([*storm.diary, ""]))
    if launcher.wait() or storm.fired.total() < len(faults):
        raise SystemExit(f"{setup}: the run ended after {storm.fired.total()} faults. See {folder}")
    weights = load_file(folder / "run" / "model.safetensors")
    difference = torch.cat([(weights[k] - v).flatten() for k, v in expected.items()]).abs().max()
    if not difference <= TOLERANCE:
        raise SystemExit(f"{setup}: a weight differs by {difference:.1e}. See {folder}")
    counts = dict(sorted(storm.fired.items())) | {
        "of these, during a recovery": storm.in_recovery,
        "joins of workers": len(board.events("joined")),
        "joins of servers": len(board.events("server-joined")),
        "times back to a checkpoint": len(board.events("resumed")),
        "largest difference of a weight": f"{difference:.1e}",
        "seconds": round(time.monotonic() - began),
    }
    for event in board.events("end")[:-1]:
        print(f"{setup}: back to a checkpoint, because {event['reason']}\n", flush=True)
    shutil.rmtree(folder)
    return counts


parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
parser.add_argument("--mnist", type=Path, metavar="DIR", help="default: download it")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--etcd", metavar="ENDPOINTS", help="as for paceline run")
parser.add_argument("setups", nargs="*", metavar="SETUP", help=", ".join(SETUPS))
options = parser.parse_args()
if unknown := set(options.setups) - SETUPS.keys():
    parser.error(f"no setup {', '.join(unknown)}; choose from {', '.join(SETUPS)}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended
torch.set_num_threads(1)
common.describe_machine()
task = script.mnist(options.mnist or download("mnist", mnist.FILES))
expected = script.plain(task)
columns = {setup: weather(setup, task, expected) for setup in options.setups or SETUPS}
names = max(columns.values(), key=len)
common.table(
    f"{options.faults} faults over {task.steps:,} steps of MNIST, 4 workers, seed {options.seed}. "
    "Live, against a plain PyTorch loop in float64.",
    ["", *columns],
    [[name, *(column.get(name, 0) for column in columns.values())] for name in names],
)
