"""The values of `parallel=`. It does not import torch, since the command line checks them."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from paceline.coordinator import spec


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
        micro_batches: into how many a piece is cut. The default is 4 for each process, or 1 under
            pipedream, where each makes an update.
        recompute: keep only a stage's inputs, and repeat its forward pass for backward.
        cut: auto to time the layers on the first batch, even for equal numbers of parameters, or
            the layers with which the later stages begin, as in layer2/layer4.
        on: the processes that hold each stage, as in 1/0, or 1+2/0 for a stage with two replicas.
    """

    name = "pipeline"

    stages: int = 2
    schedule: Literal["gpipe", "1f1b", "pipedream"] = "1f1b"
    micro_batches: int | None = None
    recompute: bool = False
    cut: str = "auto"
    on: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, stages=1, micro_batches=1)

    @property
    def _processes(self) -> int:
        return self.stages

    def _resized(self, processes: int) -> Split | None:
        by_hand = self.on or self.cut not in ("auto", "even")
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
