"""What failures cost, and what it costs to be ready for them: medians, least and greatest."""

import argparse
import signal

from benchmarks import common
from benchmarks.recovery import churn, costs, joins, memory, pauses

parts = {
    "pauses": pauses.after_faults,
    "joins": joins.over_a_slow_link,
    "checkpoints": costs.checkpoints,
    "memory": memory.peaks,
    "journal": costs.journal,
    "replicas": costs.replicas,
    # Last, since it cuts this process off from the network.
    "churn": lambda rounds: churn.compare(rounds, options.away),
}
parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
parser.add_argument("--rounds", type=int, default=3, help="faults of each kind, or checkpoints")
parser.add_argument(
    "--away", type=float, default=0, metavar="SECONDS", help="for which churn keeps a worker dead"
)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
options = parser.parse_args()
if unknown := set(options.parts) - parts.keys():
    parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(parts)}")
if options.rounds < 1 or not 0 <= options.away <= churn.PERIOD / 2:
    parser.error(f"--rounds must be 1 or more, and --away from 0 to {churn.PERIOD / 2:g}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are ended
common.describe_machine()
for name, part in parts.items():
    if name in (options.parts or parts):
        part(options.rounds)
