"""The plan for `tensor` and `hybrid`. Processes go in lockstep, so the slowest sets the pace."""

import re
from collections import Counter
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from paceline.errors import UsageError
from paceline.parallel.placement.costs import LEAD, Regime
from paceline.parallel.placement.prediction import hop_seconds
from paceline.parallel.splits import Hybrid, TensorSplit
from paceline.parallel.task import PieceTask
from paceline.parallel.tensor.dense import Dense, dense_layers, shard_sizes
from paceline.parallel.tensor.hybrid import share_sizes
from paceline.parallel.tensor.plans import TensorPlan, plan_for
from paceline.parallel.tensor.trial import Trial, call
from paceline.parallel.values import nest_tensors
from paceline.sim.cluster.units import show_size
from paceline.sim.planner.splits.setting import SplitSetting, against, table
from paceline.sim.planner.splits.timing import least_seconds, loss_seconds


def plan_tensors(split: TensorSplit | Hybrid, setting: SplitSetting) -> list[str]:
    task, devices, size = setting.call, setting.devices, split.size
    model, inputs = task.model, task.inputs(0, task.size)
    plan, layers = plan_for(model, split, inputs), dense_layers(model)
    with torch.no_grad():
        calls = Trial(model, inputs, {n: layers[n] for n in plan.styles}, plan.styles).calls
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
