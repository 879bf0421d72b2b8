"""What a tape shows of the buffers and weights that the body sets, and that outlast a batch."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn

from paceline.worker.cutting import origins
from paceline.worker.cutting.replay import is_batch_norm
from paceline.worker.cutting.tape import Level, Operation, Storage, Tape, TensorView

Role = Literal["parameter", "buffer", "other"]


class Write(NamedTuple):
    name: str
    role: Role  # "other" is for what the workers do not share
    view: TensorView
    tensor: Tensor | None  # unless no module has it
    operation: Operation

    @property
    def steps(self) -> bool:
        """Whether it is a parameter that is trained."""
        return self.tensor is not None and self.tensor.requires_grad

    @property
    def from_batch(self) -> bool:
        return self.view.storage.level == Level.BATCH


def writes(model: nn.Module, tape: Tape, needed: set[Storage]) -> Iterator[Write]:
    """`needed` has all that the gradients have followed from."""
    named: set[Storage] = set()
    for name, role, tensor in _tensors(model):
        if (view := tape.find(tensor)) and view.storage not in named:
            named.add(view.storage)
            writers = [each for each in view.storage.writers if not is_batch_norm(each)]
            if (
                writers
                and not name.endswith("num_batches_tracked")
                and (role != "other" or _carries_over(tape, view, needed))
            ):
                yield Write(name, role, view, tensor, writers[-1])
    inputs = {view.storage for view, _ in tape.inputs}
    for storage in needed - named - inputs:
        if storage.external is not None and storage.level == Level.BATCH and storage.writers:
            operation = storage.writers[-1]
            view = next(each for each in operation.changes if each.storage is storage)
            if _carries_over(tape, view, needed):
                yield Write("a tensor", "other", view, None, operation)


def counts_rows(tape: Tape, write: Write) -> bool:
    """Whether the number of this piece's rows has been added to it, or stored in it."""
    waiting, seen = [write.view.storage], set()
    while waiting:
        seen.add(storage := waiting.pop())
        for operation in storage.writers:
            adds = operation.name.rstrip("_") in ("add", "sub", "fill")
            if adds and tape.rows > 1 and tape.rows in operation.args[1:2]:
                return True
            waiting += {view.storage for view in operation.reads if view.shape.numel() == 1} - seen
    return False


def can_be_averaged(tape: Tape, write: Write, exactly: bool) -> bool:
    if write.role != "buffer" or not write.view.storage.floating:
        return False
    judge = origins.is_running_mean if exactly else origins.is_statistic
    return judge(tape, write.view.storage)


def _carries_over(tape: Tape, view: TensorView, needed: set[Storage]) -> bool:
    """Whether a later batch's gradient will follow from it, unlike from scratch memory.

    State that has the batch's rows, such as an RNN's, is right on each worker by itself.
    """
    storage = view.storage
    if storage.external is None:  # the module has been given a new tensor, made from the old one
        earlier = {v.storage for each in storage.writers for v in each.reads if v.shape}
        return any(each.external is not None and not each.level for each in earlier & needed)
    first = next(op for op in tape.operations if any(v.storage is storage for v in op.reads))
    overwritten = first is storage.writers[0] and first.name in ("copy_", "fill_", "zero_")
    return storage in needed and not overwritten and tape.rows not in view.shape[:2]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Role, Tensor]]:
    for name, parameter in model.named_parameters():
        yield name, "parameter", parameter
    for prefix, module in model.named_modules():
        for key, buffer in module.named_buffers(recurse=False):
            role: Role = "other" if key in module._non_persistent_buffers_set else "buffer"
            yield f"{prefix}.{key}".lstrip("."), role, buffer
