"""The values of `parallel=`. It does not import torch, since the command line checks them."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from paceline.coordinator import spec
from paceline.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Split:
    name: ClassVar[str]

    def __post_init__(self) -> None:
        spec.check_fields(self.name, self)

    def __str__(self) -> str:
        return spec.render(self.name, self)

    @property
    def _processes(self) -> int:
        """In one group."""
        raise NotImplementedError

    def _resized(self, processes: int) -> "Split | None":
        """The same for a group of another size, unless the user has placed the layers."""
        return replace(self, size=processes)  # type: ignore[call-arg]


@dataclass(frozen=True, kw_only=True)
class Pipeline(Split):
    """Give each process some of the layers, and pass micro-batches through them.

    Args:
        stages: the processes of a group. Each holds one stage, unless `on` says otherwise.
        schedule: the order of forward and backward passes.
        micro_batches: into how many a piece is cut. The default is 4 for each process, or more if
            links or memory call for it. Under pipedream it is 1, and each makes an update.
        recompute: keep only a stage's inputs, and repeat its forward pass for backward.
        cut: auto to time the layers on the first batch, learned to search on from there by
            reinforcement learning, even for equal numbers of parameters, or the layers with which
            the later stages begin, as in layer2/layer4.
        on: the processes that hold each stage, as in 1/0, or 1+2/0 for a stage with two replicas.
        ahead: how many more micro-batches a stage keeps in flight under 1f1b, to cover its link to
            the next. One number for all, or one for each stage, as in 2/0/2/0. The default is what
            the links call for and memory allows.
        behind: by how many micro-batches a stage may put off its weights' gradients under 1f1b, so
            that they fill its idle time. The default is what helps and memory allows.
        bits: 16 or 8, to round the activations and gradients that travel between stages.
    """

    name = "pipeline"

    stages: int = 2
    schedule: Literal["gpipe", "1f1b", "pipedream"] = "1f1b"
    micro_batches: int | None = None
    recompute: bool = False
    cut: str = "auto"
    on: str | None = None
    ahead: int | str | None = None
    bits: int | None = None
    behind: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, stages=1, micro_batches=1, behind=0)
        stages = self.on.count("/") + 1 if self.on else self.stages
        if self.bits not in (None, 8, 16):
            raise UsageError(f"pipeline:bits is {self.bits}, but must be 16 or 8.")
        if self.cut == "learned" and (self.on or self.schedule == "pipedream"):
            raise UsageError(
                "pipeline:cut=learned chooses each stage's process, and needs a schedule that "
                "drains. Use cut=auto, or leave out on= and schedule=pipedream."
            )
        if self.behind and (self.schedule != "1f1b" or self.recompute):
            raise UsageError("pipeline:behind is for schedule=1f1b without recompute. Omit it.")
        if self.ahead is None:
            return
        if self.schedule != "1f1b":
            raise UsageError(f"pipeline:ahead is for schedule=1f1b, not {self.schedule}. Omit it.")
        if not re.fullmatch(r"[0-9]{1,6}(/[0-9]{1,6})*", str(self.ahead)) or (
            len(self._ahead or ()) not in (1, 1 if self.cut == "learned" else stages)
        ):
            each = "" if self.cut == "learned" else f", or {stages} that are joined by /"
            raise UsageError(
                f"pipeline:ahead is {self.ahead!r}, but must be a whole number from 0 up{each}."
            )

    @property
    def _ahead(self) -> tuple[int, ...] | None:
        return None if self.ahead is None else tuple(map(int, str(self.ahead).split("/")))

    @property
    def _processes(self) -> int:
        return self.stages

    def _resized(self, processes: int) -> Split | None:
        by_hand = self.on or self.cut not in ("auto", "learned", "even") or (self._ahead or ())[1:]
        return None if by_hand else replace(self, stages=processes)


@dataclass(frozen=True, kw_only=True)
class TensorSplit(Split):
    """Split the dense layers by columns and rows. Every process computes on the whole piece.

    Args:
        size: the processes of a group.
        columns: the layers that are split by output, as in *.fc1/head. With neither this nor
            `rows`, the run chooses.
        rows: those that are split by input.
    """

    name = "tensor"

    size: int = 2
    columns: str | None = None
    rows: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, size=1)

    @property
    def _processes(self) -> int:
        return self.size


@dataclass(frozen=True, kw_only=True)
class Hybrid(Split):
    """Share out the samples for the convolutions, and split the dense layers that follow.

    Args:
        size: the processes of a group.
    """

    name = "hybrid"

    size: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, size=1)

    @property
    def _processes(self) -> int:
        return self.size


SPLITS: dict[str, type[Split]] = {kind.name: kind for kind in (Pipeline, TensorSplit, Hybrid)}


def as_split(value: str | Split | None) -> Split | None:
    if value is None or value == "none":
        return None
    example = "'hybrid' or paceline.Pipeline(stages=2)"
    return spec.resolve(value, SPLITS, "way to split a model", example)
