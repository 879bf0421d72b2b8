"""Simulated passes in which batches are cut, and the script may step its own optimizers.

One script stands for all the workers. So under `sync` the body runs once for each batch, on the
whole batch, exactly as it would in one process. Every lease of that batch is then answered without
tensors, and takes the virtual time of its worker's share and of its bytes.

A script that turns out to call `run.step` has its first batch done in this way too. Each lease of
that batch is then answered with the whole batch's gradient, and the rest goes piece by piece,
unless the body has collectives or a piece shows that the workers must meet.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.comm.virtual.exchange import VirtualExchange
from paceline.coordinator.messages import Span
from paceline.errors import UsageError
from paceline.state.devices import Later
from paceline.worker.committed import gradient_stamps
from paceline.worker.cutting.pieces import PieceTurn, load_initial
from paceline.worker.data.feed import EXHAUSTED, NO_ROWS, Feed, LocalFeed
from paceline.worker.data.rows import scaled
from paceline.worker.piecewise import PiecewisePass
from paceline.worker.pushes.passes import PushPass
from paceline.worker.spmd.collectives import Collectives
from paceline.worker.spmd.hooks import intercepting_backward
from paceline.worker.worker import Worker


@dataclass
class _HeldBatch:
    """The one in hand."""

    span: Span  # as the coordinator counts its rows
    size: int  # the rows that it has
    weight: float
    holder: tuple[int, bool]  # the worker of its first lease, and whether that is the main one
    began: float
    loss: Tensor | None = None  # of its first backward pass
    trained: bool = False
    carried: bool = False  # its gradient was added to one that an earlier batch had left
    sent: list[int] = field(default_factory=list)  # the gradients of all its allreduces
    uncounted: float = 0.0  # seconds in the body that are no part of forward and backward


class SharePass(PushPass):
    """Under a strategy that averages in the background, the body runs for each worker's share.

    The exchange steps that worker's optimizer with the gradient as the script has left it.
    """

    _IN_PIECES = ""  # these strategies refuse micro_batch=

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        if isinstance(feed, LocalFeed):
            raise UsageError(
                f"{worker.setting} does not go with local=True. Simulate sync, with which a live "
                "run of auto would stay, or local-sgd."
            )
        super().__init__(worker, feed, weigh)

    def _weigh_piece(self, batch: Any) -> None:
        super()._weigh_piece(batch)
        if self._cut:
            self._cut.may_edit = True


class VirtualPass(PiecewisePass):
    _can_meet = True

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        assert isinstance(worker.exchange, VirtualExchange)
        self._exchange, self._world = worker.exchange, worker.exchange.world
        self._hand: _HeldBatch | None = None
        self._unsent: set[int] = set()  # gradients that `run.no_sync()` has held back
        self._in_backward = False

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        hand, worker, start = self._hand, self._worker, perf_counter()
        if hand is None:
            return super().optimizer_step(number, step)
        worker.choose_form("script")
        parameters, earlier = worker.context.replica.parameters, hand.trained
        if not hand.trained:  # the script has assigned the gradients
            self._unsent.update(
                i for i in worker.indices_of(number) if parameters[i].grad is not None
            )
            self._sample_gradients()
        self._send(hand)
        hand.trained = True
        try:
            return worker.step_optimizer(number, step)
        finally:
            hand.uncounted += (perf_counter() - start) * earlier  # or a closure has done the work

    def _commit(self, metrics: Later[dict[str, float]]) -> None:
        hand, worker = self._hand, self._worker
        if hand is None:
            return super()._commit(metrics)
        worker.guards.note_weights()  # a body that runs once for the batch may set them
        replica = worker.context.replica
        gradients = {each: each.grad for each in replica.parameters if each.grad is not None}
        buffers = {index: replica.live(index).clone() for index in replica.changed_buffers()}
        worker.context.gradients.reset()
        self._started += hand.uncounted

        def answer(span: Span) -> None:
            if hand.carried:  # `run.step` would have dropped the earlier gradient
                self._finish_unstepped()
                return
            for parameter, gradient in gradients.items():
                parameter.grad = gradient.detach().clone()
            for index, value in buffers.items():
                replica.live(index).copy_(value)
            self._count_piece(metrics)
            self._finish_piece()

        self._answer_leases(hand, answer)

    def total(self, values: list[float], mean: bool) -> list[float]:
        return values if self._hand else super().total(values, mean)

    def collectives(self, user: str) -> Collectives | None:
        self._worker.must_meet |= bool(self._hand)
        return None if self._worker.must_meet else super().collectives(user)

    @property
    def steps_made(self) -> int:
        return self._worker.steps + bool(self._hand and self._hand.trained)

    def _run(self) -> Iterator[Any]:
        worker = self._worker
        while self._pieces and not worker.session.stopped:
            yield from self._run_batches() if worker.runs_every_batch else super()._run()

    def _goes_on_in_pieces(self) -> bool:
        return not self._worker.runs_every_batch and super()._goes_on_in_pieces()

    def _give_up_piece(self, cut: PieceTurn) -> None:
        super()._give_up_piece(cut)
        while self._pieces and not self._leases.grant.must_meet:  # the batch's other leases
            self._ask_to_meet()
        load_initial(self._turn, [self._initial])
        self._worker.must_meet = True

    def _run_batches(self) -> Iterator[Any]:
        worker = self._worker
        with intercepting_backward(self._backward_pass, worker.script):
            while self._pieces and worker.runs_every_batch and not worker.session.stopped:
                if (batch := self._load_batch()) is EXHAUSTED or batch is NO_ROWS:
                    continue
                yield batch
                del batch
                self._after_body()
                if self._hand:
                    self._finish_batch(self._hand)

    def _load_batch(self) -> Any:
        worker, session, span = self._worker, self._worker.session, self._pieces[0]
        if not self._world.measures:  # which lends a part of a batch in order to time that
            span = Span(span.batch, 0, round(span.size / self._feed.share_of(span)))
            self._feed.cut(span, [])
        self._enter_piece(span)
        batch, self._size = self._feed.load(span)
        if batch is EXHAUSTED or batch is NO_ROWS:
            self._piece, self._contribution.exhausted = None, batch is EXHAUSTED
            self._pieces.clear()
            self._feed.report(self._contribution)
            self._hand_over()
            return batch
        holder = session.rank, session.is_main
        self._hand = _HeldBatch(span, self._size, self._weight_of(batch), holder, self._started)
        main = self._world.team.main
        session.become(session.rank if main is None else main, True)
        worker.guards.steps.begin_piece()
        return batch

    def _backward_pass(self, run: Callable[[], Any], root: Tensor | None) -> Any:
        hand, worker = self._hand, self._worker
        if hand is None or self._in_backward:
            return run()
        if worker.form == "unknown" and not hand.trained:
            left = [each.grad for each in worker.context.replica.parameters]
            hand.carried = any(each.to_dense().any() for each in left if each is not None)
        before, self._in_backward = gradient_stamps(worker.context.replica), True
        try:
            result = run()
        finally:
            self._in_backward = False
        stamps = zip(before, gradient_stamps(worker.context.replica), strict=True)
        if made := [index for index, (old, new) in enumerate(stamps) if old != new]:
            hand.loss = hand.loss if hand.trained else root
            hand.trained, start = True, perf_counter()
            self._unsent.update(made)
            if not worker.no_sync:
                self._send(hand)
            self._sample_gradients()
            hand.uncounted += perf_counter() - start
        return result

    def _send(self, hand: _HeldBatch) -> None:
        hand.sent += sorted(self._unsent)
        self._unsent.clear()

    def _sample_gradients(self) -> None:
        """The planner times codecs and servers on the gradients that are held."""
        context = self._worker.context
        for index, parameter in enumerate(context.replica.parameters):
            if self._world.measures and parameter.grad is not None:
                context.gradients.held[index] = parameter.grad.detach().clone()

    def _finish_batch(self, hand: _HeldBatch) -> None:
        worker, replica = self._worker, self._worker.context.replica
        seconds = perf_counter() - hand.began - hand.uncounted
        metrics = {} if hand.loss is None else {"loss": hand.loss.item()}
        worker.guards.check_structure()
        buffers = replica.changed_buffers() if hand.trained or worker.form == "script" else []
        replica.commit_buffers(buffers)

        def answer(span: Span) -> None:
            made, self._piece = self._contribution, None
            made.busy, made.attends = seconds, worker.attends
            if hand.trained:
                made.samples, made.made = self._size, "gradient"
                made.weight = made.unit = self._weight
                made.touched = hand.sent + buffers
                worker.metrics.add(metrics, self._weight, made)
            else:
                made.skipped = self._size
            self._reports.add_measures(made, span, worker.exchange.count_bytes)
            made.touched = []  # the script has made the update already
            worker.exchange.submit(made)
            self._await_lease()

        self._answer_leases(hand, answer)
        evaluator = worker.evaluator
        if evaluator and (self._over or evaluator.due(worker.steps)):
            evaluator.now(worker.steps)

    def _answer_leases(self, hand: _HeldBatch, answer: Callable[[Span], None]) -> None:
        """Every lease of the batch, with those that are lent again after a death."""
        self._hand, self._exchange.spmd = None, True
        self._worker.session.become(*hand.holder)
        try:
            while True:
                self._piece = span = self._pieces.popleft()
                start, stop = scaled(span, hand.span.size, hand.size)
                self._size = hand.size if self._world.measures else stop - start
                self._weight = hand.weight * self._size / max(hand.size, 1)
                answer(span)
                more = self._pieces and self._pieces[0].batch == hand.span.batch
                if self._world.measures or not more:
                    return
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._exchange.spmd = False

    def _leave_body(self) -> None:
        """The script has left its loop. A batch that it has trained on still counts."""
        worker, hand = self._worker, self._hand
        if hand is None or self._failure:
            return
        if hand.trained and worker.form == "script":
            self._finish_batch(hand)
        else:
            self._hand = None
            worker.session.become(*hand.holder)
