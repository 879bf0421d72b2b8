"""A choice's time for a loader batch: the real coordinator and policy, in virtual time.

It has no tensors, and `exchanges` says how long each message takes. A long pass is extrapolated
from a short one.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.cluster.description import Cluster, Pace
from paceline.cluster.topology import Topology
from paceline.comm.virtual.world import SERVER, World
from paceline.coordinator import messages as m
from paceline.coordinator.policy import Strategy
from paceline.sim.planner.exchanges import model_for
from paceline.sim.planner.profile import Choice, Option, Profile
from paceline.strategies import Sync, as_strategy
from paceline.strategies.background import AveragingPlan

_LEASES = 600  # in half a pass, unless that would be too few for each worker
_FULL = 0.7  # of a step, for something that all workers share
_LONG = 1_000_000  # batches of a loop whose length is unknown


@dataclass(frozen=True)
class Setting:
    profile: Profile
    cluster: Cluster
    servers: int = 1
    crowding: float = 1.0  # workers for each processor


@dataclass(frozen=True)
class Forecast:
    """Seconds for a loader batch. `step` is the sum of the next four, for the mean worker."""

    choice: Choice
    step: float
    compute: float
    wire: float
    codec: float
    waiting: float
    shared: dict[str, float]  # that the coordinator, a server and its link are in use
    plan: AveragingPlan | None = None  # by which workers average in the background, if they do

    @property
    def limit(self) -> str:
        """The one of those that is nearly always in use, if any is."""
        fullest = max(self.shared, key=self.shared.__getitem__)
        return fullest if self.shared[fullest] >= _FULL * self.step else ""


def rank(setting: Setting) -> list[Forecast]:
    """The fastest first. Shared weights need one host."""
    one_host = Topology(setting.cluster).one_host
    options = [o for o in setting.profile.options if one_host or o.exchange != "shared"]
    return sorted([forecast(setting, option) for option in options], key=lambda each: each.step)


def forecast(setting: Setting, option: Option) -> Forecast:
    """A long pass is not played out. It is a short one, whose second half is repeated."""
    profile, workers = setting.profile, len(setting.cluster.workers)
    strategy = as_strategy(option.choice.strategy)._resolved(0.01)
    if isinstance(strategy, Sync) and profile.batch is None:  # each brings a batch of its own
        strategy = dataclasses.replace(strategy, split=False)
    first, batches = _ForecastPass(setting, option, strategy, 0), profile.batches or _LONG
    if strategy._cuts:
        short = max(_LEASES // workers, 16 if workers <= 128 else 2)
        if not first.exchange.plan:  # shares are learnt once, and not in each pass
            batches = max(batches, 8 * short)
    else:
        round_ = workers * max(strategy._options().get(key, 1) for key in ("steps", "push"))
        short = round_ * max(_LEASES // round_, 1 if round_ > workers else 8)

    if batches > 2 * short:
        readings = zip(*first.play(2 * short), strict=True)
        totals = [end + (last - half) * (batches / short - 2) for half, last, end in readings]
    else:
        seeds = range(1, 2 * short // max(batches, workers))
        others = [_ForecastPass(setting, option, strategy, seed) for seed in seeds]
        passes = [each.play(batches)[-1] for each in (first, *others)]
        totals = [sum(column) / len(passes) for column in zip(*passes, strict=True)]
    step, *parts, server, coordinator, link = [total / batches for total in totals]
    compute, wire, codec = [part / max(workers, sum(parts) / step) for part in parts]
    shared = {"coordinator": coordinator, "server": server, "server's link": link}
    waiting = max(0.0, step - compute - wire - codec)
    barriers = first.exchange.between_passes() / (profile.batches or _LONG)
    return Forecast(
        option.choice,
        step + barriers,
        compute,
        wire + barriers,
        codec,
        waiting,
        shared,
        first.exchange.plan,
    )


class _ForecastPass:
    def __init__(self, setting: Setting, option: Option, strategy: Strategy, seed: int) -> None:
        profile, topology = setting.profile, Topology(setting.cluster)
        self._profile = profile
        self._crowding = setting.crowding
        self.exchange = model_for(profile, option, topology, setting.servers, setting.crowding)
        cluster = self.exchange.cluster
        self._machines = cluster.workers
        self._paces = [Pace(machine, seed, rank) for rank, machine in enumerate(cluster.workers)]
        self._world = world = World(cluster)
        world.coordinator.out.detailed = False
        settings = m.Settings(strategy.name, strategy._options(), option.exchange)
        world.send(m.Hello(0, {}, settings, m.Site("")))
        world.send(m.Arrive("join", {}))

    def play(self, batches: int) -> list[list[float]]:
        """The clock and `Spent`: as the middle batch and the last are lent, and at the end."""
        readings, marks = [], [batches - 1, batches // 2 - 1]
        world, exchange = self._world, self.exchange
        plan = m.Plan([self._profile.batch or 1] * batches, 0, [batches])
        world.send(m.Arrive("pass", {}, plan=plan))
        while world.for_server or not world.pass_over:
            if not world.for_server:
                world.step()
                continue
            match message := world.for_server.popleft():
                case m.Release(worker, grant):
                    if marks and grant.span and grant.span.batch >= marks[-1]:
                        marks.pop()
                        readings.append([world.now, *dataclasses.astuple(exchange.spent)])
                    self._work(worker, grant, exchange.release(worker, grant, world.now))
                case m.Update():
                    exchange.update(message, world.now)
                case m.Fold():
                    exchange.fold(world.now)
        return [*readings, [world.now, *dataclasses.astuple(exchange.spent)]]

    def _work(self, worker: int, grant: m.Grant, start: float) -> None:
        world, exchange, profile = self._world, self.exchange, self._profile
        if grant.span is None:
            world.at(start, world.finish_pass, worker)
            return
        size, machine = grant.span.size, self._machines[worker]
        part = size / (profile.batch or 1)
        measured = profile.compute(part) * self._crowding if size else 0.0
        # A stated time is that of a whole batch. Smaller pieces lose as much as they do here.
        batches = profile.compute(part) / profile.compute(1.0) if size else 0.0
        busy = self._paces[worker].busy(batches, measured)
        compute = (machine.compute * batches if machine.compute else measured) / machine.speed
        done = exchange.work(worker, grant, busy, start)
        made = m.Contribution(worker, size, float(size), 1.0, [0], {}, busy=busy, batches=part)
        world.at(done - exchange.lead(worker, grant, compute), self._push, made, grant, done)

    def _push(self, made: m.Contribution, grant: m.Grant, done: float) -> None:
        arrival = self.exchange.push(made.worker, grant, done, self._world.now)
        self._world.at(arrival, self._arrive, made, grant)

    def _arrive(self, made: m.Contribution, grant: m.Grant) -> None:
        taken = self.exchange.arrive(made.worker, grant, self._world.now)
        self._world.at(taken, self._world.tell, SERVER, made)


def best_exact(ranked: Sequence[Forecast]) -> Forecast | None:
    return next((each for each in ranked if each.choice.exact), None)
