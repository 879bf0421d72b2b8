"""Lets the lead's script use a model that no process holds whole.

An operation on an absent parameter gets a *loan*: a copy, which lives while the script has a view
of it, and goes back to the holders if it has been changed. A dense layer or an embedding is rather
computed where its weight is, if fewer bytes travel that way. So validation and generation run the
model's own code, and the lead holds about one other tensor at a time.
"""

import math
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.values import forgetting
from paceline.state import absent
from paceline.state.frozen import checksum, digest_of
from paceline.state.origin import ModelOrigin
from paceline.state.replica import shares_memory
from paceline.state.stored import Stored, copy_into, drop_pages, in_file
from paceline.torch_internals import disable_current_modes, tree_map_only

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NO_GRADIENT = (
    "the script called backward() through weights that other processes hold. Under parallel= a "
    "gradient must come from run.backward, so compute all of the loss in forward and loss_fn."
)


class Holders(Protocol):
    """The processes of the group, once each has its share."""

    def fetch(self, name: str) -> Tensor: ...

    def store(self, name: str, value: Tensor) -> None: ...

    def digests(self, names: list[str]) -> dict[str, str]: ...

    def multiply(self, name: str, x: Tensor, dim: int) -> Tensor:
        """The product of rows with the weight, along that dimension of it."""

    def look_up(self, name: str, indices: Tensor) -> Tensor: ...


@dataclass
class _Loan:
    tensor: Tensor
    digest: str  # of what the holders have


class Lender:
    """Until there are `holders`, the values are those that are `pending`, or else the origin's."""

    def __init__(self, origin: ModelOrigin, model: nn.Module) -> None:
        self.origin = origin
        self.holders: Holders | None = None
        self.pending: dict[str, Tensor | Stored] = {}
        self.available: Callable[[], bool] = lambda: True  # not while a group computes
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._loans: dict[str, _Loan] = {}
        self._edits: dict[str, tuple[str, str]] = {}  # the digests before and after
        self._first: dict[tuple[str, int], str] = {}  # the origin's digests, by name and seed
        self._keeps_edits = True
        for parameter in model.parameters():
            absent.set_lender(parameter, self)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func == _SET_DATA and absent.is_absent(args[0]):
            return self._rebind(*args)
        if (result := self._remotely(func, args, kwargs)) is not None:
            return result

        def borrowed(tensor: Tensor) -> Tensor:
            if not absent.is_absent(tensor):
                return tensor
            loan = self._loan(tensor, spills)
            return _without_backward(loan.tensor.detach(), tensor.requires_grad and not spills)

        spills = func is Tensor.detach and _is_saving()
        self._return_unused()
        args, kwargs = tree_map_only(Tensor, borrowed, (args, kwargs))
        with forgetting(_NO_GRADIENT):  # or the graph would keep every weight
            return func(*args, **kwargs)

    def fetch(self, name: str) -> Tensor:
        """An absent parameter's value, in new memory."""
        with _unwatched():
            if name in self._loans:
                return self._loans[name].tensor.clone()
            if self.holders:
                return self.holders.fetch(name).to(self.origin.device)
            if name not in self.pending:
                return self.origin.read(name)
            copy_into(tensor := self.origin.blank(name), self.pending[name])
            return tensor

    def load(self, values: Mapping[str, Tensor | Stored]) -> None:
        """The run's values, which count as no edit."""
        for name, value in values.items():
            self._loans.pop(name, None)
            self._edits.pop(name, None)
            self._store(name, value)

    def undoing(self, name: str) -> Callable[[], None]:
        """Before there are holders: what gives a parameter its present value again."""
        value = self.pending.get(name, self.origin.from_files.get(name))
        return lambda: self.load({name: self.origin.read(name) if value is None else value})

    def hand_over(self, holders: Holders) -> None:
        """They have read from the origin all that is not pending."""
        self.holders = holders
        while self.pending:
            self._store(*self.pending.popitem())

    def digests(self, names: Collection[str]) -> dict[str, str]:
        self._write_back(list(self._loans))
        if self.holders:
            return self.holders.digests(list(names))
        found = {}
        for name in names:
            if name in self.pending:
                found[name] = digest_of(self.fetch(name))
            elif (key := (name, self.origin.seed)) in self._first:
                found[name] = self._first[key]
            else:
                found[name] = self._first[key] = digest_of(self.fetch(name))
        return found

    def edits(self) -> dict[str, str]:
        """The new digests of those that the script has changed since `recall`."""
        self._write_back(list(self._loans))
        return {name: after for name, (before, after) in self._edits.items() if after != before}

    def recall(self) -> list[str]:
        """End all loans, since the weights are about to change. Returns the names of the edits."""
        edited = list(self.edits())
        self._loans, self._edits = {}, {}
        return edited

    @contextmanager
    def undone(self) -> Iterator[None]:
        """What is written to absent parameters meanwhile is dropped."""
        self._write_back(list(self._loans))
        self._loans, self._keeps_edits = {}, False
        try:
            yield
        finally:
            self._loans, self._keeps_edits = {}, True

    def _loan(self, parameter: Tensor, spills: bool = False) -> _Loan:
        """One that `spills` is on the CPU, in a file."""
        name = self._names[id(parameter)]
        if (
            name in self._loans
            and self._loans[name].tensor.device != parameter.device
            and not spills
        ):
            self._write_back([name])
            del self._loans[name]
        if name not in self._loans:
            with _unwatched():
                tensor = self.fetch(name).cpu() if spills else self.fetch(name)
                self._loans[name] = _Loan(in_file(tensor) if spills else tensor, _digest(tensor))
        return self._loans[name]

    def _rebind(self, parameter: Tensor, value: Tensor) -> None:
        kinds = [f"{t.dtype} {list(t.shape)} on {t.device}" for t in (parameter, value)]
        if kinds[0] != kinds[1]:
            raise UsageError(
                f"{self._names[id(parameter)]} is {kinds[0]}, and other processes of parallel= "
                f"hold it, so it cannot become {kinds[1]}. Give the model its type before join, "
                "and leave it on its device."
            )
        self._return_unused()
        self._loan(parameter).tensor = value.detach()

    def _return_unused(self) -> None:
        """Biases and the like are kept, since they are small and a fetch takes a round trip."""
        loans = self._loans.items()
        unused = [n for n, loan in loans if loan.tensor.ndim > 1 and not shares_memory(loan.tensor)]
        self._write_back(unused)
        for name in unused:
            del self._loans[name]

    def _write_back(self, names: list[str]) -> None:
        for name in names if self._keeps_edits else ():
            loan = self._loans[name]
            digest = _digest(loan.tensor)
            if loan.tensor.untyped_storage().filename:
                drop_pages(loan.tensor)
            if digest != loan.digest:
                self._store(name, loan.tensor)
                self._edits[name] = self._edits.get(name, (loan.digest,))[0], digest
                loan.digest = digest

    def _store(self, name: str, value: Tensor | Stored) -> None:
        with _unwatched():
            if self.holders:
                self.holders.store(name, value.load() if isinstance(value, Stored) else value)
            else:
                own = value if isinstance(value, Stored) else value.to("cpu", copy=True)
                self.pending[name] = own

    def _remotely(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None if a loan is better. That also raises the usual errors for unfit arguments."""
        bias, dim = None, None
        if func is F.linear and len(args) > 1 and not kwargs:
            (x, weight), bias, dim = args[:2], args[2] if args[2:] else None, 1
        elif func is torch.addmm and len(args) == 3 and not kwargs:  # Hugging Face's Conv1D
            (bias, x, weight), dim = args, 0
        elif func is F.embedding and len(args) == 2 and kwargs.get("max_norm") is None:
            x, weight = args
        else:
            return None
        name = self._names.get(id(weight), "")
        if not (self.holders and absent.is_absent(weight) and name not in self._loans):
            return None
        if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or weight.ndim != 2:
            return None
        with _unwatched():
            if x.device != weight.device or not _worth_sending(x, weight, dim):
                return None
            holders = self.holders
            y = holders.look_up(name, x) if dim is None else holders.multiply(name, x, dim)
        y = _without_backward(y.to(x.device), weight.requires_grad or x.requires_grad)
        return y if bias is None else y + bias.to(y.dtype)


def _is_saving() -> bool:
    """Whether `state_dict()` is the caller, which keeps all the weights at once."""
    callers = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "_save_to_state_dict" for frame, _ in callers)


def _worth_sending(x: Tensor, weight: Tensor, dim: int | None) -> bool:
    """Whether it fits the weight, and with the result is smaller."""
    if dim is None:
        fits = x.dtype in (torch.int32, torch.int64) and 0 < x.numel() < len(weight)
        return fits and bool(x.min() >= 0 and x.max() < len(weight))
    casts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
    casts &= torch.float64 not in (x.dtype, weight.dtype)
    fits = x.shape[-1:] == weight.shape[dim : dim + 1] and (casts or x.dtype == weight.dtype)
    return fits and math.prod(x.shape[:-1]) * sum(weight.shape) < weight.numel()


def _digest(tensor: Tensor) -> str:
    with _unwatched():
        return digest_of(tensor) if tensor.is_cpu else checksum(tensor)


@contextmanager
def _unwatched() -> Iterator[None]:
    """A loan may outlast the modes that the script, or a check, computes under."""
    with disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _without_backward(tensor: Tensor, learns: bool) -> Tensor:
    """It requires a gradient as in the whole model, but the graph does not keep it alive."""
    if not (learns and torch.is_grad_enabled()):
        return tensor
    return _Borrowed.apply(_ANCHOR, [tensor])  # type: ignore[no-any-return, no-untyped-call]


class _Borrowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UsageError(_NO_GRADIENT)
