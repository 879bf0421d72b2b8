"""A pass of a script without a launcher. If it steps by itself, its batches are only counted.

To tell the coordinator of each would add a quarter to a very small step. So over a dataset the pass
*runs ahead* of it, and has it catch up now and then, and whenever the script reads `run.metrics`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from paceline.coordinator.messages import Contribution, Span
from paceline.state import devices
from paceline.state.devices import Later
from paceline.strategies import Sync
from paceline.worker.data.feed import DatasetFeed, Feed
from paceline.worker.piecewise import PiecewisePass
from paceline.worker.solo import SoloChannel
from paceline.worker.spmd.hooks import intercepting_backward
from paceline.worker.worker import Worker

_MOST_AHEAD = 256  # batches


class SoloPass(PiecewisePass):
    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        self._stepped = False  # in the body in hand
        self._loss: Later[float] | None = None  # of its first backward pass
        self._losses: list[tuple[Later[float], float]] = []  # not yet in the metrics, with weights

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        self._worker.choose_form("script")
        self._stepped = self._keeps_buffers = True
        return self._worker.step_optimizer(number, step)

    @property
    def steps_made(self) -> int:
        return self._worker.steps + self._stepped

    def _run(self) -> Iterator[Any]:
        if self._worker.form == "run":
            yield from super()._run()
            return
        with intercepting_backward(self._backward_pass, self._worker.script):
            yield from super()._run()
            if super()._goes_on_in_pieces():
                yield from self._run_ahead()
                yield from super()._run()

    def _goes_on_in_pieces(self) -> bool:
        return super()._goes_on_in_pieces() and not self._can_run_ahead()

    def _can_run_ahead(self) -> bool:
        """The last batch is left to the coordinator, which then ends the pass."""
        worker, feed = self._worker, self._feed
        plain = worker.form == "script" and worker.context.strategy == Sync()
        return (
            plain
            and isinstance(feed, DatasetFeed)
            and self._pieces[0].batch + 1 < len(feed.order.sizes)
        )

    def _run_ahead(self) -> Iterator[Any]:
        worker, feed, channel = self._worker, self._feed, self._worker.session.channel
        assert isinstance(feed, DatasetFeed) and isinstance(channel, SoloChannel)
        guards, optimizers, plan = worker.guards, worker.context.optimizers, channel.training.plan
        sizes, span, ends = feed.order.sizes, self._pieces.pop(), set(plan.epoch_ends)

        def catch_up() -> None:
            guards.check_structure()
            done, self._contribution = self._report_losses(), self._reports.blank(0.0)
            worker.metrics.follow(channel.training.skip_to(span, done, worker.steps))

        while span.batch + 1 < len(sizes) and not worker.session.stopped:
            later = range(span.batch + 1, min(span.batch + 1 + plan.prefetch, len(sizes)))
            feed.cut(span, [Span(number, 0, sizes[number]) for number in later])
            self._piece = span
            batch, self._size = feed.load(span)
            self._begin_piece(batch)
            guards.steps.begin_piece()
            yield batch
            del batch
            if self.left:
                self._after_body()
            guards.steps.body = None
            worker.steps += self._count_batch()
            span = Span(span.batch + 1, 0, sizes[span.batch + 1])
            worker.metrics.put_off(catch_up)
            if span.batch in ends or not span.batch % _MOST_AHEAD:
                worker.metrics.catch_up()
            if optimizers.schedulers:
                guards.check_structure()
                optimizers.schedule(worker.steps)
                guards.note_settings()
        worker.metrics.catch_up()
        self._pieces.extend(feed.cut(span, []))

    def _backward_pass(self, run: Callable[[], Any], root: Tensor | None) -> Any:
        self._worker.script.note_backward(accumulates=False)
        if self._piece and self._loss is None and root is not None:
            self._loss = devices.item_later(root)
        return run()

    def _begin_piece(self, batch: Any) -> None:
        self._loss = None
        if self._worker.form == "run":
            super()._begin_piece(batch)
        else:
            self._weight = self._weight_of(batch) if self._weigh else float(self._size)

    def _finish_piece(self) -> None:
        """If the script steps by itself, this is only for the end of its data."""
        if self._worker.form == "run":
            super()._finish_piece()
            return
        self._piece = None
        self._hand_over()

    def _leave_body(self) -> None:
        self._worker.metrics.catch_up()

    def _hold(self) -> None:
        if not self.left:
            self._leave_body()
        if self._piece and self._stepped and not self.left:  # the batch counts all the same
            self._finish_unstepped()
        super()._hold()

    def _finish_unstepped(self) -> None:
        if self._worker.form == "run":
            super()._finish_unstepped()
            return
        self._count_batch()
        self._report_losses()
        self._worker.guards.check_structure()
        self._hand_over()

    def _count_batch(self) -> bool:
        """Its body has ended. Returns whether it was a step."""
        made, trained = self._contribution, self._stepped or self._loss is not None
        if trained:
            made.samples, made.made = made.samples + self._size, "gradient"
            made.weight += self._weight
        else:
            made.skipped += self._size
        if self._loss:
            self._losses.append((self._loss, self._weight))
        self._piece, self._stepped = None, False
        return trained and bool(self._size)

    def _report_losses(self) -> Contribution:
        losses, self._losses = self._losses, []
        for loss, weight in losses:
            self._worker.metrics.add({"loss": loss()}, weight, self._contribution)
        return self._contribution
