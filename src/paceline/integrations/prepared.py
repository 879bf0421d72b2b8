"""What Accelerate makes of a loader and an optimizer. The Trainer uses those too."""

from typing import Any

from torch.utils.data import SequentialSampler

from paceline.worker.data.order import is_indexed


def plain_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def shuffles(loader: Any) -> bool:
    source = plain_loader(loader)
    if not is_indexed(source):
        return False
    sampler = getattr(source.batch_sampler, "sampler", source.sampler)
    return not isinstance(sampler, SequentialSampler)


def follow_step(optimizer: Any) -> None:
    """With a `GradScaler` it holds on to the `step` that its optimizer had before `join`."""
    if getattr(optimizer, "scaler", None) is not None:
        optimizer.__setstate__({})
