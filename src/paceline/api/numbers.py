"""The numbers that a script passes to its `Run`, and those that it gets back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.state.devices import Later, item_later


def whole(value: object, name: str, least: int) -> int:
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or index() < least:
        raise UsageError(f"{name} is {value!r}, but must be a whole number, at least {least}.")
    return int(index())


def metrics_of(loss: Any, metrics: dict[str, Any]) -> Later[dict[str, float]]:
    """From the arguments of `run.step`."""
    values = {name: _metric(name, value) for name, value in {"loss": loss, **metrics}.items()}
    return lambda: {name: float(value()) for name, value in values.items()}


def total_like(value: Any, name: str, total: Callable[[list[float]], list[float]]) -> Any:
    """The result of `run.sum` or `run.mean`, which is the `name`, in the value's type and shape."""
    try:
        tensor = torch.as_tensor(value).detach() if isinstance(value, Tensor) else None
        own = [float(value)] if tensor is None else tensor.double().flatten().tolist()
    except (TypeError, ValueError):
        raise UsageError(f"run.{name} takes a number or a tensor, not {value!r:.60}.") from None
    totals = total(own)
    if tensor is None:
        return round(totals[0]) if name == "sum" and isinstance(value, int) else totals[0]
    counts = torch.int64 if name == "sum" else torch.get_default_dtype()
    dtype = tensor.dtype if tensor.is_floating_point() else counts
    whole = torch.tensor(totals, dtype=torch.float64, device="cpu").to(dtype).view(tensor.shape)
    return whole.to(tensor.device, non_blocking=True)


def _metric(name: str, value: Any) -> Later[float]:
    try:
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            return item_later(value)
        known = float(value.item() if isinstance(value, Tensor) else value)
        return lambda: known
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"run.step's {name} must be one number, a mean, and is {what}.") from None
