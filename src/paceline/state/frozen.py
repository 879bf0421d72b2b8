"""A model's frozen parameters, named by their digests, so that whoever has one is not sent it.

Version counters cannot stand in for digests, since `.data` bypasses them, so each barrier reads the
tensors. On a GPU it reads them there, into exact sums of their bits, and fetches a tensor only if
its sums have changed.
"""

from collections.abc import Callable, Container, Mapping
from typing import TypeVar

import torch
import xxhash
from torch import Tensor

from paceline.state import tree
from paceline.state.absent import is_absent, lender_of

T = TypeVar("T")

LARGE = 32 << 20
"""Bytes of frozen parameters below which a copy costs too little to be worth any trouble."""

_WIDTH = 1024  # words in a row of a checksum
_ROWS = 4096  # that are summed at a time


class Frozen:
    """Those that no optimizer steps, or that had no `requires_grad` at `join`.

    The script may still change or train any of them, so each digest is of the present contents.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = dict(parameters)
        self.seed = torch.initial_seed()  # under which any random ones were probably drawn
        self.first: dict[str, str] = {}  # the digests, when they were first taken
        self.latest: dict[str, str] = {}
        self.changed: set[str] = set()  # at any time between those two
        self.of_absent: Callable[[list[str]], dict[str, str]] = lambda names: {}  # with no lender
        self._checksums: dict[str, str] = {}  # behind the latest digests, of tensors on a GPU

    def digests(self) -> dict[str, str]:
        """It reads every tensor, and takes one from its GPU only if it has changed."""
        lent = [name for name, each in self.parameters.items() if is_absent(each)]
        lender = lender_of(self.parameters[lent[0]]) if lent else None
        theirs = (lender.digests if lender else self.of_absent)(lent) if lent else {}
        self.latest = {
            n: theirs.get(n) or self._digest(n, p.data) for n, p in self.parameters.items()
        }
        self.first = self.first or self.latest
        self.changed.update(n for n, digest in self.latest.items() if digest != self.first[n])
        return self.latest

    def summary(self) -> str:
        """The latest digests for another process, as words."""
        return " ".join(_word(name, digest) for name, digest in self.latest.items())

    def among(self, summary: str) -> set[str]:
        """Those whose latest digests another process's summary has too."""
        words = set(summary.split())
        return {name for name, digest in self.latest.items() if _word(name, digest) in words}

    def lacking(self, tensors: Mapping[str, T], summary: str) -> dict[str, T]:
        """What a process with that summary has to be given of the model's tensors."""
        self.digests()
        return without(tensors, self.among(summary))

    def _digest(self, name: str, tensor: Tensor) -> str:
        if not is_dense(tensor):
            self._checksums.pop(name, None)
            return tree.digest(tensor)
        before = self._checksums.pop(name, None)
        if not tensor.is_cpu:
            self._checksums[name] = checksum(tensor)
        same = before is not None and before == self._checksums.get(name)
        return self.latest[name] if same else digest_of(tensor)


def without(tensors: Mapping[str, T], names: Container[str]) -> dict[str, T]:
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def digest_of(tensor: Tensor) -> str:
    """The same on any device. Checkpoints store it, so it cannot change."""
    hasher = xxhash.xxh3_128(_kind(tensor))
    hasher.update(tree.flat_bytes(tensor).numpy().data)
    return hasher.hexdigest()


def checksum(tensor: Tensor) -> str:
    """Computed on the tensor's device: exact sums of its bits, along rows and along columns."""
    data = tensor.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
    data = data.clone() if data.storage_offset() % 4 else data
    whole = len(data) - len(data) % (4 * _WIDTH)
    sums = [data[whole:].long()]
    for block in data[:whole].view(torch.int32).view(-1, _WIDTH).split(_ROWS) if whole else ():
        sums += [block.sum(0), block.sum(1)]
    return xxhash.xxh3_128_hexdigest(_kind(tensor) + torch.cat(sums).cpu().numpy().tobytes())


def _kind(tensor: Tensor) -> bytes:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode()


def _word(name: str, digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{name} {digest}".encode())
