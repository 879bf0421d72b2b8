"""State that a script carries by row from batch to batch, such as an RNN's hidden state.

Row 5 of such a tensor belongs to row 5 of the next batch, whichever worker gets that. So while the
script steps by itself, the workers hand each other the rows when their shares change, and all have
the whole between two windows, as one process would. Where that cannot be done, the variable becomes
`Unavailable`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.state import tree
from paceline.torch_internals import tree_flatten, tree_leaves, tree_unflatten
from paceline.worker.variables.finding import UNBOUND, Variable
from paceline.worker.variables.unavailable import Unavailable

_SHARED = -1  # in place of a dimension: the tensor is the same on all workers
_SHAPE_ERROR = re.compile("size|shape|dimension")

_LOST = (
    "a worker was lost, and its rows of that state with it. Go on from an earlier checkpoint with "
    "--resume"
)
_RESIZED = (
    "this batch has another number of rows than the last. Give the loader drop_last=True, or start "
    "the state afresh before that batch"
)
_MOVED = (
    "this worker's rows are not those that follow its last ones. Use the strategy "
    "sync:balance=false without micro_batch=, which keeps the shares fixed. Or let the loop's own "
    "body assign the state to a plain variable and call optimizer.step(), so that under sync it "
    "moves with the rows"
)
_KEPT = (
    "it is in keep=, so before each epoch all workers take the main worker's rows of it. Hold it "
    "in a plain variable"
)
_UNSAVED = (
    "the run has been resumed or joined where each worker had only its own rows of it. Let the "
    "loop's own body assign the state to a plain variable and call optimizer.step(), under sync "
    "and without local=True, so that it is saved whole. Or resume from the end of an epoch"
)


class BatchShare(NamedTuple):
    """The rows that a worker has of one batch."""

    batch: int
    start: int
    stop: int
    size: int  # of the whole batch. It is 0 for local data, whose rows never move
    counts: bool = True  # or the worker has no rows, and computes some of another's

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def whole(self) -> bool:
        return self.rows == self.size


class Group(NamedTuple):
    """The workers that run the body for the same batch."""

    spans: Mapping[int, tuple[int, int]]
    all_gather: Callable[[bytes], Mapping[int, bytes] | None]  # None if the batch has been dropped


class RowState:
    def __init__(self) -> None:
        self.dimensions: dict[str, int] = {}  # along which the rows lie, once that is known
        self.batch_size = 0  # the largest so far, for the one batch of a stream that is skipped
        self._variables: list[Variable] = []  # of the open loop, which may be such state
        self._attributes: list[Variable] = []  # that each of the last two bodies has assigned
        self._assigned: dict[str, Variable] = {}  # by the last body
        self._last: BatchShare | None = None  # of the last body
        self._whole = True  # the variables have all of that batch's rows
        self._spans: Mapping[int, tuple[int, int]] | None = None  # while the rows can be gathered
        self._follows = False  # the last body was of this loop
        self._met = False  # it had a group
        self._gathers = False
        self._changed = False
        self._kept: dict[str, object] = {}  # what the last body has left in `keep=`
        self._why = _MOVED  # the state cannot be moved
        self._unsaved: dict[str, object] = {}  # what those variables held at the takeover
        self._suspects: list[Variable] = []  # of a shape error in the body in hand

    def open(self, variables: Sequence[Variable]) -> None:
        """A loop over batches begins."""
        self._variables = [each for each in variables if each.feeds_next_batch and each.matters]
        # All workers must decide alike on a sync point, so this goes by the code alone.
        self._gathers = not all(map(_only_counts, self._variables))
        self._follows, self._spans = False, None

    def close(self) -> None:
        self._spans = None

    def enter(
        self, share: BatchShare, group: Group | None, variables: Sequence[Variable], guesses: bool
    ) -> None:
        """Before a body. `guesses` is as for `cut`."""
        last, self._suspects = self._last, []
        for variable in variables if self._unsaved else ():
            if variable.key in self._unsaved:
                restored = variable.kind == "kept" and any(_tensors(variable))
                if restored or variable.get() is self._unsaved[variable.key]:
                    variable.set(_unavailable(variable, _UNSAVED))
                    self._changed = True
        self._unsaved = {}
        if last and group and self._gathers and self._spans not in (None, group.spans):
            if (payloads := group.all_gather(self.payload())) is None:
                self._pad(last, share)
                return
            self.join(payloads)
        if last and not (self._follows or last.whole):
            kept = [v for v in self._attributes if v.get() is self._kept.get(v.key, UNBOUND)]
            self._withhold(kept, last, _KEPT)
        if last and share.size:
            met = group and self._met
            jumps = self._follows and not met and share.batch != last.batch + 1
            moves = share[1:4] != last[1:4] and not (share.whole and last.whole)
            resized = last.size != share.size and self._why != _LOST
            if jumps or moves:
                stuck = self._attributes + ([] if self._whole else self._variables)
                self._withhold(stuck, last, _RESIZED if resized else self._why)
                # One body does not show that an attribute is such state, and no cache.
                self._suspects += [
                    variable
                    for variable in self._assigned.values()
                    if any(last.rows in tensor.shape for _, tensor in _tensors(variable))
                ]
        self.cut(share, guesses)
        self.batch_size = max(self.batch_size, share.size)
        self._last, self._whole, self._follows = share, share.whole and bool(group), True
        self._spans, self._why, self._met = group.spans if group else None, _MOVED, bool(group)

    def cut(self, share: BatchShare, guesses: bool) -> None:
        """Take this worker's rows of state that has the whole batch's.

        If it `guesses`, that includes state that the script has just made, as by `init_hidden`.
        """

        def own_rows(variable: Variable, place: str, tensor: Tensor) -> Any:
            known, last = place in self.dimensions, self._last
            if not self._whole and self._dimension(place, tensor, share.rows) is not None:
                return tensor
            if share.size in tensor.shape and not known:
                self._suspects.append(variable)
            if (dim := self._dimension(place, tensor, share.size)) is not None:
                own = tensor.narrow(dim, share.start, share.rows)
                return own.contiguous() if known or guesses else tensor
            if known and last and self._dimension(place, tensor, last.size) is not None:
                return _unavailable(variable, _RESIZED)
            return tensor

        if share.size and not share.whole:
            self._replace(self._variables, own_rows)

    def has_changed_variables(self) -> bool:
        """Since the last call."""
        changed, self._changed = self._changed, False
        return changed

    def leave(self, assigned: Sequence[Variable]) -> None:
        """A body has ended, and has assigned these of the watched variables."""
        self._attributes = [variable for variable in assigned if variable.key in self._assigned]
        self._kept = {each.key: each.get() for each in self._attributes if each.kind == "kept"}
        self._assigned, self._suspects = {variable.key: variable for variable in assigned}, []

    def payload(self) -> bytes:
        """This worker's rows, for `join`."""
        last = self._last
        if not (last and last.size and last.counts and self._gathers and self._spans):
            return b""
        tensors = {
            place: tensor.detach() if last.rows in tensor.shape else None
            for variable in self._variables
            for place, tensor in _tensors(variable)
            if self.dimensions.get(place) != _SHARED
        }
        return msgspec.msgpack.encode(tree.encode([last.start, last.stop, tensors]))

    def join(self, payloads: Mapping[int, bytes]) -> None:
        """From all workers' rows to the whole batch's."""
        last, spans, self._spans = self._last, self._spans, None
        if not (last and spans):
            return
        parts = [tree.decode(msgspec.msgpack.decode(each)) for each in payloads.values() if each]
        parts.sort(key=lambda part: part[0])
        rows = [stop - start for start, stop, _ in parts]
        if not rows or sum(rows) != last.size:
            self._why = _MOVED if payloads.keys() >= spans.keys() else _LOST
            return

        def whole(variable: Variable, place: str, tensor: Tensor) -> Any:
            pieces = [tensors.get(place) for _, _, tensors in parts]
            if any(piece is None for piece in pieces):
                # Some worker has started its state afresh, or else this is no state by row.
                mine = self.dimensions.get(place, _SHARED) != _SHARED
                return _unavailable(variable, _MOVED) if mine else tensor
            if (dim := _row_dimension(pieces, rows)) is None:
                return tensor
            self.dimensions[place] = dim
            return tensor if dim == _SHARED else torch.cat(pieces, dim).to(tensor.device)

        if not last.whole or not last.counts:
            self._replace(self._variables, whole)
        self._whole = True

    def partial(self) -> list[str]:
        """The keys of the variables that hold only this worker's rows, and so cannot be saved."""
        last = self._last
        if not last or last.whole:
            return []
        return [
            variable.key
            for variable in self._attributes + ([] if self._whole else self._variables)
            for place, tensor in _tensors(variable)
            if last.rows in tensor.shape and self.dimensions.get(place) != _SHARED
        ]

    def take_over(self, dimensions: Mapping[str, int], unsaved: Sequence[Variable]) -> None:
        self.dimensions, self._last, self._whole = dict(dimensions), None, True
        self._unsaved = {variable.key: variable.get() for variable in unsaved}

    def explain(self, error: BaseException) -> BaseException:
        """A shape error in a body that had state of the whole batch's size."""
        is_shape_error = isinstance(error, RuntimeError | ValueError | IndexError)
        if not (self._suspects and is_shape_error and _SHAPE_ERROR.search(str(error))):
            return error
        names = ", ".join(dict.fromkeys(map(str, self._suspects)))
        return UsageError(
            f"{error!s:.200}\nThe cause may be {names}, which is carried from batch to batch and "
            "has as many rows as a whole batch or an earlier share. If it is state by row, such as "
            "a hidden state, start it as None, make it in the loop's body with the rows along its "
            "first dimension, and use the strategy sync:balance=false. If it is not, put it in a "
            "dict that is passed to join in keep=."
        )

    def _dimension(self, place: str, tensor: Tensor, rows: int) -> int | None:
        """The one that has so many rows. Unless it is known, it must be one of the usual."""
        dims = [self.dimensions[place]] if place in self.dimensions else _usual(tensor)
        return next((d for d in dims if 0 <= d < tensor.ndim and tensor.shape[d] == rows), None)

    def _withhold(self, variables: Sequence[Variable], last: BatchShare, why: str) -> None:
        def withheld(variable: Variable, place: str, tensor: Tensor) -> Any:
            if self._dimension(place, tensor, last.rows) is not None:
                return _unavailable(variable, why)
            if last.rows in tensor.shape:
                self._suspects.append(variable)
            return tensor

        self._replace(variables, withheld)

    def _replace(
        self, variables: Sequence[Variable], change: Callable[[Variable, str, Tensor], Any]
    ) -> None:
        for variable in variables:
            if (value := variable.get()) is UNBOUND or type(value) in (int, float, bool):
                continue
            old, structure = tree_flatten(value)
            new = [
                change(variable, f"{variable.key}#{number}", leaf)
                if isinstance(leaf, Tensor) and leaf.ndim
                else leaf
                for number, leaf in enumerate(old)
            ]
            if any(one is not other for one, other in zip(old, new, strict=True)):
                variable.set(tree_unflatten(new, structure))
                self._changed = True

    def _pad(self, last: BatchShare, share: BatchShare) -> None:
        """A worker has left the loop, so this body will be undone, but it must not fail."""

        def zeros(variable: Variable, place: str, tensor: Tensor) -> Tensor:
            if (dim := self._dimension(place, tensor, last.rows)) is None:
                return tensor
            return tensor.new_zeros(*tensor.shape[:dim], share.rows, *tensor.shape[dim + 1 :])

        self._replace(self._attributes + self._variables, zeros)
        self._spans = None


def _usual(tensor: Tensor) -> list[int]:
    """The rows come first, except in an RNN's state, where they follow the layers."""
    return [1, 0] if tensor.ndim == 3 else [0] if tensor.ndim > 1 else []


def _row_dimension(pieces: list[Tensor], rows: list[int]) -> int | None:
    first = pieces[0]
    for dim in [*_usual(first), *range(first.ndim)]:
        shapes = [(*first.shape[:dim], count, *first.shape[dim + 1 :]) for count in rows]
        if [piece.shape for piece in pieces] == shapes:
            same = len(pieces) > 1 and all(torch.equal(first, piece) for piece in pieces[1:])
            if not same:
                return dim
            # State that has just been reset is the same in every row.
            alike = dim in _usual(first) and bool((first == first.narrow(dim, 0, 1)).all())
            return dim if alike else _SHARED
    return None


def _only_counts(variable: Variable) -> bool:
    """As in `step += 1`."""
    assert variable.flow and variable.loop
    flow, body, name = variable.flow, variable.loop.body, variable.name
    writes = [each for each in flow.statements if each.last in body and name in each.writes]
    # A jump into a statement brings it a value from elsewhere, as in `h = f(x, a if b else h)`.
    targets = {target for n in body for target in flow.next[n] if target != n + 1}
    return all(
        each.reads <= {name} and targets.isdisjoint(range(each.first + 1, each.last + 1))
        for each in writes
    )


def _tensors(variable: Variable) -> Iterator[tuple[str, Tensor]]:
    for number, leaf in enumerate(tree_leaves(variable.get())):
        if isinstance(leaf, Tensor) and leaf.ndim:
            yield f"{variable.key}#{number}", leaf


def _unavailable(variable: Variable, why: str) -> Unavailable:
    return Unavailable(f"{variable} is carried by row from batch to batch, but {why}.")
