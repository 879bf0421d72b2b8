"""Which layers are split, and how. It needs the whole model and a batch, but no group."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct, to_builtins
from torch import nn

from paceline.errors import UsageError
from paceline.parallel.base import Arrangement, Holding
from paceline.parallel.splits import Hybrid, TensorSplit
from paceline.parallel.tensor.boundary import find_boundary
from paceline.parallel.tensor.dense import Dense, Style, dense_layers, shard_sizes
from paceline.parallel.tensor.trial import StyleTrial
from paceline.parallel.values import Inputs

_READ = "its parameters are used without calling it"
_NARROW = "it is too narrow to give each process a part"
_LISTED = 6
_SMALL = 0.01  # of the weights of hybrid's head


class TensorPlan(Struct, frozen=True):
    size: int
    styles: dict[str, Style]  # of the layers that are split
    paired: list[str]  # column layers whose output reaches row layers without a gather
    whole: dict[str, str]  # dense layers that cannot be split, and why
    boundary: str | None = None  # under hybrid, the first layer of the head
    trunk: list[str] = []  # and the parameters that are data-parallel

    def holdings(self, model: nn.Module) -> dict[str, Holding]:
        """The trunk counts as mirrored, since the runner sums its gradients during backward."""
        everyone = tuple(range(self.size))
        holdings = {name: Holding(everyone, mirrored=True) for name, _ in model.named_parameters()}
        layers = dense_layers(model)
        for name, style in self.styles.items():
            dense = layers[name]
            sizes = shard_sizes(dense.width(style), self.size)
            holdings[dense.weight] = Holding(everyone, dense.dim(style), sizes)
            if dense.bias and style == "column":
                holdings[dense.bias] = Holding(everyone, 0, sizes)
        return holdings

    def summary(self, model: nn.Module) -> str:
        holdings, counts = self.holdings(model), {n: p.numel() for n, p in model.named_parameters()}
        split = sum(count for name, count in counts.items() if holdings[name].dim is not None)
        columns = sum(style == "column" for style in self.styles.values())
        line = (
            f"{columns} dense layers by columns and {len(self.styles) - columns} by rows, "
            f"with {split / sum(counts.values()):.0%} of the parameters"
        )
        if self.boundary is not None:
            line = f"data-parallel up to {self.boundary or 'the model'}, then {line}"
        return f"{line}; left whole: {_listed(list(self.whole))}" if self.whole else line

    def arrangement(self, model: nn.Module) -> Arrangement:
        return Arrangement(self.holdings(model), to_builtins(self), self.summary(model))


def plan_for(model: nn.Module, split: TensorSplit | Hybrid, inputs: Inputs) -> TensorPlan:
    """It runs the model on `inputs`, its args and kwargs, and leaves it as it was."""
    layers = dense_layers(model)
    if isinstance(split, Hybrid):
        boundary, head, trunk, inputs = find_boundary(model, inputs, layers)
        plan = _default(model, inputs, {name: layers[name] for name in head}, split.size, boundary)
        return TensorPlan(split.size, plan.styles, plan.paired, plan.whole, boundary, trunk)
    if not (styles := named_styles(model, split)):
        return _default(model, inputs, layers, split.size)
    whole = {n: _NARROW for n, s in styles.items() if _narrow(layers[n], s, split.size)}
    styles = {name: style for name, style in styles.items() if name not in whole}
    trial = StyleTrial(model, inputs, {name: layers[name] for name in styles}, styles)
    for name, style in styles.items():
        if trial.read.intersection(layers[name].parameters):
            raise _refusal(name, style, _READ)
    return TensorPlan(split.size, styles, sorted(trial.paired), whole)


def named_styles(model: nn.Module, split: TensorSplit) -> dict[str, Style]:
    """What `columns=` and `rows=` ask for."""
    layers = dense_layers(model)
    canonical = {dense.module: name for name, dense in layers.items()}
    modules = model.named_modules(remove_duplicate=False)
    aliases = {alias: canonical[module] for alias, module in modules if module in canonical}
    styles: dict[str, Style] = {}
    wishes: dict[Style, str | None] = {"column": split.columns, "row": split.rows}
    for style, patterns in wishes.items():
        for pattern in patterns.split("/") if patterns is not None else ():
            names = [name for alias, name in aliases.items() if fnmatchcase(alias, pattern)]
            if not names:
                raise UsageError(
                    f"{style}s={pattern} matches no dense layer. Those that can be split are "
                    f"plain nn.Linear and Conv1D layers, here: {_listed(list(layers))}."
                )
            for name in names:
                if styles.setdefault(name, style) != style:
                    raise UsageError(f"{name} matches both columns= and rows=. Narrow one of them.")
                if obstacle := layers[name].obstacle:
                    raise _refusal(name, style, obstacle)
    return styles


def _default(
    model: nn.Module,
    inputs: Inputs,
    layers: Mapping[str, Dense],
    size: int,
    boundary: str | None = None,
) -> TensorPlan:
    """Megatron's pairs where the model has them. A lone layer is split so that least is summed."""
    whole = {name: dense.obstacle for name, dense in layers.items() if dense.obstacle}
    fixed: dict[str, Style] = {}
    for name, dense in layers.items():
        options: list[Style] = ["column"] if name == boundary else ["column", "row"]
        if not (options := [style for style in options if not _narrow(dense, style, size)]):
            whole.setdefault(name, _NARROW)
        elif len(options) == 1:
            fixed[name] = options[0]
    while True:  # without a layer, others may pair differently
        layers = {name: dense for name, dense in layers.items() if name not in whole}
        trial = StyleTrial(model, inputs, layers, fixed)
        called = {call.layer for call in trial.calls}
        read = [n for n, dense in layers.items() if trial.read.intersection(dense.parameters)]
        whole |= {name: "the first batch did not reach it" for name in layers if name not in called}
        whole |= dict.fromkeys(read, _READ)
        if not called.intersection(read):
            break
    styles = {name: trial.styles[name] for name in layers if name not in whole}
    for name in styles.keys() - trial.paired - fixed.keys():
        if layers[name].inputs > layers[name].outputs:
            styles[name] = "row"
    if boundary is not None:  # for a slow link, on which a few classes are not worth a gather
        weights = {name: layers[name].inputs * layers[name].outputs for name in styles}
        for name in styles.keys() - trial.paired - trial.rows_of_pairs - {boundary}:
            if weights[name] < _SMALL * sum(weights.values()):
                del styles[name]
    if not styles:
        reasons = "".join(f" {name}: {why}." for name, why in list(whole.items())[:_LISTED])
        raise UsageError(
            f"the model has no nn.Linear or Conv1D layer that can be split among {size} processes."
            f"{reasons} Use parallel='pipeline', or none."
        )
    return TensorPlan(size, styles, sorted(trial.paired), whole)


def _narrow(dense: Dense, style: Style, size: int) -> bool:
    return 0 in shard_sizes(dense.width(style), size)


def _refusal(name: str, style: Style, reason: str) -> UsageError:
    return UsageError(f"{name} cannot be split, because {reason}. Leave it out of {style}s=.")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more or "none"
