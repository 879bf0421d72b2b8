"""What a worker reads about its process and its processor from Linux's /proc."""

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path


def processor_seconds() -> float:
    """Used so far by this process and all that it has started, such as loaders and compilers."""
    ticks, pending = 0, _children_of("self")
    while pending:
        pid = pending.pop()
        with suppress(OSError):  # it has ended
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            ticks += sum(map(int, fields[11:15]))  # its own time, and that of its ended children
        pending += _children_of(pid)
    own = os.times()
    ended = own.children_user + own.children_system
    return time.process_time() + ended + ticks / os.sysconf("SC_CLK_TCK")


def _children_of(pid: str) -> list[str]:
    children: list[str] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children += Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
    return children


@cache
def processor_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        if found := re.search(r"^(model name|CPU part)\s*:(.*)", file.read(4096), re.M):
            return found[2].strip()
    return "unknown"
