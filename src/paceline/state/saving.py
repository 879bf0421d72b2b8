"""The final model as safetensors files. It is read one tensor at a time, wherever that is held."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.state import tensor_files

_SHARD = 1_000_000_000  # bytes, unless one tensor has more


def require_savable(model: nn.Module) -> None:
    """At `join`, rather than after all the training."""
    for name, tensor in tensors_of(model).items():
        if not tensor_files.dtype_of(tensor):
            raise UsageError(
                f"{name} is {tensor.dtype}, which model.safetensors cannot hold. Store it in "
                "another type, or with torch.view_as_real if it is complex. Or leave out --out, "
                "and save the model in the script."
            )


def tensors_of(model: nn.Module, omitted: Iterable[Tensor] = ()) -> dict[str, Tensor]:
    """Under the model's own keys. A tied tensor is under each, so that it loads strictly."""
    left_out = set(map(id, omitted))
    return {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) not in left_out
    }


def save_model(tensors: Mapping[str, Tensor], folder: Path, sharded: bool) -> Iterator[Path]:
    """Yields each file once it is written, and last the one by which the others are found.

    If it may be `sharded` and is large, the layout is that of Hugging Face's `save_pretrained`.
    """
    tensors = {k: t if t.layout == torch.strided else t.to_dense() for k, t in tensors.items()}
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if not tensor_files.dtype_of(tensor):
            raise OSError(f"safetensors has no type for {tensor.dtype}")
        if sharded and size and size + tensor.nbytes > _SHARD:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    count, places = len(shards), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        with (folder / name).open("wb") as file:
            tensor_files.write(file, *tensor_files.lay_out(shard))
        places |= dict.fromkeys(shard, name)
        yield folder / name
    if count > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        index = {"metadata": metadata, "weight_map": places}
        (path := folder / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2) + "\n"
        )
        yield path
