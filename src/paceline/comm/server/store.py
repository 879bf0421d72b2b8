"""A shard's arithmetic: staged contributions in, updated weights out. It has no connections."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.coordinator import messages as m
from paceline.optim import look_ahead
from paceline.optim.rates import scaled_rates
from paceline.optim.rule import Tensors, inner
from paceline.optim.rules import rule_for
from paceline.state import schedulers, tree
from paceline.state.optimizers import clip_factor, scale_, squared_norm


class Store:
    """Args:
    owned: the indices of its tensors.
    find: where the committed value of each lives.
    tell: sends to the coordinator.
    """

    def __init__(
        self,
        context: TrainContext,
        owned: Iterable[int],
        find: Callable[[int], Tensor],
        tell: Callable[[m.Message], None],
    ) -> None:
        self.owned = frozenset(owned)
        self.stock = context.optimizers.stock
        self.version = 0
        self.weights: dict[int, Tensor] = {}
        self.parameters: dict[int, Tensor] = {}  # those of the weights that are no buffers
        self.updated_at: dict[int, int] = {}
        self.staged: dict[int, dict[int, Tensor]] = {}  # by worker
        self.own_keys: set[str] = set()  # entries of the groups in which the optimizer keeps state
        self._context = context
        self._entries = context.replica.layout.entries
        self._find = find
        self._tell = tell
        self.rule = rule_for(context.strategy)
        self._running: dict[int, Tensor] = {}  # the sum of folded contributions
        self._running_weights: dict[int, float] = {}  # behind each buffer in that sum
        self._whole: dict[int, Tensor] | None = None  # the next update's gradient
        self._answer: m.Norm | m.Ruling | None = None
        self._offered: Tensors | None = None  # to compute on, at this version
        self._trainable: list[bool] = []
        self._lag = 0.0
        self._lr_scale: m.RateScale | None = None  # of the latest update
        self._vetted = False  # the optimizer's state is known to be able to travel
        context.optimizers.unwrap()

    def reload(self, edited: bool) -> None:
        """The tensors may have moved and, if the model was `edited`, have other values."""
        self._find_weights()
        self._offered = None
        trainable = [parameter.requires_grad for parameter in self._context.replica.parameters]
        if edited or trainable != self._trainable:  # or a rule's history moves a frozen parameter
            self.rule.reset(self.parameters)
        self._trainable = trainable

    def hear(self, answer: m.Norm | m.Ruling) -> None:
        self._answer = answer

    def probe(self, contribution: m.Contribution) -> None:
        """A contribution has been staged. Add this shard's part of what the policy must know."""
        if self._context.strategy._probes:
            contribution.present = inner(self.staged[contribution.worker], self._on_offer())

    def fold(self, term: m.Term) -> None:
        for index, value in self.staged[term.worker].items():
            entry, total = self._entries[index], self._running.get(index)
            if entry.group is not None:
                factor = term.factor
                total = value * factor if total is None else _added(total, value, factor)
            elif total is None or not entry.averaged:
                total = value.clone()
                self._running_weights[index] = term.weight
            else:
                self._running_weights[index] += term.weight
                share = term.weight / self._running_weights[index]
                total.mul_(1 - share).add_(value, alpha=share)  # `lerp_` makes infinities NaN
            self._running[index] = total
        if self._previewed:
            self._offered = None

    def discard(self) -> None:
        self._running, self._running_weights = {}, {}

    def forget(self, worker: int) -> None:
        self.staged.pop(worker, None)
        self.rule.forget(worker)

    def ready(self, update: m.Update) -> bool:
        """Whether the update can be applied, which may take an answer from the coordinator."""
        if self.rule.steps or (self._context.update_clip is None and not self.rule.consults):
            return True
        if self._whole is None:
            touched = [index for index in self._touched(update) if index in self.parameters]
            self._whole = whole = self._gradients(update, touched)
            if self.rule.consults:
                self._tell(m.Measure(update.version, self.rule.question(whole, self.parameters)))
            else:
                self._tell(m.Norm(update.version, sum(map(squared_norm, whole.values()), 0.0)))
        return self._answer is not None

    def apply(
        self, update: m.Update, split: Callable[[list[int]], Iterable[list[int]]] | None = None
    ) -> Iterator[list[int]]:
        """Apply an update that is ready, in the stages that `split` makes of its parameters.

        Yields after each stage but the last, with the indices that are finished.
        """
        context = self._context
        schedulers.follow(context.optimizers, update.schedulers)
        self._lr_scale = update.lr_scale
        whole, self._whole = self._whole, None
        answer, self._answer = self._answer, None
        touched = self._touched(update)
        buffers = [index for index in touched if index not in self.parameters]
        stepped = list(whole) if whole else touched[: len(touched) - len(buffers)]
        if isinstance(answer, m.Ruling):
            self.rule.obey(answer.values, self.parameters)
        elif self.rule.steps:
            self.rule.step(self._gradients(update, stepped), self.parameters)
        else:
            if answer and whole and context.clip_norm:
                factor = clip_factor(answer.squared, context.clip_norm)
                for gradient in whole.values():
                    scale_(gradient, factor)
            stages = list(split(stepped)) if split and stepped else [stepped]
            for stage in stages:
                self._step(
                    {i: whole[i] for i in stage} if whole else self._gradients(update, stage)
                )
                if stage is not stages[-1]:
                    yield stage
        self._average_buffers(update, buffers)

        if not self.stock:  # it may move a parameter that has no gradient
            stepped += [i for i in self.parameters if context.replica.parameters[i].requires_grad]
        self.version, self._offered = update.version, None
        self.updated_at |= dict.fromkeys(stepped + buffers, update.version)
        if not self.rule.steps:
            context.optimizers.schedule(context.optimizers.steps + update.batches)
        if update.measure:
            self._tell(m.Measure(update.version, self.rule.measure()))

    def offer(self, release: m.Release) -> Tensors:
        """The parameters that the worker is to have. They hold until the next update or fold."""
        if release.grant.span is None:
            return self.parameters
        self._lag = release.lag
        self.rule.released(release.worker, offered := self._on_offer())
        return offered

    @property
    def _previewed(self) -> bool:
        """Whether workers read plain SGD's weights as if the buffer had been applied."""
        context = self._context
        if (
            not (context.strategy._probes and context.strategy._looks_ahead)
            or context.clip_norm is not None
        ):
            return False  # the buffer is yet to be scaled
        return not all(map(look_ahead.has_momentum, context.optimizers.members))

    def _on_offer(self) -> Tensors:
        if self._offered is None:
            self._offered = self.parameters | self._others()
        return self._offered

    def _others(self) -> dict[int, Tensor]:
        context = self._context
        if not context.strategy._looks_ahead:
            return dict(self.rule.trial(self.parameters))
        with scaled_rates(context.optimizers.members, self._lr_scale):
            ahead = look_ahead.predict(context.optimizers.members, self._lag)
        parameters = context.replica.parameters
        if self._previewed:
            sums = {parameters[i]: v for i, v in self._running.items() if i in self.parameters}
            ahead |= look_ahead.preview(context.optimizers.members, sums)
        return {i: ahead[parameters[i]] for i in self.parameters if parameters[i] in ahead}

    def _find_weights(self) -> None:
        first_buffer = self._context.replica.buffers.start
        self.weights = {index: self._find(index) for index in sorted(self.owned)}
        self.parameters = {i: tensor for i, tensor in self.weights.items() if i < first_buffer}

    def _touched(self, update: m.Update) -> list[int]:
        return sorted(set(self._running).union(*[self.staged[t.worker] for t in update.terms]))

    def _gradients(self, update: m.Update, indices: Iterable[int]) -> dict[int, Tensor]:
        """Sum into the memory of whichever contribution comes first."""
        terms = [(self.staged[t.worker], t.factor * update.scale) for t in update.terms]
        gradients = {}
        for index in indices:
            total = self._running.pop(index, None)
            if total is not None:
                scale_(total, update.scale)
            for staged, factor in terms:
                if (value := staged.get(index)) is None:
                    continue
                if total is not None:
                    total = _added(total, value, factor)
                else:
                    total = scale_(value, factor) if self.stock else value * factor
            assert total is not None
            gradients[index] = total
        self.rule.correct(update, gradients, self.parameters)
        return gradients

    def _step(self, gradients: dict[int, Tensor]) -> None:
        optimizers = self._context.optimizers
        before = None if self.stock else optimizers.options()
        with scaled_rates(optimizers.members, self._lr_scale):
            self._context.step(gradients)
        if before is None:
            return
        self.own_keys.update(*optimizers.changes(before))
        self._find_weights()  # it may have rebound `.data`
        if not self._vetted:  # rather than find out at the end of the run
            tree.require_encodable(optimizers.dump(), "the optimizer's state")
            self._vetted = True

    def _average_buffers(self, update: m.Update, indices: list[int]) -> None:
        for index in indices:
            target = self.weights[index]
            values = [
                (staged[index], term.weight)
                for term in update.terms
                if index in (staged := self.staged[term.worker])
            ]
            if index in self._running:
                values.append((self._running.pop(index), self._running_weights.pop(index)))
            first, weight = values[0]
            target.copy_(first)
            if self._entries[index].averaged and len(values) > 1:
                total = sum(weight for _, weight in values)
                scale_(target, weight / total)
                for value, weight in values[1:]:
                    target.add_(value, alpha=weight / total)


def _added(total: Tensor, value: Tensor, factor: float) -> Tensor:
    return value * factor + total if total.is_sparse else total.add_(value, alpha=factor)
