"""Tells the variables that a script only prints, logs or saves by, from those it trains by.

It decides only whether a variable that cannot be restored is worth an error. In doubt it is.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from paceline.worker.variables.bytecode import WRITES, CodeLoop, Flow, Statement, reach

_LOGGING = re.compile(
    r"p?print\w*|log(_\w+|ger|ging)?|info|debug|warn(ing)?|write|flush|add_\w{4,}|set_description"
    r"\w*|set_postfix\w*|save\w*|wandb|mlflow|writer|p?bar|progress\w*"
)


@lru_cache(maxsize=1024)
def affects_training(flow: Flow, name: str, loop: CodeLoop | None = None) -> bool:
    """Whether its value can lead to anything but logging, in that loop or else in its function."""
    region: Collection[int] = loop.body if loop else range(len(flow.operations))
    derived, decided = {name}, set[int]()  # variables, and operations that depend on those
    while True:
        known = len(derived), len(decided)
        for each in flow.statements:
            reads = bool(each.reads & derived) and each.last in region
            if not reads and decided.isdisjoint(range(each.first, each.last + 1)):
                continue
            derived |= each.writes
            ending = flow.operations[each.last].name
            if "JUMP" in ending and "print" not in each.words:
                decided |= _under(flow, each, reads)
            elif not ("JUMP" in ending or ending.startswith(WRITES) or _logs(each, ending)):
                return True
        if known == (len(derived), len(decided)):
            return not derived.isdisjoint(flow.read_by_inner_functions)


def _logs(statement: Statement, ending: str) -> bool:
    return ending == "POP_TOP" and any(map(_LOGGING.fullmatch, statement.words))


def _under(flow: Flow, condition: Statement, has_value: bool) -> set[int]:
    """The operations of this turn that only one outcome of a jump leads to. A jump without a
    condition may take a value along, as from the first part of `a if b else c`."""
    if len(flow.next[condition.last]) == 1:
        return set(flow.next[condition.last] * has_value)

    def onward(number: int) -> list[int]:
        return [target for target in flow.next[number] if target > number]

    later = range(condition.last + 1, len(flow.operations))
    ways = [reach([target], onward, later) for target in flow.next[condition.last]]
    return ways[0] ^ ways[1]
