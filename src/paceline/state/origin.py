"""Where the values of a model that was built on the meta device come from."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.state import pretrained, randomness
from paceline.state.absent import placeholder, release
from paceline.state.devices import is_gpu
from paceline.state.initializers import Initializers
from paceline.state.optimizers import Optimizers
from paceline.state.stored import Stored
from paceline.state.weight_files import Paths, WeightFiles, sample_of
from paceline.torch_internals import swap_tensor_impl


class ModelOrigin:
    """It checks at once that every tensor can be had, and reads or makes each when asked."""

    def __init__(self, model: nn.Module, weights: Paths | None) -> None:
        self.seed = randomness.seed_of(randomness.capture())
        self.parameters = {name: p for name, p in model.named_parameters() if p.is_meta}
        self.device = _device_for(model)
        self.from_files: dict[str, Stored] = {}
        self.source = ""  # of those, for messages
        self.remarks: list[str] = []
        self._model = model
        tensors: dict[str, Tensor] = {**self.parameters, **dict(model.named_buffers())}
        self._likes = {name: torch.empty_like(t, device="meta") for name, t in tensors.items()}
        _require_no_attributes(model)
        wanted = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
        if weights is not None:
            self._match(WeightFiles(weights, model), tensors)
        wanted = {name: tensor for name, tensor in wanted.items() if name not in self.from_files}
        self._initializers = Initializers(model, wanted) if wanted else None

    @classmethod
    def of(cls, model: nn.Module, weights: Paths | None) -> "ModelOrigin | None":
        """None if nothing is on the meta device."""
        if weights is not None and not any(each.is_meta for each in model.parameters()):
            raise UsageError(
                "weights= fills the parameters that are on the meta device, and this model has "
                "none. Build it under `with torch.device('meta'):`, or leave weights= out."
            )
        deferred = any(each.is_meta for each in (*model.parameters(), *model.buffers()))
        return cls(model, weights) if deferred else None

    def trait(self) -> str:
        """It differs between machines whose files do."""
        return f"{len(self.from_files)} tensors, with the digest {sample_of(self.from_files)}"

    def blank(self, name: str) -> Tensor:
        return torch.empty_like(self._likes[name], device=self.device)

    def read(self, name: str) -> Tensor:
        """A new tensor, on the device."""
        if stored := self.from_files.get(name):
            stored.copy_to(tensor := self.blank(name))
            return tensor
        assert self._initializers
        made = self._initializers.make(name, self.seed)
        fits = made.device == self.device and made.stride() == self._likes[name].stride()
        return made if fits else self.blank(name).copy_(made)

    def install(self, optimizers: Optimizers, whole: bool) -> None:
        """Fill the buffers. The parameters get their values if `whole`, and are absent if not."""
        for name, buffer in self._model.named_buffers():
            if buffer.is_meta or name in self.from_files:
                _become(buffer, self.read(name))
            elif buffer.device != self.device:
                _become(buffer, buffer.to(self.device))
        for name, parameter in self.parameters.items():
            _become(parameter, self.read(name) if whole else placeholder(parameter, self.device))
            if not whole:
                release(parameter)
            for optimizer in optimizers.members:  # Adagrad has made its state, and will again
                optimizer.state.pop(parameter, None)

    def _match(self, files: WeightFiles, tensors: dict[str, Tensor]) -> None:
        model = self._model
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) in saved}
        self.from_files, self.source = files.match(tensors), files.name
        adapters = pretrained.adapter_modules(model)
        new = {id(p) for module in adapters for p in module.parameters(recurse=False)}
        if missing := [
            name
            for name, tensor in tensors.items()
            if tensor.is_meta and name not in self.from_files and id(tensor) not in new
        ]:
            raise files.missing(missing)
        self.remarks += files.remarks()
        for transformer, path in product(pretrained.transformers_in(model), files.paths[::-1]):
            pretrained.read_generation_config(transformer, path)


def _device_for(model: nn.Module) -> torch.device:
    """That of its other parameters, or else the GPU if there is one."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            return parameter.device
    if (device := torch.accelerator.current_accelerator(check_available=True)) and is_gpu(device):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


def _require_no_attributes(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise UsageError(
                    f"{f'{path}.{key}'.lstrip('.')} is on the meta device, and is neither a "
                    "parameter nor a buffer, so nothing gives it values. Make it with device='cpu'."
                )


def _become(tensor: Any, value: Tensor) -> None:
    """The same object, which optimizers and modules know. `.data` cannot leave the meta device."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]
