"""Computes a few rows whole and in two parts, and raises if the gradient or the buffers differ.

It makes no gradient for the weights and keeps no activations, since a split model's do not fit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.errors import UsageError, headline
from paceline.parallel.objects import is_generator
from paceline.parallel.undoing import function_undone, weights_unwritten
from paceline.parallel.values import forgetting, put_together, taken_apart, tensors_in
from paceline.state import randomness, tree
from paceline.state.devices import GPUS
from paceline.torch_internals import disable_current_modes
from paceline.worker.cutting.check import counts_on
from paceline.worker.cutting.dry_runs import dry_run
from paceline.worker.cutting.refusals import PER_WORKER, affect_each_other, differs, percent
from paceline.worker.cutting.replay import Inconclusive, TapeReplay, tolerance_of
from paceline.worker.cutting.tape import Operation, Tape, is_plain
from paceline.worker.cutting.weighing import Piece, Weighing
from paceline.worker.split_losses import UNCUT, Output, Taped, WeighedTask, by_labels, counts_of

BUFFER_FIXES = (
    "Change it in the loop, under `if run.every(1):`. If it is set only once, run a batch through "
    f"the model before join. {UNCUT} To let each part of a batch change it, pass per_worker=True "
    "to run.batches."
)

_TAPED_ROWS = 8  # on which the line of a refusal is looked for
_WITH_HALF = 2  # times a replay's tolerance, since the parts are rounded in other shapes

State = dict[str, Tensor]


class Cuts(NamedTuple):
    in_turn: bool  # micro-batches or pieces follow each other in one group
    side_by_side: bool  # several groups begin with the same buffers, and average them


class Differs(Exception):
    """Its text is a cause and a fix."""


class LossFails(Exception):
    pass


class _Calls(NamedTuple):
    """Of the model, one after the other."""

    outputs: list[Output]
    state: State  # afterwards
    drew: bool  # random numbers


class SplitTrial:
    def __init__(self, task: WeighedTask, cuts: Cuts, sizes: tuple[int, int]) -> None:
        self.settled: set[str] = set()  # the buffers that it has seen to be written rightly
        self._task, self._model, self._cuts, self._sizes = task, task.model, cuts, sizes
        self.counted = 0  # outputs that are means over a count of labels
        self._rows = range(task.step, task.step + sum(sizes))
        self._task_of(self._rows)  # which raises if they cannot be cut
        weight = next(self._model.parameters(), torch.empty(0))
        kind, dtype = weight.device.type, weight.dtype
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
        # A float64 model may compute a part in float32, and a GPU rounds float32 to TF32.
        rounding = tolerance_of([dtype]) * (_WITH_HALF if dtype.itemsize == 2 else 1)
        self._tolerance = max(rounding, 5e-3 if kind in GPUS else 1e-5)

    def run(self) -> bool:
        """Returns whether the rows have had a loss to compare."""
        rows = self._rows
        parts = [rows[: self._sizes[0]], rows[self._sizes[0] :]]
        for training in (True, False):  # eval mode ends most of the noise that is left
            whole, twice = (self._forward([rows] * times, training) for times in (1, 2))
            alone = [self._forward([each], training) for each in parts]
            in_turn = [self._in_turn(parts, training)] if self._cuts.in_turn else []
            if training:
                self._compare_state(whole.state, twice.state, in_turn, alone)
            pairs = zip(whole.outputs[0].tensors, twice.outputs[0].tensors, strict=True)
            noisy = whole.drew or any(_distance(*pair) > self._tolerance / 4 for pair in pairs)
            if not noisy:
                break
        self.counted = by_labels(whole.outputs[0].counts)
        outputs = [output for calls in in_turn or alone for output in calls.outputs]
        return self._compare_losses(whole.outputs[0], outputs, noisy)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with (
            dry_run(self._model),
            function_undone(self._task.loss_fn),
            weights_unwritten(self._model),
        ):
            yield

    def _task_of(self, rows: range) -> WeighedTask:
        """Rows are repeated if the piece has too few."""
        return self._task.for_rows([row % self._task.size for row in rows])

    def _call(self, task: WeighedTask) -> Output:
        args, kwargs = task.inputs(0, task.size)
        with forgetting():
            form, tensors = taken_apart(self._model(*args, **kwargs))
        with disable_current_modes():
            return Output(task, form, tensors, list(map(counts_of, tensors)))

    def _forward(self, parts: list[range], training: bool) -> _Calls:
        outputs, stream, drew = [], randomness.capture(), False
        with self._undone():
            if not training:
                self._model.eval()
            for rows in parts:
                randomness.restore(stream)
                outputs.append(output := self._call(self._task_of(rows)))
                drew |= tree.digest(randomness.capture()) != tree.digest(stream)
                try:
                    output.loss(output.leaves())  # for what it writes
                except Exception as error:
                    raise LossFails(headline(error)) from error
            values = (value for module in self._model.modules() for value in vars(module).values())
            return _Calls(outputs, _state_of(self._model), drew or any(map(is_generator, values)))

    def _in_turn(self, parts: list[range], training: bool) -> _Calls:
        try:
            return self._forward(parts, training)
        except RuntimeError as error:
            raise Differs(
                "forward keeps something of a batch's rows for its next call, which would be on "
                f"other rows of the same batch ({headline(error)}). Pass that state in x. {UNCUT} "
                f"{PER_WORKER}"
            ) from None

    def _compare_state(
        self, whole: State, twice: State, in_turn: list[_Calls], alone: list[_Calls]
    ) -> None:
        """An attribute counts only if it builds up, and not if it merely notes the last rows."""
        before, shared = _state_of(self._model), self._model.state_dict(keep_vars=True).keys()
        for name, value in whole.items():
            if not _distance(value, (before if name in shared else twice).get(name)):
                continue
            results = [calls.state.get(name) for calls in in_turn]
            if self._cuts.side_by_side:
                own: list[Any] = [calls.state.get(name) for calls in alone]
                if name in shared and value.is_floating_point():
                    own = [own[0].lerp(own[1], self._sizes[1] / len(self._rows))]
                results += own
            rounding = 4 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
            for result in results:
                change = _distance(value, result, before.get(name))
                if change > self._tolerance and _distance(value, result) > rounding:
                    raise Differs(
                        f"forward changes {name}{self._line_of(name)}, and the change from a batch "
                        f"that is cut in two differs from that of the whole by {percent(change)}. "
                        f"{BUFFER_FIXES}"
                    )
            self.settled.add(name)

    def _compare_losses(self, whole: Output, parts: list[Output], noisy: bool) -> bool:
        task = self._task
        pieces = list(zip(*[each.tensors for each in parts], strict=True))
        apart = [_apart(*pair) for pair in zip(whole.tensors, pieces, strict=True)]
        copied = self._copy_rows(whole, parts, apart, noisy)
        with self._undone():
            taped = [Taped.of(whole)]
        with self._undone():
            taped += map(Taped.of, parts)
        reads = [
            task.read(each.loss, Piece(rows, rows, len(self._rows)), each.tape)
            for each, rows in zip(taped, (len(self._rows), *self._sizes), strict=True)
        ]
        wanted = taped[0].gradients(1.0)
        used = [n for n, gradient in enumerate(wanted) if gradient.any()]
        if not (used and taped[0].loss.isfinite()):
            return False
        if not noisy and (worst := max(min(apart[n]) for n in used)) > self._tolerance:
            raise self._coupled("output", worst)
        worst = 0.0
        try:
            _, *weighings = task.weighing_of(*reads)
            if not noisy or copied.issuperset(used):
                got = _weighted_gradients(taped[1:], weighings)
                for n in used:
                    own = [gradients[n] for gradients in got]
                    worst = max(worst, _error(wanted[n], own, whole.tensors[n], pieces[n]))
            measured = f" Two parts are {percent(worst)} off." if worst > self._tolerance else ""
            for each in reads:
                task.require_one_weight(each, measured)
        except UsageError as error:
            if task.weigh:  # the script has said how to weigh the parts
                return True
            raise Differs(str(error)) from None
        if worst <= self._tolerance or (taped[0].drew and not self._culprit(holds_counts=True)):
            return True
        if any(not whole.tensors[n].ndim for n in used) and not self._culprit(holds_counts=True):
            raise Differs(
                f"the loss that the model computes at {task.line} is no mean over rows or labels. "
                "For a batch that is cut in two it differs from that of the whole by "
                f"{percent(worst)}. Return the logits, and compute it in loss_fn. {UNCUT} "
                f"{PER_WORKER}"
            )
        raise self._coupled("gradient" if copied.issuperset(used) else "loss", worst)

    def _copy_rows(
        self, whole: Output, parts: list[Output], apart: list[tuple[float, float]], noisy: bool
    ) -> set[int]:
        """So that the model's rounding or noise cannot pass for a fault of the loss."""
        copied = set()
        for n, tensor in enumerate(whole.tensors):
            own = [each.tensors[n] for each in parts]
            dim = _dimension(tensor, own)
            by_rows = dim is not None and tensor.shape[dim] == len(self._rows)
            if dim is not None and (by_rows if noisy else apart[n][0] <= self._tolerance):
                copied.add(n)
                slices = torch.split(tensor, [each.shape[dim] for each in own], dim)
                for each, values in zip(parts, slices, strict=True):
                    each.tensors[n] = values
        return copied

    def _coupled(self, what: str, size: float) -> Differs:
        where = self._culprit(True, what == "output") or self._culprit(holds_counts=False)
        where = where or f"in run.backward at {self._task.line}"
        cut = "parallel= gives the model and loss_fn only some of them at a time"
        fix = f"Make the loss a mean or a sum of what each row gives by itself. {UNCUT}"
        return Differs(affect_each_other(f" {where}", differs(size, what), fix, cut))

    def _record(self) -> tuple[Tape, Tensor]:
        task = self._task_of(range(_TAPED_ROWS))
        with Tape(_with_rows([task.x, task.y], task.size), task.size, False) as tape:
            output = self._call(task)
            return tape, task.loss_fn(put_together(output.form, output.tensors), task.y)

    def _culprit(self, holds_counts: bool, in_model: bool = False) -> str:
        """The first operation at which rows meet other than to be added up."""
        with suppress(Inconclusive, RuntimeError), self._undone():
            tape, loss = self._record()
            constants = list(counts_on(tape, [], holds_counts))
            replay = TapeReplay(tape, [0] * len(tape.inputs), [tape.view(loss)], constants)
            if found := replay.first_coupled():
                earlier = tape.operations[: tape.operations.index(found)] if in_model else []
                found = next(filter(_crosses_rows, earlier), found)
                return f"at {found.line} (in {found.name})"
        return ""

    def _line_of(self, name: str) -> str:
        path, _, key = name.rpartition(".")
        with suppress(RuntimeError), self._undone():
            view = self._record()[0].find(getattr(self._model.get_submodule(path), key, None))
            if view and view.storage.writers:
                return f" at {view.storage.writers[-1].line}"
        return ""


def _weighted_gradients(parts: list[Taped], weighings: list[Weighing]) -> list[list[Tensor]]:
    total, gradients = sum(found.weight for found in weighings) or 1, []
    for each, found in zip(parts, weighings, strict=True):
        found.apply()
        gradients.append(each.gradients(found.weight / total))
    return gradients


def _error(wanted: Tensor, got: list[Tensor], output: Tensor, pieces: Sequence[Tensor]) -> float:
    """In an output's gradient. One without rows, such as a loss, counts by what it adds."""
    if _dimension(wanted, got) is not None:
        return min(_apart(wanted, got))
    one, other = ((g * piece).nan_to_num().sum() for g, piece in zip(got, pieces, strict=True))
    return _distance((wanted * output).sum(), one + other)


def _crosses_rows(operation: Operation) -> bool:
    """It shows as a coupling only at the next operation that is not linear."""
    if operation.name not in ("mean", "sum", "cumsum", "flip"):
        return False
    first, (_, dims, *_) = operation.reads[0], [*operation.args, None]
    of_rows = first.shape[:1] == (_TAPED_ROWS,) and first.storage.floating
    return of_rows and (not dims or (isinstance(dims, list) and 0 in dims))


def _state_of(model: nn.Module) -> State:
    """Copies of the buffers, and of the attributes that are numbers or tensors."""
    found = {}
    for path, module in model.named_modules():
        own = {} if isinstance(module, nn.modules.batchnorm._NormBase) else vars(module)
        for key, value in (own | own.get("_buffers", {})).items():
            if type(value) in (int, float) and abs(value) < 2**53:
                value = torch.tensor(value, dtype=torch.float64, device="cpu")
            if is_plain(value) and not value.requires_grad:
                found[f"{path}.{key}".lstrip(".")] = value.clone()
    return found


def _with_rows(value: Any, rows: int) -> list[Tensor]:
    return [each for each in tensors_in(value) if each.shape[:1] == (rows,)]


def _dimension(whole: Tensor, parts: Sequence[Tensor]) -> int | None:
    """Along which the parts make up the whole."""
    if any(each.ndim != whole.ndim for each in parts):
        return None
    dims = [dim for dim in range(whole.ndim) if parts[0].shape[dim] != whole.shape[dim]]
    adds_up = sum(each.numel() for each in parts) == whole.numel()
    return dims[0] if len(dims) == 1 and adds_up else None


def _apart(whole: Tensor, parts: Sequence[Tensor]) -> tuple[float, float]:
    """With the parts side by side, and in any order, since rows may have been interleaved."""
    if (dim := _dimension(whole, parts)) is None:
        return 0.0, 0.0
    joined = torch.cat([each.detach() for each in parts], dim)
    distance = _distance(whole, joined)
    if distance < 1e-6 or whole.shape[dim] <= 5 or not whole.is_floating_point():
        return distance, distance
    return distance, _distance(*(each.detach().flatten().sort()[0] for each in (whole, joined)))


def _distance(one: Tensor, other: Tensor | None, start: Tensor | None = None) -> float:
    """As a part of the first, or of how far that is from `start`."""
    if other is None or other.shape != one.shape:
        return 1.0
    if torch.equal(one, other):
        return 0.0
    precise = torch.promote_types(
        one.dtype, torch.float32 if one.is_floating_point() else torch.float64
    )
    one, other = (each.detach().to(precise).nan_to_num(0, 0, 0) for each in (one, other))
    moved = one if start is None or start.shape != one.shape else one - start.nan_to_num(0, 0, 0)
    distance = float((one - other).norm() / (moved.norm() or other.norm() or 1))
    return 0.0 if math.isnan(distance) else distance
