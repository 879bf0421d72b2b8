"""The gradient that a worker builds from the pieces of its lease."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from paceline.state import devices
from paceline.state.departures import Departures, Listener
from paceline.state.devices import Later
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
        self._amended = False
        self._parameters = replica.parameters
        self._entries = replica.layout.entries
        self._homes: Block | None = None
        self._dirty: set[int] = set()  # homes that are not zero
        self._copied: set[int] = set()  # of those, during the backward pass of the piece in hand
        self._hooks: list[RemovableHandle] = []
        self._armed = False
        self._departures: Departures | None = None
        self._announced: dict[int, tuple[Tensor, int, list[Tensor]]] = {}
        self._verdicts: list[Later[None]] = []  # on whether those have changed since
        self._unchanged: set[int] = set()  # those of them that are finite, and have not

    @property
    def amended(self) -> bool:
        """Whether the script changed a gradient after the listener had heard of it."""
        self._await_verdicts()
        return self._amended

    @property
    def present(self) -> bool:
        """Whether the piece in hand has a gradient."""
        return any(parameter.grad is not None for parameter in reversed(self._parameters))

    def rehome(self, homes: Block | None, hook_all: bool = False, used: bool = False) -> None:
        """Use other memory from now, which must be zero unless `used`. What is held moves too."""
        if self._homes is not None:
            self.held = {index: gradient.clone() for index, gradient in self.held.items()}
        self.listen(None)
        self._homes, self._dirty, self._copied = homes, set(), set()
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
        self.held, self.unit, self._unchanged = {}, 0.0, set()

    def begin(self, listener: Listener | None = None) -> None:
        """A piece begins. If it is the first, `listener` hears of each gradient once it exists."""
        self.discard()
        self._amended, self._verdicts, self._unchanged, self._copied = False, [], set(), set()
        self._armed = not self.held
        self.listen(listener)

    def listen(self, listener: Listener | None) -> None:
        """In place of the one that `begin` was given, before any gradient exists."""
        if self._departures:
            self._departures.drop()
        self._departures = Departures(listener) if listener else None

    def listen_later(self, listener: Later[Listener | None]) -> None:
        """Likewise if there was one, and the new one needs a result of the forward pass."""

        def tell(index: int, gradient: Tensor) -> None:
            if found := listener():
                found(index, gradient)

        if self._departures:
            self._departures = Departures(tell, held=len(self._hooks) // 4)

    def flush(self) -> None:
        """A backward pass has ended, so the listener is to hear of all its gradients."""
        if self._departures:
            self._departures.flush()

    def absorb(self, unit: float) -> None:
        """Add the piece's gradient, which times `unit` is that of its summed loss."""
        first = not self.held
        if first:
            self.unit = unit
        if self._announced:
            self.flush()
            self._verdicts.append(self._verify())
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
        self.listen(None)
        for parameter in self._parameters:
            parameter.grad = None

    def finite(self) -> bool:
        if self._verdicts and not devices.dense_on_gpu(list(self.held.values())):
            self._await_verdicts()  # which saves reading those again
        return all_finite([g for i, g in self.held.items() if i not in self._unchanged])

    def stage(self, buffers: Mapping[int, Tensor], zero_the_rest: bool) -> None:
        """Put everything dense that is held, and these buffers, in its home."""
        assert self._homes is not None
        homes = self._homes.tensors
        values = {**self.held, **buffers}
        self._await_verdicts()
        arrived = self._unchanged & self._copied
        moving = [
            i for i, v in values.items() if not (v is homes[i] or v.is_sparse or i in arrived)
        ]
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
        home = self._homes.tensors[index] if self._homes else None
        if home is not None and (home.device == gradient.device or self._departures):
            self._dirty.add(index)
        if home is not None and home.device == gradient.device and home.dtype == gradient.dtype:
            parameter.grad = gradient = home if home is gradient else home.copy_(gradient)
        if self._departures:
            self._departures.add(index, gradient, home)
            self._copied.add(index)
            self._announced[index] = (gradient, gradient._version, _signature(gradient))

    def _verify(self) -> Later[None]:
        scalars, found = [], []
        for index, (announced, version, signature) in self._announced.items():
            scalars += signature + _signature(announced)
            gradient = self._parameters[index].grad
            found.append((index, gradient, gradient is announced and version == announced._version))
        numbers = devices.items_later(scalars)

        def judge() -> None:
            values = numbers()
            for at, (index, gradient, same) in zip(range(0, len(values), 4), found, strict=True):
                if not math.isfinite(values[at]):
                    self._amended |= gradient is None or all_finite([gradient])
                elif same and values[at : at + 2] == values[at + 2 : at + 4]:
                    self._unchanged.add(index)
                else:
                    self._amended = True

        return judge

    def _await_verdicts(self) -> None:
        while self._verdicts:
            self._verdicts.pop()()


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
        totals = [devices.total_norm(values).item()]
    else:
        totals = [tensor.sum().item() for tensor in values]
    if math.isfinite(abs(sum(totals))):
        return True
    return all(tensor.isfinite().all() for tensor in values)
