"""Where the core leaves its actions for a driver to carry out."""

import re
from collections.abc import Mapping
from typing import Any

from paceline.coordinator.messages import Message

Event = dict[str, Any]

_MOST_LOCATED = 4


def locate(text: str, processes: Mapping[str, tuple[str, int]]) -> str:
    """Add to the first line the machine and process id of the workers and servers that it names."""
    line, newline, rest = text.partition("\n")
    names = dict.fromkeys(re.findall(r"\b(?:worker|server) \d+", line))
    found = [f"{n}: pid {processes[n][1]} on {processes[n][0]}" for n in names if n in processes]
    return f"{line} [{'; '.join(found[:_MOST_LOCATED])}]{newline}{rest}" if found else text


class Outbox:
    """Messages to send and events to record, in order. The driver sets `now` before each call."""

    def __init__(self) -> None:
        self.now = 0.0
        self.messages: list[tuple[int, Message]] = []
        self.events: list[Event] = []
        self.detailed = True  # whether anyone reads the event of each update
        self.processes: dict[str, tuple[str, int]] = {}  # machine and id, by name as in "worker 1"
        self._held: list[tuple[str, dict[str, Any]]] = []
        self._said: set[str] = set()

    def send(self, address: int, message: Message) -> None:
        self.messages.append((address, message))

    def retract(self, address: int) -> None:
        self.messages = [entry for entry in self.messages if entry[0] != address]

    def record(self, kind: str, **fields: Any) -> None:
        self.events.append({"event": kind, "time": round(self.now, 6), **fields})

    def hold(self, kind: str, **fields: Any) -> None:
        """An event that must follow updates of which the coordinator has yet to hear."""
        self._held.append((kind, fields))

    def release(self) -> None:
        held, self._held = self._held, []
        for kind, fields in held:
            self.record(kind, **fields)

    def remark(self, text: str, once: bool = False) -> None:
        if text not in self._said:
            self.record("remark", text=locate(text, self.processes))
        if once:
            self._said.add(text)

    def take_messages(self) -> list[tuple[int, Message]]:
        messages, self.messages = self.messages, []
        return messages

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events
