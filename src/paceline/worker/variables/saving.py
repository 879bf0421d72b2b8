"""The script's variables in checkpoints, and for joiners.

A process that takes over a run skips through the script to the run's loop. The code on its way gets
the numbers that it had the first time, from *marks*: one at the top of the epoch, and one at the
end of each loop. At the run's loop it gets all the variables as they are now.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from paceline.errors import UsageError
from paceline.state import tree
from paceline.torch_internals import tree_leaves, tree_map_only
from paceline.worker.resume.places import Place
from paceline.worker.variables import finding
from paceline.worker.variables.finding import UNBOUND, Variable, is_number
from paceline.worker.variables.indices import Indices, of_this_turn
from paceline.worker.variables.rows import RowState
from paceline.worker.variables.tensors import ChangedTensors
from paceline.worker.variables.unavailable import Unavailable

Tree = dict[str, Any]

_DATA = Iterator | DataLoader | Dataset | Sampler  # `run.batches` alone keeps a position in data


class Variables:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.kept: Mapping[str, object] = {}
        self.rows = RowState()
        self.indices = Indices()
        self.tensors = ChangedTensors(model)
        self._device = device
        self._marks: dict[tuple[str, tuple[int, ...]], Tree] = {}
        self._first: dict[str, object] = {}  # the value that each had when it was first seen

    def find(self, in_batches: bool) -> list[Variable]:
        variables = finding.find(self.kept, in_batches)
        for variable in variables:
            if variable.key not in self._first:
                value = variable.get()
                large = not is_number(value) and _can_save(value)
                self._first[variable.key] = None if large else _copied(value)
        return variables

    def mark(self, kind: str, place: Place, variables: Sequence[Variable], whole: bool) -> None:
        """Unless it is to be `whole`, a mark has only numbers."""
        if kind == "top":  # the marks of this loop's earlier epochs are of no more use
            loop = tuple(place[:-1])
            self._marks = {k: m for k, m in self._marks.items() if k[1][: len(loop)] != loop}
        self._marks[kind, tuple(place)] = self._values(variables, whole)

    def recall(self, kind: str, place: Place, variables: Sequence[Variable]) -> None:
        if (values := self._marks.get((kind, tuple(place)))) is not None:
            self._assign(variables, values)

    def state(self, steps_itself: bool) -> Tree:
        """Under `run.step` a count of pieces means nothing, so only the state by row is named."""
        state: Tree = {"by_row": self.rows.partial()}
        if not steps_itself:
            return state
        variables = [v for v in self.find(self.indices.open) if v.key not in state["by_row"]]
        values = self._values(variables, whole=True)
        return state | {
            "values": values,
            "turn": self._values([*of_this_turn()] if self.indices.open else [], whole=False),
            "tensors": self.tensors.state(self.kept),
            "unsaved": [v.key for v in variables if v.key not in values and self._is_lost(v)],
            "marks": [[kind, list(place), mark] for (kind, place), mark in self._marks.items()],
            "dimensions": dict(self.rows.dimensions),
            "batch_size": self.rows.batch_size,
            "indices": self.indices.state(),
        }

    def expect(self, state: Mapping[str, Any]) -> None:
        """Before the script skips through its loops."""
        marks, self.rows.batch_size = state.get("marks", ()), state.get("batch_size", 0)
        self._marks = {(kind, tuple(place)): values for kind, place, values in marks}
        self.indices.expect(state.get("indices", {}))

    def restore(self, state: Mapping[str, Any]) -> None:
        """The script has come to the run's loop."""
        variables = self.find(self.indices.open)
        if "values" in state:
            _refuse_renamed(variables, state["values"])
            self._assign([*of_this_turn()], state.get("turn", {}))
            self._assign(variables, state["values"])
            self.indices.restore(state["indices"])
            self.tensors.restore(self.kept, state["tensors"])
        for variable in variables:
            # The code at the top of the epoch may just have made it anew.
            anew = not variable.by_batch and variable.get() is not self._first[variable.key]
            if variable.key in state.get("unsaved", ()) and not anew:
                variable.set(_unavailable(variable))
        by_row = [variable for variable in variables if variable.key in state.get("by_row", ())]
        self.rows.take_over(state.get("dimensions", {}), by_row)

    def _values(self, variables: Sequence[Variable], whole: bool) -> Tree:
        values = {}
        for variable in variables:
            value = variable.get()
            if variable.kind == "kept":
                continue
            if variable.kind == "watched" and not self._has_changed(variable, value):
                continue
            if is_number(value):
                values[variable.key] = _copied(value)
            elif variable.kind == "state" and (whole or value is None) and _can_save(value):
                values[variable.key] = tree_map_only(Tensor, Tensor.detach, value)
            else:
                continue
            if any(not each.is_cpu for each in tree_leaves(value) if isinstance(each, Tensor)):
                values[f"{variable.key} is on the model's device"] = True
        return values

    def _assign(self, variables: Sequence[Variable], values: Tree) -> None:
        for variable in variables:
            if variable.key in values:
                value = copy.deepcopy(values[variable.key])
                if f"{variable.key} is on the model's device" in values:
                    value = tree_map_only(Tensor, lambda each: each.to(self._device), value)
                variable.set(value)
            elif variable.kind == "watched" and self._has_changed(variable, variable.get()):
                # The run has its first value, which a skipped loop's one batch has changed.
                first = self._first[variable.key]
                if is_number(first):
                    variable.set(_copied(first))

    def _has_changed(self, variable: Variable, value: object) -> bool:
        first = self._first[variable.key]
        return is_number(value) and not (is_number(first) and bool(first == value))

    def _is_lost(self, variable: Variable) -> bool:
        """Whether a loop has put an object there that cannot be saved, and that training needs."""
        value = variable.get()
        same = value is self._first[variable.key] and not isinstance(value, Unavailable)
        if same or variable.kind != "state" or value is UNBOUND or isinstance(value, _DATA):
            return False
        return not any(value is each for each in self.kept.values()) and variable.matters


def _can_save(value: object) -> bool:
    """A copy of a parameter would not be trained."""
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    return tree.encodable(value) and not any(t.requires_grad and t.is_leaf for t in tensors)


def _copied(value: Any) -> Any:
    """Of a number, since `+=` changes a tensor in place."""
    return value.detach().clone() if isinstance(value, Tensor) and is_number(value) else value


def _refuse_renamed(variables: Sequence[Variable], values: Tree) -> None:
    present = {variable.key for variable in variables}
    gone = {
        key: value
        for key, value in values.items()
        if key not in present and key.partition(":")[2].isidentifier() and is_number(value)
    }
    for variable in variables if gone else ():
        value = variable.get()
        is_new = variable.kind == "state" and variable.key not in values and is_number(value)
        if is_new and variable.matters and not any(value == each for each in gone.values()):
            old = ", ".join(
                f"`{name}` of {where} ({value})"
                for (where, _, name), value in ((k.partition(":"), v) for k, v in gone.items())
            )
            raise UsageError(
                f"the script's loop counts with {variable}, which would start over at {value}: "
                f"the checkpoint has no such variable, but {old}. Give it its old name, or start "
                "it at the checkpoint's value, or use run.steps in its place."
            )


def _unavailable(variable: Variable) -> Unavailable:
    return Unavailable(
        f"the script's loop assigns an object to {variable} and uses it later, but such an object "
        "reaches no checkpoint and no worker that joins. Make one before paceline.join, pass it "
        "in keep=, and update it in place, as by load_state_dict."
    )
