"""What Accelerate makes of a loader and an optimizer. The Trainer uses those too."""

from typing import Any


def plain_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def follow_step(optimizer: Any) -> None:
    """With a `GradScaler` it holds on to the `step` that its optimizer had before `join`."""
    if getattr(optimizer, "scaler", None) is not None:
        optimizer.__setstate__({})
