"""Virtual time, and links that keep their order among nodes that may freeze, die or be cut off."""

import heapq
import itertools
from collections import deque

from msgspec import Struct, structs

from paceline.coordinator.messages import ServerInfo, Span, name_of

TIMEOUT = 5.0
BEAT = 1.0
HARMLESS = 0.7  # seconds of outage, in all, that must not get a process dropped
_DULL = {"metrics", "notes", "busy", "touched", "unit", "weight", "lag", "tally", "settings"}


def brief(value):
    """A message without the fields that are empty, or say nothing of the protocol."""
    if isinstance(value, Span):
        return f"{value.batch}[{value.start}:{value.stop}]"
    if isinstance(value, ServerInfo):
        return f"{name_of(value.address)} has shard {value.shard}"
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    if not isinstance(value, Struct):
        return f"{value:.3g}" if isinstance(value, float) else repr(value)
    said = [
        f"{field.name}={brief(getattr(value, field.name))}"
        for field in structs.fields(value)
        if field.name not in _DULL and getattr(value, field.name) not in (field.default, [], {})
    ]
    return f"{type(value).__name__}({', '.join(said)})"


class Node:
    running = True
    frozen = 0  # freezes that have yet to end
    outage = 0.0  # seconds

    def __init__(self, name):
        self.name = name
        self.unsent, self.backlog = deque(), deque()  # while it is frozen

    def __repr__(self):
        return self.name

    @property
    def blamed(self):
        """Whether something has been done to it that may get it dropped."""
        return self.outage > HARMLESS


class Network:
    def __init__(self, rng, latency, transcript):
        self.now = 0.0
        self.transcript = transcript  # a function that takes a line, or None
        self._rng = rng
        self._latency = latency
        self._agenda = []
        self._order = itertools.count()
        self._link_free = {}
        self._cuts = []  # each is the nodes of one side, and what waits to cross

    @property
    def idle(self):
        return not self._agenda

    def tell(self, text):
        if self.transcript:
            self.transcript(f"{self.now:8.3f}  {text}")

    def tell_of(self, sender, receiver, message, prefix=""):
        if self.transcript:
            self.tell(f"{sender:>13} -> {receiver:<13} {prefix}{brief(message)}")

    def step(self):
        self.now, _, node, action, arguments = heapq.heappop(self._agenda)
        self._act(node, action, arguments)

    def after(self, delay, node, action, *arguments):
        """The `node` does this, if it lives and once it can. None is a node that always can."""
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), node, action, arguments))

    def send(self, sender, receiver, action, *arguments):
        if sender.frozen and sender.running:
            sender.unsent.append((receiver, action, *arguments))
            return
        link, delay = (sender, receiver), self._rng.random() ** 3 * self._latency
        arrival = self._link_free[link] = max(self._link_free.get(link, 0.0), self.now + delay)
        crossing = (sender, receiver, action, arguments)
        heapq.heappush(self._agenda, (arrival, next(self._order), None, self._cross, crossing))

    def freeze(self, node, seconds):
        node.frozen += 1
        self.after(seconds, None, self._thaw, node)

    def delay(self, sender, receiver, seconds):
        """Hold up one link, in one direction."""
        link = sender, receiver
        self._link_free[link] = max(self._link_free.get(link, 0.0), self.now + seconds)

    def cut(self, side, seconds):
        """As with TCP, nothing is lost: it arrives when the partition has healed."""
        self._cuts.append(cut := (side, []))
        self.after(seconds, None, self._heal, cut)

    def _act(self, node, action, arguments):
        if node is None or (node.running and not node.frozen):
            action(*arguments)
        elif node.running:
            node.backlog.append((action, arguments))

    def _cross(self, sender, receiver, action, arguments):
        for side, held in self._cuts:
            if (sender in side) != (receiver in side):
                held.append((sender, receiver, action, arguments))
                return
        self._act(receiver, action, arguments)

    def _thaw(self, node):
        node.frozen -= 1
        if node.running and not node.frozen:
            self.tell(f"* {node.name} wakes")
            while node.unsent:
                self.send(node, *node.unsent.popleft())
        while node.running and node.backlog and not node.frozen:
            self._act(node, *node.backlog.popleft())

    def _heal(self, cut):
        self.tell(f"* the partition around {', '.join(node.name for node in cut[0])} heals")
        self._cuts = [other for other in self._cuts if other is not cut]
        for crossing in cut[1]:
            self._cross(*crossing)
