"""Where paceline comes between a script and torch: `backward()`, and `GradScaler.scale`."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.worker.spmd.script_state import ScriptState

Handler = Callable[[Callable[[], Any], Tensor | None], Any]
"""Is given a function that runs the backward pass, and the loss if that is one number."""


@contextmanager
def intercepting_backward(handler: Handler, script: ScriptState) -> Iterator[None]:
    """On this thread. `Tensor.backward` and `autograd.backward` both end in the function that is
    replaced, however the script has imported them. `autograd.grad` is left alone."""
    engine, thread = torch.autograd._engine_run_backward, threading.get_ident()

    def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
        run = partial(engine, roots, *arguments, **options)
        if not options.get("accumulate_grad") or threading.get_ident() != thread:
            return run()
        root = script.unscaled(roots[0]) if len(roots) == 1 else None
        if isinstance(root, Tensor) and root.numel() == 1 and root.is_floating_point():
            return handler(run, root.detach())
        return handler(run, None)

    if "torch._dynamo" in sys.modules:  # a compiled function may call backward()
        run_backward = torch.compiler.disable(run_backward)
    torch.autograd._engine_run_backward = run_backward  # type: ignore[assignment]
    try:
        yield
    finally:
        if torch.autograd._engine_run_backward is run_backward:
            torch.autograd._engine_run_backward = engine
