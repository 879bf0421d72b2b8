"""The plan for a split model: a pipeline, a split by tensors, or a hybrid."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import torch
from msgspec import structs
from torch import Tensor
from torch.nn.functional import linear

from paceline.api.splitting import require_splittable, state_factor
from paceline.cluster.description import Cluster
from paceline.cluster.units import show_size
from paceline.errors import UsageError
from paceline.launcher.machine import thread_environment
from paceline.parallel.graph import Splitter
from paceline.parallel.pipeline.runner import counts_to_try, micro_batches, regime_of
from paceline.parallel.pipeline.survey import smoothed
from paceline.parallel.placement import spelling
from paceline.parallel.placement.choose import (
    Problem,
    best_of,
    chooses_behind,
    explore,
    require_fit,
)
from paceline.parallel.placement.costs import (
    LEAD,
    Device,
    ModelProfile,
    Regime,
    StagePlacement,
    devices_of,
)
from paceline.parallel.placement.prediction import Prediction, hop_seconds, predict
from paceline.parallel.profile import profile
from paceline.parallel.splits import Hybrid, Pipeline, Split, TensorSplit
from paceline.parallel.task import PieceTask, part
from paceline.parallel.tensor.dense import Dense, dense_layers, shard_sizes
from paceline.parallel.tensor.hybrid import share_sizes
from paceline.parallel.tensor.plans import TensorPlan, plan_for
from paceline.parallel.tensor.trial import StyleTrial, call
from paceline.parallel.values import nest_tensors
from paceline.report.view import counted
from paceline.sim.planner.splits.rehearsal import RehearsalSetup
from paceline.sim.planner.splits.setting import (
    SplitSetting,
    against,
    least_seconds,
    loss_seconds,
    show_time,
    table,
    update_seconds,
)
from paceline.state.absent import made_up
from paceline.state.devices import on_gpu


def plan_split(
    scene: RehearsalSetup, split: Split, processes: int, cluster: Cluster | None
) -> tuple[Split, list[str]]:
    """The spec to run with, and the lines that describe it. It is made for the first group."""
    worker, call, size = scene.worker, scene.call, split._processes
    groups = processes // size
    remarks = require_splittable(worker.context, split, worker.scaler is not None, groups)
    if isinstance(split, Pipeline) and split.schedule == "pipedream" and split.recompute:
        raise UsageError("schedule=pipedream cannot recompute. Leave one of the two out.")
    if threads := thread_environment(processes).get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if groups > 1 and call.size != worker.micro_batch:
        piece = slice(0, -(-call.size // groups)), call.size
        call = replace(call, x=part(call.x, *piece), y=part(call.y, *piece))
    machines = cluster.workers[:size] if cluster else ()
    setting = SplitSetting(
        call,
        [machine.name for machine in machines],
        devices_of(machines) or [Device()] * size,
        state_factor(worker.context.optimizers.members),
        update_seconds(worker),
    )
    call.model.zero_grad()
    if isinstance(split, Pipeline):
        fixed: Split
        fixed, lines = _plan_pipeline(split, setting)
    else:
        assert isinstance(split, TensorSplit | Hybrid)
        with made_up(call.model.parameters(), dense=False):
            fixed, lines = split, _plan_tensors(split, setting)
    if groups > 1:
        remarks.append(f"this is the first of {groups} groups. Summing across them comes on top.")
    where = counted(torch.get_num_threads(), "thread")
    where = "this GPU" if any(map(on_gpu, call.model.parameters())) else f"{where} here"
    head = f"{split}, for pieces of {counted(call.size, 'sample')}. Speed 1 is {where}."
    return fixed, [head, *lines, *(f"Note: {remark}" for remark in remarks)]


def _plan_pipeline(split: Pipeline, setting: SplitSetting) -> tuple[Pipeline, list[str]]:
    """The spec that fixes the placement, and the lines that describe it."""
    call, devices, splitter = setting.call, setting.devices, Splitter(setting.call.model)

    def timed(count: int) -> Problem:
        samples = micro_batches(call.size, count)[0][1]
        costs = _profile(setting, splitter, samples, chooses_behind(split, devices))
        return Problem(
            costs, devices, split, regime_of(split, call.model, setting.state_factor, count)
        )

    counts = counts_to_try(split, call.model, call.size)
    problem, best = best_of(map(timed, counts), explore)
    require_fit(problem, best)
    costs, regime = problem.profile, problem.regime
    spans = micro_batches(call.size, regime.micro_batches)
    samples = spans[0][1]
    if len(spans) != counts[0]:
        split = replace(split, micro_batches=len(spans))
    names = costs.names
    stages = [
        [
            str(n),
            names[start] if stop - start == 1 else f"{names[start]} to {names[stop - 1]}",
            " + ".join(map(setting.process, held)),
            show_time(best.stages[n]),
            " + ".join(setting.memory(best.memory[d], devices[d]) for d in held),
        ]
        for n, (start, stop, held) in enumerate(best.placement.stages)
    ]

    def row(title: str, found: Prediction) -> list[str]:
        fullest = max(
            zip(found.memory, devices, strict=True),
            key=lambda each: (each[0] / (each[1].memory or float("inf")), each[0]),
        )
        return [title, *against(found.seconds, best.seconds, setting.memory(*fullest))]

    steps = [row("this plan", best)]
    if split.cut != "even" and len(names) >= split.stages:
        even = replace(split, cut="even", on=None, ahead=None)
        usual = structs.replace(regime, ahead=None)
        steps.append(row("the even cut", explore(costs, devices, even, usual)))
    # One device needs no micro-batches, and is faster without them.
    uncut = _profile(setting, splitter, setting.call.size) if len(spans) > 1 else costs
    plain = Regime(micro_batches=1, state_factor=setting.state_factor)
    whole = predict(uncut, [Device()], StagePlacement.of([0, len(names)]), plain)
    steps.append(setting.alone(whole.seconds, whole.memory[0], best.seconds))
    count = f"{len(spans)} micro-batch{'es' * (len(spans) > 1)}"
    return spelling.spell(split, best.placement, names), [
        f"{counted(len(names), 'layer')}, and {count} of {counted(samples, 'sample')} a step.",
        *table(["stage", "layers", "process", "computing", "process's memory"], *stages),
        *table(["predicted", "step", "ratio", "most memory"], *steps),
        "",
        f"The bubble is {best.bubble:.0%} of the processes' time.",
    ]


def _profile(
    setting: SplitSetting, splitter: Splitter, samples: int, halved: bool = False
) -> ModelProfile:
    call = setting.call
    args, kwargs = call.inputs(0, samples)
    graph = splitter.graph(args, kwargs)
    costs = profile(graph, graph.flatten(args, kwargs), halved=halved)
    costs = smoothed(costs, [[layer.forward, layer.backward] for layer in costs.layers])
    with torch.no_grad():
        output = graph(*args, **kwargs)
    return structs.replace(costs, loss=loss_seconds(call, output, samples), update=setting.update)


def _plan_tensors(split: TensorSplit | Hybrid, setting: SplitSetting) -> list[str]:
    """For `tensor` and `hybrid`. Processes go in lockstep, so the slowest sets the pace."""
    task, devices, size = setting.call, setting.devices, split.size
    model, inputs = task.model, task.inputs(0, task.size)
    plan, layers = plan_for(model, split, inputs), dense_layers(model)
    with torch.no_grad():
        calls = StyleTrial(model, inputs, {n: layers[n] for n in plan.styles}, plan.styles).calls
        output = call(model, inputs)
    uses = [(each.layer, each.shape[:-1].numel()) for each in calls]
    whole, saved = _whole_pass(task)
    dense, shards = _dense_seconds(plan, layers, uses)
    share = max(share_sizes(task.size, size)) / task.size if isinstance(split, Hybrid) else 1.0
    loss = loss_seconds(task, output, task.size)

    holdings, everything = plan.holdings(model), 0.0
    needs, stepped = [saved * share] * size, [0.0] * size
    for name, parameter in model.named_parameters():
        copies = 1 + parameter.requires_grad * (1 + setting.state_factor)
        sizes = holdings[name].sizes
        everything += parameter.nbytes * copies
        for n in range(size):
            own = parameter.nbytes * (sizes[n] / sum(sizes) if sizes else 1)
            needs[n] += own * copies
            stepped[n] += own * parameter.requires_grad
    for n, device in enumerate(devices):
        if device.memory and needs[n] > device.memory:
            name, largest = max(model.named_parameters(), key=lambda each: each[1].nbytes)
            raise UsageError(
                f"the model does not fit: under {split}, process {n} needs {show_size(needs[n])} "
                f"and has {show_size(device.memory)}. Of that, activations take "
                f"{show_size(saved * share)}. The largest parameter, {name}, has "
                f"{show_size(largest.nbytes)}. Try a larger size=, join's micro_batch=, or "
                "parallel='pipeline', which also shares out the layers that are left whole."
            )

    hops = _hops(plan, layers, uses, task) if size > 1 else []
    dealt = sum(t.nbytes for t in nest_tensors(inputs)) * share
    dealt = (size - 1) * (dealt + sum(t.nbytes for t in nest_tensors(output)))  # from the lead
    compute = max(0.0, whole - dense) * share + shards
    step = max((compute + setting.update * stepped[n]) / d.speed for n, d in enumerate(devices))
    step += loss / devices[LEAD].speed + sum(hop_seconds(h, devices, Regime()) for h in hops)
    step += hop_seconds(dealt, devices, Regime()) if dealt else 0.0
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    alone = whole + loss + setting.update * trained

    def kind(name: str) -> tuple[str, str, str]:
        how = f"by {plan.styles[name]}s" if name in plan.styles else f"whole: {plan.whole[name]}"
        return name, f"{layers[name].inputs} to {layers[name].outputs}", how

    kinds = [kind(name) for name in (*plan.styles, *plan.whole)]
    alike = Counter((re.sub(r"(?<=\.)\d+(?=\.)", "*", name), *rest) for name, *rest in kinds)
    sent = [show_size(sum(hops) + dealt * (n == LEAD)) for n in range(size)]
    memory = [setting.memory(*each) for each in zip(needs, devices, strict=True)]
    return [
        f"{plan.summary(model)}.",
        *table(["layer", "width", "split", "count"], *([*row, str(n)] for row, n in alike.items())),
        *table(
            ["process", "memory", "sends in a step"],
            *([setting.process(n), memory[n], sent[n]] for n in range(size)),
        ),
        *table(
            ["predicted", "step", "ratio", "most memory"],
            ["this plan", *against(step, step, memory[needs.index(max(needs))])],
            setting.alone(alone, everything + saved, step),
        ),
        "",
        f"Without a split, each of {size} workers would send "
        f"{show_size(2 * (size - 1) / size * trained)} of gradients in a step.",
    ]


def _whole_pass(task: PieceTask) -> tuple[float, int]:
    """The seconds of forward and backward, and the bytes that are saved between them."""
    model, saved = task.model, {}
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    for parameter in model.parameters():  # all the gradients may not fit
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))  # type: ignore[no-untyped-call]

    def both() -> None:
        ends = [t for t in nest_tensors(call(model, task.inputs(0, task.size))) if t.requires_grad]
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])

    def pack(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        both()
    return least_seconds(both), sum(size for at, size in saved.items() if at not in weights)


def _dense_seconds(
    plan: TensorPlan, layers: dict[str, Dense], uses: list[tuple[str, int]]
) -> tuple[float, float]:
    """Of the layers that are split: when whole, and of their largest shards."""

    @cache
    def timed(rows: int, inputs: int, outputs: int, dtype: torch.dtype, on: torch.device) -> float:
        ones = partial(torch.ones, dtype=dtype, device=on, requires_grad=True)
        x, weight, gradient = ones(rows, inputs), ones(outputs, inputs), ones(rows, outputs)
        return least_seconds(lambda: torch.autograd.grad(linear(x, weight), (x, weight), gradient))

    whole = shards = 0.0
    for name, rows in uses:
        dense, style = layers[name], plan.styles[name]
        weight, part = (
            next(dense.module.parameters()),
            shard_sizes(dense.width(style), plan.size)[0],
        )
        shape = (dense.inputs, part) if style == "column" else (part, dense.outputs)
        whole += timed(rows, dense.inputs, dense.outputs, weight.dtype, weight.device)
        shards += timed(rows, *shape, weight.dtype, weight.device)
    return whole, shards


def _hops(
    plan: TensorPlan, layers: dict[str, Dense], uses: list[tuple[str, int]], task: PieceTask
) -> list[float]:
    """The bytes that a process sends, each time that the group trades."""
    hops: list[float] = []
    others = (plan.size - 1) / plan.size

    def add_sum(size: float) -> None:
        hops.extend([size] if plan.size == 2 else [size * others] * 2)

    gathers = 0.0  # of row layers' input gradients, which a pair saves
    for name, rows in uses:
        dense = layers[name]
        each = rows * next(dense.module.parameters()).element_size()
        inputs, outputs = each * dense.inputs, each * dense.outputs
        if plan.styles[name] == "row":
            add_sum(outputs)
            gathers += inputs
            continue
        if name == plan.boundary:  # gathered, and the gradient is summed in parts
            hops += [inputs * others] * 2
        else:
            add_sum(inputs)
        if name in plan.paired:
            gathers -= outputs
        else:
            hops.append(outputs * others)
    if gathers > 0:
        hops.append(gathers * others)
    trunk = map(task.model.get_parameter, plan.trunk)
    if summed := sum(parameter.nbytes for parameter in trunk if parameter.requires_grad):
        add_sum(summed)
    return hops
