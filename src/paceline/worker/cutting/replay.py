"""Runs a tape again on other rows, to measure whether the rows of a batch affect each other.

The first half of the places in a piece gets either its own rows or others, and so does the second
half. If each row adds its own part to a result, then f(own, own) + f(other, other) equals
f(own, other) + f(other, own). That holds with dropout too, since each place gets the same random
numbers all four times. No shape changes, so the sizes that the script has computed stay right.

What the script computes in half precision is replayed in float32, or rounding would hide much.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from paceline.errors import headline
from paceline.state.devices import forked_generators
from paceline.state.layout import HeapHoles
from paceline.worker.cutting.tape import Level, NumberArgument, Operation, Storage, Tape, TensorView

_SAMPLE = 4096  # elements of each result
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 1e-4}
_AFTER_HALF = 3e-4  # for one number, in which the rounding of many has averaged out
_HALF = (torch.bfloat16, torch.float16)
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


class TapeReplay:
    """Args:
    dimensions: for each of the tape's inputs, the one that has the rows, if that is known.
    constants: values that are to stay as they were recorded, such as a mean's denominator.
    values: single numbers, each of which must add up by itself.
        recorded: in place of the tape's operations.
    """

    def __init__(
        self,
        tape: Tape,
        dimensions: list[int | None],
        results: list[TensorView],
        constants: Iterable[Storage],
        values: Iterable[TensorView] = (),
        recorded: list[Operation] | None = None,
    ) -> None:
        self._tape, self.dimensions, self._results = tape, dimensions, results
        self._values, self.recorded = list(values), recorded or tape.operations
        self._constants: dict[Storage, UntypedStorage] = {}
        for storage in constants:
            self._hold(storage)
        self.operations = self._needed()
        if self._fix_shapes():
            self.operations = self._needed()
        views = {each: each.reads + each.writes for each in self.operations}
        self._last_use = {view.storage: each for each, own in views.items() for view in own}
        self._touched = {each: {view.storage for view in own} for each, own in views.items()}
        self._dtypes = {v.dtype for each in self.operations for v in each.writes if v.shape}
        types = {(view.storage, view.dtype) for own in views.values() for view in own}
        # Unless some bits are read as another type.
        self._widens = len(types) == len(self._last_use) and any(t in _HALF for _, t in types)
        self._runs: dict[int, dict[TensorView, Tensor]] = {}
        self._still = False  # every place gets the same random numbers

    @property
    def reads(self) -> set[Storage]:
        return set(self._last_use)

    @property
    def tolerance(self) -> float:
        return tolerance_of(map(self._replayed, self._dtypes))

    def holds(self, storage: Storage) -> bool:
        return storage in self._constants

    def coupling(self, made: dict[TensorView, Tensor] | None = None) -> Difference:
        """Of all results together. With those that the body has `made`, two runs may do."""
        if not self._results:  # as after `run.gather`, whose rows are constants on the tape
            return Difference(0.0, 0.0, False)
        if made and not self._values and (size := self._from_the_mean(made)) <= self.tolerance:
            return Difference(size, self.tolerance, False)
        runs = self.with_halves_exchanged()
        values = {v: [run.pop(v) for run in runs] for v in set(self._values) if v in runs[0]}
        samples, tolerance = [torch.cat([*run.values()]) for run in runs], self.tolerance
        whole, largest = samples[0].norm(), max(each.norm() for each in samples)
        if not all(each.isfinite().all() for each in samples) or not largest:
            raise Inconclusive("the gradient is zero or not finite")
        size, least = _interaction(samples), min(tolerance, _AFTER_HALF)
        coupled = size > tolerance or any(
            _interaction(each) > max(tolerance_of([self._replayed(view.dtype)]), least)
            for view, each in values.items()
        )
        return Difference(size * float(largest / whole) if whole else size, tolerance, coupled)

    def with_halves_exchanged(self, first: int = 0) -> list[dict[TensorView, Tensor]]:
        """Samples of the results and the values, from the four runs or the last of them."""
        if self._tape.rows < 2:
            raise Inconclusive("a piece has only one row")
        if all(dimension is None for dimension in self.dimensions):
            raise Inconclusive("it is not clear where the batch has its rows")
        try:
            for number, order in enumerate(self._orders()):
                if number >= first and number not in self._runs:
                    self._runs[number] = self._run(order, self._results + self._values)
            return [dict(self._runs[number]) for number in range(first, len(_SWAPS))]
        except Inconclusive:
            if not self._widens:
                raise
        # Some kernel needs half precision, or the memory does not suffice.
        self._widens, self._runs = False, {}
        return self.with_halves_exchanged(first)

    def _from_the_mean(self, made: dict[TensorView, Tensor]) -> float:
        """Without noise, the two runs that mix the halves have each row twice between them."""
        runs = self.with_halves_exchanged(first=2)
        own = torch.cat([sample(made[view]) for view in runs[0]])
        mixed = [torch.cat([*run.values()]) for run in runs]
        return _interaction([own, own, *mixed]) if own.any() else math.inf

    def reordering(self) -> Difference:
        """What it does to the results if the rows change places."""
        own = self._orders()[0]
        self._still = True
        try:
            runs = [self._run(order, self._results) for order in (own, own.roll(self._edge))]
        finally:
            self._still = False
        one, other = (torch.cat([*run.values()]) for run in runs)
        size, tolerance = float((one - other).norm() / one.norm()), self.tolerance
        tolerance = max(tolerance, min(10 * tolerance, 1e-3))  # a ReLU may have tipped
        return Difference(size, tolerance, size > tolerance)

    def spread(self) -> float:
        """How far apart the results of the two halves are."""
        one, other = (
            torch.cat([*self._run(o, self._results).values()]) for o in self._orders()[2:]
        )
        return float((one - other).norm() / (one.norm() + other.norm()).clamp(min=1e-300) * 2)

    def first_coupled(self, surely: bool = False) -> Operation | None:
        """If rows are `surely` coupled, however faintly, it finds the likeliest operation."""
        views = [v for each in self.operations for v in each.writes if v.storage.floating]
        runs = [self._run(order, views, final=False) for order in self._orders()]
        sizes = {
            operation: max(_interaction([run[view] for run in runs]) for view in written)
            for operation in self.operations
            if (written := [view for view in operation.writes if view in runs[0]])
        }
        least = min(self.tolerance, max(sizes.values(), default=0) if surely else 1) / 4
        return next((op for op, size in sizes.items() if _moves_rows(op) or size > least), None)

    @property
    def _edge(self) -> int:
        """Between the halves. It is odd, so that it parts neighbours that form a pair."""
        return (self._tape.rows // 2 - 1) | 1

    def _orders(self) -> list[Tensor]:
        """For each run, the row that each place gets."""
        places = torch.arange(self._tape.rows, device="cpu")
        others, first = places.roll(len(places) // 2), places < self._edge
        return [others.where(torch.where(first, *swaps), places) for swaps in _SWAPS]

    def _replayed(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self._widens and dtype in _HALF else dtype

    def _in_replay(self, view: TensorView) -> TensorView:
        return view._replace(dtype=torch.float32) if self._widens and view.dtype in _HALF else view

    def _needed(self) -> list[Operation]:
        wanted, needed = {view.storage for view in self._results + self._values}, []
        for operation in reversed(self.recorded):
            written = {view.storage for view in operation.writes} - self._constants.keys()
            if not wanted.isdisjoint(written):
                wanted.update(view.storage for view in operation.reads)
                needed.append(operation)
        return needed[::-1]

    def _fix_shapes(self) -> bool:
        """Integers that decide a shape stay as they were, and so do those that they come from."""
        waiting = [v.storage for op in self.operations if is_dynamic(op) for v in op.reads]
        seen = set()
        while waiting:
            storage = waiting.pop()
            if storage.floating or storage in seen:
                continue
            seen.add(storage)
            self._hold(storage)
            waiting += [view.storage for each in storage.writers for view in each.reads]
        return bool(seen)

    def _hold(self, storage: Storage) -> None:
        if (memory := storage.kept if storage.external is None else storage.external) is not None:
            self._constants[storage] = memory

    def _run(
        self, order: Tensor, wanted: Iterable[TensorView], final: bool = True
    ) -> dict[TensorView, Tensor]:
        """Samples of these values, as they are in the end or as they are first written."""
        due: dict[Storage, list[TensorView]] = {}
        for view in wanted:
            due.setdefault(view.storage, []).append(view)
        memory, samples, holes = self._inputs(order), {}, HeapHoles()
        try:
            with self._isolated():
                for operation in self.operations:
                    self._execute(operation, memory)
                    for storage in self._touched[operation]:
                        last = self._last_use[storage] is operation
                        if storage in memory and (last or not final):
                            for view in due.pop(storage, ()):
                                samples[view] = sample(self._in_replay(view).of(memory[storage]))
                        if last and storage in memory:
                            holes.add(_host_bytes(memory.pop(storage)))
        except Exception as error:  # such as a lack of memory, or a shape that depends on the rows
            raise Inconclusive(f"running it again has failed ({headline(error)})") from None
        if not samples:
            raise Inconclusive("nothing follows from the batch")
        return samples

    def _inputs(self, order: Tensor) -> dict[Storage, UntypedStorage]:
        memory: dict[Storage, UntypedStorage] = {}
        for (view, values), dimension in zip(self._tape.inputs, self.dimensions, strict=True):
            if view.storage in self._constants:
                continue
            if dimension is not None:
                values = values.index_select(dimension, order.to(values.device))
            if view.storage not in memory:
                memory[view.storage] = torch.empty(0, device=values.device).untyped_storage()
            self._in_replay(view).of(memory[view.storage]).copy_(values)  # which enlarges it
        return memory

    def _execute(self, operation: Operation, memory: dict[Storage, UntypedStorage]) -> None:
        def tensor(value: Any) -> Any:
            if isinstance(value, list):
                return [tensor(each) for each in value]
            if isinstance(value, NumberArgument):
                return tensor(value.view).item()
            if not isinstance(value, TensorView):
                return self._replayed(value) if isinstance(value, torch.dtype) else value
            if (found := memory.get(value.storage)) is not None:
                return self._in_replay(value).of(found)
            return value.of(outside(value)).to(self._replayed(value.dtype))

        def outside(view: TensorView) -> UntypedStorage:
            found = self._constants.get(view.storage, view.storage.external)
            assert found is not None
            return found

        for view in operation.changes:  # the script's own tensors must stay as they are
            if view.storage not in memory:
                found = outside(view)
                flat = torch.empty(0, dtype=view.dtype, device=found.device).set_(found)
                flat = flat.to(self._replayed(view.dtype), copy=True)
                memory[view.storage] = flat.untyped_storage()
        args = tensor(operation.args)
        kwargs = {key: tensor(value) for key, value in operation.kwargs.items()}
        outputs = (_call_without_noise if self._still else _call)(operation, args, kwargs)
        if (total := total_weight(operation)) and total.storage in self._constants:
            outputs[0] = (outputs[0] * outputs[1]).nan_to_num(0.0) / tensor(total)
        for made, output in zip(operation.results, outputs, strict=False):
            if made and output is not None and made.storage not in self._constants:
                memory[made.storage] = _laid_out(output, self._in_replay(made))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        devices = {values.device for _, values in self._tape.inputs}
        devices |= {s.external.device for s in self._last_use if s.external is not None}
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(forked_generators(devices))
            for kind in {device.type for device in devices} | {"cpu"}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """For the rounding of a gradient that is computed in these, as a part of it."""
    return max([_TOLERANCES.get(dtype, 1e-8) for dtype in dtypes], default=1e-8)


def is_dynamic(operation: Operation) -> bool:
    """Whether the shape of its result depends on values."""
    if operation.name in ("index", "index_put", "index_put_"):
        return any(view.dtype in (torch.bool, torch.uint8) for view in operation.reads[1:])
    tagged = torch.Tag.dynamic_output_shape in operation.tags
    return tagged or operation.name.rstrip("_") in _DYNAMIC


def total_weight(operation: Operation) -> TensorView | None:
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


def _call_without_noise(operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    schema = getattr(operation.function, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    rates = {"dropout", "dropout_p", "p" if "dropout" in operation.name else ""} & set(names)
    for rate in rates:
        if (place := names.index(rate)) < len(args):
            args[place] = 0.0
        else:
            kwargs[rate] = 0.0
    outputs = _call(operation, args, kwargs)
    for each in outputs if operation.is_random and not rates else ():
        if isinstance(each, Tensor) and each.numel() and operation.name != "randperm":
            each.fill_(1 if "bernoulli" in operation.name else each.flatten()[0].item())
    return outputs


def _in_place_of_batch_norm(operation: Operation, args: list[Any]) -> list[Any]:
    """Its statistics are each worker's own by design, so here it only keeps values in range."""
    if "backward" not in operation.name:
        x, others = args[0], operation.results[1:]
        return [x.clamp(-3, 3), *[v and x.new_ones(v.shape, dtype=v.dtype) for v in others]]
    gradient = args[1 if operation.name.startswith(("cudnn", "miopen")) else 0]
    by_channel = gradient.transpose(0, 1).flatten(1).sum(1)
    return [gradient.clone(), by_channel, by_channel.clone()]


def _host_bytes(memory: UntypedStorage) -> int:
    return memory.nbytes() if memory.device.type == "cpu" else 0


def _laid_out(tensor: Tensor, view: TensorView) -> UntypedStorage:
    if tensor.shape != view.shape:
        raise Inconclusive("a shape depends on the rows")
    if (tensor.dtype, tensor.stride(), tensor.storage_offset()) == (view.dtype, *view[3:]):
        return tensor.untyped_storage()
    return view.of(tensor.new_empty(0).untyped_storage()).copy_(tensor).untyped_storage()


def sample(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return flat[:: (len(flat) // _SAMPLE) | 1].to("cpu", torch.float64, copy=True)


def _interaction(samples: list[Tensor]) -> float:
    """NaN, which is no difference, if a value is not finite."""
    own, other, *mixed = samples
    scale = torch.stack([each.norm() for each in samples]).max()
    return float((own + other - mixed[0] - mixed[1]).norm() / (2 * scale)) if scale else 0.0
