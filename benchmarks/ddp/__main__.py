"""Run paceline and its peers in turn, and print median ratios with their least and greatest."""

import argparse
import signal
from pathlib import Path

from benchmarks import common
from benchmarks.ddp import collective, memory, pause, straggler, throughput

parser = argparse.ArgumentParser(prog="python -m benchmarks.ddp", description=__doc__)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--mnist", type=Path, metavar="DIR", help="default: download it")
sections = {
    "same-host": throughput.same_host,
    "gigabit": throughput.gigabit,
    "fp16": throughput.halves,
    "paced": throughput.paced,
    "straggler": lambda rounds: straggler.busy_neighbour(rounds, options.mnist),
    "allreduce": collective.inside,
    "algorithms": collective.algorithms,
    "memory": memory.workers,
    "server-memory": memory.server,
    "alone": throughput.unlaunched,
    "pause": pause.after_a_kill,  # last, since it cuts this process off from the network
}
parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
options = parser.parse_args()
if unknown := set(options.sections) - sections.keys():
    parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(sections)}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that namespaces are removed
common.describe_machine()
for name, section in sections.items():
    if name in (options.sections or sections):
        section(options.rounds)
