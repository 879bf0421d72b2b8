"""The run's folder, for a process on another machine: files travel through the head server."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from paceline.coordinator.messages import Message
from paceline.errors import PacelineError, RunFailed
from paceline.net.addresses import Endpoint
from paceline.net.call import HeadCall
from paceline.net.head_server_messages import Deposit, FileChunk, Withdraw
from paceline.net.secret import Secret
from paceline.recovery.checkpoint import files
from paceline.recovery.checkpoint.manifest import open_checkpoint

CHUNK = 1 << 22  # bytes


class RemoteStore(Struct, frozen=True):
    head_server: Endpoint
    secret: Secret
    number: int  # by which the head server knows this process
    patience: float

    def deposit(self, token: str, contents: Mapping[str, bytes | memoryview]) -> dict[str, str]:
        """Add files to a draft, and return their checksums. Raises `OSError`."""
        with self._call() as call:
            for name, data in contents.items():
                chunks = (bytes(data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
                self._send(call, token, name, chunks)
        return {name: files.checksum(data) for name, data in contents.items()}

    @contextmanager
    def delivering(self, model_file: Path) -> Iterator[Path]:
        """Yields where to write the final model, and then sends it. Raises `OSError`."""
        with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
            yield (path := Path(folder, model_file.name))
            with path.open("rb") as file:
                path.unlink()  # so that a death leaves little behind
                with self._call() as call:
                    self._send(call, None, path.name, iter(partial(file.read, CHUNK), b""))

    @contextmanager
    def borrowing(self, checkpoint: Path, address: int) -> Iterator[Path]:
        """Yields a copy of a checkpoint, without the sections of workers other than `address`."""
        own = files.section_of(address)
        with tempfile.TemporaryDirectory(prefix="paceline-") as parent:
            folder = Path(parent, checkpoint.name)
            try:
                folder.mkdir()
                with self._call() as call:
                    _fetch(call, folder, files.MANIFEST)
                    for name, entry in open_checkpoint(folder).files.items():
                        if name.startswith("worker-") and name.rpartition(".")[0] != own:
                            continue
                        if _fetch(call, folder, name) != entry.checksum:
                            raise OSError(f"{name} does not match its checksum")
            except OSError as error:
                raise RunFailed(
                    f"the checkpoint {checkpoint.name} could not be copied from the head to "
                    f"{Path(parent).parent}: {error.strerror or error}"
                ) from None
            yield folder

    def _call(self) -> HeadCall:
        try:
            return HeadCall(self.head_server, self.secret, self.patience)
        except PacelineError as error:
            raise OSError(str(error)) from None

    def _send(self, call: HeadCall, token: str | None, name: str, chunks: Iterator[bytes]) -> None:
        offset = 0
        for data in chunks:
            _ask(call, Deposit(self.number, token, name, offset, data))
            offset += len(data)
        _ask(call, Deposit(self.number, token, name, offset, b""))


def _fetch(call: HeadCall, folder: Path, name: str) -> str:
    """Returns the checksum."""
    with (folder / name).open("w+b") as file:
        while data := _ask(call, Withdraw(folder.name, name, file.tell())):
            file.write(data)
        file.seek(0)
        return files.checksum_of(file)


def _ask(call: HeadCall, question: Message) -> bytes:
    answer = call.ask(question)
    if not isinstance(answer, FileChunk):
        raise OSError(f"the head has answered with a {type(answer).__name__}")
    if answer.failure:
        raise OSError(f"at the head: {answer.failure}")
    return answer.data
