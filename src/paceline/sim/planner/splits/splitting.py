"""The plan for a split model."""

from dataclasses import replace

import torch

from paceline.api.splitting import require_splittable, state_factor
from paceline.errors import UsageError
from paceline.launcher.machine import thread_environment
from paceline.parallel.placement.costs import Device, devices_of
from paceline.parallel.splits import Hybrid, Pipeline, Split, TensorSplit
from paceline.parallel.task import part
from paceline.report.view import counted
from paceline.sim.cluster.description import Cluster
from paceline.sim.planner.splits.pipelines import plan_pipeline
from paceline.sim.planner.splits.rehearsal import RehearsalSetup
from paceline.sim.planner.splits.setting import SplitSetting
from paceline.sim.planner.splits.tensors import plan_tensors
from paceline.sim.planner.splits.timing import update_seconds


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
        piece = 0, -(-call.size // groups), call.size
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
        fixed, lines = plan_pipeline(split, setting)
    else:
        assert isinstance(split, TensorSplit | Hybrid)
        fixed, lines = split, plan_tensors(split, setting)
    if groups > 1:
        remarks.append(f"this is the first of {groups} groups. Summing across them comes on top.")
    where = counted(torch.get_num_threads(), "thread")
    where = "this GPU" if any(p.is_cuda for p in call.model.parameters()) else f"{where} here"
    head = f"{split}, for pieces of {counted(call.size, 'sample')}. Speed 1 is {where}."
    return fixed, [head, *lines, *(f"Note: {remark}" for remark in remarks)]
