"""The plan for a pipeline."""

from dataclasses import replace

import torch
from msgspec import structs

from paceline.parallel.graph import Splitter
from paceline.parallel.pipeline.runner import micro_batches
from paceline.parallel.pipeline.survey import smoothed
from paceline.parallel.placement import spelling
from paceline.parallel.placement.choose import explore, regime_of, require_fit
from paceline.parallel.placement.costs import Device, ModelProfile, Regime, StagePlacement
from paceline.parallel.placement.prediction import Prediction, predict
from paceline.parallel.profile import profile
from paceline.parallel.splits import Pipeline
from paceline.report.view import counted
from paceline.sim.planner.splits.setting import SplitSetting, against, show_time, table
from paceline.sim.planner.splits.timing import loss_seconds


def plan_pipeline(split: Pipeline, setting: SplitSetting) -> tuple[Pipeline, list[str]]:
    """The spec that fixes the placement, and the lines that describe it."""
    dreams, devices = split.schedule == "pipedream", setting.devices
    asked = split.micro_batches or (1 if dreams else 4 * split.stages)
    spans = micro_batches(setting.call.size, asked)
    splitter = Splitter(setting.call.model)
    costs = _profile(setting, splitter, samples := spans[0][1])
    regime = regime_of(split, setting.state_factor, len(spans))
    best = explore(costs, devices, split, regime)
    require_fit(costs, devices, split, regime, best)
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
        even = replace(split, cut="even", on=None)
        steps.append(row("the even cut", explore(costs, devices, even, regime)))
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


def _profile(setting: SplitSetting, splitter: Splitter, samples: int) -> ModelProfile:
    call = setting.call
    args, kwargs = call.inputs(0, samples)
    graph = splitter.graph(args, kwargs)
    costs = profile(graph, graph.flatten(args, kwargs))
    costs = smoothed(costs, [[layer.forward, layer.backward] for layer in costs.layers])
    with torch.no_grad():
        output = graph(*args, **kwargs)
    return structs.replace(costs, loss=loss_seconds(call, output, samples), update=setting.update)
