"""Run the contestants in turn, and print median ratios with their least and greatest."""

import argparse

from benchmarks import common
from benchmarks.parallel import hybrid, meta, pipeline, plans

parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
sections = {"speed": pipeline.speed, "memory": pipeline.memory, "unequal": pipeline.unequal}
sections["rounding"] = pipeline.rounding
sections["hybrid"] = hybrid.against_ddp
sections["meta"] = meta.memory
sections["plans"] = plans.against_live
parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
options = parser.parse_args()
if unknown := set(options.sections) - sections.keys():
    parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(sections)}")
common.unwind_on_signals()
common.describe_machine()
for name, section in sections.items():
    if name in (options.sections or sections):
        section(options.rounds)
