"""Pipelines that drain after each batch, and so give the unsplit model's gradient."""

import warnings
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from weakref import WeakKeyDictionary

import msgspec
from msgspec import structs
from torch import Tensor, nn

from paceline.parallel.access import striking_off
from paceline.parallel.base import LEAD, Arrangement, HeldParameters, Holding, Runner, Station, Task
from paceline.parallel.graph import Graph, Splitter, Values
from paceline.parallel.pipeline import resources, rounding, survey, wiring
from paceline.parallel.pipeline.executor import MicroBatch, PipelineExecutor
from paceline.parallel.pipeline.schedules import PipelineStep, halved, schedule
from paceline.parallel.pipeline.wiring import unwrap, wrap
from paceline.parallel.placement import spelling
from paceline.parallel.placement.choose import (
    Problem,
    best_of,
    choose,
    chooses_behind,
    is_spread,
    require_fit,
    require_room,
    shortage,
)
from paceline.parallel.placement.costs import LayerCost, ModelProfile, Regime, StagePlacement
from paceline.parallel.splits import Pipeline
from paceline.torch_internals import BatchNorm

Span = tuple[int, int]

_FILL = 0.8  # of each memory, since a prediction leaves out scratch and what the allocator keeps


class PipelineRunner(Runner):
    def __init__(self, split: Pipeline, station: Station) -> None:
        super().__init__(station)
        self._split = split
        self._asked = asked_by(split)  # micro-batches
        self._splitter = Splitter(station.model, station.device)
        self._wired: WeakKeyDictionary[Graph, dict[int, wiring.PipelineNode]] = WeakKeyDictionary()
        if split.bits:
            rounding.prepare(split.bits, station.device)

    def arrange(self, task: Task | None) -> Arrangement | None:
        station, split, mail = self._station, self._split, self._station.mail
        searched = split.cut in spelling.SEARCHED and mail.size > 1
        covers = split.schedule == "1f1b" and split.ahead is None
        devices = resources.measure(station, links=searched or covers)
        if task is None:
            while order := mail.take(LEAD, "sample"):
                recipe, sample = order
                with station.autocast():
                    graph = self._splitter.follow(recipe, station.mode)
                survey.follow(station, graph, unwrap(sample, station.device, Tensor.detach))
            return None

        def timed(count: int) -> Problem:
            graph, inputs = self._trace(task, micro_batches(task.size, count)[0])
            sample, _ = wrap(inputs, station.device)
            for peer in mail.peers:
                mail.post(peer, "sample", [graph.recipe, sample], "the model's input")
            detached = unwrap(sample, station.device, Tensor.detach)
            measured = survey.lead(
                station, graph, detached, devices, chooses_behind(split, devices)
            )
            return Problem(*measured, split, structs.replace(regime, micro_batches=count))

        counts = counts_to_try(split, station.model, task.size)
        regime = regime_of(split, station.model, station.state_factor, counts[0])
        graph, _ = self._trace(task, micro_batches(task.size, counts[0])[0])
        untimed = Problem(_untimed(graph), devices, split, regime)
        require_room(untimed)
        needs_times = searched or (covers and is_spread(devices))
        problem, best = best_of(map(timed, counts) if needs_times else [untimed], choose)
        if searched:
            require_fit(problem, best)
        elif best.excess:
            warnings.warn(f"the model may not fit: {shortage(problem, best)}", stacklevel=1)
        for peer in mail.peers:
            mail.post(peer, "sample", None)
        if problem.regime.micro_batches != counts[0]:
            split = replace(split, micro_batches=problem.regime.micro_batches)
        return _arrangement(split, graph, best.placement)

    def adopt(self, arrangement: Arrangement, shares: HeldParameters) -> None:
        kinds = tuple[StagePlacement, int]
        self._placement, self._asked = msgspec.convert(arrangement.detail, kinds)
        self._executor = PipelineExecutor(self._station, self._placement.holders, self._split.bits)
        self._shares = shares

    def run(self, task: Task | None) -> None:
        micros, spans = self._begin(task)
        if not micros:
            return
        mail, executor = self._station.mail, self._executor
        # Graphs differ with the inputs, and the order must suit all of them.
        each = [wiring.needs(parts) for parts in {m.graph: m.parts for m in micros}.values()]
        needs = [set().union(*sources) for sources in zip(*each, strict=True)]
        placement = self._placement
        order = placement.holders, needs, len(micros), mail.size, placement.ahead, placement.behind
        steps = schedule(self._split.schedule, *order)[mail.position]
        if steps and steps[-1].kind == "backward":  # after which the process would idle
            steps.append(steps[-1]._replace(kind="weights"))
        late = halved(steps)
        for n, (kind, stage, m) in enumerate(steps):
            if kind == "forward":
                # Nothing is saved by forgetting what is needed again at once.
                following = next(step for step in steps[n + 1 :] if step.kind != "loss")
                recompute = self._split.recompute and following != PipelineStep(
                    "backward", stage, m
                )
                executor.forward(stage, micros[m], recompute)
            elif kind == "backward":
                executor.backward(stage, micros[m], steps[n] in late)
            elif kind == "weights":
                executor.finish(stage, micros[m])
            else:
                assert task
                start, stop = spans[m]
                executor.loss(micros[m], partial(task.backward, start=start, stop=stop))
        if task:
            executor.unfeed(micros)

    def cuts(self, size: int) -> bool:
        return not self.steps and len(micro_batches(size, self._asked)) > 1

    def _begin(self, task: Task | None) -> tuple[list[MicroBatch], list[Span]]:
        """The lead cuts the batch up, and sends it off. Only it learns the spans."""
        mail, mode = self._station.mail, self._station.mode
        if task is None:
            with self._station.autocast():
                graphs = [self._splitter.follow(recipe, mode) for recipe in mail.take(LEAD, "plan")]
            return [self._micro_batch(*numbered) for numbered in enumerate(graphs)], []
        spans = [span for span in micro_batches(task.size, self._asked) if task.share(*span)]
        traced = [self._trace(task, span) for span in spans]
        for peer in mail.peers:
            mail.post(peer, "plan", [graph.recipe for graph, _ in traced])
        micros = [self._micro_batch(index, graph) for index, (graph, _) in enumerate(traced)]
        for micro, (_, inputs) in zip(micros, traced, strict=True):
            self._executor.feed(micro, inputs)
        return micros, spans

    def _trace(self, task: Task, span: Span) -> tuple[Graph, Values]:
        args, kwargs = task.inputs(*span)
        with self._station.autocast(), striking_off(self._station.unread):
            graph = self._splitter.graph(args, kwargs, self._station.mode)
        inputs = graph.flatten(args, kwargs)
        self._check(inputs)
        return graph, inputs

    def _check(self, inputs: Values) -> None:
        """Raise if they do not suit the schedule."""

    def _micro_batch(self, index: int, graph: Graph) -> MicroBatch:
        if graph not in self._wired:
            self._wired[graph] = wiring.wire(graph, self._placement)
        return MicroBatch(index, graph, self._wired[graph])


def micro_batches(size: int, asked: int) -> list[Span]:
    """None has one sample if that can be avoided, since BatchNorm refuses it."""
    count = max(1, min(asked, size // 2))
    return list(pairwise(-(-size * n // count) for n in range(count + 1)))


def asked_by(split: Pipeline) -> int:
    """The micro-batches of a piece that is large enough."""
    return split.micro_batches or (1 if split.schedule == "pipedream" else 4 * split.stages)


def counts_to_try(split: Pipeline, model: nn.Module, size: int) -> list[int]:
    """Of micro-batches. Batch norm's statistics must not depend on a timing, so it gets one."""
    normed = any(isinstance(each, BatchNorm) and each.training for each in model.modules())
    fixed = normed or split.micro_batches or split.schedule == "pipedream"
    asked = [asked_by(split) * factor for factor in ((1,) if fixed else (1, 2, 4, 8))]
    return list(dict.fromkeys(len(micro_batches(size, count)) for count in asked))


def regime_of(split: Pipeline, model: nn.Module, state_factor: float, count: int) -> Regime:
    itemsize = max((p.element_size() for p in model.parameters()), default=4)
    return Regime(
        schedule=split.schedule,
        micro_batches=count,
        recompute=split.recompute,
        state_factor=state_factor,
        ahead=split._ahead,
        behind=split.behind or 0,
        rounding=min(1.0, split.bits / 8 / itemsize) if split.bits else 1.0,
        fill=_FILL,
    )


def _untimed(graph: Graph) -> ModelProfile:
    """Enough for a cut that is even or spelled out, and to see whether the weights fit."""
    sizes = {name: p.numel() * p.element_size() for name, p in graph.model.named_parameters()}
    layers = tuple(
        LayerCost(x.name, 0.0, 0.0, {n: sizes[n] for n in x.parameters}, 0, x.inputs, x.outputs)
        for x in graph.layers
    )
    values = (*graph.inputs, *(value for layer in layers for value in layer.outputs))
    frozen = frozenset(name for name, p in graph.model.named_parameters() if not p.requires_grad)
    return ModelProfile(
        layers, dict.fromkeys(values, 0), graph.inputs, graph.outputs, frozen=frozen
    )


def _arrangement(split: Pipeline, graph: Graph, placement: StagePlacement) -> Arrangement:
    """What the group needs to know of a placement."""
    members = defaultdict[str, set[int]](set)
    for start, stop, devices in placement.stages:
        for layer in graph.layers[start:stop]:
            for name in layer.parameters:
                members[name].update(devices)
    holdings = {name: Holding(tuple(sorted(held))) for name, held in members.items()}
    spelled = spelling.spell(split, placement, [layer.name for layer in graph.layers])
    return Arrangement(holdings, msgspec.to_builtins([placement, asked_by(split)]), str(spelled))
