"""PipeDream (Narayanan et al., 2019): 1F1B without a flush, and an update after every backward.

In the *tick* of micro-batch n, stage s of S runs forward on n and backward on n - (S-1-s). Ticks go
on across batches, so the delays are constant until `flush`.

A weight that several stages use has the delay of the first, its *owner*. The others send that their
gradients. It steps by the sum and sends it back, and they take the same step before their next
forward. The sum arrives ahead of that pass's inputs, so nobody waits for it.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, strided
from torch.autograd.graph import saved_tensors_hooks

from paceline.errors import UsageError
from paceline.parallel.base import Arrangement, HeldParameters, Station, Task
from paceline.parallel.graph import Graph
from paceline.parallel.pipeline.executor import MicroBatch
from paceline.parallel.pipeline.runner import PipelineRunner
from paceline.parallel.placement import spelling
from paceline.parallel.splits import Pipeline
from paceline.parallel.values import tensors_in
from paceline.state.gradients import all_finite

Gradients = dict[str, Tensor]


class _DueUpdate(NamedTuple):
    micro: MicroBatch
    settings: Any  # the optimizers', when its batch came
    users: dict[str, list[int]]  # the stages of each parameter


class DreamRunner(PipelineRunner):
    steps = True

    def __init__(self, split: Pipeline, station: Station) -> None:
        if split.recompute:
            raise UsageError(
                "pipeline:schedule=pipedream changes the weights between forward and backward, so "
                "it cannot recompute. Leave recompute out, or use schedule=1f1b."
            )
        if any(len(held) > 1 for held in spelling.read_holders(split)):
            raise UsageError(
                f"pipeline:on is {split.on!r}, but under schedule=pipedream a stage has one "
                "process. Leave the + out, or use schedule=1f1b."
            )
        super().__init__(split, station)
        self._stash = Stash()
        self._put_off: list[int] = []  # stages whose update of the latest tick is still to come

    def adopt(self, arrangement: Arrangement, shares: HeldParameters) -> None:
        super().adopt(arrangement, shares)
        self._holders = [held for (held,) in self._placement.holders]
        self._last = len(self._holders) - 1
        position = self._station.mail.position
        self._own = [s for s, held in enumerate(self._holders) if held == position]
        # For every stage, held here or not, the updates that it has yet to make.
        self._due = [deque[_DueUpdate]() for _ in self._holders]

    def run(self, task: Task | None) -> None:
        micros, spans = self._begin(task)
        settings = self._shares.settings()
        for micro in micros:
            self._catch_up()
            update = _DueUpdate(micro, settings, self._users(micro.graph))
            for stage, due in enumerate(self._due):
                due.append(update)
                if stage in self._own:
                    with self._stash.watching() if stage < self._last else nullcontext():
                        self._executor.forward(stage, micro)
            ripe = [s for s, due in enumerate(self._due) if len(due) > self._last - s]
            self._put_off = ripe[::-1]
            # The lead's last stage waits with its update until the others have their next inputs.
            if task:
                if self._last not in self._own:
                    self._update_own()
                self._loss(task, micro, spans)
        if task:
            self._executor.unfeed(micros)

    def linger(self) -> None:
        self._update_own()

    def flush(self) -> None:
        self._catch_up()
        while self._due[0]:  # the oldest micro-batch first, and in it the last stage
            depth = len(self._due[0])
            self._put_off = [s for s, due in enumerate(self._due) if len(due) == depth][::-1]
            self._catch_up()

    def _check(self, inputs: Any) -> None:
        if any(tensor.requires_grad for tensor in tensors_in(inputs)):
            raise UsageError(
                "an input of the model requires a gradient, which under schedule=pipedream comes "
                "only some batches later. Detach it, or use schedule=1f1b."
            )

    def _loss(self, task: Task, micro: MicroBatch, spans: list[tuple[int, int]]) -> None:
        start, stop = spans[micro.index]
        self._executor.loss(micro, partial(task.backward, start=start, stop=stop, whole=True))
        if used := [name for name, p in self._shares.tensors.items() if p.grad is not None]:
            raise UsageError(
                f"loss_fn= uses {used[0]}, but under schedule=pipedream only stages make updates. "
                "Use it in the model's forward, or use the optimizer's weight_decay."
            )

    def _users(self, graph: Graph) -> dict[str, list[int]]:
        users = defaultdict(list)
        for stage, (start, stop, _) in enumerate(self._placement.stages):
            for name in dict.fromkeys(n for x in graph.layers[start:stop] for n in x.parameters):
                users[name].append(stage)
        return dict(users)

    def _update_own(self) -> None:
        """Within a tick, these wait only for earlier ticks."""
        for stage in [stage for stage in self._put_off if stage in self._own]:
            self._put_off.remove(stage)
            self._update(stage)

    def _catch_up(self) -> None:
        """End the tick."""
        self._update_own()
        while self._put_off:
            update = self._due[stage := self._put_off.pop()].popleft()
            if self._station.mail.position in self._borrowers(stage, update):
                self._step(self._take(stage, ("sum", stage)), update)

    def _update(self, stage: int) -> None:
        update, mail = self._due[stage].popleft(), self._station.mail
        self._executor.backward(stage, update.micro)
        used = {name: users for name, users in update.users.items() if stage in users}
        by_owner: dict[int, Gradients] = {users[0]: {} for users in used.values()}
        for name, users in used.items():
            weight = self._shares.tensors[name]
            if weight.grad is not None:
                by_owner[users[0]][name], weight.grad = weight.grad, None
        gradients = by_owner.pop(stage, {})
        for owner, part in by_owner.items():
            mail.post(self._holders[owner], ("part", stage, owner), part)
        for user in sorted({s for users in used.values() if users[0] == stage for s in users[1:]}):
            for name, more in self._take(user, ("part", user, stage)).items():
                gradients[name] = _sum(gradients[name], more) if name in gradients else more
        if not all_finite(gradients.values()):
            gradients = {}
        for process, names in self._borrowers(stage, update).items():
            # Copies, since an optimizer may write its gradients.
            sums = {name: gradients[name].clone() for name in names if name in gradients}
            mail.post(process, ("sum", stage), sums)
        self._step(gradients, update)

    def _borrowers(self, owner: int, update: _DueUpdate) -> dict[int, set[str]]:
        """The other processes that hold weights of that stage, with their names."""
        borrowers = defaultdict(set)
        for name, (first, *later) in update.users.items():
            for stage in later if first == owner else ():
                if self._holders[stage] != self._holders[owner]:
                    borrowers[self._holders[stage]].add(name)
        return borrowers

    def _take(self, stage: int, label: tuple[Any, ...]) -> Gradients:
        gradients = self._station.mail.take(self._holders[stage], label)
        return {name: g.to(self._shares.tensors[name].device) for name, g in gradients.items()}

    def _step(self, gradients: Gradients, update: _DueUpdate) -> None:
        if gradients:
            self._stash.protect(self._shares.tensors[name] for name in gradients)
            self._shares.step(gradients, update.settings)


def _sum(one: Tensor, other: Tensor) -> Tensor:
    return other + one if one.is_sparse else one + other


@dataclass(eq=False)
class _SavedTensor:
    tensor: Tensor
    version: int


class Stash:
    """Weight stashing: backward sees the weights that its forward saw, despite the steps since.

    A weight is copied only if autograd has saved it, and only when it is about to change.
    """

    def __init__(self) -> None:
        self._saved = WeakSet[_SavedTensor]()

    def watching(self) -> saved_tensors_hooks:
        """Around a forward pass."""
        return saved_tensors_hooks(self._pack, _unpack)

    def protect(self, weights: Iterable[Tensor]) -> None:
        """Call it before writing them. Whatever is saved of their memory moves to one copy."""
        changing, copies = {weight.untyped_storage().data_ptr() for weight in weights}, {}
        for saved in self._saved:
            old = saved.tensor
            if (address := old.untyped_storage().data_ptr()) in changing:
                if address not in copies:
                    copies[address] = old.untyped_storage().clone()  # type: ignore[no-untyped-call]
                place = old.storage_offset(), old.shape, old.stride()
                new = old.new_empty(0).set_(copies[address], *place)
                new = new.conj() if old.is_conj() else new
                saved.tensor, saved.version = new, new._version

    def _pack(self, tensor: Tensor) -> _SavedTensor:
        saved = _SavedTensor(tensor.detach(), tensor._version)
        if tensor.layout == strided:
            self._saved.add(saved)
        return saved


def _unpack(saved: _SavedTensor) -> Tensor:
    if saved.tensor._version != saved.version:  # which autograd does not check under hooks
        raise RuntimeError(
            f"a tensor of shape {tuple(saved.tensor.shape)} that backward needs has been modified "
            "by an in-place operation. Make that operation work on a copy."
        )
    return saved.tensor
