"""What a checkpoint holds of the training state, section by section. A joiner is given the same.

The keys are part of the checkpoint format, which docs/run-folder.md describes.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.comm.server.ownership import merge_parts
from paceline.coordinator.barrier import first_difference
from paceline.coordinator.pauses import Cursor
from paceline.errors import UsageError
from paceline.recovery.checkpoint import parts, sections
from paceline.recovery.checkpoint.files import section_of
from paceline.recovery.checkpoint.manifest import open_checkpoint
from paceline.state.stored import Stored, loaded
from paceline.worker.resume import schedulers

Tree = dict[str, Any]

_BULKY = {"optimizers", "keep", "rule", "exchange", "local_steps"}


@dataclass
class Snapshot:
    """The tensors of the model, the `shards` and the `_BULKY` keys may be `Stored`, so holding it
    takes no memory. Loading it leaves it as it is, and it can be loaded again."""

    run: Tree  # what all workers have in common, but for the model
    model: Mapping[str, Tensor | Stored] | None  # unless it comes later. It may lack frozen ones
    own: Tree = field(default_factory=dict)  # of the worker that reads it
    shards: list[Tree] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.run, self.own = (
            {key: value if key in _BULKY else loaded(value) for key, value in each.items()}
            for each in (self.run, self.own)
        )

    @property
    def optimizer_parts(self) -> list[Tree]:
        """Workers' optimizers, if those were the ones that stepped, and otherwise the servers'."""
        if states := self.own.get("optimizers") or self.run["optimizers"]:
            return [{"optimizers": states, "group_state": [{} for _ in self.run["groups"]]}]
        return self.shards

    @classmethod
    def read(cls, folder: Path, address: int) -> "Snapshot":
        checkpoint = open_checkpoint(folder)
        names = checkpoint.sections
        mine = address >= 0 and section_of(address) in names
        read = partial(sections.read, folder, lazy=True)
        own = read(section_of(address)) if mine else {}
        shards = [read(name) for name in sorted(names) if name.startswith("server-")]
        run = _migrated(read("run"), checkpoint.format)
        return cls(*with_parts(run, read("model"), read), own, shards)


def with_parts(run: Tree, model: Any, read: Callable[[str], Any]) -> tuple[Tree, Any]:
    """The sections "run" and "model" as an unsplit worker has them. `read` gives any part."""
    if not (outline := run.get("parts")):
        return run, model
    found = [read(parts.section_of_part(each)) for each in range(outline["count"])]
    return parts.join(run, model, found)


def _migrated(run: Tree, format: int) -> Tree:
    """The section "run" as the present format has it."""
    if format < 2:  # it stored every frozen parameter
        run = run | {"base_model": {"digests": {}, "source": None, "seed": None}}
    return run


def describe(context: TrainContext, keep: Mapping[str, Any]) -> dict[str, str]:
    """What must be the same for a snapshot to fit. Checkpoints store these very words."""
    replica, optimizers = context.replica, context.optimizers
    entries = replica.layout.entries
    names = {parameter: entries[index].name for index, parameter in enumerate(replica.parameters)}
    facts = {
        f"the model's {name}": f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        for name, tensor in replica.named().items()
    }
    return facts | {
        "the order of the model's tensors": ", ".join(entry.name for entry in entries),
        "the optimizer": ", ".join(type(member).__name__ for member in optimizers.members),
        "the optimizer's groups": str([[names[p] for p in g["params"]] for g in optimizers.groups]),
        "batch_scheduler=": ", ".join(type(s).__name__ for s in optimizers.schedulers) or "none",
        "keep=": ", ".join(sorted(map(str, keep))) or "none",
    }


def require_fit(saved: Mapping[str, str], present: Mapping[str, str]) -> None:
    if key := first_difference(present, saved):
        raise UsageError(
            f"the checkpoint is from another script: {key} is {saved.get(key, 'absent'):.200} "
            f"there, and {present.get(key, 'absent'):.200} here. Resume with the model and the "
            "data that the run had, or choose another --out."
        )


def left_behind(
    snapshot: Snapshot, cursor: Cursor, context: TrainContext, workers: int
) -> list[str]:
    """What this run has no use for. Raises `UsageError` if it cannot go on from there at all."""
    run, remarks = snapshot.run, []
    if cursor.strategy != context.strategy.name:
        ends = [0, *run["order"]["epoch_ends"]] if run["order"] else [0]
        if context.strategy.name == "lbfgs" and cursor.batches not in ends:
            raise UsageError(
                f"the checkpoint is from the middle of an epoch under {cursor.strategy}, and "
                "lbfgs takes whole epochs. Resume under that strategy to the end of the run."
            )
        remarks.append(f"what {cursor.strategy} had kept of its own is left behind")
    if run["codec"] and run["codec"] != str(context.codec):
        remarks.append(f"what {run['codec']} had yet to send is left behind")
    if any(rank >= workers for rank in cursor.taken):
        remarks.append("the local data of the workers that are no longer there is left out")
    twins = [name for name, state in run["schedulers"].items() if state is None]
    return remarks + [f"there is more than one {name}, and each starts over" for name in twins]


def settings_of(context: TrainContext) -> Tree:
    """All that says how the next step is taken, but for the optimizers' state."""
    optimizers = context.optimizers
    return {
        "groups": optimizers.settings(),
        "trainable": [parameter.requires_grad for parameter in context.replica.parameters],
        "batch_schedulers": schedulers.batch_states(optimizers),
    }


def load_training_state(
    context: TrainContext, snapshot: Snapshot, unwanted: Set[Tensor] = frozenset()
) -> None:
    """The model, the schedule, and the optimizers' state but for that of `unwanted` parameters."""
    run, optimizers = snapshot.run, context.optimizers
    if snapshot.model is not None:
        context.replica.load(snapshot.model)
    context.remote_state.cancel()
    schedulers.load_batch_states(optimizers, loaded(run["batch_schedulers"]))
    optimizers.set_options(loaded(run["groups"]))
    if saved := snapshot.optimizer_parts:  # last, as a server's step may keep state in the groups
        own_keys = set(optimizers.own_keys)
        merge_parts(optimizers, saved, unwanted)
        optimizers.own_keys = own_keys  # this run may have no servers
    if context.outer:  # the run that is taken over may have had servers
        states = [loaded(each.get("rule", {})) for each in [run, *snapshot.shards]]
        context.outer.restore(states, {i: p.data for i, p in enumerate(context.replica.parameters)})
    for parameter, trainable in zip(context.replica.parameters, run["trainable"], strict=True):
        parameter.requires_grad_(trainable)
