"""The main worker writes the final model to the run's folder, on whichever machine that is."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from paceline.coordinator.messages import Remark
from paceline.recovery.checkpoint.result_files import MODEL, install
from paceline.state import pretrained
from paceline.state.saving import save_model
from paceline.worker.worker import Worker

INNER = "transformers-model"  # the folder for one that is only a part of the script's model


def save_result(worker: Worker, folder: Path) -> None:
    """`model.safetensors` comes last, since it shows that the run has its result."""
    model, recovery = worker.context.replica.model, worker.recovery
    omitted: list[Tensor] = []
    if recovery and pretrained.adapted_in(model):
        frozen = worker.context.replica.frozen.parameters
        omitted = [frozen[name] for name in recovery.base_model.record()["digests"]]
    if pretrained.adapted_in(model) or pretrained.transformers_in(model):
        with _remarking(worker, "the files for from_pretrained", Exception):  # they are extras
            _save(worker, folder, lambda scratch: _write_for_from_pretrained(model, scratch))
    with _remarking(worker, MODEL, OSError):  # the script may still save the model elsewhere
        _save(worker, folder, lambda scratch: save_model(model, scratch / MODEL, omitted))


def _write_for_from_pretrained(model: nn.Module, folder: Path) -> None:
    if adapted := pretrained.adapted_in(model):
        pretrained.write_adapters(adapted, folder)
    elif len(found := pretrained.transformers_in(model)) == 1:
        if found[0] is not model:
            (folder := folder / INNER).mkdir()
            save_model(found[0], folder / MODEL)
        pretrained.write_config(found[0], folder)


def _save(worker: Worker, folder: Path, write: Callable[[Path], None]) -> None:
    remote_store = worker.recovery.remote_store if worker.recovery else None
    prefix, parent = ("paceline-", None) if remote_store else (".result-", folder)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch:
        with worker.session.watchdog.during("script"):
            write(Path(scratch))
        for path in sorted(each for each in Path(scratch).rglob("*") if each.is_file()):
            with _remarking(worker, name := str(path.relative_to(scratch)), OSError):
                if remote_store:
                    remote_store.deposit_result(name, path)
                else:
                    install(path, folder, name)


@contextmanager
def _remarking(worker: Worker, what: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        cause = getattr(error, "strerror", None) or error
        worker.session.channel.send(Remark(f"{what} could not be written: {cause}"))
