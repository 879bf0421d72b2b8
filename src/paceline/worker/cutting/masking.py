"""Tells whether a loader's padding is masked, so that a worker may pad only to its own longest row.

The tape must show that the padded fields reach the loss only as arguments of the model. The model
is then called on a short sample with and without padding, and both must give the same gradient.
Whatever cannot be shown in this way counts as not masked, which is only slower.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline.parallel.values import tensors_in
from paceline.state import randomness, tree
from paceline.torch_internals import engine_run_backward
from paceline.worker.cutting.dry_runs import dry_run
from paceline.worker.cutting.inputs import tensors_of
from paceline.worker.cutting.replay import sample, tolerance_of
from paceline.worker.cutting.tape import Call, Level, Storage, Tape, TensorView
from paceline.worker.data.padding import Padding
from paceline.worker.data.rows import Node, parse

_LEAST_TOLERANCE = 1e-5  # a float64 model may compute a part in float32


class _Unproven(Exception):
    pass


def is_masked(
    model: nn.Module, tape: Tape, names: list[str], needed: set[Storage], padding: Padding
) -> bool:
    """`names` are those of the tape's inputs. The gradients have followed from all in `needed`."""
    fields = {view: name for (view, _), name in zip(tape.inputs, names, strict=False)}
    padded = {view for view, name in fields.items() if name in padding.fields}
    if padding.crops or tape.gathered or not padding.examples or len(padded) < len(padding.fields):
        return False
    lengths = {v.shape[dim] for v in padded for name, dim in padding.pads if name == fields[v]}
    try:
        used = _used_outputs(tape, {view.storage for view in padded}, lengths, needed)
        return bool(used) and all(
            _agree(*(_results(model, call, places, fields, batch) for batch in example))
            for call, places in used
            for example in padding.examples
        )
    except Exception:  # the model may also fail on these rows, or run out of memory
        return False


def _used_outputs(
    tape: Tape, padded: set[Storage], lengths: set[int], needed: set[Storage]
) -> list[tuple[Call, list[int]]]:
    """Each call whose outputs the loss reads, and their places. Raises `_Unproven` if the loss
    reads anything else that may depend on the padding."""
    inside = {number for call in tape.calls for number in call.operations}
    outputs = {view.storage for call in tape.calls for view in call.outputs if view}
    hidden, read = set(padded), set[Storage]()
    for number, operation in enumerate(tape.operations):
        reads, writes = (
            {view.storage for view in each} for each in (operation.reads, operation.writes)
        )
        if number in inside:
            hidden |= {each for each in writes - outputs if each.level == Level.BATCH}
        elif operation.backward or writes.isdisjoint(needed):
            continue
        elif operation.name in ("_to_copy", "clone") and reads <= hidden:
            hidden |= writes
        elif reads & hidden or any(_may_follow(each, lengths) for each in operation.args):
            raise _Unproven
        else:
            read |= reads
    last = max((n for n, each in enumerate(tape.operations) if each.backward), default=0)
    for each in tape.exits:  # it may come back into the loss
        if each.view.storage in hidden and each.place not in inside and each.place < last:
            raise _Unproven
    places = [[n for n, v in enumerate(c.outputs) if v and v.storage in read] for c in tape.calls]
    return [(call, own) for call, own in zip(tape.calls, places, strict=True) if own]


def _may_follow(value: object, lengths: set[int]) -> bool:
    """Whether it is a number such as `labels.numel()`, or one over that."""
    if type(value) not in (int, float) or not isinstance(value, int | float):
        return False
    size = max(abs(value), 1 / abs(value)) if value and math.isfinite(value) else 0
    whole = 1 < size < 2**53 and math.isclose(size, round(size))
    return whole and any(round(size) % max(2, n - less) == 0 for n in lengths for less in (0, 1))


def _results(
    model: nn.Module, call: Call, places: list[int], fields: dict[TensorView, str], batch: Any
) -> list[Tensor]:
    """The outputs, and a sample of a gradient of theirs."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    for training in (True, False):  # eval mode ends most of the noise that is left
        args, kwargs = _arguments(parse(call.arguments), call, fields, tensors_of(batch))
        with dry_run(model), torch.enable_grad():
            if not training:
                model.eval()
            stream, everything = tree.digest(randomness.capture()), model(*args, **kwargs)
            if training and stream != tree.digest(randomness.capture()):
                continue
            outputs = [tensors_in(everything)[place] for place in places]
            roots = tuple(each for each in outputs if each.requires_grad)
            # `autograd.grad` would be taken for one of the script's.
            gradients = engine_run_backward(
                roots, tuple(_cotangents(roots)), False, False, tuple(parameters), True, False
            )
        break
    dense = [each.to_dense() for each in gradients if each is not None]
    return [*(each.detach() for each in outputs), torch.cat([*map(sample, dense)]).to(dense[0])]


def _arguments(
    node: Node, call: Call, fields: dict[TensorView, str], batch: dict[str, Tensor]
) -> Any:
    """The call's, from another batch."""
    if node.rebuild:
        return node.rebuild([_arguments(each, call, fields, batch) for each in node.children])
    if isinstance(value := node.value, Tensor):
        view = call.views[id(value)]
        while view not in fields:
            (writer,) = view.storage.writers
            if writer.name not in ("_to_copy", "clone") or writer.results != [view]:
                raise _Unproven
            view = writer.reads[0]
        if view.storage.writers:
            raise _Unproven
        return batch[fields[view]].to(value.device, value.dtype, copy=True)
    if not (value is None or isinstance(value, bool | str) or value in ((), [])):
        raise _Unproven  # such as a length
    return value


def _cotangents(roots: tuple[Tensor, ...]) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for root in roots:
        yield torch.randn(root.shape, generator=generator, device="cpu").to(root)


def _agree(these: list[Tensor], those: list[Tensor]) -> bool:
    tolerance = max(tolerance_of(each.dtype for each in these), _LEAST_TOLERANCE)
    return bool(these[-1].any()) and all(
        one.shape == other.shape
        and bool((one.double() - other.double()).norm() <= tolerance * one.double().norm())
        for one, other in zip(these, those, strict=True)
    )
