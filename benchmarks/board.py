"""What a benchmark shares with the processes of a running job, to watch, hold and find them."""

import json
import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

_MOST_STEPS = 1 << 22
_PATIENCE = 120.0  # seconds


def wait_until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {_PATIENCE:g} s for {what}")
        time.sleep(0.01)
    return result


def _cell(index: int) -> Any:
    return property(
        lambda board: board._cells[index],
        lambda board, value: board._cells.__setitem__(index, value),
    )


class Board:
    """Lives in a folder. The job's own is `run` in that."""

    steps = _cell(0)  # the most that have been reached: work that is redone does not move it
    limit = _cell(1)  # workers wait at this step, unless it is 0
    nap = _cell(2)  # seconds that they sleep before each piece
    closed = _cell(3)  # to processes that have been started again

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        with (self.folder / "board").open("a+b") as file:
            file.truncate(8 * _MOST_STEPS)
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._times = self._cells[4:]
        self._events: list[dict[str, Any]] = []
        self._read = 0

    def sign(self, address: int) -> None:
        """In a script: this process is now that worker or, if it is negative, that server."""
        with (self.folder / "roster").open("a") as file:
            print(json.dumps([address, os.getpid(), time.monotonic()]), file=file)

    def reach(self, steps: int) -> None:
        """In a script: so many steps are committed."""
        if not self._times[steps]:
            self._times[steps] = time.monotonic()
            self.steps = max(steps, self.steps)

    def obey(self, steps: int) -> None:
        while 0 < self.limit <= steps:
            time.sleep(0.01)
        if nap := self.nap:
            time.sleep(nap)

    def stamps(self, first: float, last: float) -> list[tuple[int, float]]:
        """Those of these steps that were seen, each with when it first was."""
        steps = range(int(first), int(last) + 1)
        return [(step, self._times[step]) for step in steps if self._times[step]]

    def gaps(self, first: float, last: float) -> list[float]:
        return [later - earlier for (_, earlier), (_, later) in pairwise(self.stamps(first, last))]

    def advance(self, steps: int) -> float:
        """Wait for so many more."""
        goal = self.steps + steps
        wait_until(lambda: self.steps >= goal, f"step {goal:g}")
        return self.steps

    def roster(self) -> list[tuple[int, int, float]]:
        """Address, process id and time, for all that have signed."""
        path = self.folder / "roster"
        return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []

    def running(self, role: str) -> dict[str, psutil.Process]:
        """By name: the workers, the servers, or the coordinator that has the journal open."""
        latest = {address: pid for address, pid, _ in self.roster()}
        found = {}
        for address, pid in sorted(latest.items()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if not self._serves_job(process):
                    continue
                if role == "coordinator":
                    return self._leader(process.parent())
                if (role == "server") == (address < 0):
                    found[f"{role} {max(address, -1 - address)}"] = process
        return found

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        """Of the job's log so far."""
        with suppress(FileNotFoundError), (self.folder / "run" / "events.jsonl").open("rb") as file:
            file.seek(self._read)
            for line in file.read().split(b"\n")[:-1]:
                self._read += len(line) + 1
                if not line.startswith(b'{"event":"update"'):
                    self._events.append(json.loads(line))
        return [event for event in self._events if not kinds or event["event"] in kinds]

    def _serves_job(self, process: psutil.Process) -> bool:
        """An id from the roster may have passed to a stranger, which has not mapped the board."""
        board = str((self.folder / "board").resolve())
        with suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            return board in maps and process.status() != psutil.STATUS_STOPPED
        return False

    def _leader(self, fork_server: psutil.Process | None) -> dict[str, psutil.Process]:
        journal = str((self.folder / "run" / "journal").resolve())
        for process in fork_server.children() if fork_server else ():
            with suppress(psutil.Error):
                writes = any(file.path.startswith(journal) for file in process.open_files())
                if writes and process.status() != psutil.STATUS_STOPPED:
                    return {"coordinator": process}
        return {}
