"""The final model as a safetensors file."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor, nn

from paceline.errors import UsageError


def require_savable(model: nn.Module) -> None:
    """At `join`, rather than after all the training."""
    tensors = [(k, v) for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)]
    for dtype, name in {value.dtype: key for key, value in reversed(tensors)}.items():
        try:
            save({name: torch.empty(2, dtype=dtype, device="cpu")})
        except (KeyError, SafetensorError, RuntimeError):
            raise UsageError(
                f"{name} is {dtype}, which model.safetensors cannot hold. Store it in another "
                "type, or with torch.view_as_real if it is complex. Or leave out --out, and save "
                "the model in the script."
            ) from None


def save_model(model: nn.Module, path: Path, omitted: Iterable[Tensor] = ()) -> None:
    """Under the model's own keys. A tied tensor is stored under each, so that it loads strictly."""
    left_out = set(map(id, omitted))
    named = model.named_parameters(remove_duplicate=False)
    skipped = {name for name, parameter in named if id(parameter) in left_out}
    tensors: dict[str, Tensor] = {}
    storages = set()
    for key, value in model.state_dict().items():
        if isinstance(value, Tensor) and key not in skipped:
            tensor = value.detach().to_dense().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[key] = tensor.clone() if storage in storages else tensor
            storages.add(storage)
    try:
        path.touch()
        usual = path.stat().st_mode
        save_file(tensors, path, metadata={"format": "pt"})
        with suppress(OSError):  # not every file system has modes
            path.chmod(usual)  # safetensors makes a file that only its owner can read
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except SafetensorError as error:
        raise OSError(str(error)) from None
    except KeyError as error:
        raise OSError(f"safetensors has no type for {error}") from None
