"""What every process of a group does on the lead's orders, the lead included."""

import os
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.coordinator.rounds import FollowerError, Roster
from paceline.errors import RunFailed, UsageError, WorkerSetAside, headline
from paceline.net.loop import background
from paceline.parallel.base import LEAD, Arrangement, Runner, Station, Task
from paceline.parallel.exchange import holders, moving
from paceline.parallel.exchange.lane import Lane
from paceline.parallel.exchange.modes import Modes, News
from paceline.parallel.exchange.share import ParameterShare, State
from paceline.parallel.exchange.sums import GradientSums, collect
from paceline.parallel.exchange.ties import Ties
from paceline.recovery.checkpoint.parts import CheckpointPart
from paceline.state import randomness
from paceline.state.devices import is_gpu
from paceline.state.free_memory import headroom, is_out_of_memory
from paceline.state.gradients import all_finite
from paceline.state.layout import return_freed_memory
from paceline.state.optimizers import clip_factor, scale_all_, total_squared_norm

_LAST_WAIT = 5.0  # seconds


class GroupMember:
    """An order is the name of a public method, and its arguments."""

    share: ParameterShare  # once an arrangement has been adopted
    write_part: Callable[
        [str, CheckpointPart], None
    ]  # if the run has checkpoints. The lead hears the outcome

    def __init__(self, context: TrainContext, station: Station, runner: Runner, lane: Lane) -> None:
        self.station = station
        self.runner = runner
        self.lane = lane
        self.sums = GradientSums()
        self.modes = Modes(station, context.replica, context.optimizers, not runner.same_stream)
        self.task: Task | None = None  # on the lead
        self.unplaced: Callable[[str], State] = lambda name: {}  # likewise, for `scatter_state`
        self.on_rows = False  # the latest order needs less memory for fewer rows
        self._context = context
        self._mail = station.mail
        self._leads = station.mail.position == LEAD

    def obey(self, name: str, *arguments: Any) -> Any:
        owner = self.sums if name in ("add", "absorb", "discard", "reset") else self
        self.on_rows = name in ("arrange", "run")
        return getattr(owner, name)(*arguments)

    def arrange(self, news: News, seed: int) -> Arrangement | None:
        self.modes.learn(news, self._leads)
        with self._computing(seed):
            return self.runner.arrange(self.task)

    def adopt(self, encoded: bytes, seed: int = 0, pending: Collection[str] = ()) -> None:
        """Absent parameters come from their origin, with that seed, unless the lead sends them."""
        context, arrangement = self._context, msgspec.msgpack.decode(encoded, type=Arrangement)

        def first(name: str) -> Tensor:
            assert context.replica.lender
            origin = context.replica.lender.origin
            origin.seed = seed
            return origin.blank(name) if name in pending else origin.read(name)

        self.share = ParameterShare(
            context.replica, context.optimizers, arrangement.holdings, self._mail.position, first
        )
        self.runner.adopt(arrangement, self.share)
        if not self._leads:
            self.share.shed()
            for optimizer in context.optimizers.members:
                optimizer.state.clear()

    def run(self, news: News, seed: int, timed: bool) -> None:
        """It ends with a report to the lead."""
        start, share = perf_counter(), self.share
        self.modes.learn(news, self._leads)
        if "trainable" in news or "attributes" in news:
            share.follow_trainable()
        self.sums.make_room(self.station.device)
        self.station.actions.clear()
        self.station.stalled = 0.0
        with self._computing(seed):
            self.runner.run(self.task)
        if timed and not self._leads:  # so that the timeline shows it
            self.runner.linger()
        gradients = {} if self.runner.steps else collect(share, self._mail)
        self.sums.latest = gradients
        actions = self.station.actions if timed else []
        report = {
            "touched": [share.indices[name] for name in gradients],
            "finite": all_finite(gradients.values()),
            "headroom": headroom([self.station.device]) if timed else 0.0,
            "buffers": self.modes.changed_buffers(),
            "attributes": self.modes.attributes.writes(),
            "computed": sum([a.stop - a.start for a in self.station.actions])
            - self.station.stalled,
            "actions": [[*each[:3], each.start - start, each.stop - start] for each in actions],
        }
        self._mail.post(LEAD, "report", report)
        if not self._leads:
            self.runner.linger()

    def regroup(self, roster: bytes) -> None:
        self.lane.regroup(msgspec.msgpack.decode(roster, type=Roster))

    def reduce(
        self,
        attempt: int,
        indices: list[int],
        divisor: float,
        weight: float,
        buffers: list[int],
        in_place: bool,
    ) -> None:
        """`weight` is 0 if this group has no part in the sum. It has changed the `buffers`.

        A sum `in_place` uses the gradient up, so that a later attempt cannot have it.
        """
        replica, wanted = self._context.replica, set(indices)
        shapes: dict[str, tuple[Any, Tensor]] = {}
        if hasattr(self, "share"):
            for name, tensor in self.share.tensors.items():
                if self.share.indices.get(name) in wanted:
                    holding = self.share.holdings[name]
                    shapes[name] = (holding.members, holding.dim is None), tensor
        terms = {
            name: gradient.to("cpu", copy=not in_place).mul_(self.sums.unit / divisor)
            for name, gradient in (self.sums.held if weight else {}).items()
        }
        if in_place:
            self.sums.reset()
        for index in replica.buffers if self._leads else ():
            if index in wanted and (entry := replica.layout.entries[index]).averaged:
                shapes[entry.name] = "buffers", replica.committed[index]
                if weight and index in buffers:
                    terms[entry.name] = replica.live(index).cpu() * (weight / divisor)
        self.lane.reduce(attempt, shapes, terms)

    def step(
        self, news: News, touched: list[int], factor: float, reduced: bool, seed: int | None
    ) -> None:
        """`seed` is for a step that may draw random numbers. The lead has the run's stream."""
        start, share, wanted = perf_counter(), self.share, set(touched)
        self.modes.learn(news, self._leads)
        sources = self.lane.totals if reduced else self.sums.held
        self.lane.totals = {}
        self.sums.reset()  # which frees the device's memory for the totals
        gradients = {
            name: value.to(share.tensors[name].device)
            for name, value in sources.items()
            if share.indices.get(name) in wanted
        }
        waited = 0.0
        if (limit := self._context.clip_norm) is not None:
            mine = total_squared_norm(
                [g for name, g in gradients.items() if share.speaks_for(name)]
            )
            asked = perf_counter()
            factor *= clip_factor(sum(self._mail.all_gather(float(mine))) * factor**2, limit)
            waited = perf_counter() - asked
        scale_all_(list(gradients.values()), factor)
        if seed is not None and not self._leads:
            randomness.seed_all(seed + self._mail.position)
        share.step(gradients)
        self._context.clocks.computing += perf_counter() - start - waited
        if self.station.pace:
            self.station.pace(perf_counter() - start - waited)

    def scatter_weights(self, names: list[str]) -> None:
        moving.scatter_weights(self.share, self._mail, names)

    def flush(self) -> None:
        """The weights are about to be read, into other memory than the gradients have left."""
        self.runner.flush()
        return_freed_memory()

    def answer(self, request: list[Any]) -> None:
        self._mail.post(LEAD, "answer", holders.answer(self.share, request))

    def gather_weights(self) -> None:
        self.flush()
        moving.gather_weights(self.share, self._mail)

    def gather_attributes(self, *wanted: Any) -> None:
        self.modes.attributes.gather(*wanted)

    def scatter_state(self) -> None:
        moving.scatter_state(self.share, self._mail, self.unplaced)

    def save(self, token: str, omitted: list[str], with_state: bool) -> None:
        """Write this process's part of a checkpoint."""
        share, left_out = self.share, set(omitted)
        names = list(filter(share.speaks_for, share.tensors))
        states = {name: share.state_of(name) for name in names if name in share.indices}
        part = CheckpointPart(
            model={name: share.tensors[name] for name in names if name not in left_out},
            state={name: state for name, state in states.items() if state and with_state},
            cuts={name: dim for name in names if (dim := share.holdings[name].dim) is not None},
        )
        self.write_part(token, part)
        moving.report_to_lead(self._mail, "part written")

    def set_aside(self, reason: str) -> None:
        raise WorkerSetAside(reason)

    @contextmanager
    def _computing(self, seed: int) -> Iterator[None]:
        """The lead draws the seed, so that its own stream is all that a checkpoint needs."""
        seed += 0 if self.runner.same_stream else self._mail.position
        device = self.station.device
        plain = torch.autocast(device.type, enabled=False) if self.station.autocast_type else None
        with randomness.preserved() if self._leads else nullcontext(), plain or nullcontext():
            torch.default_generator.manual_seed(seed)
            if is_gpu(device):
                torch.get_device_module(device).manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            self.modes.attributes.running = True
            try:
                yield
            finally:
                self.modes.attributes.running = False


def follow(member: GroupMember, ties: Ties, on_work: Callable[[], None]) -> None:
    """Returns when the lead has left the run in good order."""
    mail = ties.mail
    ties.lose = _exit_soon
    try:
        while orders := mail.take(LEAD, "orders"):
            on_work()
            for order in orders:
                member.obey(*order)
            del orders, order
    except Exception as error:
        if isinstance(error, RunFailed):
            raise
        if mail.failure or ties.ended.is_set():  # torch may have wrapped the error
            raise RunFailed(f"the worker's group has broken up: {error}") from None
        refusal, short = isinstance(error, UsageError), is_out_of_memory(error)
        ties.links[LEAD].send(FollowerError(headline(error), refusal, short, member.on_rows))
        ties.lose = lambda reason: None
        ties.ended.wait(_LAST_WAIT)  # the coordinator should hear the cause before the consequence
        raise
    finally:
        ties.ended.set()
        mail.close()
        ties.close()


def _exit_soon(reason: str) -> None:
    """A follower that is computing would not notice that its lead has gone."""
    background().later(_LAST_WAIT, lambda: os._exit(1))
