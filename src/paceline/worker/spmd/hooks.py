"""Where paceline comes between a script and torch: `backward()`, and `GradScaler.scale`."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.worker.spmd.script_state import ScriptState


class Backward(partial[Any]):
    """A call of the autograd engine, whose first arguments are the roots and their cotangents."""

    nodes: Sequence[Any] = ()  # of the roots, before any scaler, if each is one number

    def summed(self) -> Any:
        """The node of a root whose cotangent is all ones, as if it were of `root.sum()`."""
        roots, cotangents = self.args[:2]
        ones = len(roots) == 1 and isinstance(roots[0], Tensor) and bool((cotangents[0] == 1).all())
        return roots[0].grad_fn if ones else None

    def scaled(self, factor: float) -> "Backward":
        roots, cotangents, *rest = self.args
        cotangents = tuple(each * factor for each in cotangents)
        return Backward(self.func, roots, cotangents, *rest, **self.keywords)


class Summand(NamedTuple):
    """A backward pass that is one of several: see `worker.spmd.summands`."""

    scale: float  # of its gradient, which is 1 on a worker that has the whole batch
    last: bool


Handler = Callable[[Backward, Tensor | None], Any]
"""Is given the backward pass to run, and the loss if that is one number."""


@contextmanager
def intercepting_backward(
    handler: Handler, script: ScriptState, on_grad: Handler | None = None
) -> Iterator[None]:
    """On this thread. `Tensor.backward` and `autograd.backward` both end in the function that is
    replaced, however the script has imported them. So does `autograd.grad`, for `on_grad`."""
    autograd = torch.autograd  # an abandoned loop may end after this module has been cleared
    engine, thread = autograd._engine_run_backward, threading.get_ident()

    def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
        run = Backward(engine, roots, *arguments, **options)
        chosen = handler if options.get("accumulate_grad") else on_grad
        if not chosen or threading.get_ident() != thread:
            return run()
        losses = [script.unscaled(root) for root in roots]
        if not all(_is_a_number(loss) for loss in losses):
            return chosen(run, None)
        run.nodes = [loss.grad_fn for loss in losses if loss.grad_fn]
        return chosen(run, losses[0].detach() if len(losses) == 1 else None)

    if "torch._dynamo" in sys.modules:  # a compiled function may call backward()
        run_backward = torch.compiler.disable(run_backward)
    autograd._engine_run_backward = run_backward  # type: ignore[assignment]
    try:
        yield
    finally:
        if autograd._engine_run_backward is run_backward:
            autograd._engine_run_backward = engine


def _is_a_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
