"""Servers with processes of their own. One that the run has gone on without is started again."""

import signal
from collections.abc import Callable
from typing import Any

from paceline.coordinator.messages import server_address
from paceline.launcher.processes import Process, Processes, Restarts


class Servers:
    def __init__(
        self, processes: Processes, restarts: Restarts, start: Callable[[int], Process]
    ) -> None:
        self._processes = processes
        self._restarts = restarts
        self._start = start
        self._latest: dict[int, Process] = {}  # by address, unless it has been given up
        self._waiting: set[Process] = set()  # to be brought up to date
        self._dropped: set[Process] = set()

    def found(self, count: int) -> None:
        self._latest = {a: self._start(a) for a in map(server_address, range(count))}

    def follow(self, event: dict[str, Any]) -> None:
        if event["event"] not in ("server-joined", "server-lost"):
            return
        process = self._latest.get(server_address(event["server"]))
        if process and process.process_spec.life == event["life"]:
            self._waiting.discard(process)
            if event["event"] == "server-lost":
                self._dropped.add(process)

    def tend(self) -> None:
        for address, process in list(self._latest.items()):
            dropped = process in self._dropped
            if process.status is None:
                if dropped and self._restarts.left:  # it may be frozen for good
                    self._processes.signal([process], signal.SIGKILL)
            elif dropped or (process.status and process in self._waiting):
                del self._latest[address]
                if self._restarts.take(process.name):
                    self._latest[address] = self._start(address)
                    self._waiting.add(self._latest[address])
