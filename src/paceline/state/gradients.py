"""The gradient that a worker builds from the pieces of its lease."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline.state import devices
from paceline.state.layout import Block, flattened
from paceline.state.replica import Replica

_WORTH_A_HOOK = 256 * 1024  # bytes


class Gradients:
    """`held` times `unit` is the gradient of the summed loss. The first piece is held as it is.

    With `homes`, a large gradient moves there as soon as backward has made it, and `p.grad` becomes
    that memory. So the script may still read and edit it, and no second copy stays alive.
    """

    def __init__(self, replica: Replica) -> None:
        self.held: dict[int, Tensor] = {}
        self.unit = 0.0
        self.amended = False  # the script changed a gradient after the listener had heard of it
        self._parameters = replica.parameters
        self._entries = replica.layout.entries
        self._homes: Block | None = None
        self._dirty: set[int] = set()  # homes that are not zero
        self._hooks: list[RemovableHandle] = []
        self._armed = False
        self._listener: Callable[[int, Tensor], None] | None = None
        self._announced: dict[int, tuple[Tensor, int, list[Tensor]]] = {}
        self._finite: set[int] = set()

    @property
    def present(self) -> bool:
        """Whether the piece in hand has a gradient."""
        return any(parameter.grad is not None for parameter in reversed(self._parameters))

    def rehome(self, homes: Block | None, hook_all: bool = False, used: bool = False) -> None:
        """Use other memory from now, which must be zero unless `used`. What is held moves too."""
        if self._homes is not None:
            self.held = {index: gradient.clone() for index, gradient in self.held.items()}
        self._homes, self._dirty, self._listener = homes, set(), None
        if used:
            self._dirty.update(range(len(self._entries)))
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._produced, index))
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad
            and (hook_all or (homes and self._entries[index].size >= _WORTH_A_HOOK))
        ]

    def reset(self) -> None:
        self.held = {}
        self.unit = 0.0

    def begin(self, listener: Callable[[int, Tensor], None] | None = None) -> None:
        """A piece begins. If it is the first, `listener` hears of each gradient once it exists."""
        self.discard()
        self.amended = False
        self._finite.clear()
        self._armed = not self.held
        self._listener = listener

    def listen(self, listener: Callable[[int, Tensor], None] | None) -> None:
        """In place of the one that `begin` was given, before any gradient exists."""
        self._listener = listener

    def absorb(self, unit: float) -> None:
        """Add the piece's gradient, which times `unit` is that of its summed loss."""
        first = not self.held
        if first:
            self.unit = unit
        if self._announced:
            self._verify()
        for index, parameter in enumerate(self._parameters):
            gradient = parameter.grad
            if gradient is None:
                continue
            parameter.grad = None
            if gradient.requires_grad:
                gradient = gradient.detach()
            held = self.held.get(index)
            if held is None:
                self.held[index] = gradient if first else gradient * (unit / self.unit)
            elif held.is_sparse:
                self.held[index] = gradient * (unit / self.unit) + held
            else:
                held.add_(gradient, alpha=unit / self.unit)
        self._armed = False
        self._announced.clear()

    def discard(self) -> None:
        """Forget the piece's gradient."""
        self._armed = False
        self._announced.clear()
        for parameter in self._parameters:
            parameter.grad = None

    def finite(self) -> bool:
        return all_finite([g for index, g in self.held.items() if index not in self._finite])

    def stage(self, buffers: Mapping[int, Tensor], zero_the_rest: bool) -> None:
        """Put everything dense that is held, and these buffers, in its home."""
        assert self._homes is not None
        homes = self._homes.tensors
        values = {**self.held, **buffers}
        moving = [i for i, v in values.items() if v is not homes[i] and not v.is_sparse]
        devices.copy_all([homes[i] for i in moving], [values[i] for i in moving])
        if zero_the_rest:
            for index in self._dirty - values.keys():
                homes[index].zero_()
            self._dirty = set(values)

    def _produced(self, index: int, parameter: Tensor) -> None:
        gradient = parameter.grad
        if not self._armed or gradient is None or gradient.is_sparse or gradient.requires_grad:
            return
        if index in self._announced:
            return
        if self._homes is not None:
            home = self._homes.tensors[index]
            if home is not gradient and (home.device == gradient.device or self._listener):
                home.copy_(gradient)
                self._dirty.add(index)
            if home.device == gradient.device and home.dtype == gradient.dtype:
                parameter.grad = gradient = home
        if self._listener:
            self._listener(index, gradient)
            self._announced[index] = (gradient, gradient._version, _signature(gradient))

    def _verify(self) -> None:
        scalars = []
        for announced, _, signature in self._announced.values():
            scalars += signature + _signature(announced)
        values = devices.numbers(scalars)
        for number, (index, (announced, version, _)) in enumerate(self._announced.items()):
            then, now = values[4 * number : 4 * number + 2], values[4 * number + 2 : 4 * number + 4]
            gradient = self._parameters[index].grad
            if not math.isfinite(then[0]):
                self.amended |= gradient is None or all_finite([gradient])
            elif gradient is announced and (version, then) == (announced._version, now):
                self._finite.add(index)
            else:
                self.amended = True


def _signature(gradient: Tensor) -> list[Tensor]:
    """Changes with an edit through `.data`, which the version counter does not see."""
    flat = flattened(gradient)
    if flat.dtype in (torch.float32, torch.float64):
        size = flat.dot(flat)
    else:
        size = torch.linalg.vector_norm(flat, dtype=torch.promote_types(flat.dtype, torch.float32))
    return [size, flat[:: len(flat) // 64 + 1].sum().real]


def all_finite(gradients: Iterable[Tensor]) -> bool:
    values = [g._values() if g.is_sparse else g for g in gradients]
    # A sum or a norm is finite only if all its terms are, and is the cheapest way to read them.
    if devices.dense_on_gpu(values):
        totals = devices.norms(values)
    else:
        totals = [tensor.sum().item() for tensor in values]
    if math.isfinite(abs(sum(totals))):
        return True
    return all(tensor.isfinite().all() for tensor in values)
