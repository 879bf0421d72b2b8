"""The script's loops over epochs and batches: where each begins, and which are skipped.

`run.epochs` ends with a *closing pass* of no batches, so that the last epoch's code is followed by
a checkpoint like any other. Where only the script knows which pass is its last, workers note their
small state as each pass ends, and write that checkpoint at the exit.

A generator cannot tell `break` from an exception. So a worker that leaves its loop puts the pass on
hold, and its next call on the run shows which it was.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import islice
from operator import length_hint
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.comm.group import GroupExchange
from paceline.comm.local import LocalExchange
from paceline.comm.virtual.background import VirtualBackground
from paceline.comm.virtual.exchange import VirtualExchange
from paceline.coordinator.ledger import ENDLESS
from paceline.coordinator.messages import Plan
from paceline.errors import UsageError
from paceline.parallel.exchange.worker import SplitExchange
from paceline.state import randomness
from paceline.state.schedulers import held_still
from paceline.strategies import Sandblaster
from paceline.worker.checks.schedule_length import require_room_for_all
from paceline.worker.data import order as orders
from paceline.worker.data.feed import DatasetFeed, Feed, LocalFeed, SpareBatches, prefetch_depth
from paceline.worker.data.rows import RowFinder, time_first_layer
from paceline.worker.data.streams import Reader, StreamFeed
from paceline.worker.endings import is_breaking
from paceline.worker.passes import Pass
from paceline.worker.pushes.passes import PiecePass, PushPass
from paceline.worker.resume.places import CLOSING, CallSite, Place, Places
from paceline.worker.solo_passes import SoloPass
from paceline.worker.split_passes import SplitPass
from paceline.worker.spmd.batch_norm import least_rows
from paceline.worker.spmd.passes import SpmdPass
from paceline.worker.virtual_passes import SharePass, VirtualPass
from paceline.worker.worker import Worker

_SAME_EPOCH = "the epoch that they are in (all must leave a loop over run.epochs, or use run.stop)"


class Loops:
    def __init__(self, worker: Worker) -> None:
        self.open = False  # whether the script is inside the run's block
        self.current: Pass | None = None
        self.places = worker.recovery.places if worker.recovery else Places()
        self.site: CallSite = ("", 0, 0)  # of the latest call of `epochs` or `batches`
        self.first_steps = 0  # those that were committed before this process took part
        self.complete = False  # the last loop that trained knew its epochs, and has run them all
        self.nothing_left = False  # the run had finished before, and the script asks for no more
        self.repeating = False  # the script has a batch that does not count: see `_repeat`
        self.has_been_idle = False  # a loop over batches has ended without a gradient
        self._worker = worker
        self._session = worker.session
        self._recovery = worker.recovery
        self._epoch = 0
        self._epoch_of_pass = 0
        self._least_rows = 0
        self._epochs: range | None = None  # inside a loop over `epochs`
        self._left_epochs = (
            False  # by `break` or by an exception. A later call shows it was `break`
        )
        self._owed: Iterator[Any] | None = None  # a pass with nothing left, yet to be taken over
        self._spares = SpareBatches()
        self._feed_in_use: Feed | None = None  # by `current`
        self._following: tuple[Place, StreamFeed] | None = None  # the stream that is taken over

    @property
    def in_pass(self) -> bool:
        return bool(self.current and not self.current.left)

    @property
    def in_added_batch(self) -> bool:
        """Whether the batch in hand has only a lost worker's rows, and is none of the loader's."""
        current, feed = self.current, self._feed_in_use
        if not (isinstance(current, SpmdPass) and feed and self.in_pass):
            return False
        return feed.is_added(current.share.batch)

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the pass at which the run stands."""
        return bool(self._recovery and self._recovery.behind)

    @property
    def interrupted(self) -> bool:
        """Whether an exception that arrives now has come out of a loop."""
        in_batches = self.current and not self.current.broken_off
        return bool(in_batches or self._epochs or self._left_epochs)

    def epochs(self, epochs: range) -> Iterator[int]:
        loop, outer = self._begin(), self._epochs
        sign = 1 if epochs.step > 0 else -1
        last = [*loop, sign * epochs[-1]] if epochs else self.places.closed(loop)
        if last and last == self.places.closed(loop):
            self._leave_if_finished(loop)
        try:
            for epoch in epochs:
                self.rest()
                self._epochs, place = epochs, [*loop, sign * epoch]
                if (closed := self.places.closed(loop)) and closed < place:
                    self._close_loop(closed)
                if self._session.stopped:
                    return
                self._epoch = epoch
                if self.places.skips(place):
                    continue
                if self._recovery:
                    self._recovery.begin_epoch()
                    # An epoch that is done is gone through once more, for its variables and its
                    # data. Its results are needed only if no other epoch follows.
                    self.places.skipping = place == closed and place != last
                with self.places.inside(place):
                    yield epoch
            if last and self._recovery and (self._recovery.writer or self.behind):
                self._close_loop(last)
            self.complete = outer is None
        except GeneratorExit:
            self._left_epochs, self.complete = not is_breaking(sys._getframe()), False
            if closed := self.places.closed(loop):  # the run's state is yet to be taken over
                self._owed = map(self._close_loop, [closed])
            raise
        finally:
            self._epochs = outer
            if self._recovery:
                self._recovery.data.end_epochs()

    def shared(
        self, loader: Any, epochs: int, weight: Any, check: bool, again: Place | None = None
    ) -> Iterator[Any]:
        loop, session, recovery = self._begin(again), self._session, self._recovery
        if recovery:
            recovery.data.begin_loop()
            recovery.shufflers.meet(loader)
            if check and recovery.replaying and not recovery.joining:
                feed: DatasetFeed | None
                feed = DatasetFeed(loader, *orders.draw(loader, 1), self._worker.micro_batch, None)
                records, dataset = recovery.samples_of_last_epoch(), loader.dataset
                recovery.data.verify_finished(records, loop, orders.dataset_traits(dataset), feed)
                feed.close()
            most = self._worker.most_rows or self._worker.memory.limit
            spare_of = partial(self._spares.of, loader, recovery.workers, most)
            if self._skips(loop, epochs):
                yield from self._repeat(spare_of())
                return
            if not again and recovery.is_spent(epochs):
                self._leave_if_finished(loop)
                yield from self._repeat(
                    spare_of(), self.shared(loader, epochs, weight, check, loop)
                )
                return
            yield from self._to_the_runs_call(spare_of)
        done = self._done_before(loop, epochs)
        first = self._epoch
        last = first + epochs - 1 if epochs > 1 else self._last_epoch
        dataset = orders.dataset_traits(loader.dataset) if session.parts else {}
        traits = dataset | {"batches an epoch": str(len(loader)), "the last epoch": str(last)}
        while done < epochs and not session.stopped:
            own, seeds = self._order(loader, epochs - done, traits)
            plan = self._plan(own.sizes, first + done, own.epoch_ends, last, [*loop, done])
            plan.prefetch, plan.checks_data = prefetch_depth(loader), check and bool(recovery)
            plan.last = last is not None and plan.epoch + len(own.epoch_ends) - 1 == last
            feed = self._feed(loader, own, seeds, plan) if self.behind else None
            if recovery and feed and check:
                recovery.data.verify(loop, dataset, feed, recovery.joining)
            order = self._meet(plan, traits, own)
            if recovery and recovery.missed:
                yield from self.shared(loader, epochs, weight, check, loop)
                return
            if session.stopped or order is None:
                return
            feed = feed or self._feed(loader, order, seeds, plan)
            if recovery and check and not recovery.joining:
                recovery.data.agree(loop, dataset, feed)
            done += len(order.epoch_ends)
            if (yield from self._train(feed, weight, first + done)):
                return
            if done < epochs:
                self.rest()
        self.complete |= epochs > 1 and self._epochs is None

    def stream(
        self, source: Any, epochs: int, weight: Any, check: bool, again: Place | None = None
    ) -> Iterator[Any]:
        """Each of its epochs is a pass."""
        loop, session, recovery = self._begin(again), self._session, self._recovery
        if recovery:
            recovery.data.begin_loop()
            if isinstance(source, DataLoader) and orders.has_length(source):
                recovery.shufflers.meet(source)
        if self._skips(loop, epochs):
            # An iterator would lose the batch that it lent.
            yield from self._repeat(() if isinstance(source, Iterator) else islice(source, 1))
            return
        done = self._done_before(loop, epochs)
        first = self._epoch
        last = first + epochs - 1 if epochs > 1 else self._last_epoch
        traits = {"data": "a stream", "the last epoch": str(last)}
        while done < epochs and not session.stopped:
            plan = self._plan(None, first + done, [ENDLESS], last, [*loop, done])
            plan.last, plan.checks_data = plan.epoch == last, bool(recovery)
            feed = self._followed(source, check, plan.place)
            if recovery and recovery.cursor:
                spare = feed.spare(recovery.cursor.batches, recovery.workers) if feed else None
                if spare is not None and not again and done + 1 == epochs:
                    self._leave_if_finished(loop)
                    yield from self._repeat(spare, self.stream(source, epochs, weight, check, loop))
                    return
                if feed:
                    yield from self._to_the_runs_call(partial(feed.last_piece, recovery.workers))
                recovery.take_over(traits)
            elif not recovery:
                feed = self._begin_stream(source, False, plan.place)
            plan.rows = feed.planned if feed else 1
            self._meet(plan, traits, None)
            if recovery and recovery.missed:
                yield from self.stream(source, epochs, weight, check, loop)
                return
            if session.stopped:
                return
            # Only now do all workers have the main worker's random stream.
            feed, self._following = feed or self._begin_stream(source, check, plan.place), None
            if recovery:
                recovery.begin_stream(feed.state)
            if recovery and not recovery.joining:
                plan.rows = feed.planned
                session.compare_data({}, plan)
            done += 1
            if (yield from self._train(feed, weight, first + done)):
                return
            if done < epochs:
                self.rest()
        self.complete |= epochs > 1 and self._epochs is None

    def local(
        self,
        batches: Callable[[int], Iterator[Any]],
        epochs: int,
        weight: Any,
        loader: object,
        check: bool,
        again: Place | None = None,
    ) -> Iterator[Any]:
        loop, session, traits = self._begin(again), self._session, {"data": "local"}
        if session.stopped:
            return
        # An iterator would lose the batch that it lent.
        spare = () if isinstance(loader, Iterator) else islice(batches(session.rank), 1)
        if self._skips(loop, epochs):
            yield from self._repeat(spare)
            return
        taken = 0
        if self._recovery and (cursor := self._recovery.cursor):
            self._done_before(loop, epochs)
            taken = cursor.taken.get(session.rank, 0)
            if not again and taken >= epochs * length_hint(loader, taken + 1) > 0:
                self._leave_if_finished(loop)
                yield from self._repeat(
                    spare, self.local(batches, epochs, weight, loader, check, loop)
                )
                return
            self._recovery.take_over(traits)
        plan = self._plan(None, self._epoch, [0], self._last_epoch, [*loop, 0])
        plan.last = epochs > 1 or self._epoch == self._last_epoch
        self._meet(plan, traits, None)
        if self._recovery and self._recovery.missed:
            yield from self.local(batches, epochs, weight, loader, check, loop)
        elif not session.stopped:
            if self._recovery:
                self._recovery.begin_local(loader)
            own = length_hint(loader) * epochs * len(self._epochs or [0])
            worker, checks = self._worker, check and bool(session.streams)
            schedulers = worker.context.optimizers.schedulers
            require_room = cache(lambda: require_room_for_all(schedulers, own, worker.workers))
            feed = LocalFeed(batches, lambda: session.rank, checks, require_room)
            feed.skip(taken)
            if not (yield from self._train(feed, weight, self._epoch + epochs)):
                self.complete |= epochs > 1 and self._epochs is None

    def around_body(self) -> AbstractContextManager[None]:
        """A batch of lost rows must not step a schedule, whose length may be fixed."""
        optimizers = self._worker.context.optimizers
        return held_still(optimizers) if self.in_added_batch else nullcontext()

    def settle(self) -> None:
        """If the script has left a loop over batches, end that pass."""
        if self._owed and not self.repeating:
            owed, self._owed = self._owed, None
            deque(owed, maxlen=0)
        if self.current and self.current.left:
            self.current.end()
            self.has_been_idle |= self.current.idle
            if not self.current.idle:
                self.complete = False
            elif self._epochs is None:  # validation is no epoch
                self._epoch = self._epoch_of_pass
            self.current = self._feed_in_use = None

    def rest(self) -> None:
        self.require_open()
        self._left_epochs = False
        if self.current:
            self.current.left = True
        self.settle()
        self._session.rest()

    def require_open(self) -> None:
        if not self.open:
            raise UsageError("the run has ended, with its block or at a later paceline.join.")

    @property
    def _last_epoch(self) -> int | None:
        return self._epochs[-1] if self._epochs else None

    def _begin(self, again: Place | None = None) -> Place:
        self.repeating = False
        self.rest()
        loop = again or self.places.begin()
        if self._recovery:
            self.places.target = self._recovery.find_run()
            self._worker.steps = self.places.enter(loop, self.site, self._worker.steps)
        return loop

    def _skips(self, loop: Place, epochs: int) -> bool:
        skips = self.places.skips(loop)
        if skips and self._epochs is None:
            self._epoch += epochs
        return skips

    def _repeat(self, spare: Iterable[Any], then: Iterator[Any] | None = None) -> Iterator[Any]:
        """For a loop that has nothing left, since the script may divide by its number of pieces.

        It gets a spare batch, on which `run.step` does nothing. Whatever else the body does to the
        training state is undone when the run's pass is taken over, as by `then`.
        """
        self._owed, self.repeating = then, True
        try:
            with self._recovery.repeating() if self._recovery else nullcontext():
                yield from spare
        finally:
            self.repeating = False
            self._worker.context.gradients.discard()
        then, self._owed = self._owed, None
        yield from then or ()

    def _to_the_runs_call(self, spare: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """A script that calls `next` gets spare batches until it is at the same call as the run."""
        indices = self._worker.script.variables.indices
        while self.behind and indices.needs_spare():
            yield from self._repeat(spare())

    def _leave_if_finished(self, loop: Place) -> None:
        """The checkpoint is from the end of this loop. The script's later code has run too."""
        if len(loop) == 1 and self._recovery and self._recovery.finished_before == "complete":
            self.nothing_left = True
            raise SystemExit(0)

    def _close_loop(self, last_epoch: Place) -> None:
        loop, recovery = self._begin([*last_epoch, CLOSING]), self._recovery
        if not recovery or self._session.stopped or self.places.skips(loop):
            return
        traits = {"data": "none, at the end of a loop over run.epochs"}
        if cursor := recovery.cursor:
            self._epoch = cursor.epoch
            recovery.take_over(traits)
        plan = Plan([], self._epoch, [0], self._epoch, place=[*loop, 0], closing=True)
        plan.last = not cursor
        self._meet(plan, traits, None)
        if recovery.missed:
            self._close_loop(last_epoch)
        elif not self._session.stopped:
            no_data = LocalFeed(lambda rank: iter(()), lambda: 0)
            deque(self._train(no_data, None, self._epoch), maxlen=0)

    def _done_before(self, loop: Place, epochs: int) -> int:
        """The epochs of this loop that lie before the pass that is taken over."""
        if not (self._recovery and (cursor := self._recovery.cursor)):
            return 0
        done = cursor.place[-1]
        if cursor.place[:-1] != loop or done + len(cursor.tally["epochs"]) > epochs:
            raise self.places.missed()
        self._epoch = cursor.epoch - done
        return done

    def _order(
        self, loader: Any, epochs: int, traits: dict[str, str]
    ) -> tuple[orders.Order, torch.Generator]:
        recovery = self._recovery
        order = recovery.take_over(traits) if recovery and self.behind else None
        return (order, torch.Generator()) if order else orders.draw(loader, epochs)

    def _plan(
        self, sizes: list[int] | None, epoch: int, ends: list[int], last: int | None, place: Place
    ) -> Plan:
        epochs = self._epochs
        first = epochs[0] if epochs and last == epochs[-1] else epoch - place[-1]
        return Plan(sizes, epoch, ends, last, 0, place, first_epoch=first, in_epochs=bool(epochs))

    def _feed(
        self, loader: Any, order: orders.Order, seeds: torch.Generator, plan: Plan
    ) -> DatasetFeed:
        worker, seed = self._worker, None
        if self._recovery:
            seed = self._recovery.seed_of(plan.place)
            seeds.manual_seed(randomness.derive(seed, "loader", self._session.rank, worker.steps))
        elif self._session.streams:  # in a simulation
            seeds.manual_seed(int(torch.randint(2**62, (), device="cpu")))
        plain = not (self._session.streams or worker.micro_batch)
        on_padding = None if worker.per_worker else worker.cutting.check.note_padding
        return DatasetFeed(loader, order, seeds, worker.micro_batch, seed, plain, on_padding)

    def _begin_stream(self, source: Any, check: bool, place: Place) -> StreamFeed:
        """The run's random stream goes to the data, and comes back at the end of the pass. The
        optimizers get a branch of it meanwhile, so that the data can be read again without them."""
        start, streams = None, self._session.streams
        if streams and type(source) not in (list, tuple):
            with streams.shared():
                start = randomness.capture()
                randomness.reseed(*place)
        feed = self._stream_feed(Reader(source, start, check))
        feed.begin()
        return feed

    def _followed(self, source: Any, check: bool, place: Place) -> StreamFeed | None:
        """If the run is in this pass, its stream, read up to there. A joiner may try again."""
        if not (self._recovery and (position := self._recovery.position)):
            return None
        if not (self._following and self._following[0] == place):
            self._following = place, self._stream_feed(Reader(source, None, check))
        with self._recovery.data.checking():
            self._following[1].follow(position, lambda: self._session.watchdog.enter("script"))
        return self._following[1]

    def _stream_feed(self, reader: Reader) -> StreamFeed:
        worker, streams = self._worker, self._session.streams
        strategy = worker.context.strategy
        splits = bool(streams) and strategy._cuts
        cuts = splits or bool(worker.most_rows)
        keeps = bool(streams) or not strategy._lockstep
        finder = RowFinder(time_first_layer(worker.context.replica.model))
        return StreamFeed(
            reader, finder, worker.most_rows or worker.memory.limit, keeps, cuts, streams
        )

    def _meet(
        self, plan: Plan, traits: dict[str, str], order: orders.Order | None
    ) -> orders.Order | None:
        worker, recovery = self._worker, self._recovery
        worker.guards.check_structure()
        plan.spmd = _kind_of_pass(worker) is SpmdPass and worker.runs_every_batch
        # It never falls, since the script may return to training mode only inside the loop.
        self._least_rows = max(self._least_rows, least_rows(worker.context.replica.model))
        plan.least_rows = 1 if worker.single_rows else self._least_rows
        traits = {_SAME_EPOCH: str(plan.epoch)} | traits
        if worker.evaluator and self._session.is_main:
            worker.evaluator.now(worker.steps)
        if recovery and recovery.joining:
            recovery.enter(traits)
        else:
            if recovery:
                recovery.save_new_scores()
            order = self._session.begin_pass(plan, traits, order)
        if recovery and not (self._session.stopped or recovery.missed):
            recovery.opened(traits, order, plan.place)
        return order

    def _train(self, feed: Feed, weight: Any, next_epoch: int) -> Generator[Any, None, bool]:
        """Returns whether the pass was cut short."""
        if self._recovery and self.behind:
            self._recovery.caught_up()
            self.places.target, self.places.skipping = None, False
            self.first_steps = self._worker.steps
        if self._epochs is None:
            self._epoch_of_pass, self._epoch = self._epoch, next_epoch
        self.current = this = _kind_of_pass(self._worker, feed)(self._worker, feed, weight)
        self._feed_in_use = feed
        if not isinstance(this, PushPass):  # the checkpoint may be of another strategy
            self._worker.context.optimizers.release_schedulers()
        yield from this.pieces()
        if self._recovery and not this.cut:
            self._recovery.closed()
        self.settle()
        return this.cut


def body_has_whole_gradient(worker: Worker) -> bool:
    return _kind_of_pass(worker) not in (SplitPass, PiecePass)


def _kind_of_pass(worker: Worker, feed: Feed | None = None) -> type[Pass]:
    exchange, strategy, codec = worker.exchange, worker.context.strategy, worker.context.codec
    cuts = strategy._cuts
    if isinstance(exchange, SplitExchange):
        return SplitPass
    if type(exchange) is LocalExchange:
        return SoloPass
    if cuts and isinstance(exchange, GroupExchange) and not (codec and codec._takes_momentum):
        return SpmdPass
    if isinstance(exchange, VirtualBackground):
        return SharePass
    if isinstance(exchange, VirtualExchange) and not worker.micro_batch:
        plain = cuts and exchange.modelled == "allreduce" and not codec
        if exchange.world.measures or (plain and not isinstance(feed, LocalFeed)):
            return VirtualPass
    return PiecePass if cuts or isinstance(strategy, Sandblaster) else PushPass
