"""A stand-in for NCCL on machines without a GPU."""

import threading
from datetime import timedelta
from types import SimpleNamespace

from exchange.meshes import PROMPTLY
from live.stand_in_gpu import on_host
from torch.distributed import ProcessGroupGloo


class Coalescing:
    """Gloo behind NCCL's calls. It checks the batches' contents, and nothing of CUDA."""

    def __init__(self, store, rank, size):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=PROMPTLY)
        self.group = ProcessGroupGloo(store, rank, size, options)
        self.rank, self.size = self.group.rank, self.group.size
        self.begun = self.ended = 0  # sums
        self.alltoall_base = self.group.alltoall_base
        self.aborted = threading.Event()
        self.abort = self.aborted.set

    def allreduce(self, flats):
        self.begun += 1
        work = self.group.allreduce([on_host(flat) for flat in flats])
        work.wait()
        self.ended += 1
        return work

    def _start_coalescing(self):
        self.batch = []

    def send(self, *args):
        self.batch.append(self.group.send(*args))

    def recv(self, *args):
        self.batch.append(self.group.recv(*args))

    def _end_coalescing(self):
        for work in self.batch:
            work.wait()
        return SimpleNamespace(wait=lambda timeout=None: True)
