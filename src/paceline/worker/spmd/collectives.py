"""Collectives inside the loop's body, with gradients: `run.gather`, and those of `SyncBatchNorm`.

The batch's gradient is a sum of the workers' gradients, each times its `unit` (`comm.averaging`).
So backward gives a worker the sum of all workers' cotangents for its rows, each times its sender's
unit, over its own unit.

Each collective is a sync point, forward and backward. A dispatch mode sees none of this, and takes
the results for constants.

They use the headers' communicator, so a bucket that is on its way does not hold them up. Before a
backward pass the workers compare which of them it will reach, and add any that only another's loss
uses. The survivors of a loss do not commit such a batch, so the next window begins with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from paceline.errors import UsageError
from paceline.state.layout import bytes_of, from_bytes
from paceline.torch_internals import disable_current_modes, in_backward
from paceline.worker.spmd.notes import Parcel
from paceline.worker.spmd.sync_points import CollectiveData
from paceline.worker.variables.rows import BatchShare

Meet = Callable[[Parcel, CollectiveData], dict[int, Parcel] | None]
"""Gives every worker's parcel, in the batch's order. None if the batch has been dropped."""

Chain = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the cotangent, a worker's tensor and the result, to the gradient of that tensor."""


class Received(NamedTuple):
    tensors: dict[int, Tensor]  # on the CPU, of the workers that have rows, in the batch's order
    differentiable: bool  # on any worker


@dataclass
class Dependence:
    """How the result of one collective depends on this worker's term."""

    name: str
    places: dict[int, slice]  # the rows of the result to which each worker's term is added
    own: torch.Size
    whole: torch.Size
    chain: Chain | None = None


def require_rows(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(
            f"run.gather takes one tensor, not a {type(tensor).__name__}. Call it once for each."
        )
    if not tensor.dim() or tensor.layout != torch.strided or tensor.is_nested:
        raise UsageError(
            "run.gather takes a dense tensor with rows along its first dimension. For one number "
            "from each worker, pass value[None], or use run.sum if it needs no gradient."
        )


def refusal(user: str, setting: str, micro_batches: bool = False) -> UsageError:
    """For a body that runs once for each piece of a batch."""
    fix = (
        "Use the default sync, without via=server, sparse gradients, dgc or parallel=, and "
        "simulate it without a codec or local=True. If the script calls run.step, write run.gather "
        "in the file that has the loop, or pass join the model that has the SyncBatchNorm."
    )
    if micro_batches:
        setting, fix = "micro_batch=", "Remove that, and save memory with torch.utils.checkpoint."
    other = " Plain BatchNorm makes do with a piece." * (user != "run.gather")
    return UsageError(
        f"{user} needs all rows of a batch at once, and under {setting} this loop's body runs once "
        f"for each piece of one. {fix}{other}"
    )


class Collectives:
    """Those of one batch.

    Args:
        share: where this worker's rows lie in the batch, and whether they count.
        unit: gives that of the backward pass in hand.
    """

    def __init__(self, rank: int, share: BatchShare, meet: Meet, unit: Callable[[], float]) -> None:
        self.coupled = False  # some worker's gradient depends on another's loss
        self._rank, self._share, self._meet, self._unit = rank, share, meet, unit
        self._calls = 0
        self._handles: dict[int, Tensor] = {}  # by number, of those that no backward has reached

    def gather(self, tensor: Tensor) -> Tensor:
        with disable_current_modes():
            tensors, differentiable = self.exchange("run.gather", tensor, tensor)
            edges = [0, *accumulate(map(len, tensors.values()))]
            places = {worker: slice(*edges[n : n + 2]) for n, worker in enumerate(tensors)}
            whole = torch.cat(list(tensors.values())) if tensors else self._stand_in(tensor)
            whole = whole.to(tensor.device)
            if not differentiable:
                return whole
            return self.attach(
                whole, tensor, Dependence("run.gather", places, tensor.shape, whole.shape)
            )

    def exchange(self, name: str, term: Tensor, source: Tensor) -> Received:
        """Every worker's `term`, which it has made of `source`. None come for a dropped batch."""
        name = f"{name} of {term.dtype} [{', '.join(['rows', *map(str, term.shape[1:])])}]"
        parcel = Parcel(name, differentiable=torch.is_grad_enabled() and source.requires_grad)
        parcels = self._trade(parcel, term if self._share.counts else None)
        tensors = {w: _unpacked(each, term) for w, each in parcels.items() if each.rows is not None}
        return Received(tensors, any(each.differentiable for each in [parcel, *parcels.values()]))

    def attach(self, result: Tensor, source: Tensor, link: Dependence) -> Tensor:
        """Put the result into the graph, also on a worker whose `source` needs no gradient."""
        self.coupled, self._calls = True, self._calls + 1
        link.name = f"the backward pass of {link.name}, call {self._calls}"
        records = torch.is_grad_enabled()
        with torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            source = source if records else source.detach()
            attached, handle = _Attached.apply(source, anchor, self, link, [result])
        if not in_backward():  # or it is a checkpoint's second forward pass
            self._handles[self._calls] = handle
        return attached if records else result.detach()

    def completed(self, run: Callable[[], Any]) -> Callable[[], Any]:
        """A backward pass that also reaches the collectives that only others' losses depend on.

        `run` is a call of the autograd engine, whose first arguments are the roots and their
        cotangents.
        """
        assert isinstance(run, partial)
        roots, cotangents, *rest = run.args
        while self._handles:
            own = self._reached(roots)
            parcels = self._trade(Parcel("backward()", reached=own), None).values()
            needed = sorted({number for each in parcels for number in each.reached})
            if all(each.reached == needed for each in parcels):
                self._handles = {n: each for n, each in self._handles.items() if n not in needed}
                break
            extra = [self._handles[number] for number in needed if number not in own]
            with disable_current_modes():
                roots, cotangents = (*roots, *extra), (*cotangents, *map(torch.zeros_like, extra))
        return partial(run.func, roots, cotangents, *rest, **run.keywords)

    def reduce(self, link: Dependence, cotangent: Tensor, factor: float) -> Tensor:
        """From each worker's cotangent of the result, to this worker's of its term."""
        parcels = self._trade(
            Parcel(link.name, factor=factor), cotangent if factor else None, link.places
        )
        places = dict.fromkeys(parcels if self._rank in link.places else (), slice(None))
        return _summed(parcels, places, link.own, cotangent, factor)

    def spread(self, link: Dependence, term: Tensor, factor: float) -> Tensor:
        """The derivative of `reduce`, for a second backward pass through the first."""
        parcels = self._trade(Parcel(f"the derivative of {link.name}", factor=factor), term)
        return _summed(parcels, link.places, link.whole, term, factor)

    def factor_after(self, factor: float) -> float:
        """For the backward pass in hand through a collective that has had that factor."""
        return self._unit() / factor if factor and self._share.counts else 0.0

    def _trade(
        self, parcel: Parcel, tensor: Tensor | None, places: dict[int, slice] | None = None
    ) -> dict[int, Parcel]:
        """With `places`, each worker gets only those rows of the others' tensors."""
        data, size = memoryview(b""), 0
        if tensor is not None:
            dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data, parcel.rows = bytes_of(dense), len(dense)
            size = len(data) // max(1, len(dense))
        cuts = places and {w: slice(at.start * size, at.stop * size) for w, at in places.items()}
        return self._meet(parcel, CollectiveData(data, cuts)) or {}

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """For the rest of a body whose batch has been dropped: a tensor of the usual shape."""
        share, rows = self._share, len(tensor)
        total = rows * share.size // share.rows if share.size else rows
        return tensor.detach()[(torch.arange(total, device="cpu") - share.start) % max(1, rows)]

    def _reached(self, roots: Any) -> list[int]:
        """The numbers of the collectives that a backward pass from there would run."""
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        seen = {None, *nodes}
        for node in nodes:
            for following, _ in node.next_functions if node else ():
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)
        return [number for number, handle in self._handles.items() if handle.grad_fn in seen]


def _unpacked(parcel: Parcel, like: Tensor) -> Tensor:
    return from_bytes(parcel.data, like.dtype, [parcel.rows or 0, *like.shape[1:]])


def _summed(
    parcels: dict[int, Parcel],
    places: dict[int, slice],
    shape: torch.Size,
    like: Tensor,
    own: float,
) -> Tensor:
    """Each worker's tensor in its place, times its factor, over this worker's `own` factor."""
    total = torch.zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32), device="cpu")
    for worker, parcel in parcels.items() if own else ():
        if parcel.factor and worker in places:
            rows = total[places[worker]]
            rows.add_(from_bytes(parcel.data, like.dtype, rows.shape), alpha=parcel.factor / own)
    return total.to(like.device, like.dtype)


class _Attached(Function):
    """Its second result is a handle, from which a backward pass can be made to reach it."""

    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        anchor: Tensor,
        owner: Collectives,
        link: Dependence,
        box: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        ctx.maps = partial(owner.reduce, link), partial(owner.spread, link)
        ctx.owner, ctx.chain = owner, link.chain
        if link.chain:
            ctx.save_for_backward(source, *box)
        return box[0], box[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # first, since a checkpoint may have to repeat collectives
        with disable_current_modes():
            gradient = _Linear.apply(cotangent, ctx.owner, ctx.maps, 1.0)
        return ctx.chain(gradient, *saved) if ctx.chain else gradient, None, None, None, None


class _Linear(Function):
    """`reduce` or `spread`, which are each other's derivatives."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, owner: Collectives, maps: Any, earlier: float) -> Any:
        ctx.owner, ctx.maps, ctx.factor = owner, maps[::-1], owner.factor_after(earlier)
        return maps[0](tensor, ctx.factor)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        with disable_current_modes():
            return _Linear.apply(cotangent, ctx.owner, ctx.maps, ctx.factor), None, None, None
