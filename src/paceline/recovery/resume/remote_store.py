"""The run's folder, for a process on another machine: files travel through the head server."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, msgpack

from paceline.coordinator.messages import Message
from paceline.errors import PacelineError, RunFailed
from paceline.net.addresses import Endpoint
from paceline.net.call import HeadCall
from paceline.net.head_server_messages import Deliver, Deposit, FileChunk, Listing, Stamp, Withdraw
from paceline.net.secret import Secret
from paceline.net.shared import host_name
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
                _send(call, partial(Deposit, self.number, token, name), chunks)
        return {name: files.checksum(data) for name, data in contents.items()}

    def deposit_result(self, name: str, path: Path) -> None:
        """Move a file of the final model to the run's folder. Raises `OSError`."""
        with path.open("rb") as file:
            path.unlink()  # so that a death leaves little behind
            with self._call() as call:
                _send(call, partial(Deposit, self.number, None, name), _chunks(file))

    def deliver(self, folder: Path, stamps: dict[str, Stamp]) -> None:
        """Send those of a script's files that the head lacks. Raises `OSError`."""
        name = folder.relative_to(here) if folder.is_relative_to(here := Path.cwd()) else folder
        with self._call() as call:
            answer = _ask(call, Listing(self.number, host_name(), str(name), stamps))
            for wanted in stamps.keys() & msgpack.decode(answer, type=list[str]):
                with (folder / wanted).open("rb") as file:
                    _send(call, partial(Deliver, self.number, wanted), _chunks(file))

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


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK), b"")


def _send(call: HeadCall, part: Callable[[int, bytes], Message], chunks: Iterator[bytes]) -> None:
    offset = 0
    for data in chunks:
        _ask(call, part(offset, data))
        offset += len(data)
    _ask(call, part(offset, b""))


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
