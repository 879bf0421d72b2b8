"""What the processes of a trial are told, and what they leave in its folder.

A tensor is recorded as a few thousand signed sums of its elements. Those keep distances, so a large
model costs no disk.
"""

import os
import time
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

Change = Literal["dropout", "batch norm", "augmentation", "draws", "scaler", "launch"]
"""Something in the script for which the check has put something else."""

Kind = Literal["weight", "buffer", "other", "gradient", "update's gradient"]
"""other: a parameter that no optimizer steps, or a tensor of a module in `keep=`."""

Sketches = dict[str, bytes]

_WIDTH = 4093  # a prime, so that it does not line up with a tensor's rows


class Orders(Struct, frozen=True, kw_only=True):
    steps: int  # after which no further pass begins
    batches: int  # the most in one epoch
    timeout: float
    alone: bool = False  # the script runs as it would without a launcher
    alike: bool = True
    nudge: float = 0.0  # the relative size of the noise that is added to the first weights
    kill_at: int | None = None
    stop_at: int | None = None


class Moment(Struct, tag=True):
    """One worker's piece of a batch, or its state at the end of a pass."""

    place: tuple[int, ...]  # of the pass, and then the batch's number in it. It is -1 at the end
    steps: int
    rank: int
    is_main: bool
    tensors: dict[Kind, Sketches]  # the state before the piece, and the batch's gradient
    rates: list[float]
    evaluating: list[str]  # the modules in eval mode
    rows: int = 0
    data: dict[str, tuple[list[int], float, float]] = {}  # a row's shape, the sum, and its scale
    draws: str = ""  # a digest of the global generators at the first backward()


class ScriptFacts(Struct, tag=True):
    """What a process has learnt of the script. It is written again when it changes."""

    rank: int
    joined: bool = False
    parallel: str | None = None  # the script's own
    inexact: str = ""  # why the weights are not meant to be those of one process
    requeues: bool = False  # a lost worker's rows join the next batch
    local: bool = False  # each worker has data of its own
    epsilon: float = 0.0  # of the coarsest type in which the model has computed
    shortened: bool = False  # some epoch had more batches
    left_early: bool = False  # the script has broken out of a loop over batches
    stopped: bool = False  # by the check
    ended: bool = False
    changes: set[Change] = set()
    libraries: list[str] = []  # slow ones that it has imported, and that a fork can inherit


class FileWrite(Struct, tag=True):
    path: str
    rank: int
    line: str


Record = Moment | ScriptFacts | FileWrite


def write(folder: Path, record: Record) -> None:
    draft = folder / f"{time.monotonic_ns():020}-{os.getpid()}"
    draft.write_bytes(msgspec.msgpack.encode(record))
    draft.rename(draft.with_suffix(".record"))  # a process may be killed at any time


def read(folder: Path) -> list[Record]:
    decoder = msgspec.msgpack.Decoder(Record)
    return [decoder.decode(file.read_bytes()) for file in sorted(folder.glob("*.record"))]


def sketch(tensor: Tensor) -> bytes:
    """A tensor of any size in a few thousand numbers. They are sums of its elements with random
    signs, so distances and ratios between tensors are nearly kept, and every element counts."""
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().cpu()
    if len(flat) <= _WIDTH:
        return flat.double().numpy().tobytes()
    sums = np.zeros(_WIDTH)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(flat) // _WIDTH + 1)
    for sign, part in zip(signs, flat.split(_WIDTH), strict=False):
        sums[: len(part)] += sign * part.double().numpy()
    return sums.tobytes()
