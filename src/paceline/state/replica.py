"""The model's tensors, as one process holds them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.state import tree
from paceline.state.absent import Lending, is_absent
from paceline.state.devices import Later, copy_all, differing_later
from paceline.state.frozen import Frozen, without
from paceline.state.layout import Block, Layout
from paceline.state.stored import copy_into
from paceline.torch_internals import storage_use_count

_NOTHING = torch.empty(0, device="cpu")
_SEED = "<the initializers' seed>"


class Replica:
    """Indices count the stepped parameters first, then the persistent buffers.

    During a pass, `committed[i]` is the run's value of tensor i. For a parameter that is the
    parameter's own memory. For a buffer it is a copy, because forward changes the buffer.
    """

    def __init__(self, model: nn.Module, groups: Sequence[dict[str, Any]]) -> None:
        self.model = model
        group_of: dict[Tensor, int] = {}
        for number, group in enumerate(groups):
            for parameter in group["params"]:
                if group_of.setdefault(parameter, number) != number:
                    raise UsageError("a parameter is in two optimizers. Give each its own.")
        names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        if names and not names.keys() & group_of.keys():
            raise UsageError(
                "the optimizer steps none of the model's parameters. Build it from "
                "model.parameters(), after any call that replaces them."
            )
        for number, parameter in enumerate(group_of):
            names.setdefault(parameter, f"<optimizer parameter {number}>")
        self.parameters = [p for p in names if p in group_of]
        self.fixed = {name: p for p, name in names.items() if p not in group_of}
        self.frozen = Frozen(
            {name: p for p, name in names.items() if not (p in group_of and p.requires_grad)}
        )

        buffers: dict[Tensor, tuple[str, nn.Module, str]] = {}
        for prefix, module in model.named_modules():
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set:
                    buffers.setdefault(buffer, (f"{prefix}.{key}".lstrip("."), module, key))
        self._places = [(module, key) for _, module, key in buffers.values()]
        if any(map(nn.parameter.is_lazy, [*names, *buffers])):
            raise UsageError("the model has lazy layers. Run one batch through it before join.")

        self.layout = Layout(
            [(names[p], p, group_of[p]) for p in self.parameters]
            + [(name, buffer, None) for buffer, (name, _, _) in buffers.items()]
        )
        self.buffers = range(len(self.parameters), len(self.layout.entries))
        self.committed: list[Tensor] = []
        self.present = dict.fromkeys(range(len(self.parameters)))  # whose memory is here
        self.mirrored: set[int] = set()
        self.lender: Lending | None = None  # if the model is whole in no process
        self._home: Block | None = None

    def defer(self, lender: Lending) -> None:
        """The model is split and is never gathered, so its absent parameters must be borrowed."""
        self.lender = lender
        self.present = {i: None for i in self.present if not is_absent(self.parameters[i])}

    @property
    def housed(self) -> bool:
        return self._home is not None

    @property
    def at_home(self) -> bool:
        """Whether the parameters are housed, and the script has neither given one other memory nor
        taken a view of one that is not mirrored."""
        homes = self._home.tensors[: len(self.parameters)] if self._home else []
        return self.housed and all(
            index in self.mirrored or (self.committed[index] is home and not _viewed(home))
            for index, home in enumerate(homes)
        )

    @property
    def trained_bytes(self) -> int:
        return sum([each.nbytes for each in self.parameters if each.requires_grad])

    def live(self, index: int) -> Tensor:
        """The tensor as the model has it now. A module may have rebound a buffer."""
        if index < len(self.parameters):
            return _data(self.parameters[index])
        return self.buffer(index).data

    def buffer(self, index: int) -> Tensor:
        """The model's own object, which unlike its `live` memory has the version counter."""
        module, key = self._places[index - len(self.parameters)]
        tensor: Tensor = getattr(module, key)
        return tensor

    def named(self) -> dict[str, Tensor]:
        named = {entry.name: self.live(entry.index) for entry in self.layout.entries}
        return named | {name: _data(parameter) for name, parameter in self.fixed.items()}

    def dormant(self) -> set[int]:
        """The optimizer's parameters that were frozen at `join`, and are so now."""
        return {
            index
            for index, parameter in enumerate(self.parameters)
            if not parameter.requires_grad
            and self.layout.entries[index].name in self.frozen.parameters
        }

    def as_built(self) -> set[int]:
        """Those of the dormant parameters that have never changed."""
        if dormant := self.dormant():
            self.frozen.digests()
        return {i for i in dormant if self.layout.entries[i].name not in self.frozen.changed}

    @property
    def mostly_dormant(self) -> bool:
        sizes = (self.layout.entries[index].size for index in self.dormant())
        return 2 * sum(sizes) > self.layout.size

    @property
    def devices(self) -> set[torch.device]:
        return {self.live(entry.index).device for entry in self.layout.entries}

    def open(self) -> None:
        """A pass begins, from the tensors as they are."""
        self.committed = [_NOTHING if is_absent(each) else each.data for each in self.parameters]
        for index, home in enumerate(
            self._home.tensors[: self.buffers.start] if self._home else ()
        ):
            if self.committed[index].is_cpu and self.committed[index].is_set_to(home):
                self.committed[index] = home
        self.committed += [self.live(index).clone() for index in self.buffers]

    def forget(self, index: int) -> None:
        """Another process holds that parameter."""
        self.present.pop(index, None)
        if self.committed:
            self.committed[index] = _NOTHING

    def recall(self, index: int) -> None:
        self.present[index] = None
        if self.committed:
            self.committed[index] = self.parameters[index].data

    def conform(self) -> None:
        """Make sure that every tensor still fits the layout."""
        for entry in self.layout.entries:
            self.require_fit(entry.index)
            if entry.index in self.present or entry.index in self.buffers:
                self._point(entry.index, entry.conform(self.committed[entry.index]))

    def require_fit(self, index: int) -> None:
        entry, live = self.layout.entries[index], self.live(index)
        if live.shape != entry.shape or live.dtype != entry.dtype:
            raise UsageError(
                f"{entry.name} was {entry.dtype} {list(entry.shape)} at join, and is now "
                f"{live.dtype} {list(live.shape)}. Give the model its final form before join; "
                "register a cache with persistent=False."
            )

    def house(self, block: Block, furnished: bool = False, staying: Container[int] = ()) -> None:
        """Move the parameters' memory into a block, where other processes can write it.

        A parameter of which the script holds a view stays where it is, or the view would go stale.
        It is *mirrored*: copied from the block after each update. A `furnished` block keeps its
        own values. Those that are `staying` are mirrored too, and are not copied to the block.
        """
        self._home, self.mirrored = block, set()
        for index, home in enumerate(block.tensors[: len(self.parameters)]):
            if home.data_ptr() != self.committed[index].data_ptr():
                if index in staying:
                    self.mirrored.add(index)
                    continue
                if not furnished:
                    home.copy_(self.committed[index])
                if _viewed(self.committed[index]):
                    self.mirrored.add(index)
                    continue
            self._point(index, home)

    def mirror(self) -> None:
        if self._home:
            for index in self.mirrored:
                self.committed[index].copy_(self._home.tensors[index])

    def unhouse(self, values: Block | None = None) -> bool:
        """Give the parameters private memory again, with other `values` if the block's are spoilt.

        Returns whether the block is no longer needed, which it is if the script has a view of it.
        """
        home, self._home = self._home, None
        vacated = True
        for index, parameter in enumerate(self.parameters if home else ()):
            if values and index in self.mirrored:
                self.committed[index].copy_(values.tensors[index])
            elif values:
                self._point(index, values.tensors[index].clone())
            elif index not in self.mirrored:
                if _viewed(self.committed[index]):
                    vacated = False
                else:
                    self._point(index, parameter.data.clone())
        return vacated

    def changed_buffers(self) -> list[int]:
        return self.changed_buffers_later()()

    def changed_buffers_later(self) -> Later[list[int]]:
        if not self.buffers:
            return list
        live = [self.live(index) for index in self.buffers]
        changed = differing_later(live, self.committed[self.buffers.start :])
        return lambda: list(compress(self.buffers, changed()))

    def commit_buffers(self, indices: Iterable[int]) -> None:
        targets, sources = [], []
        for index in indices:
            live, committed = self.live(index), self.committed[index]
            if live.shape == committed.shape and live.dtype == committed.dtype:
                targets.append(committed)
                sources.append(live)
            else:
                self.committed[index] = live.clone()
        copy_all(targets, sources)

    def restore_buffers(self, indices: Iterable[int]) -> None:
        targets, sources = [], []
        for index in indices:
            live, committed = self.live(index), self.committed[index]
            if live.shape == committed.shape:
                targets.append(live)
                sources.append(committed)
            else:
                setattr(*self._places[index - len(self.parameters)], committed.clone())
        copy_all(targets, sources)

    def digest(self) -> str:
        return tree.digest(self.outline())

    def outline(self) -> dict[str, Tensor | str]:
        """By name, with a digest for each frozen parameter, and a mark for each absent one."""
        outline: dict[str, Tensor | str] = {**self.named()}
        if lender := self.lender:
            edits, mark = lender.edits(), str(lender.origin.seed)
            outline |= {n: edits.get(n, mark) for n, each in outline.items() if is_absent(each)}
        return outline | self.frozen.digests()

    def for_barrier(self, held: Container[str]) -> dict[str, Any]:
        """What other workers must `load` to have this model, if they have those frozen tensors."""
        if not self.lender:
            return without(self.named(), held)
        edits = self.lender.edits()
        named = {n: each for n, each in self.named().items() if n in edits or not is_absent(each)}
        return without(named, held) | {_SEED: self.lender.origin.seed}

    def load(self, values: Mapping[str, Any]) -> None:
        """They may lack frozen parameters, and absent ones."""
        named = self.named()
        if lender := self.lender:
            absent = {name for name, tensor in named.items() if is_absent(tensor)}
            for name in sorted(lender.edits().keys() - values.keys()) if _SEED in values else ():
                raise UsageError(
                    f"this worker's script has changed {name}, and the main worker's has not. "
                    "Edit the weights of a split model on all workers, or only on the main one."
                )
            lender.origin.seed = values.get(_SEED, lender.origin.seed)
            lender.load({name: value for name, value in values.items() if name in absent})
            named = without(named, absent)
        for name, tensor in named.items():
            if name in values or name not in self.frozen.parameters:
                copy_into(tensor, values[name])

    def overwrite(self, index: int, value: Tensor) -> None:
        """A parameter, also within a pass."""
        self.live(index).copy_(value)
        if self._home and index in self.mirrored:
            self._home.tensors[index].copy_(value)

    def move_to_cpu(self) -> None:
        self.model.cpu()
        for parameter in self.parameters:
            parameter.data = parameter.data.cpu()

    def require_separable(self) -> None:
        """Refuse tensors that would come apart, or to harm, if each travelled by itself."""
        extents = []
        for entry in self.layout.entries:
            if is_absent(tensor := self.live(entry.index)):
                continue
            if tensor.layout != torch.strided or type(tensor) is not Tensor or tensor.is_meta:
                raise UsageError(f"{entry.name} is not a plain dense tensor. Make it one.")
            if entry.size:
                extents.append((str(tensor.device), tensor.data_ptr(), entry.size, entry.name))
        for (device, start, size, name), later in pairwise(sorted(extents)):
            if later[0] == device and later[1] < start + size:
                raise UsageError(
                    f"{name} and {later[3]} are two tensors over the same memory. Tie them by "
                    "using one Parameter (b.weight = a.weight), not by assigning .data."
                )

    def _point(self, index: int, memory: Tensor) -> None:
        self.committed[index] = memory
        if index < len(self.parameters):
            self.parameters[index].data = memory


def _data(parameter: Tensor) -> Tensor:
    """An absent one stands for itself, since its `.data` would fetch it."""
    return parameter if is_absent(parameter) else parameter.data


def _users(tensor: Tensor) -> int:
    return storage_use_count(tensor.untyped_storage()._cdata)


@cache
def _usual_users() -> int:
    parameter = nn.Parameter(torch.zeros(1, device="cpu"))
    return _users(parameter.data)


def shares_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and _users(tensor) >= _usual_users()


def _viewed(committed: Tensor) -> bool:
    """Whether any tensor but this one and its parameter shares their memory."""
    return _users(committed) > _usual_users()
