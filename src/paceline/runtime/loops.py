"""The script's loops over epochs and batches: where each begins, and which are skipped."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from paceline.core.messages import Plan
from paceline.errors import UsageError
from paceline.exchange.split.worker import SplitExchange
from paceline.runtime import order as orders
from paceline.runtime.feed import DatasetFeed, Feed, LocalFeed, prefetch_depth
from paceline.runtime.passes import Pass, Worker
from paceline.runtime.places import CallSite, Place, Places
from paceline.runtime.split_passes import SplitPass

_SAME_EPOCH = "the epoch that they are in (all must leave a loop over run.epochs, or use run.stop)"


class Loops:
    def __init__(self, worker: Worker) -> None:
        self.open = False  # whether the script is inside the run's block
        self.current: Pass | None = None
        self.places = worker.continuity.places if worker.continuity else Places()
        self.site: CallSite = ("", 0, 0)  # of the latest call of `epochs` or `batches`
        self.first_steps = 0  # those that were committed before this process took part
        self._worker = worker
        self._session = worker.session
        self._continuity = worker.continuity
        self._epoch = 0
        self._last_epoch: int | None = None  # known inside a loop over `epochs`

    @property
    def in_pass(self) -> bool:
        return bool(self.current and not self.current.left)

    @property
    def behind(self) -> bool:
        """Whether the script has yet to reach the pass at which the run stands."""
        return bool(self._continuity and self._continuity.behind)

    def epochs(self, epochs: range) -> Iterator[int]:
        loop = self._begin()
        try:
            for epoch in epochs:
                self.rest()
                if self._session.stopped:
                    return
                self._epoch, self._last_epoch = epoch, epochs[-1]
                place = [*loop, epoch if epochs.step > 0 else -epoch]
                if self.places.skips(place):
                    continue
                if self._continuity:
                    self._continuity.begin_epoch()
                    self.places.skipping = False
                with self.places.inside(place):
                    yield epoch
        finally:
            self._last_epoch = None

    def shared(
        self, loader: Any, epochs: int, weight: Any, loop: Place | None = None
    ) -> Iterator[Any]:
        loop, session = self._begin(loop), self._session
        if self._continuity:
            self._continuity.shufflers.meet(loader)
        if self._skips(loop, epochs):
            return
        done = self._done_before(loop, epochs)
        first = self._epoch
        last = first + epochs - 1 if epochs > 1 else self._last_epoch
        traits = orders.dataset_traits(loader.dataset) if session.parts else {}
        traits |= {"batches an epoch": str(len(loader)), "the last epoch": str(last)}
        while done < epochs and not session.stopped:
            own, seeds = self._order(loader, epochs - done, traits)
            ends = own.epoch_ends
            plan = Plan(own.sizes, first + done, ends, last, prefetch_depth(loader), [*loop, done])
            plan.last = last is not None and plan.epoch + len(ends) > last
            order = self._meet(plan, traits, own)
            if self._continuity and self._continuity.missed:
                yield from self.shared(loader, epochs, weight, loop)
                return
            if session.stopped or order is None:
                return
            if session.streams:  # each worker's loader processes get streams of their own
                seeds.manual_seed(int(torch.randint(2**62, (), device="cpu")))
            feed = DatasetFeed(loader, order, seeds, self._worker.micro_batch)
            done += len(order.epoch_ends)
            if (yield from self._train(feed, weight, first + done)):
                return
            if done < epochs:
                self.rest()

    def local(
        self,
        batches: Callable[[int], Iterator[Any]],
        epochs: int,
        weight: Any,
        loader: object,
        loop: Place | None = None,
    ) -> Iterator[Any]:
        loop, session, traits = self._begin(loop), self._session, {"data": "local"}
        if session.stopped or self._skips(loop, epochs):
            return
        taken = 0
        if self._continuity and (bookmark := self._continuity.bookmark):
            self._done_before(loop, epochs)
            self._continuity.take_over(traits)
            taken = bookmark.taken.get(session.rank, 0)
        plan = Plan(None, self._epoch, [0], self._last_epoch, place=[*loop, 0])
        plan.last = epochs > 1 or self._epoch == self._last_epoch
        self._meet(plan, traits, None)
        if self._continuity and self._continuity.missed:
            yield from self.local(batches, epochs, weight, loader, loop)
        elif not session.stopped:
            if self._continuity:
                self._continuity.begin_local(loader)
            feed = LocalFeed(batches, lambda: session.rank)
            feed.skip(taken)
            yield from self._train(feed, weight, self._epoch + epochs)

    def settle(self) -> None:
        """If the script has left a loop over batches, end that pass."""
        if self.current and self.current.left:
            self.current.end()
            self.current = None

    def rest(self) -> None:
        self.require_open()
        if self.current:
            self.current.left = True
        self.settle()
        self._session.rest()

    def require_open(self) -> None:
        if not self.open:
            raise UsageError("use the run inside its block: with paceline.join(...) as run:")

    def _begin(self, again: Place | None = None) -> Place:
        self.rest()
        loop = again or self.places.begin()
        if self._continuity:
            self.places.target = self._continuity.find_run()
            self._worker.steps = self.places.enter(loop, self.site, self._worker.steps)
        return loop

    def _skips(self, loop: Place, epochs: int) -> bool:
        skips = self.places.skips(loop)
        if skips and self._last_epoch is None:
            self._epoch += epochs
        return skips

    def _done_before(self, loop: Place, epochs: int) -> int:
        """The epochs of this loop that lie before the pass that is taken over."""
        if not (self._continuity and (bookmark := self._continuity.bookmark)):
            return 0
        done = bookmark.place[-1]
        if bookmark.place[:-1] != loop or done + len(bookmark.tally["epochs"]) > epochs:
            raise self.places.missed()
        self._epoch = bookmark.epoch - done
        return done

    def _order(
        self, loader: Any, epochs: int, traits: dict[str, str]
    ) -> tuple[orders.Order, torch.Generator]:
        continuity = self._continuity
        order = continuity.take_over(traits) if continuity and self.behind else None
        return (order, torch.Generator()) if order else orders.draw(loader, epochs)

    def _meet(
        self, plan: Plan, traits: dict[str, str], order: orders.Order | None
    ) -> orders.Order | None:
        worker, continuity = self._worker, self._continuity
        worker.guards.check_structure()
        traits = {_SAME_EPOCH: str(plan.epoch)} | traits
        if worker.evaluator and self._session.is_main:
            worker.evaluator.now(worker.steps)
        if continuity and continuity.joining:
            continuity.enter(traits)
        else:
            order = self._session.begin_pass(plan, traits, order)
        if continuity and not (self._session.stopped or continuity.missed):
            continuity.opened(traits, order)
        return order

    def _train(self, feed: Feed, weight: Any, next_epoch: int) -> Generator[Any, None, bool]:
        """Returns whether the pass was cut short."""
        if self._continuity and self.behind:
            self._continuity.caught_up()
            self.places.target, self.places.skipping = None, False
            self.first_steps = self._worker.steps
        if self._last_epoch is None:
            self._epoch = next_epoch
        kind = SplitPass if isinstance(self._worker.exchange, SplitExchange) else Pass
        self.current = this = kind(self._worker, feed, weight)
        yield from this.pieces()
        self.settle()
        return this.cut
