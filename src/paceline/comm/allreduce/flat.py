"""One optimizer for a whole host: each worker sums and steps a part, and writes it to all.

That does the reduction, the step and the broadcast in one trip through memory, and keeps one copy
of the optimizer's state. A worker may die or freeze part-way. So it says in a flag which chunk it
is at, and keeps that chunk's old state. The others can then finish its part in private memory.

Each worker has its own copy of the weights, so that a script may swap them to validate an average
while the others compute. In a window the workers first confirm the update to each other, so that
one that has been dropped cannot begin it alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.comm.allreduce.host import CHUNK_BYTES, Flag, Host, Number, mark
from paceline.comm.base import TrainContext
from paceline.comm.catchup.replay import Delivery
from paceline.coordinator.rounds import Apply
from paceline.optim.elementwise import Stepper, deciding_options, stepper_for
from paceline.state.layout import Block, Entry, aligned
from paceline.state.optimizers import clip_factor

_SMALLEST_CHUNK = 64 * 1024  # bytes; below this, sharing costs more than it saves

Sources = Sequence[tuple[Block, float]]
Barrier = Callable[[Flag, int], list[int]]
Recorder = Callable[[Delivery], None]


def flat_steppers(context: TrainContext) -> list[Stepper] | None:
    """The stepper of each group, if all have one."""
    optimizers = context.optimizers
    if context.outer or not optimizers.stock:
        return None
    steppers: list[Stepper] = []
    for member in optimizers.members:
        if (stepper := stepper_for(member, scheduled=bool(optimizers.schedulers))) is None:
            return None
        steppers += [stepper] * len(member.param_groups)
    return steppers


def slot_count(context: TrainContext, steppers: Sequence[Stepper]) -> int:
    groups = context.optimizers.groups
    return max(len(stepper.slots(group)) for stepper, group in zip(steppers, groups, strict=True))


@dataclass
class _Chunk:
    """Bytes of neighbouring parameters that have the same settings and the same count."""

    start: int
    stop: int
    first: Entry
    group: int
    _views: dict[int, Tensor] = field(default_factory=dict)

    def of(self, block: Block) -> Tensor:
        """For a block that lives as long as the chunk."""
        view = self._views.get(id(block))
        if view is None:
            view = self._views[id(block)] = block.flat(self.start, self.stop, self.first.dtype)
        return view

    def within(self, scratch: Tensor) -> Tensor:
        view = self._views.get(id(scratch))
        if view is None:
            view = scratch[: self.stop - self.start].view(self.first.dtype)
            self._views[id(scratch)] = view
        return view


class FlatOptimizer:
    """Takes over from the script's optimizers. It reads their state now, and can give it back.

    Args:
        last: that of the last pass, whose state may still be in the leader's workspace.
    """

    def __init__(
        self,
        context: TrainContext,
        host: Host,
        steppers: Sequence[Stepper],
        last: "FlatOptimizer | None" = None,
    ) -> None:
        self._context = context
        self._host = host
        self._steppers = steppers
        self._groups = context.optimizers.groups
        self._state = host.leader.state
        self.salvaged: Block | None = None  # the weights, if they had to be finished in private
        self._scratch = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        self._touched: list[int] | None = None
        self._stepped: list[Entry] = []
        self._chunks: list[_Chunk] = []
        self._others = [each.weights for w, each in host.workspaces.items() if w != host.rank]
        members = context.optimizers.members
        self._owners = [member for member in members for _ in member.param_groups]
        self._options = deciding_options(self._groups)
        in_place = last and last._state is self._state and last.has_the_state
        self._counts: list[int] = (
            last._counts if last and in_place else self._read_state(bool(last))
        )
        context.replica.house(host.mine.weights)

    @property
    def has_the_state(self) -> bool:
        """Whether the script has left the optimizers' state here, and its steppers still apply."""
        context = self._context
        options = deciding_options(context.optimizers.groups)
        return context.remote_state.lent_to(self.export) and options == self._options

    def _read_state(self, overwrites: bool) -> list[int]:
        """Returns the counts. If the script has only read the state, no value changes meanwhile,
        so the others can still fetch theirs from the leader."""
        self._context.remote_state.end()
        replica, counts = self._context.replica, []
        for entry, parameter in zip(replica.layout.entries, replica.parameters, strict=False):
            assert entry.group is not None
            stepper = self._steppers[entry.group]
            state = self._owners[entry.group].state.get(parameter) or {}
            counts.append(stepper.count(state))
            names = stepper.slots(self._groups[entry.group]) if self._host.leads else ()
            for name, block in zip(names, self._state, strict=False):
                if state:
                    block.tensors[entry.index].copy_(state[name])
                elif overwrites:
                    block.tensors[entry.index].zero_()
        return counts

    def export(self) -> None:
        """Fill the optimizers' own state."""
        replica = self._context.replica
        for entry, count in zip(replica.layout.entries, self._counts, strict=False):
            if count and entry.group is not None:
                stepper = self._steppers[entry.group]
                slots = zip(stepper.slots(self._groups[entry.group]), self._state, strict=False)
                state = {name: block.tensors[entry.index].clone() for name, block in slots}
                parameter = replica.parameters[entry.index]
                self._owners[entry.group].state[parameter] = stepper.scalars(count) | state

    def apply(
        self, update: Apply, sources: Sources, barrier: Barrier, record: Recorder | None = None
    ) -> None:
        """The gradient is the sum of `sources`, each times its factor."""
        host = self._host
        self._groups = self._context.optimizers.groups
        if update.touched != self._touched:
            self._plan(update.touched)
        parts = self._divide(update)
        if self._context.clip_norm is not None:
            factor = clip_factor(
                self._norm(update, parts, sources, barrier), self._context.clip_norm
            )
            sources = [(block, factor * own) for block, own in sources]
        if record:  # now, since the others' gradients last only until the barrier
            sums = [(c.first.index, c.start, self._sum(c, sources).clone()) for c in self._chunks]
            record({"touched": [entry.index for entry in self._stepped], "chunks": sums})
            del sums

        mine = host.mine
        for number, chunk in enumerate(parts[host.rank]):
            gradient = self._sum(chunk, sources)
            values = [
                chunk.of(block) for block in self._stepped_in(chunk, mine.weights, self._state)
            ]
            if self._others:  # whose copies of the weights are the old ones until the step is done
                for scratch, value in zip(mine.undo, values[1:], strict=False):
                    chunk.within(scratch).copy_(value)
            mine.flags[Flag.APPLIED] = mark(update.version, 2 * number + 1)
            self._step(chunk, gradient, values)
            mine.flags[Flag.APPLIED] = mark(update.version, 2 * number + 2)
            for weights in self._others:
                chunk.of(weights).copy_(values[0])

        if absent := barrier(Flag.APPLIED, mark(update.version)):
            self._salvage(update, {worker: parts[worker] for worker in absent}, sources)
        self._count(self._stepped)

    def repeat(self, touched: list[int], sums: list[tuple[int, int, Tensor]]) -> None:
        """Alone, step with what `apply` recorded. Other chunks than its might round otherwise."""
        entries, weights = self._context.replica.layout.entries, self._host.mine.weights
        self._groups = self._context.optimizers.groups
        for first, start, gradient in sums:
            entry = entries[first]
            chunk = _Chunk(start, start + gradient.nbytes, entry, entry.group or 0)
            blocks = self._stepped_in(chunk, weights, self._state)
            self._step(chunk, gradient, [chunk.of(block) for block in blocks])
        self._count([entries[index] for index in touched])

    def _count(self, stepped: list[Entry]) -> None:
        for entry in stepped:
            assert entry.group is not None
            stepper, group = self._steppers[entry.group], self._groups[entry.group]
            self._counts[entry.index] = stepper.counted(group, self._counts[entry.index])

    def _plan(self, touched: list[int]) -> None:
        layout = self._context.replica.layout
        self._touched = touched
        self._stepped = [layout.entries[index] for index in touched if index < len(self._counts)]
        runs: list[list[Entry]] = []
        for entry in layout.in_memory_order(entry.index for entry in self._stepped):
            last = runs[-1][-1] if runs else None
            if last and aligned(last.stop) == entry.start and self._kind(last) == self._kind(entry):
                runs[-1].append(entry)
            else:
                runs.append([entry])
        share = sum(entry.size for entry in self._stepped) / len(self._host.members)
        largest = min(CHUNK_BYTES, max(_SMALLEST_CHUNK, aligned(math.ceil(share * 1.05))))
        self._chunks = []
        for run in runs:
            start, stop, group = run[0].start, run[-1].stop, run[0].group
            assert group is not None
            size = aligned(math.ceil((stop - start) / math.ceil((stop - start) / largest)))
            for offset in range(start, stop, size):
                self._chunks.append(_Chunk(offset, min(offset + size, stop), run[0], group))

    def _kind(self, entry: Entry) -> tuple[object, ...]:
        return entry.dtype, entry.group, self._counts[entry.index]

    def _divide(self, update: Apply) -> dict[int, list[_Chunk]]:
        """In proportion to the samples that each computed, and so to its speed."""
        members = self._host.members
        samples = dict(zip([term.worker for term in update.terms], update.samples, strict=True))
        shares = [samples.get(worker, 0) for worker in members]
        if not any(shares):
            shares = [1] * len(members)
        per_share = sum([chunk.stop - chunk.start for chunk in self._chunks]) / sum(shares)
        parts: dict[int, list[_Chunk]] = {worker: [] for worker in members}
        owner, limit, offset = 0, shares[0] * per_share, 0
        for chunk in self._chunks:
            size = chunk.stop - chunk.start
            while offset + size / 2 > limit:
                owner += 1
                limit += shares[owner] * per_share
            parts[members[owner]].append(chunk)
            offset += size
        return parts

    def _norm(
        self, update: Apply, parts: dict[int, list[_Chunk]], sources: Sources, barrier: Barrier
    ) -> float:
        def squared(worker: int) -> float:
            sums = (self._sum(chunk, sources) for chunk in parts[worker])
            return sum((float(gradient.dot(gradient)) for gradient in sums), 0.0)

        host = self._host
        host.mine.numbers[Number.SQUARED_NORM] = squared(host.rank)
        absent = barrier(Flag.NORMED, mark(update.version))
        return sum(
            squared(w) if w in absent else host.workspaces[w].numbers[Number.SQUARED_NORM]
            for w in host.members
        )

    def _sum(self, chunk: _Chunk, sources: Sources) -> Tensor:
        (block, factor), total = sources[0], chunk.within(self._scratch)
        if len(sources) == 1 and abs(factor - 1) < 3e-16:
            return chunk.of(block)
        if len(sources) == 2 and abs(factor + sources[1][1] - 1) < 3e-16:  # a mean, in one pass
            return torch.lerp(chunk.of(block), chunk.of(sources[1][0]), sources[1][1], out=total)
        torch.mul(chunk.of(block), factor, out=total)
        for block, factor in sources[1:]:
            total.add_(chunk.of(block), alpha=factor)
        return total

    def _stepped_in(self, chunk: _Chunk, weights: Block, state: list[Block]) -> list[Block]:
        slots = self._steppers[chunk.group].slots(self._groups[chunk.group])
        return [weights, *state[: len(slots)]]

    def _step(self, chunk: _Chunk, gradient: Tensor, values: list[Tensor]) -> None:
        group, count = self._groups[chunk.group], self._counts[chunk.first.index]
        self._steppers[chunk.group].step(group, count, values[0], gradient, values[1:])

    def _salvage(self, update: Apply, parts: dict[int, list[_Chunk]], sources: Sources) -> None:
        """Finish absent workers' parts in a private copy, which they cannot spoil by waking."""
        workspaces, layout = self._host.workspaces, self._context.replica.layout
        originals = [self._host.mine.weights, *self._state]
        weights, *state = copies = [Block.private(layout) for _ in originals]
        seen = None
        # If a flag moves meanwhile, its worker was only slow, and the copy may be torn.
        while seen != (seen := {w: workspaces[w].flags[Flag.APPLIED] for w in parts}):
            for copy, original in zip(copies, originals, strict=True):
                copy.memory.copy_(original.memory)
            for worker, chunks in parts.items():
                theirs = workspaces[worker]
                done, torn = divmod(max(0, seen[worker] - mark(update.version, 0)), 2)
                if not torn and 0 < done <= len(chunks):  # it may not have shared its last
                    chunks[done - 1].of(weights).copy_(chunks[done - 1].of(theirs.weights))
                for number, chunk in enumerate(chunks[done:]):
                    values = [chunk.of(block) for block in self._stepped_in(chunk, weights, state)]
                    if torn and number == 0:
                        for value, scratch in zip(values[1:], theirs.undo, strict=False):
                            value.copy_(chunk.within(scratch))
                    self._step(chunk, self._sum(chunk, sources), values)
        self.salvaged, self._state = weights, state
