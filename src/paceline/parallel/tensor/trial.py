"""One forward pass of the whole model, watched to see what may be split."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline.parallel.tensor.dense import Dense, Style, overridden
from paceline.parallel.tensor.sharded import ALIASES, SHAPE_ONLY, aten, elementwise
from paceline.parallel.undoing import undone, unwritten, weights_unwritten
from paceline.parallel.values import Inputs, map_nest, nest_tensors
from paceline.state.devices import forked_generators
from paceline.torch_internals import TorchDispatchMode


@dataclass
class Life:
    """Of a tensor. Times count operators."""

    name: str
    first: int
    last: int
    shard_of: frozenset[str] = frozenset()  # the column layers that would leave it in shards


class LayerCall(NamedTuple):
    layer: str
    time: int  # at which it read its input. All else that it touches is later
    shape: torch.Size  # of that


@contextmanager
def traceless(model: nn.Module) -> Iterator[None]:
    """Puts back the buffers, the modules' attributes and modes, and torch's random streams."""
    streams = forked_generators(p.device for p in model.parameters())
    with streams, unwritten(model.buffers()), undone(model):
        yield


def call(model: nn.Module, inputs: Inputs) -> Any:
    """On copies, since a model may write to its inputs."""
    args, kwargs = map_nest(torch.clone, inputs)
    return model(*args, **kwargs)


class StyleTrial(TorchDispatchMode):
    """A layer without a style is taken as a row if it would be given shards, else as a column."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        layers: Mapping[str, Dense],
        styles: Mapping[str, Style],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.styles = dict(styles)
        self.calls: list[LayerCall] = []
        self.lives: list[Life] = []
        self.read: set[str] = set()  # parameters that were used outside these layers' forward
        self.last_convolution = 0
        self.rows_of_pairs: set[str] = set()
        self._fed: set[str] = set()  # column layers whose shards reached a row layer
        self._gathered: set[str] = set()  # and those whose shards something else needed whole
        self._time, self._inside = 0, False
        self._known = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._parameters = dict(model.named_parameters())
        self._names = {id(p): name for name, p in self._parameters.items()}
        self._addresses = {p.data_ptr(): name for name, p in self._parameters.items() if p.numel()}
        self.parameters: dict[str, Life] = {}  # those that were used
        forwards = {d.module: partial(self._layer, name, d) for name, d in layers.items()}
        with traceless(model), weights_unwritten(model), overridden(forwards):
            self._watch(model, map_nest(torch.clone, inputs))
            for life in self._known.values():  # what the model keeps may be used at any time
                self._gathered |= life.shard_of
        self.paired = self._fed - self._gathered

    def _watch(self, model: nn.Module, inputs: Inputs) -> None:
        for tensor in nest_tensors(inputs):
            self._note(tensor, "an input of the model")
        with self:
            output = model(*inputs[0], **inputs[1])
        self._time += 1
        for tensor in nest_tensors(output):
            self._gathered |= self._use(tensor).shard_of

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._inside:
            return result
        self._time += 1
        operator = func.overloadpacket
        if operator is aten.convolution:
            self.last_convolution = self._time
        lives = [self._use(tensor) for tensor in nest_tensors((args, kwargs))]
        shard_of = frozenset[str]().union(*(life.shard_of for life in lives))
        stays = operator in ALIASES or (
            elementwise(func, args, kwargs) and (not func._schema.is_mutable or lives[0].shard_of)
        )
        if not stays and operator not in SHAPE_ONLY:
            self._gathered |= shard_of
        for tensor in nest_tensors(result):
            if id(tensor) not in self._names:
                life = self._note(tensor, f"the result of {operator.__name__}")
                life.shard_of = shard_of if stays else frozenset()
            shard_of = frozenset()  # a second result is dropout's mask
        return result

    def _layer(self, name: str, dense: Dense, x: Tensor) -> Tensor:
        self._time += 1
        self.calls.append(LayerCall(name, self._time, x.shape))
        source = self._use(x)
        style = self.styles.setdefault(name, "row" if source.shard_of else "column")
        (self._fed if style == "row" else self._gathered).update(source.shard_of)
        if style == "row" and source.shard_of:
            self.rows_of_pairs.add(name)
        self._time += 1
        for parameter in dense.parameters:
            self._use_parameter(parameter)
        self._inside = True
        output: Tensor = type(dense.module).forward(dense.module, x)
        self._inside = False
        life = self._note(output, f"the output of {name}")
        life.shard_of = frozenset([name] if style == "column" else [])
        return output

    def _note(self, tensor: Tensor, name: str) -> Life:
        life = self._known[tensor] = Life(name, self._time, self._time)
        self.lives.append(life)
        return life

    def _use(self, tensor: Tensor) -> Life:
        life: Life | None = self._known.get(tensor)  # type: ignore[no-untyped-call]
        name = self._names.get(id(tensor))
        if not life and not name and type(tensor) is Tensor and tensor.layout == torch.strided:
            name = self._addresses.get(tensor.data_ptr())  # its `.data`
        if name:
            self.read.add(name)
            return self._use_parameter(name)
        life = life or Life("a constant", 0, 0)
        life.last = self._time
        return life

    def _use_parameter(self, name: str) -> Life:
        life = self.parameters.setdefault(name, Life(f"the parameter {name}", self._time, 0))
        life.last = self._time
        return life
