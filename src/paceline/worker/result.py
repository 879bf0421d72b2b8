"""The main worker writes the final model to the run's folder, on whichever machine that is."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from paceline.coordinator.messages import Remark
from paceline.recovery.checkpoint import files
from paceline.recovery.checkpoint.result_files import MODEL, install, is_of_model
from paceline.state import pretrained
from paceline.state.saving import save_model, tensors_of
from paceline.worker.worker import Worker

INNER = "transformers-model"  # the folder for one that is only a part of the script's model


def save_result(worker: Worker, folder: Path) -> None:
    """`model.safetensors` or its index comes last, since it shows that the run has its result."""
    replica, recovery = worker.context.replica, worker.recovery
    model, sharded = replica.model, replica.lender is not None
    omitted: list[Tensor] = []
    if recovery and pretrained.adapted_in(model):
        frozen = replica.frozen.parameters
        omitted = [frozen[name] for name in recovery.base_model.record()["digests"]]
    if pretrained.adapted_in(model) or pretrained.transformers_in(model):
        with _remarking(worker, "the files for from_pretrained", Exception):  # they are extras
            _save(worker, folder, partial(_write_for_from_pretrained, model, sharded))
    with _remarking(worker, MODEL, OSError):  # the script may still save the model elsewhere
        _save(worker, folder, partial(save_model, tensors_of(model, omitted), sharded=sharded))


def _write_for_from_pretrained(model: nn.Module, sharded: bool, scratch: Path) -> Iterator[Path]:
    if adapted := pretrained.adapted_in(model):
        pretrained.write_adapters(adapted, scratch)
    elif len(found := pretrained.transformers_in(model)) == 1:
        if found[0] is not model:
            (inner := scratch / INNER).mkdir()
            yield from save_model(tensors_of(found[0]), inner, sharded)
        pretrained.write_config(found[0], scratch if found[0] is model else inner)
    yield from sorted(each for each in scratch.rglob("*") if each.is_file())


def _save(worker: Worker, folder: Path, write: Callable[[Path], Iterator[Path]]) -> None:
    """Each file is put in place before the next is written, so the scratch folder stays small."""
    remote_store = worker.recovery.remote_store if worker.recovery else None
    prefix, parent = ("paceline-", None) if remote_store else (".result-", folder)
    watchdog = worker.session.watchdog
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch,
        watchdog.during("script"),
    ):
        for path in write(Path(scratch)):
            name = str(path.relative_to(scratch))
            # No index may follow a shard that is missing.
            needed = is_of_model(path.name)
            with nullcontext() if needed else _remarking(worker, name, OSError):
                if remote_store:
                    with watchdog.during("waiting"):
                        remote_store.deposit_result(name, path)
                else:
                    files.sync(path)
                    install(path, folder, name)


@contextmanager
def _remarking(worker: Worker, what: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        cause = getattr(error, "strerror", None) or error
        worker.session.channel.send(Remark(f"{what} could not be written: {cause}"))
