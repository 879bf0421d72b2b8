"""Calls of the script's model that only serve a check, and leave no trace."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from paceline.parallel.tensor.trial import traceless
from paceline.state import randomness

_DROPOUTS = {getattr(F, name) for name in dir(F) if "dropout" in name}


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    with (
        randomness.preserved(),
        traceless(model),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        _RowByRow(),
    ):
        yield


class _RowByRow(TorchFunctionMode):
    """Leaves dropout out. Batch norm sees a part by design, so here each row has its own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is F.batch_norm:
            return F.layer_norm(args[0], args[0].shape[1:]) + args[0].tanh()
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
