"""The run's folder, for a process on another machine: files travel through the head server."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from paceline.recovery.checkpoint.manifest import File, open_checkpoint

CHUNK = 1 << 20  # bytes


class RemoteStore(Struct, frozen=True):
    head_server: Endpoint
    secret: Secret
    number: int  # by which the head server knows this process
    patience: float

    def deposit(self, token: str, contents: Mapping[str, bytes | memoryview]) -> dict[str, str]:
        """Add files to a draft, and return their checksums. Raises `OSError`."""
        parts = (
            Deposit(self.number, token, name, at, bytes(data[at : at + CHUNK]))
            for name, data in contents.items()
            for at in [*range(0, len(data), CHUNK), len(data)]
        )
        with self._call() as call:
            _tell(call, parts)
        return {name: files.checksum(data) for name, data in contents.items()}

    def deposit_file(self, token: str | None, name: str, file: BinaryIO) -> None:
        """Add it to a draft or, without a token, to the final model. Raises `OSError`."""
        file.seek(0)
        with self._call() as call:
            _send(call, partial(Deposit, self.number, token, name), file)

    def deposit_result(self, name: str, path: Path) -> None:
        """Move a file of the final model to the run's folder. Raises `OSError`."""
        with path.open("rb") as file:
            path.unlink()  # so that a death leaves little behind
            self.deposit_file(None, name, file)

    def deliver(self, folder: Path, stamps: dict[str, Stamp]) -> None:
        """Send those of a script's files that the head lacks. Raises `OSError`."""
        name = folder.relative_to(here) if folder.is_relative_to(here := Path.cwd()) else folder
        with self._call() as call:
            answer = _data(call.ask(Listing(self.number, host_name(), str(name), stamps)))
            for wanted in stamps.keys() & msgpack.decode(answer, type=list[str]):
                with (folder / wanted).open("rb") as file:
                    _send(call, partial(Deliver, self.number, wanted), file)

    @contextmanager
    def borrowing(self, checkpoint: Path, address: int) -> Iterator[Path]:
        """Yields a copy of a checkpoint, without the sections of workers other than `address`."""
        own = files.section_of(address)

        def wanted(section: str) -> bool:
            return section == own or not section.startswith("worker-")

        with tempfile.TemporaryDirectory(prefix="paceline-") as parent:
            folder = Path(parent, checkpoint.name)
            try:
                self.fetch(checkpoint.name, folder, wanted)
            except OSError as error:
                raise RunFailed(
                    f"the checkpoint {checkpoint.name} could not be copied from the head to "
                    f"{Path(parent).parent}: {error.strerror or error}"
                ) from None
            yield folder

    def fetch(self, name: str, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
        """Copy the wanted sections of that checkpoint into a new folder. Raises `OSError`."""
        folder.mkdir()
        with self._call() as call:
            _fetch_manifest(call, name, folder)
            listed = open_checkpoint(folder).files.items()
            _fetch(call, name, folder, {n: f for n, f in listed if wanted(n.rpartition(".")[0])})

    def _call(self) -> HeadCall:
        try:
            return HeadCall(self.head_server, self.secret, self.patience)
        except PacelineError as error:
            raise OSError(str(error)) from None


def _send(call: HeadCall, part: Callable[[int, bytes], Message], file: BinaryIO) -> None:
    """The empty part puts the file in its place, so it waits until all others are written."""
    chunks = iter(partial(file.read, CHUNK), b"")
    _tell(call, (part(file.tell() - len(data), data) for data in chunks))
    _tell(call, [part(file.tell(), b"")])


def _tell(call: HeadCall, parts: Iterable[Message]) -> None:
    for answer in call.ask_all(parts):
        _data(answer)


def _fetch_manifest(call: HeadCall, checkpoint: str, folder: Path) -> None:
    with (folder / files.MANIFEST).open("wb") as file:
        while data := _data(call.ask(Withdraw(checkpoint, files.MANIFEST, file.tell()))):
            file.write(data)


def _fetch(call: HeadCall, checkpoint: str, folder: Path, wanted: Mapping[str, File]) -> None:
    offsets = {name: range(0, entry.size, CHUNK) for name, entry in wanted.items()}
    answers = call.ask_all(Withdraw(checkpoint, n, at) for n in wanted for at in offsets[n])
    for name, entry in wanted.items():
        with (folder / name).open("w+b") as file:
            file.writelines(_data(next(answers)) for _ in offsets[name])
            file.seek(0)
            if files.checksum_of(file) != entry.checksum:
                raise OSError(f"{name} does not match its checksum")


def _data(answer: Message) -> bytes:
    if not isinstance(answer, FileChunk):
        raise OSError(f"the head has answered with a {type(answer).__name__}")
    if answer.failure:
        raise OSError(f"at the head: {answer.failure}")
    return answer.data
