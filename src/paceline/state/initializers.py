"""Gives one tensor of a model on the meta device its first values, and allocates no other.

The modules' own methods do it. Meanwhile every other tensor is a placeholder without memory, and
writes to those are left out. Each tensor is made by itself, from a seed that follows from its name,
so its values do not depend on which others a process makes.
"""

import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.errors import UsageError, headline
from paceline.state import pretrained, randomness
from paceline.state.absent import placeholder
from paceline.state.lost_writes import untraced_write
from paceline.state.reserve import written_tensors
from paceline.torch_internals import TorchDispatchMode

_METHODS = ("_init_weights", "_reset_parameters", "reset_parameters", "init_weights")
_WRITES = {name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_")}
_WRITES |= {"apply", "copy_", "div_", "fill_", "mul_", "zero_"}
_LIBRARIES = ("torch.", "transformers.", "peft.")

Place = tuple[dict[str, Any], str]  # a module's parameters or buffers, and the key in there


class _Step(NamedTuple):
    """A call that initialises tensors of the module, or of those within."""

    module: nn.Module
    call: Callable[[], object]


class Initializers:
    """For the tensors with these names. Raises `UsageError` unless each has a method."""

    def __init__(self, model: nn.Module, wanted: Mapping[str, Tensor]) -> None:
        self._model = model
        self._steps: dict[str, list[_Step]] = defaultdict(list)  # that write to each
        self._places: dict[str, list[Place]] = defaultdict(list)
        self._owners: dict[str, list[nn.Module]] = defaultdict(list)
        self._names: dict[nn.Module, list[str]] = defaultdict(list)  # of each one's own tensors
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        names = {id(tensor): name for name, tensor in tensors.items()}
        for module in model.modules():
            for held in (module._parameters, module._buffers):
                for key in [key for key, tensor in held.items() if tensor is not None]:
                    name = names[id(held[key])]
                    self._places[name].append((held, key))
                    self._owners[name].append(module)
                    self._names[module].append(name)
        self._stand_ins = {name: _like(t, placeholder(t, "cpu")) for name, t in tensors.items()}
        writes = self._survey(wanted.keys())
        for name, tensor in wanted.items():
            if not writes[name]:
                raise self._unmade(name, "nothing")
            if tensor._version > writes[name]:  # it counts writes on the meta device too
                raise _lost(f"wrote to {name}")
        adapters = {id(p) for each in pretrained.adapter_modules(model) for p in each.parameters()}
        if any(isinstance(t, nn.Parameter) and id(t) not in adapters for t in wanted.values()):
            constructors = {each for module in model.modules() for each in _constructors(module)}
            if place := untraced_write(constructors):
                raise _lost(f"initialises weights at {place}")

    def make(self, name: str, seed: int) -> Tensor:
        """On the CPU, so that its values are the same on every machine."""
        stand_in = self._stand_ins[name]
        value = _like(stand_in, stand_in.detach().clone(memory_format=torch.contiguous_format))
        with self._standing_in():
            for number, step in enumerate(self._steps[name]):
                self._put(name, value)
                randomness.seed_cpu(randomness.derive(seed, name, number))
                value = self._run(step, name)[1].get(name, value)
        if value.is_floating_point() and value.numel() and value.detach().max().isnan():
            raise self._unmade(name, "nothing but another weight's values, or only a part of it,")
        return value.detach().to("cpu", stand_in.dtype)

    def _survey(self, wanted: Collection[str]) -> Counter[str]:
        """Finds the steps for each tensor, and returns how often they write to it."""
        model, writes = self._model, Counter[str]()
        for module in model.modules():
            if _writes_in_init(module) and any(name in wanted for name in self._within(module)):
                raise _lost(f"initialises weights in {type(module).__name__}.__init__")
        with self._standing_in():
            for step in _steps_of(model):
                if any(name in wanted for name in self._within(step.module)):
                    counts, replaced = self._run(step, None)
                    writes += counts + Counter(replaced.keys())
                    for name in counts.keys() | replaced.keys():
                        # A tied tensor has the values that its first module gives it.
                        if step.module not in self._owners[name][1:]:
                            self._steps[name].append(step)
        return writes

    def _run(self, step: _Step, real: str | None) -> tuple[Counter[str], dict[str, Tensor]]:
        """Returns how often it wrote to each placeholder, and the tensors that it replaced."""
        within = dict.fromkeys(self._within(step.module))
        before = {name: (t := self._at(name)[0], t.detach()) for name in within}
        try:
            with _SkipWrites(self._addresses) as skipped:
                step.call()
        except Exception as error:
            raise UsageError(
                f"the model is on the meta device, and initialising its "
                f"{type(step.module).__name__} raised {headline(error)}. Pass weights=, or build "
                "that module on the CPU."
            ) from error
        replaced = {}
        for name, (tensor, data) in before.items():
            now = next((each for each in self._at(name) if each is not tensor), tensor)
            if now is not tensor or now.data_ptr() != data.data_ptr():
                replaced[name] = _like(tensor, now.detach()) if name == real else tensor
                tensor.data = data
                self._put(name, tensor)
        return skipped.counts, replaced

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        own = [(held, key, held[key]) for places in self._places.values() for held, key in places]
        self._addresses = {_address(tensor): name for name, tensor in self._stand_ins.items()}
        try:
            for name, tensor in self._stand_ins.items():
                self._put(name, tensor)
            with (
                randomness.preserved(),
                torch.no_grad(),
                torch.device("cpu"),
                warnings.catch_warnings(action="ignore"),
            ):
                yield
        finally:
            for held, key, tensor in own:
                held[key] = tensor

    def _within(self, module: nn.Module) -> Iterator[str]:
        return (name for each in module.modules() for name in self._names.get(each, ()))

    def _at(self, name: str) -> list[Tensor]:
        return [held[key] for held, key in self._places[name]]

    def _put(self, name: str, tensor: Tensor) -> None:
        for held, key in self._places[name]:
            held[key] = tensor

    def _unmade(self, name: str, what: str) -> UsageError:
        kind = type(self._owners[name][0]).__name__
        return UsageError(
            f"{name} is on the meta device, and {what} gives it values. Set it in a method "
            f"{kind}.reset_parameters(), or make it with device='cpu'."
        )


class _SkipWrites(TorchDispatchMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()
        self._names = names  # by the placeholders' addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_tensors(func, args, kwargs or {}):
            if name := self._names.get(_address(tensor)):
                self.counts[name] += 1
                return tensor
        return func(*args, **(kwargs or {}))


def _steps_of(model: nn.Module) -> list[_Step]:
    """In the order in which constructors call them: inner modules first, and adapters last."""
    adapters, steps = pretrained.adapter_modules(model), list[_Step]()

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        if module not in adapters:
            steps.extend(_own_steps(module, adapters))

    visit(model)
    for owner in model.modules():
        for name, config in vars(owner).get("peft_config", {}).items():
            for layer in owner.modules():
                if name in getattr(layer, "lora_bias", ()):
                    steps += _lora_steps(layer, name, config.init_lora_weights)
    return steps


def _lora_steps(layer: Any, adapter: str, how: object) -> Iterator[_Step]:
    for matrices in (layer.lora_A, layer.lora_B):
        if adapter in matrices:
            yield from _own_steps(matrices[adapter], ())
    yield _Step(layer, partial(layer.reset_lora_parameters, adapter, how))


def _own_steps(module: nn.Module, skipped: Collection[nn.Module]) -> Iterator[_Step]:
    """A method that takes a module, as Hugging Face's `_init_weights` does, is applied to all."""
    theirs = pretrained.transformers_in(module) == [module]
    for name in _METHODS[:1] if theirs else _METHODS:
        if not callable(getattr(type(module), name, None)):
            continue
        method = getattr(module, name)
        given = inspect.signature(method).parameters.values()
        needed = [p for p in given if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        if not needed:
            yield _Step(module, method)
        elif len(needed) == 1 and name.endswith("init_weights"):
            for each in _bottom_up(module, theirs):
                if each not in skipped:
                    yield _Step(each, partial(method, each))


def _bottom_up(module: nn.Module, theirs: bool) -> Iterator[nn.Module]:
    """A model of transformers leaves those within it to their own methods."""
    for child in module.children():
        if not (theirs and pretrained.transformers_in(child) == [child]):
            yield from _bottom_up(child, theirs)
    yield module


def _writes_in_init(module: nn.Module) -> bool:
    """Whether its constructor seems to initialise tensors."""
    return any(_WRITES.intersection(each.__code__.co_names) for each in _constructors(module))


def _constructors(module: nn.Module) -> list[FunctionType]:
    """The script's own, unless it also has a method that would repeat what they write."""
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    if any(name in vars(kind) for kind in kinds for name in _METHODS):
        return []
    return [each for kind in kinds if type(each := vars(kind).get("__init__")) is FunctionType]


def _lost(what: str) -> UsageError:
    return UsageError(
        f"the script {what}, which has no effect on the meta device. Move that code into a method "
        "reset_parameters() of the module or of one around it, which paceline calls for each "
        "tensor. Or pass weights=."
    )


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
