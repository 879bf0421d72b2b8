"""The head's half of `worker.resume.remote_store`: the files of its folder, for processes on
other machines."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from paceline.launcher.deliveries import Deliveries
from paceline.net.head_server_messages import (
    Deliver,
    Deposit,
    FileChunk,
    FileRequest,
    Listing,
    Withdraw,
)
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.recovery.checkpoint.files import MANIFEST, is_section_file
from paceline.recovery.checkpoint.result_files import install, require_result_file
from paceline.worker.job import Job
from paceline.worker.resume.remote_store import CHUNK


class Transfers:
    """The disk is used on threads of its own. Each caller keeps to one, and so to its order."""

    def __init__(self, job: Job, tell: Callable[[str], None]) -> None:
        self.entitled: set[int] = set()  # a process of an earlier attempt would spoil a draft
        self._job = job
        self._threads = [ThreadPoolExecutor(1, "paceline-transfer") for _ in range(4)]
        self._partial: set[Path] = set()
        self._deliveries = Deliveries(Path(job.out) if job.out else None, tell)

    def serve(self, caller: int, request: FileRequest, answer: Callable[[FileChunk], None]) -> None:
        self._threads[caller % len(self._threads)].submit(lambda: answer(self._attempt(request)))

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        self._deliveries.close()
        for path in self._partial:
            with suppress(OSError):
                path.unlink()

    def _attempt(self, request: FileRequest) -> FileChunk:
        try:
            if not (isinstance(request, Withdraw) or request.number in self.entitled):
                raise ValueError("this process is no longer part of the run")
            if isinstance(request, Listing):
                return FileChunk(msgpack.encode(self._deliveries.begin(request)))
            if isinstance(request, Deliver):
                self._deliveries.write(request)
                return FileChunk()
            if self._job.out is None:
                raise ValueError("the run has no folder")
            if isinstance(request, Withdraw):
                return FileChunk(self._read(request))
            self._write(request)
        except OSError as error:
            return FileChunk(failure=error.strerror or str(error))
        except (ValueError, OverflowError) as error:
            return FileChunk(failure=str(error))
        return FileChunk()

    def _read(self, request: Withdraw) -> bytes:
        named = request.name == MANIFEST or is_section_file(request.name)
        if not (named and re.fullmatch(r"[0-9]+-step-[0-9]+", request.checkpoint)):
            raise ValueError("that is not a file of a checkpoint")
        with (self._job.checkpoint_dir / request.checkpoint / request.name).open("rb") as file:
            file.seek(request.offset)
            return file.read(CHUNK)

    def _write(self, request: Deposit) -> None:
        out = Path(self._job.out or "")
        if request.token is None:
            require_result_file(request.name)
            self._partial.add(path := out / f".result-{request.number}")
        elif is_section_file(request.name):
            path = CheckpointDir(self._job.checkpoint_dir).draft(request.token) / request.name
            if not request.offset:
                path.parent.mkdir(exist_ok=True)
        else:
            raise ValueError("that is not a file of a checkpoint")
        with path.open("r+b" if request.offset else "wb") as file:
            file.seek(request.offset)
            file.write(request.data)
            if not request.data:
                os.fsync(file.fileno())
        if request.token is None and not request.data:
            install(path, out, request.name)
