"""Runs a tape again on other rows, to measure whether the rows of a batch affect each other.

The first half of the places in a piece gets either its own rows or others, and so does the second
half. If each row adds its own part to a result, then f(own, own) + f(other, other) equals
f(own, other) + f(other, own). That holds with dropout too, since each place gets the same random
numbers all four times. No shape changes, so the sizes that the script has computed stay right.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from paceline.errors import headline
from paceline.worker.cutting.tape import Level, Operation, Storage, Tape, View

_SAMPLE = 4096  # elements of each result
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 1e-4}
_AFTER_HALF = 3e-4  # for one number, in which the rounding of many has averaged out
_DYNAMIC = ("_pack_padded_sequence", "_ctc_loss", "_cudnn_ctc_loss", "masked_scatter")
_SWAPS = ((False, False), (True, True), (False, True), (True, False))


class Inconclusive(Exception):
    """Its text says why the tape cannot be run on other rows."""


class Difference(NamedTuple):
    size: float  # as a part of the result
    tolerance: float  # for rounding
    coupled: bool

    def __bool__(self) -> bool:
        return self.coupled


class Replay:
    """Args:
    dimensions: for each of the tape's inputs, the one that has the rows, if that is known.
    constants: values that are to stay as they were recorded, such as a mean's denominator.
    values: single numbers, each of which must add up by itself.
    """

    def __init__(
        self,
        tape: Tape,
        dimensions: list[int | None],
        results: list[View],
        constants: Iterable[Storage],
        values: Iterable[View] = (),
    ) -> None:
        self._tape, self.dimensions, self._results = tape, dimensions, results
        self._values = list(values)
        self._constants: dict[Storage, UntypedStorage] = {}
        for storage in constants:
            self._hold(storage)
        self._operations = self._needed()
        self._fix_shapes()
        self._operations = self._needed()
        self._last_use = {
            view.storage: operation
            for operation in self._operations
            for view in operation.reads + operation.writes
        }

    @property
    def reads(self) -> set[Storage]:
        return set(self._last_use)

    def coupling(self) -> Difference:
        """Of all results together."""
        if not self._results:  # as after `run.gather`, whose rows are constants on the tape
            return Difference(0.0, 0.0, False)
        if self._tape.rows < 2:
            raise Inconclusive("a piece has only one row")
        if all(dimension is None for dimension in self.dimensions):
            raise Inconclusive("it is not clear where the batch has its rows")
        runs = [self._run(swaps, self._results + self._values) for swaps in _SWAPS]
        values = {v: [run.pop(v) for run in runs] for v in set(self._values) if v in runs[0]}
        samples, tolerance = [torch.cat([*run.values()]) for run in runs], self._tolerance()
        whole, largest = samples[0].norm(), max(sample.norm() for sample in samples)
        if not all(each.isfinite().all() for each in samples) or not largest:
            raise Inconclusive("the gradient is zero or not finite")
        size = _interaction(samples)
        coupled = size > tolerance or any(
            _interaction(each) > max(_TOLERANCES.get(view.dtype, 0), min(tolerance, _AFTER_HALF))
            for view, each in values.items()
        )
        return Difference(size * float(largest / whole) if whole else size, tolerance, coupled)

    def spread(self) -> float:
        """How far apart the results of the two halves are."""
        one, other = (torch.cat([*self._run(s, self._results).values()]) for s in _SWAPS[2:])
        return float((one - other).norm() / (one.norm() + other.norm()).clamp(min=1e-300) * 2)

    def first_coupled(self, surely: bool = False) -> Operation | None:
        """If rows are `surely` coupled, however faintly, it finds the likeliest operation."""
        views = [v for each in self._operations for v in each.writes if v.storage.floating]
        runs = [self._run(swaps, views, final=False) for swaps in _SWAPS]
        sizes = {
            operation: max(_interaction([run[view] for run in runs]) for view in written)
            for operation in self._operations
            if (written := [view for view in operation.writes if view in runs[0]])
        }
        least = min(self._tolerance(), max(sizes.values(), default=0) if surely else 1) / 4
        return next((op for op, size in sizes.items() if _moves_rows(op) or size > least), None)

    def _tolerance(self) -> float:
        dtypes = {view.dtype for each in self._operations for view in each.writes if view.shape}
        return max([_TOLERANCES.get(dtype, 1e-8) for dtype in dtypes], default=1e-8)

    def _needed(self) -> list[Operation]:
        wanted, needed = {view.storage for view in self._results + self._values}, []
        for operation in reversed(self._tape.operations):
            written = {view.storage for view in operation.writes} - self._constants.keys()
            if not wanted.isdisjoint(written):
                wanted.update(view.storage for view in operation.reads)
                needed.append(operation)
        return needed[::-1]

    def _fix_shapes(self) -> None:
        """Integers that decide a shape stay as they were, and so do those that they come from."""
        waiting = [v.storage for op in self._operations if is_dynamic(op) for v in op.reads]
        seen = set()
        while waiting:
            storage = waiting.pop()
            if storage.floating or storage in seen:
                continue
            seen.add(storage)
            self._hold(storage)
            waiting += [view.storage for each in storage.writers for view in each.reads]

    def _hold(self, storage: Storage) -> None:
        if (memory := storage.kept if storage.external is None else storage.external) is not None:
            self._constants[storage] = memory

    def _run(
        self, swaps: tuple[bool, bool], wanted: Iterable[View], final: bool = True
    ) -> dict[View, Tensor]:
        """Samples of these values, as they are in the end or as they are first written."""
        due: dict[Storage, list[View]] = {}
        for view in wanted:
            due.setdefault(view.storage, []).append(view)
        memory, samples = self._inputs(swaps), {}
        try:
            with self._isolated():
                for operation in self._operations:
                    self._execute(operation, memory)
                    for storage in {v.storage for v in operation.reads + operation.writes}:
                        last = self._last_use[storage] is operation
                        if storage in memory and (last or not final):
                            for view in due.pop(storage, ()):
                                samples[view] = _sample(view.of(memory[storage]))
                        if last:
                            memory.pop(storage, None)
        except Exception as error:  # such as a lack of memory, or a shape that depends on the rows
            raise Inconclusive(f"running it again has failed ({headline(error)})") from None
        if not samples:
            raise Inconclusive("nothing follows from the batch")
        return samples

    def _inputs(self, swaps: tuple[bool, bool]) -> dict[Storage, UntypedStorage]:
        memory: dict[Storage, UntypedStorage] = {}
        rows = self._tape.rows
        edge = (rows // 2 - 1) | 1  # it is odd, so that it parts neighbours that form a pair
        places = torch.arange(rows, device="cpu")
        swapped = torch.where(places < edge, *swaps)
        order = torch.where(swapped, places.roll(rows // 2), places)
        for (view, values), dimension in zip(self._tape.inputs, self.dimensions, strict=True):
            if view.storage in self._constants:
                continue
            if dimension is not None:
                values = values.index_select(dimension, order.to(values.device))
            if view.storage not in memory:
                memory[view.storage] = torch.empty(0, device=values.device).untyped_storage()
            view.of(memory[view.storage]).copy_(values)  # which makes the storage large enough
        return memory

    def _execute(self, operation: Operation, memory: dict[Storage, UntypedStorage]) -> None:
        def tensor(value: Any) -> Any:
            if isinstance(value, list):
                return [tensor(each) for each in value]
            if not isinstance(value, View):
                return value
            if (found := memory.get(value.storage)) is None:
                found = self._constants.get(value.storage, value.storage.external)
            assert found is not None
            return value.of(found)

        for view in operation.changes:  # the script's own tensors must stay as they are
            if view.storage not in memory:
                memory[view.storage] = tensor(view).untyped_storage().clone()
        args = tensor(operation.args)
        kwargs = {key: tensor(value) for key, value in operation.kwargs.items()}
        outputs = _call(operation, args, kwargs)
        if (total := total_weight(operation)) and total.storage in self._constants:
            outputs[0] = (outputs[0] * outputs[1]).nan_to_num(0.0) / tensor(total)
        for made, output in zip(operation.results, outputs, strict=False):
            if made and output is not None and made.storage not in self._constants:
                memory[made.storage] = _laid_out(output, made)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        devices = {values.device for _, values in self._tape.inputs}
        devices |= {s.external.device for s in self._last_use if s.external is not None}
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng([d for d in devices if d.type == "cuda"]))
            for kind in {device.type for device in devices} | {"cpu"}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield


def is_dynamic(operation: Operation) -> bool:
    """Whether the shape of its result depends on values."""
    if operation.name in ("index", "index_put", "index_put_"):
        return any(view.dtype in (torch.bool, torch.uint8) for view in operation.reads[1:])
    tagged = torch.Tag.dynamic_output_shape in operation.function.tags
    return tagged or operation.name.rstrip("_") in _DYNAMIC


def total_weight(operation: Operation) -> View | None:
    """The denominator, if it is the mean of a cross-entropy."""
    is_loss = operation.name in ("nll_loss_forward", "nll_loss2d_forward")
    return operation.results[1] if is_loss and operation.args[3] == 1 else None


def is_batch_norm(operation: Operation) -> bool:
    return "batch_norm" in operation.name


def _moves_rows(operation: Operation) -> bool:
    """As mixup does. The sum that follows is linear, so the rows meet only in a later layer."""
    if not operation.reads or operation.reads[0].storage.level < Level.BATCH:
        return False
    if operation.name in ("flip", "roll"):
        return operation.args[-1] == [0]
    makers = [each.name for view in operation.reads[1:] for each in view.storage.writers]
    return operation.name.startswith("index") and "randperm" in makers


def _call(operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    if is_batch_norm(operation):
        return _in_place_of_batch_norm(operation, args)
    result = operation.function(*args, **kwargs)
    if "empty" in operation.name:  # a kernel that torch does not see may have filled it
        result.zero_()
    return list(result) if isinstance(result, tuple | list) else [result]


def _in_place_of_batch_norm(operation: Operation, args: list[Any]) -> list[Any]:
    """Its statistics are each worker's own by design, so here it only keeps values in range."""
    if "backward" not in operation.name:
        x, others = args[0], operation.results[1:]
        return [x.clamp(-3, 3), *[v and x.new_ones(v.shape, dtype=v.dtype) for v in others]]
    gradient = args[1 if operation.name.startswith(("cudnn", "miopen")) else 0]
    by_channel = gradient.transpose(0, 1).flatten(1).sum(1)
    return [gradient.clone(), by_channel, by_channel.clone()]


def _laid_out(tensor: Tensor, view: View) -> UntypedStorage:
    if tensor.shape != view.shape:
        raise Inconclusive("a shape depends on the rows")
    if (tensor.dtype, tensor.stride(), tensor.storage_offset()) == (view.dtype, *view[3:]):
        return tensor.untyped_storage()
    return view.of(tensor.new_empty(0).untyped_storage()).copy_(tensor).untyped_storage()


def _sample(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return flat[:: (len(flat) // _SAMPLE) | 1].to("cpu", torch.float64, copy=True)


def _interaction(samples: list[Tensor]) -> float:
    """NaN, which is no difference, if a value is not finite."""
    own, other, *mixed = samples
    scale = torch.stack([sample.norm() for sample in samples]).max()
    return float((own + other - mixed[0] - mixed[1]).norm() / (2 * scale)) if scale else 0.0
