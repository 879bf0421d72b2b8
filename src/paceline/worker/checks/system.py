"""What a worker reads about its process and its processor from Linux's /proc."""

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def processor_seconds() -> float:
    """Used so far by this process and all that it has started, such as loaders and compilers."""
    seconds, pending = 0.0, _children_of("self")
    while pending:
        pid = pending.pop()
        with suppress(psutil.Error):  # it has ended
            seconds += sum(psutil.Process(int(pid)).cpu_times()[:4])  # with its ended children
        pending += _children_of(pid)
    own = os.times()
    return time.process_time() + own.children_user + own.children_system + seconds


def _children_of(pid: str) -> list[str]:
    """psutil would read every process of the machine, at each look of the watchdog."""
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
