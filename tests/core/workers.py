"""Model workers, one kind for each exchange. Each refuses a message that it does not expect."""

import math
from typing import NamedTuple

from core.models import COORDINATOR, UNIT, Died, Process, combine

from paceline.coordinator import messages as m
from paceline.coordinator import rounds

SMALL_PARTS = ("groups", "keep")


class Piece(NamedTuple):
    number: int  # of the pass
    span: m.Span
    samples: list[tuple]
    loss_scale: float | None


class Worker(Process):
    """As it stands, the lone worker that applies its own updates."""

    def live(self, like=None):
        """A worker that joins in the middle of a pass takes the state of one `like` it."""
        scenario = self.scenario
        self.state["keep"] = "initial"
        self.states = {}  # as each pass began, and at the exit
        self.led = []  # the barriers before which it ran the main worker's code
        self.grants = []
        self.staged, self.touched = {}, set()
        self._reached = 0
        self._edited = set()

        if like:
            number = max(like.states)
            self.states, self.state = dict(like.states), dict(like.states[number])
            yield from self._train(number)
            number += 1
        else:
            self.reach("start")
            self.hello(scenario.hosts[self.address] if scenario.hosts else "a")
            yield from self.expect(m.Welcome)
            yield from self._meet("join")
            number = 0
        while True:
            rest = yield from self.expect(m.Rest)
            yield from self._run_own_code(rest.main, number)
            if rest.stopped or number == scenario.quits.get(self.address, scenario.passes):
                break
            proceed = yield from self._meet("pass", self._plan(number))
            if proceed.stopped:
                yield from self._run_own_code(proceed.main, "after the loop")
                break
            self.states[number] = dict(self.state)
            yield from self._train(number)
            number += 1
        proceed = yield from self._meet("exit")
        self.states["exit"] = dict(self.state)
        self.is_main = proceed.main == self.address
        yield self.cluster.rng.random()
        self.reach("saving")
        self.send(m.Left())
        yield from self.expect(m.Dismiss)

    def reach(self, position):
        fatal, count = self.scenario.deaths.get(self.address, (None, 0))
        if fatal in (position, "any"):
            self._reached += 1
            if self._reached == count:
                raise Died(position)

    def expect(self, *kinds):
        while True:
            message = yield from self.take(lambda sender, message: sender == COORDINATOR)
            self.reach(f"got {type(message).__name__}")
            if not isinstance(message, m.Gone):
                assert isinstance(message, kinds), f"worker {self.address} got {message}"
                return message

    def _run_own_code(self, main, number):
        yield self.cluster.rng.random() * self.scenario.latency
        if main == self.address:
            self.led.append(number)
            self.state |= dict.fromkeys(self.scenario.edits, f"{number} by {main}")
            self._edited.update(self.scenario.edits)

    def _plan(self, number):
        scenario = self.scenario
        ends = [len(scenario.sizes) * (epoch + 1) for epoch in range(scenario.epochs)]
        sizes = None if scenario.local else list(scenario.sizes) * scenario.epochs
        return m.Plan(sizes, number * scenario.epochs, ends, prefetch=scenario.prefetch)

    def _parts(self, names):
        return {name: [self.state[name].encode()] for name in names}

    def _meet(self, point, plan=None):
        self.reach(f"before {point}")
        small = self._parts(name for name in SMALL_PARTS if name in self._edited)
        self.send(m.Arrive(point, dict(self.state), sorted(self._edited), small, plan))
        self.reach(f"at {point}")
        while True:
            match (yield from self.expect(m.Share, m.Parts, m.Proceed)):
                case m.Share(names):
                    yield self.cluster.rng.random() * self.scenario.latency
                    self.send(m.Parts(self._parts(names)))
                case m.Parts() as parts:
                    self.adopt(parts)
                case proceed:
                    if not proceed.stopped:
                        self._edited.clear()
                    return proceed

    def _train(self, number):
        scenario, rng = self.scenario, self.cluster.rng
        own = iter(range(scenario.local[self.address] if scenario.local else 0))
        self.kept, version = {}, None
        while span := (grant := (yield from self.next_grant())).span:
            self.grants.append(grant)
            if grant.fetch:
                version = grant.version
            assert version is not None, "the first lease of a pass came without weights"
            if not grant.append:
                self.staged, self.touched = {}, set()
            if span == m.FLUSH:
                assert self.kept and not grant.keep
                self.reach("flushing")
                self.hand_in(m.Contribution(self.address, 0, 0.0, 0.0, [], {}), grant)
                continue
            samples = [(number, span.batch, i) for i in range(span.start, span.stop)]
            if scenario.local:
                if (batch := next(own, None)) is None:
                    nothing = m.Contribution(self.address, 0, 0.0, UNIT, [], {}, exhausted=True)
                    self.hand_in(nothing, grant)
                    continue
                samples = [(number, (self.address, batch), i) for i in range(4)]
            piece = Piece(number, span, samples, grant.loss_scale)
            seconds = scenario.pace(self.address, piece, rng)
            yield seconds
            self.reach("computing")
            self.cluster.computed_on |= dict.fromkeys(samples, version)
            if scenario.peeks:
                yield from self.peek(grant)
            if exit_status := scenario.exit_status(self.address, piece, rng):
                self.cluster.exit_statuses.append(exit_status)
            if exit_status in ("break", "stop", "raise"):
                yield from self._leave_loop(exit_status, span)
                return
            self.hand_in(self._compute(piece, exit_status, seconds), grant)
            self.reach("handed in")
        self.send(m.End(stop=False))

    def _leave_loop(self, exit_status, span):
        self.send(m.Hold())
        yield self.cluster.rng.random()
        self.reach("holding")
        if exit_status == "raise":
            samples = f"samples {span.start} to {span.stop}"
            self.send(m.Raised("ValueError: bad", False, samples, span.batch))
            raise Died("raised")
        self.send(m.End(stop=exit_status == "stop"))
        grant = yield from self.next_grant()
        assert grant.span is None, f"worker {self.address} was lent {grant.span} after its End"

    def _compute(self, piece, exit_status, seconds):
        samples = piece.samples
        kept = {"skip": [], "half": samples[: len(samples) // 2]}.get(exit_status, samples)
        self.staged = self.staged | dict.fromkeys(
            kept, math.nan if exit_status == "nan" else 1 / UNIT
        )
        self.touched |= {index for sample in kept for index in tensors_of(sample)}
        return m.Contribution(
            self.address,
            len(kept),
            float(len(kept)),
            UNIT,
            sorted(self.touched),
            {"loss": float(sum(map(loss_of, kept)))},
            finite=exit_status != "nan",
            skipped=len(samples) - len(kept),
            attends=self.scenario.attends,
            busy=seconds,
        )

    def hand_in(self, contribution, grant):
        self.send(contribution)

    def next_grant(self):
        while True:
            match (yield from self.expect(m.Grant, m.Update, m.Discard)):
                case m.Update(version, [term], scale):
                    self.apply(version, combine([(term.factor * scale, self.staged)]))
                case m.Grant() as grant:
                    assert grant.version == len(self.log)
                    return grant


def loss_of(sample):
    number, batch, position = sample
    return 100 * number + (batch if isinstance(batch, int) else sum(batch)) + position


def tensors_of(sample):
    """Every sample touches tensor 0, and a few touch tensor 1."""
    return (0, 1) if sample[2] == 9 and sample[1] % 3 == 1 else (0,)


class ServerWorker(Worker):
    def hand_in(self, contribution, grant):
        assert not grant.append
        for shard in self.cluster.shards:
            self.send((contribution, self.staged), shard.address)
            self.reach("pushing")

    def next_grant(self):
        grants = []
        for shard in self.cluster.shards:
            grants.append((yield from self.take(lambda s, _, shard=shard: s == shard.address)))
            self.reach("got Grant")
        assert all(grant == grants[0] for grant in grants)
        return grants[0]

    def peek(self, grant):
        self.send(m.Peek(self.address))
        self.reach("peeking")
        for shard in self.cluster.shards:
            version = yield from self.take(lambda s, _, shard=shard: s == shard.address)
            assert version >= grant.version


class SharedWorker(Worker):
    home = None  # the segment that it steps

    def posted(self, message):
        shared, died = self.cluster.shared, self.cluster.died
        match message:
            case m.Update(version, [term], scale):
                shared.entries[version] = combine([(term.factor * scale, self.staged)])
                shared.writers.add(self.address)
            case m.Grant(span=None):
                assert shared.writers <= died.keys(), "it would copy weights that are being stepped"
            case m.Grant():
                assert {w.home for w in self.cluster.survivors} <= {self.home}, "not one memory"

    def next_grant(self):
        rng, latency = self.cluster.rng, self.scenario.latency
        while True:
            match (yield from self.expect(m.Grant, m.Update, rounds.Regroup, rounds.Roster)):
                case rounds.Regroup(generation, [[first, *_]]):
                    if first == self.address:
                        handle = rounds.Handle(first, generation, b"")
                        self.send(rounds.Offer(generation, handle, False))
                        self.reach("offered")
                case rounds.Roster(generation, segments):
                    yield rng.random() * latency
                    (handle,) = segments.values()
                    if handle.pid in self.cluster.died:
                        self.send(rounds.Formed(generation, sharing_failure="no such process"))
                    else:
                        self.home = handle
                        self.send(rounds.Formed(generation))
                    self.reach("formed")
                case m.Update():
                    yield rng.random() * latency
                    self.reach("stepping")
                    self.cluster.shared.writers.remove(self.address)
                    self.send(rounds.Applied())
                case grant:
                    assert not grant.append
                    return grant


WORKERS = {"local": Worker, "server": ServerWorker, "shared": SharedWorker}
