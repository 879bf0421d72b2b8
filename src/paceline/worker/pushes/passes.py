"""Passes in which `optimizer.step()` does what `run.step` does: it is the push, or the local step.

The script's optimizers never step at that call. The body's gradient is handed to the strategy once
all of them have been called, or else when the body ends. Whatever the body does that this cannot
honour is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.errors import UsageError
from paceline.state import tree
from paceline.state.devices import Later, item_later
from paceline.strategies import Sandblaster, Sync
from paceline.torch_internals import tree_leaves
from paceline.worker.checks.guards import arguments_of
from paceline.worker.data.feed import Feed
from paceline.worker.piecewise import PiecewisePass
from paceline.worker.pushes.gradients import BodyGradients, WatchedGradients
from paceline.worker.pushes.schedulers import BodySchedulers
from paceline.worker.spmd.hooks import intercepting_backward
from paceline.worker.worker import Worker

_USE_SYNC = "use the default sync, in which every worker runs the body once for each batch"


@dataclass
class _Body:
    """The run of the loop's body that is in hand."""

    kept: dict[str, str]  # digests of the models in `keep=`, if this body is checked for changes
    losses: list[Tensor | None] = field(default_factory=list)  # of its backward passes
    stepped: set[int] = field(default_factory=set)  # the numbers of the optimizers
    gradients: dict[int, Tensor] = field(default_factory=dict)  # as the first of them stepped
    pushed: bool = False
    misplaced: bool = False  # a backward pass has run on the weights that `run.every` loaded


class PushPass(PiecewisePass):
    """A worker has a whole batch, so that the script may clip or unscale its gradient."""

    _IN_PIECES = ", pass micro_batch= to join and call run.step(loss) in place of optimizer.step()"

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        self._body: _Body | None = None
        self._bodies = 0
        self._in_backward = False
        self._gradients = self._body_gradients()
        self._schedulers = BodySchedulers(
            worker.context.optimizers, worker.setting, self._push_if_ready
        )

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        body, worker = self._body, self._worker
        self._require_sound()
        worker.choose_form("script")
        if body is None:  # as from `evaluate=`
            return super().optimizer_step(number, step)
        optimizer = worker.context.optimizers.members[number]
        result = self._run_closure(optimizer, step)
        self._check_step(body, number)
        if getattr(optimizer, "found_inf", False):  # a GradScaler leaves the skip to a fused step
            return result
        if not body.stepped:
            self._first_step(body)
        body.stepped.add(number)
        self._gradients.take(worker.indices_of(number), getattr(optimizer, "grad_scale", None))
        self._push_if_ready()
        return result

    def _commit(self, metrics: Later[dict[str, float]]) -> None:
        if self._body:  # the script's form was unknown when it began
            self._gradients.before_run_step()
            self._body = None
        super()._commit(metrics)

    def show_committed(self) -> None:
        if self._body:  # under `run.every` the main worker may update an average
            self._body.kept = {}
        super().show_committed()

    def _body_gradients(self) -> BodyGradients:
        return BodyGradients(self._worker.context.replica)

    def _run(self) -> Iterator[Any]:
        if self._worker.form == "run":
            yield from super()._run()
            return
        hooks = intercepting_backward(self._backward_pass, self._worker.script)
        with hooks, closing(self._schedulers):
            yield from super()._run()

    def _begin_piece(self, batch: Any) -> None:
        super()._begin_piece(batch)
        if self._worker.form != "run":
            self._bodies += 1
            self._body = _Body(self._kept_models() if self._bodies.bit_count() == 1 else {})
            self._gradients.begin_body()
            self._schedulers.begin_body()

    def _backward_pass(self, run: Callable[[], Any], root: Tensor | None) -> Any:
        body = self._body
        if body is None or body.pushed or self._in_backward:
            return run()
        if body.stepped:
            self._refuse_dependent_steps()
        if self._worker.summand and body.losses and root is not None:
            root = root + (body.losses.pop() or 0.0)
        body.losses.append(root)
        body.misplaced |= self._committed.shown
        self._gradients.before_backward()
        self._in_backward = True
        try:
            return run()
        finally:
            self._in_backward = False
            self._gradients.after_backward()

    def _run_closure(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """Torch's own optimizers call a closure once, and then step as they would without it."""
        arguments = [each for each in arguments_of(step) if each is not None]
        if not arguments:
            return None
        if arguments[1:] or not type(optimizer).__module__.startswith("torch.optim."):
            self._refuse(
                f"{type(optimizer).__name__}.step() was given an argument, which under "
                f"{self._worker.setting} cannot reach the process that makes the update. Call "
                f"backward() and then step() with no argument, or {_USE_SYNC}."
            )
        with torch.enable_grad():
            return arguments[0]()

    def _check_step(self, body: _Body, number: int) -> None:
        worker, gradients, setting = self._worker, self._gradients, self._worker.setting
        if self._in_backward:
            self._refuse(
                f"an optimizer stepped during backward(), and under {setting} a step hands over "
                "the whole gradient. Step it afterwards."
            )
        own = gradients.present(worker.indices_of(number)) if body.stepped else {}
        newer = any(each is not body.gradients.get(index) for index, each in own.items())
        if body.pushed or number in body.stepped or newer:
            self._refuse_dependent_steps()
        gradients.before_step()
        if gradients.carried:
            self._refuse(
                "the optimizer stepped with a gradient that an earlier batch had left in .grad. "
                f"Under {setting} a worker sees only some of the samples, so it cannot accumulate "
                "across batches. Call zero_grad() for every batch. To accumulate, give the loader "
                f"the larger batch{self._IN_PIECES}, or {_USE_SYNC}."
            )
        if body.misplaced:
            self._refuse(
                f"run.every loaded the committed weights before backward(), and under {setting} a "
                "batch must be computed on others. Call run.every after optimizer.step()."
            )
        if worker.scaler and not worker.scaler._per_optimizer_states:
            self._refuse(
                "join was given scaler=, and optimizer.step() would use the scaled gradient. Call "
                "run.step(loss) in its place."
            )

    def _first_step(self, body: _Body) -> None:
        self._schedulers.before_first_step()
        if len(self._worker.context.optimizers.members) > 1:
            body.gradients = self._gradients.present()
        if body.losses and (loss := body.losses[0]) is not None:
            metrics, value = self._worker.metrics, item_later(loss)
            weight, made = self._weight, self._contribution
            metrics.put_off(lambda: metrics.add({"loss": value()}, weight, made))

    def _push_if_ready(self) -> None:
        """The first push waits to learn which schedulers the body steps, and announces them."""
        body, optimizers = self._body, self._worker.context.optimizers
        if body and len(body.stepped) == len(optimizers.members) and not self._schedulers.undecided:
            self._push(body)

    def _push(self, body: _Body) -> None:
        guards = self._worker.guards
        body.pushed, body.gradients, self._leases.loss_scale = True, {}, 1.0
        with self._irrevocably():
            guards.check_structure()
            self._contribution.schedulers = self._schedulers.adopt_stepped()
            guards.note_positions()
            guards.unstepped = False
            if self._owns_settings():
                guards.note_settings()
            self._gradients.hand_over()
            with guards.steps.lifted():
                self._count_piece(dict)
                self._finish_piece()
            self._gradients.put_back()

    def _owns_settings(self) -> bool:
        """Whether a rate that the body has set by hand is the one that the update will use."""
        return False

    def _after_body(self) -> None:
        super()._after_body()
        body = self._body
        self._leave_body()
        if body and body.stepped:
            self._schedulers.require_stepped_once()
            self._require_unchanged(body.kept)

    def _leave_body(self) -> None:
        body, self._body = self._body, None
        if body is None or self._failure:
            return
        if not body.stepped:
            self._note_gradient()
            self._worker.guards.unstepped |= self._worker.context.gradients.present
        elif not body.pushed:
            self._push(body)
        self._gradients.put_away()

    def _kept_models(self) -> dict[str, str]:
        return {
            name: tree.digest(each.state_dict())
            for name, each in self._worker.keep.items()
            if hasattr(each, "state_dict")
            and each is not self._worker.context.replica.model
            and not isinstance(each, LRScheduler | GradScaler | Optimizer)
            and (isinstance(each, nn.Module) or _has_tensors(each.state_dict()))
        }

    def _require_unchanged(self, before: dict[str, str]) -> None:
        for name, digest in self._kept_models().items() if before else ():
            if digest != before.get(name, digest):
                self._refuse(
                    f"the loop's body changed keep[{name!r}]. Under {self._worker.setting} a "
                    "worker does not run the body once for every batch, so an average or a teacher "
                    f"would miss updates. Update it under `if run.every(1):`, or {_USE_SYNC}."
                )

    def _refuse_dependent_steps(self) -> NoReturn:
        self._refuse(
            "the loop's body went on to another gradient or another step after optimizer.step(), "
            f"as a GAN does. Under {self._worker.setting} a batch makes one update, and the body "
            "cannot wait for a part of it. Call every backward() first and then step each "
            f"optimizer once, or {_USE_SYNC}."
        )

    def _refuse(self, message: str) -> NoReturn:
        self._failure = UsageError(message)
        raise self._failure


class PiecePass(PushPass):
    """The script may not use `.grad`, which is that of a piece or, under `lbfgs`, must be true."""

    def _body_gradients(self) -> BodyGradients:
        return WatchedGradients(self._worker.context.replica, self._misuse())

    def _misuse(self) -> str:
        setting = self._worker.setting
        if isinstance(self._worker.context.strategy, Sandblaster):
            return (
                f"the script used .grad, and {setting} needs the true gradient of the loss. Remove "
                "any clipping. For a GradScaler, pass scaler= to join and call run.step(loss)."
            )
        return (
            f"the script used .grad, and under {setting} that is the gradient of one worker's "
            "rows, not of the batch. To clip, pass clip_norm= to join. For a GradScaler, pass "
            "scaler= to join, and call run.step(loss) in place of the scaler's unscale_, step and "
            f"update. For anything else, {_USE_SYNC}."
        )

    def _check_step(self, body: _Body, number: int) -> None:
        super()._check_step(body, number)
        if self._gradients.used:
            self._refuse(self._misuse())
        needs_loss = isinstance(self._worker.context.strategy, Sandblaster)
        if needs_loss and (len(body.losses) != 1 or body.losses[0] is None):
            self._refuse(
                f"{self._worker.setting} compares losses, and takes the batch's from backward(). "
                "Add the terms up to one number, and call backward() on that once."
            )

    def _push(self, body: _Body) -> None:
        worker = self._worker
        idle = set(range(len(worker.context.optimizers.members))) - body.stepped
        if any(self._has_gradient(worker.indices_of(number)) for number in idle):
            self._refuse(
                f"the loop's body stepped only some of its optimizers, and under {worker.setting} "
                "other workers may step others for the same update. Step all of them for every "
                f"batch, or {_USE_SYNC}."
            )
        self._contribution.indivisible = isinstance(worker.context.strategy, Sync)
        super()._push(body)

    def _has_gradient(self, indices: list[int]) -> bool:
        return bool(self._gradients.present(indices))


def _has_tensors(state: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(state))
