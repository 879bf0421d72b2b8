"""What paceline knows of transformers and PEFT: where a base model's files are, and which files
`from_pretrained` needs. It imports neither, since a script that has such a model has done so."""

import copy
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from paceline.state.absent import is_absent
from paceline.state.frozen import digest_of

_WRAPPED = re.compile(  # what torch.compile and PEFT add to names, and leave out of files
    r"_orig_mod\.|\.(base_layer|original_module|modules_to_save\.\w+|default)(?=\.|$)"
)


def transformers_in(model: nn.Module) -> list[Any]:
    return _outermost(model, "transformers.modeling_utils", "PreTrainedModel")


def adapted_in(model: nn.Module) -> Any:
    """The model's one part that has PEFT's adapters, if it has exactly one."""
    found = _outermost(model, "peft.peft_model", "PeftModel") or [
        each for each in transformers_in(model) if getattr(each, "_hf_peft_config_loaded", False)
    ]
    return found[0] if len(found) == 1 else None


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Those that PEFT has added to layers, and the layers that hold them."""
    layers = [each for each in model.modules() if hasattr(each, "base_layer")]
    names = (
        (layer, name) for layer in layers for name in getattr(layer, "adapter_layer_names", ())
    )
    added = [getattr(layer, name) for layer, name in names]
    return {*layers, *(each for part in added for each in part.modules())}


def keys_in_files(model: nn.Module) -> dict[int, list[str]]:
    """By the id of each parameter and buffer, the keys that a file may have for it, best first.

    Those are its own names, and then its names within each model of transformers or PEFT, without
    what wrappers have added and with or without the prefix of the model's trunk.
    """
    keys: dict[int, list[str]] = defaultdict(list)
    adapted = _outermost(model, "peft.peft_model", "PeftModel")
    for root in (model, *adapted, *transformers_in(model)):
        trunk = f"{getattr(root, 'base_model_prefix', '')}."
        named = root.named_parameters(remove_duplicate=False)
        for name, tensor in (*named, *root.named_buffers(remove_duplicate=False)):
            plain = _WRAPPED.sub("", name)
            keys[id(tensor)] += name, plain, plain.removeprefix(trunk), trunk + plain
    return keys


def find_in_files(
    model: nn.Module, tensors: Mapping[str, Tensor], digests: Mapping[str, str]
) -> dict[str, Path]:
    """Which of the digests are those of tensors in the files that the model names as its source.

    It goes by contents, since loading renames tensors and changes their types. `tensors` give the
    shapes and the types. Returns the folder for each name that it has found.
    """
    sought: dict[Any, dict[Any, dict[str, list[str]]]] = defaultdict(lambda: defaultdict(dict))
    for name, digest in digests.items():
        tensor = tensors[name]
        sought[tuple(tensor.shape)][tensor.dtype].setdefault(digest, []).append(name)
    found: dict[str, Path] = {}
    for folder in _sources(model):
        for path in sorted(folder.glob("*.safetensors")) if len(found) < len(digests) else ():
            with suppress(OSError, SafetensorError, RuntimeError), safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    for dtype, names in sought[tuple(file.get_slice(key).get_shape())].items():
                        digest = digest_of(file.get_tensor(key).to(dtype))
                        found |= dict.fromkeys(names.pop(digest, ()), folder)
    return found


def read_generation_config(transformer: Any, folder: Path) -> None:
    """As `from_pretrained` does, and `from_config` does not. What the script has set stays."""
    if transformer.can_generate() and (folder / "generation_config.json").is_file():
        own = transformer.generation_config
        unset = own.from_model_config(transformer.config)
        for key, value in own.from_pretrained(folder).to_diff_dict().items():
            if getattr(own, key, None) == getattr(unset, key, None):
                setattr(own, key, value)


def write_config(transformer: Any, folder: Path) -> None:
    """As `save_pretrained` does, but without the weights and with no change to the model."""
    config = copy.deepcopy(transformer.config)
    config.dtype = str(transformer.dtype).removeprefix("torch.")
    config.architectures = [type(transformer).__name__]
    config.save_pretrained(folder)
    if transformer.can_generate():
        with suppress(ValueError):  # transformers saves none whose options contradict each other
            transformer.generation_config.save_pretrained(folder)


def write_adapters(adapted: Any, folder: Path) -> None:
    """Without the model card."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        adapted.save_pretrained(scratch, **_with_adapters_here(adapted))
        for path in list(Path(scratch).rglob("adapter_*")):
            if path.is_file():
                (target := folder / path.relative_to(scratch)).parent.mkdir(exist_ok=True)
                path.rename(target)


def _with_adapters_here(adapted: Any) -> dict[str, Any]:
    """A plain `state_dict()` would fetch the base model too, if other processes hold that."""
    state = adapted.state_dict(keep_vars=True)
    if not any(map(is_absent, state.values())):
        return {}
    select = partial(sys.modules["peft"].get_peft_model_state_dict, adapted)
    chosen = (select(dict(state), name) for name in adapted.peft_config)
    saved = {id(tensor) for each in chosen for tensor in each.values()}
    return {"state_dict": {k: v.detach() if id(v) in saved else v for k, v in state.items()}}


def _outermost(model: nn.Module, library: str, name: str) -> list[Any]:
    if (kind := getattr(sys.modules.get(library), name, None)) is None:
        return []
    if isinstance(model, kind):
        return [model]
    found = (each for child in model.children() for each in _outermost(child, library, name))
    return list(dict.fromkeys(found))


def _sources(model: nn.Module) -> Iterator[Path]:
    """A name on the Hub stands for each of its revisions in the cache."""
    for name in dict.fromkeys(str(each.name_or_path or "") for each in transformers_in(model)):
        if name and Path(name).is_dir():
            yield Path(name).absolute()
        elif name and (hub := sys.modules.get("huggingface_hub.constants")):
            cached = Path(hub.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
            yield from sorted(cached.glob("*"))
