"""SPMD windows under seeded deaths and broken links, with the real coordinator and sync points.

Only the body is imitated. It has one to three sync points, of which some sum the rows' numbers.
"""

import random
from collections import Counter, defaultdict, deque
from concurrent.futures import Future

import numpy as np
import pytest
from core.script import Script
from core.tensors import Inert
from torch import nn

from paceline.comm.averaging import Averager, Part
from paceline.comm.spmd import SpmdProtocol
from paceline.coordinator import messages as m
from paceline.coordinator import rounds
from paceline.worker.data.order import Order
from paceline.worker.spmd.notes import Note
from paceline.worker.spmd.sync_points import SyncPoints

SIZES = [12, 12, 3] * 3  # only one worker has rows of a small batch


class Worker(Averager):
    """It is also the protocol's back end."""

    def __init__(self, run, rank):
        self.run, self.rank, self.inbox = run, rank, deque()
        self.protocol = SpmdProtocol(rank, self, self.inbox, lambda said: run.post(rank, -1, said))
        self.sync = SyncPoints(
            Inert(protocol=self.protocol, averager=lambda: self),
            Inert(buffers=(), model=nn.Module()),
            rank,
        )
        self.order = Order(np.arange(sum(SIZES)), SIZES, [len(SIZES)])
        self.frames, self.awaited = defaultdict(dict), {}
        self.history, self.trained = [], []
        self.life = self._live()

    def _live(self):
        while (yield from self.protocol.next_grant()).spmd:
            self.last, end = False, rounds.SpmdEnd()
            while not self.last and (grant := (yield from self.protocol.next_round())):
                yield from self._body(grant, end)
            yield from self._meet("close", None, None)
            if end.lost:
                self.order.requeue(end.lost, self.protocol.next_batch)
            self.protocol.leave(end)

    def _body(self, grant, end):
        rows, spans = self.order.indices(grant.span) if grant.span else [], self.protocol.spans
        own = rounds.GradientReady(
            m.Contribution(self.rank, len(rows), 1.0, 1.0, [], {}), {}, False
        )
        meeting = yield from self._meet("gradient", own if rows else None, terms := {0: rows})
        self.trained += terms[0]
        for point in range(grant.version % 3):
            self.run.strike(self)
            yield
            yield from self._meet("gradient", None, {0: rows} if point else None)
        ready = {worker: header.ready for worker, header in meeting.headers.items() if header.ready}
        end.lost += [span for worker, span in spans.items() if worker not in ready]
        self.protocol.commit(ready)

    def _meet(self, kind, ready, terms):
        note = Note(kind, self.protocol.version, part=Part(weight=1.0))
        meeting = yield from self.sync.meeting(note, ready, terms)
        self.last |= any(header.last for header in meeting.headers.values())
        self.history.append((note.version, list(meeting.headers), terms and terms[0]))
        return meeting

    def crossing_bytes(self):
        return 0

    def describe(self, terms, unit, weight):
        return Part(list(terms), unit, weight)

    def average(self, terms, parts):
        def start():
            started.append(self._exchange("sum", terms[0]))
            return started[0]

        started = []
        yield from self.protocol.finish_sum(start, confirms=len(parts) > 2)
        terms[0] = [row for rows in started[0].result() for row in rows]

    def offer(self, regroup):
        self.generation, self.counts = regroup.generation, Counter()
        self.dissolve()
        self.run.post(self.rank, -1, rounds.Offer(regroup.generation, None, False))

    def form(self, roster):
        self.run.post(self.rank, -1, rounds.Formed(roster.generation))

    def dissolve(self):
        self.awaited.clear()

    def gather(self, data):
        return self._exchange("gather", data)

    def _exchange(self, kind, data):
        self.counts[kind] += 1
        key, members = (self.generation, kind, self.counts[kind]), self.protocol.members
        self.frames[key][self.rank], self.awaited[key] = data, (members, future := Future())
        for peer in members:
            if peer != self.rank:
                self.run.post(self.rank, peer, (key, data))
                self.run.strike(self)
        return future

    def turn(self):
        for key, (members, future) in list(self.awaited.items()):
            missing = set(members) - self.frames[key].keys()
            if not missing:
                future.set_result([self.frames[key][peer] for peer in members])
            elif any(self.run.is_cut(peer, self.rank, key[0]) for peer in missing):
                future.set_exception(OSError("the link broke"))
            if future.done():
                del self.awaited[key]
        if next(self.life, "ended") == "ended":
            self.run.ended.add(self.rank)


class Run:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.script = Script("sync", workers=rng.randint(2, 4), hosts="abcd").join()
        self.script.sent.clear()
        self.workers = {rank: Worker(self, rank) for rank in self.script.live}
        self.links, self.cuts = defaultdict(deque), set()
        self.dead, self.ended, self.fired = set(), set(), Counter()
        self.pace = defaultdict(lambda: rng.choice([0.05, 1, 1]))
        for rank in self.workers:
            plan = m.Plan(list(SIZES), 0, [len(SIZES)], spmd=True)
            self.script.say(rank, m.Arrive("pass", {}, plan=plan))
        del self.script.sent[: len(self.workers)]  # the end of the barrier

    def post(self, sender, receiver, message):
        cut = isinstance(message, tuple) and self.is_cut(sender, receiver, message[0][0])
        if sender not in self.dead and not cut:
            self.links[sender, receiver].append(message)

    def is_cut(self, sender, receiver, generation):
        drained = not self.links[sender, receiver]
        return (sender, receiver, generation) in self.cuts or (sender in self.dead and drained)

    def strike(self, worker):
        alive = self.workers.keys() - self.dead
        if self.rng.random() > 0.02 or self.fired["fault"] == 2 or worker.rank not in alive:
            return
        self.fired["fault"] += 1
        if len(alive) > 2 or (len(alive) == 2 and not self.cuts and self.rng.random() < 0.5):
            self.kill(worker.rank)
        elif len(alive) == 2 and self.fired["fault"] == 1:
            self.fired["fault"] = 2
            self.cuts.add((worker.rank, min(alive - {worker.rank}), worker.generation))
        if len(alive) > 2 and self.rng.random() < 0.3:
            self.cuts.add((*self.rng.sample(sorted(alive), 2), worker.generation))

    def kill(self, rank):
        for (sender, _), queue in self.links.items():
            while sender == rank and queue and self.rng.random() < 0.5:
                queue.pop()  # it never left
        self.links[rank, -1].append(m.Gone(rank, "killed"))
        self.dead.add(rank)

    def play(self):
        for _ in range(20_000):
            while self.script.sent:
                receiver, message = self.script.sent.pop(0)
                self.fired["handed on"] += isinstance(message, rounds.Settle) and bool(
                    message.headers
                )
                self.links[-1, receiver].append(message)
            running = sorted(self.workers.keys() - self.dead - self.ended)
            if not running:
                return self
            choices = [pair for pair, queue in self.links.items() if queue] + running
            (choice,) = self.rng.choices(choices, [self.pace[each] for each in choices])
            self.workers[choice].turn() if choice in self.workers else self.deliver(*choice)
        raise AssertionError("the run hangs")

    def deliver(self, sender, receiver):
        message = self.links[sender, receiver].popleft()
        if receiver == -1:
            self.script.say(sender, message)
        elif isinstance(message, m.Dismiss):
            self.dead.add(receiver)
        elif sender == -1:
            self.workers[receiver].inbox.append(message)
        else:
            self.workers[receiver].frames[message[0]][sender] = message[1]


def check(seed):
    run = Run(seed).play()
    assert not run.script.coordinator.outcome
    first, *others = [run.workers[rank] for rank in run.ended - run.dead]
    assert all(other.history == first.history for other in others)
    assert sorted(first.trained) == list(range(sum(SIZES)))
    (epoch,) = [event for event in run.script.events if event["event"] == "epoch"]
    assert (epoch["samples"], epoch["dropped"]) == (sum(SIZES), {})
    requeued = sum(event["event"] == "requeued" for event in run.script.events)
    return run.fired + Counter(requeued=requeued, cut=len(run.cuts))


@pytest.mark.parametrize("first", [0, 100])
def test_survivors_agree_on_every_sync_point_and_each_row_counts_once(first):
    fired = sum(map(check, range(first, first + 100)), Counter())
    assert min(fired[kind] for kind in ("handed on", "requeued", "cut")) >= 5, fired
