"""Finds the factors of a linear layer's gradient: E'A, from its output errors E and inputs A.

Hooks see only calls of the layer. A penalty on its weight, another use of it or an edit of `.grad`
passes them by. So factors are believed only if they act on random vectors as the real gradient
does, to within rounding (Freivalds' check).
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from paceline.state.replica import Replica
from paceline.torch_internals import is_functorch_wrapped_tensor

_PROBES = 4
_TOLERANCE = 32  # roundings, of the gradient's norm


def pays(rows: int, outputs: int, inputs: int) -> bool:
    """The cost rule. `rows` are those of all workers together.

    Each row goes to N - 1 workers, and an allreduce sends 2(N - 1) gradients in all.
    """
    return rows * (outputs + inputs) < 2 * outputs * inputs


def linear_weights(replica: Replica) -> dict[nn.Module, int]:
    """The layers that may have factors, and their weights' indices."""
    indices = {parameter: index for index, parameter in enumerate(replica.parameters)}
    return {
        layer: indices[weight]
        for layer in replica.model.modules()
        if isinstance(layer, nn.Linear)
        and (weight := layer._parameters.get("weight")) in indices
        and weight.dtype in (torch.float32, torch.float64)  # or rounding would hide too much
    }


class Taps:
    """A *block* is [E A], with a row for each sample or token."""

    def __init__(self, replica: Replica) -> None:
        self._parameters = replica.parameters
        self._layers = {id(layer): (layer, i) for layer, i in linear_weights(replica).items()}
        self.indices = sorted({index for _, index in self._layers.values()})
        self._hook: RemovableHandle | None = None
        self.generator = torch.Generator().manual_seed(0)
        self._blocks: dict[int, list[Tensor]] = {}  # one for each call
        self._rows: dict[int, int] = {}

    def install(self) -> None:
        """Not on the layers, where a copy or a pickle of the model would take the hook along."""
        self._hook = self._hook or register_module_forward_hook(self._called)

    def remove(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self.clear()

    def clear(self) -> None:
        self._blocks, self._rows = {}, {}

    def too_many(self, index: int, more: int = 0) -> bool:
        return not pays(self._rows.get(index, 0) + more, *self._parameters[index].shape)

    def factors(self, index: int, gradient: Tensor) -> Tensor | None:
        """The block whose product is the gradient, if the layer's calls explain it."""
        if not (blocks := self._blocks.get(index)):
            return None
        with torch.autocast(gradient.device.type, enabled=False):
            block = torch.cat(blocks)
            if self._explains(block, gradient):
                return block
            fitted = self._fitted(blocks, gradient)
            return fitted if fitted is not None and self._explains(fitted, gradient) else None

    def _called(self, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or id(layer) not in self._layers or not arguments:
            return
        index, x = self._layers[id(layer)][1], arguments[0]
        weight = self._parameters[index]
        if not (weight.requires_grad and _fits(x, weight, 1) and _fits(output, weight, 0)):
            return
        rows = x.shape[:-1].numel()
        if not output.requires_grad or output.shape[:-1].numel() != rows:
            return
        if self.too_many(index, rows):
            self._rows[index] = self._rows.get(index, 0) + rows
            return
        # With more than two dimensions the output is a view, whose hooks an in-place ReLU drops.
        base = output._base
        if base is not None and base.requires_grad and base.shape == (rows, len(weight)):
            output = base
        output.register_hook(partial(self._reached, index, [x.detach()]))

    def _reached(self, index: int, inputs: list[Tensor], errors: Tensor | None) -> None:
        if errors is None or not inputs:
            return
        x = inputs.pop()  # or it would live as long as the loss
        rows = x.shape[:-1].numel()
        self._rows[index] = self._rows.get(index, 0) + rows
        if not self.too_many(index):
            pair = [each.reshape(rows, each.shape[-1]) for each in (errors.detach(), x)]
            self._blocks.setdefault(index, []).append(torch.cat(pair, dim=1))

    def _probes(self, gradient: Tensor) -> Tensor:
        size = (_PROBES, gradient.shape[1])
        return torch.randn(size, generator=self.generator, device="cpu").to(gradient)

    def _explains(self, block: Tensor, gradient: Tensor) -> bool:
        probes = self._probes(gradient)
        real = (probes @ gradient.T).double()
        miss = (real - _probed(block, probes)).norm()
        return bool(miss <= _TOLERANCE * torch.finfo(gradient.dtype).eps * real.norm())

    def _fitted(self, blocks: list[Tensor], gradient: Tensor) -> Tensor | None:
        """With the factor for each call that comes closest. Pieces of a lease weigh differently."""
        probes = self._probes(gradient)
        calls = torch.stack([_probed(block, probes).flatten() for block in blocks], dim=1).cpu()
        real = (probes @ gradient.T).reshape(-1, 1).cpu()
        if not (calls.isfinite().all() and real.isfinite().all()):
            return None
        factors = torch.linalg.lstsq(calls.double(), real.double(), driver="gelsd").solution
        whole = torch.cat(blocks)
        parts = whole[:, : len(gradient)].split([len(block) for block in blocks])
        for errors, factor in zip(parts, factors.flatten().tolist(), strict=True):
            errors.mul_(factor)
        return whole


def _fits(tensor: object, weight: Tensor, dim: int) -> bool:
    return (
        type(tensor) is Tensor
        and (tensor.layout, tensor.dtype) == (torch.strided, weight.dtype)
        and not (tensor.is_nested or is_functorch_wrapped_tensor(tensor))
        and tensor.shape[-1:] == (weight.shape[dim],)
    )


def _probed(block: Tensor, probes: Tensor) -> Tensor:
    """What `probes @ gradient.T` should be."""
    inputs = probes.shape[1]
    return probes @ block[:, -inputs:].T @ block[:, :-inputs]
