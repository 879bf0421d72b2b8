"""Seeded simulation of the real coordinator, journal, workers and servers under faults.

python tests/chaos.py 10000           check the seeds below this number, on all cores
python tests/chaos.py --replay 17     print one seed's transcript

The script's loop, the allreduce's sums and the catch-up transfer are imitated. There are no codecs,
no etcd and no averaging in the background.
"""

import argparse
import gc
import sys
import time
from collections import Counter
from multiprocessing import get_context

from core.chaos.cluster import simulate


def attempt(seed):
    """What befell the seed, and its failure if it has one."""
    try:
        return simulate(seed), None
    except Exception as error:
        return Counter(), f"{error!r:.300}\n    python tests/chaos.py --replay {seed}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seeds", type=int, nargs="?", default=200)
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument("--jobs", type=int, help="processes to use")
    arguments = parser.parse_args()
    if arguments.replay is not None:
        simulate(arguments.replay, print)
        return 0
    gc.freeze()  # or each full collection goes through all of torch
    start, fired, failed = time.monotonic(), Counter(), 0
    with get_context("fork").Pool(arguments.jobs) as pool:
        for faults, failure in pool.imap(attempt, range(arguments.seeds), chunksize=10):
            fired += faults
            if failure:
                failed += 1
                print(failure, flush=True)
    for kind, count in sorted(fired.items()):
        print(f"{count:10,} {kind}")
    print(f"{failed} of {arguments.seeds:,} seeds failed, in {time.monotonic() - start:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
