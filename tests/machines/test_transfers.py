"""Files on their way to and from the head's folder, with the real code at both ends."""

import os
from contextlib import ExitStack
from queue import SimpleQueue

import pytest
from transport.links import Served

from paceline.launcher.transfers import Transfers
from paceline.net.head_server_messages import Deposit, FileRequest
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.worker.job import Job
from paceline.worker.resume.remote_store import CHUNK, RemoteStore

FILES = {
    "model.json": b"{}",
    "model.safetensors": os.urandom(20 * CHUNK + 1),
    "run.json": b"",
    "worker-0.json": os.urandom(CHUNK),
    "worker-1.json": b"[]",
}


class Head(Served):
    """It answers nothing until `far` requests have come, as if they had all been on the link."""

    far = 0

    def __init__(self, stack, out):
        super().__init__(stack)
        job = Job(program="train.py", arguments=[], workers=0, seed=0, out=str(out))
        self.transfers, self.checkpoints = Transfers(job, print), CheckpointDir(job.checkpoint_dir)
        stack.callback(self.transfers.close)
        self.checkpoints.prepare()
        self.transfers.entitled.add(1)
        self.store = RemoteStore(self.endpoint, self.secret, 1, patience=20)
        self._held = []

    def _receive(self, connection, message):
        if isinstance(message, FileRequest):
            self.heard.append(message)
            self.transfers.serve(connection.fd, message, (answers := SimpleQueue()).put)
            self._held.append(answers.get())
            while self._held and (message.name == "checkpoint.json" or len(self.heard) >= self.far):
                self.hub.send(connection, self._held.pop(0))


@pytest.fixture
def head(tmp_path):
    with ExitStack() as stack:
        yield Head(stack, tmp_path)


def test_a_checkpoint_travels_both_ways_without_a_wait_for_each_part(head):
    head.far = 16
    checksums = head.call(head.store.deposit, "1", FILES)
    checkpoint = head.checkpoints.seal("1", 5, checksums, {})
    assert {name: (checkpoint / name).read_bytes() for name in FILES} == FILES

    def borrow():
        with head.store.borrowing(checkpoint, 0) as copy:
            return {path.name: path.read_bytes() for path in copy.iterdir() if path.name in FILES}

    head.far = len(head.heard) + 16
    assert head.call(borrow) == {n: data for n, data in FILES.items() if n != "worker-1.json"}


def test_a_model_of_which_one_part_was_not_written_is_not_put_in_place(head, tmp_path):
    write = head.transfers._write

    def failing(request):
        if request.offset == CHUNK:
            raise OSError(28, "No space left on device")
        write(request)

    head.transfers._write = failing
    (path := tmp_path / "own").write_bytes(bytes(3 * CHUNK))
    with pytest.raises(OSError, match="at the head: No space left"):
        head.call(head.store.deposit_result, "model.safetensors", path)
    assert all(part.data for part in head.heard if isinstance(part, Deposit))
    assert not (tmp_path / "model.safetensors").exists()
