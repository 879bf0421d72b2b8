"""PowerSGD's three passes for float32 on the CPU, each of which reads a row from memory once.

BLAS is made for square matrices, and is slower with one as thin as P or Q. The twins of these
methods, and what they mean, are in `low_rank.Products`. Nothing checks its bounds.
"""

import numpy as np
from torch import Tensor

from paceline.codecs.kernels.jit import FLOAT, INT, kernel, reads, unordered, writes

_IN, _OUT = reads("float32"), writes("float32")


class LowRankKernels:
    def left(self, error: Tensor, gradient: Tensor, factor: float, m: Tensor, q: Tensor) -> Tensor:
        p = m.new_empty(len(q), len(m))
        _left(
            _flat(error), _flat(gradient.contiguous()), factor, _flat(q), len(q), _flat(m), _flat(p)
        )
        return p

    def right(self, p: Tensor, m: Tensor) -> Tensor:
        q = m.new_zeros(len(p), m.shape[1])
        _right(_flat(p), _flat(m), len(p), _flat(q))
        return q

    def split(self, p: Tensor, own_q: Tensor, q: Tensor, m: Tensor, out: Tensor) -> None:
        _split(_flat(p), _flat(own_q), _flat(q), len(p), _flat(m), _flat(out))


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.view(-1).numpy()


@unordered
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@kernel(_IN, _IN, FLOAT, _IN, INT, _OUT, _OUT)
def _left(
    error: np.ndarray,
    gradient: np.ndarray,
    factor: float,
    q: np.ndarray,
    rank: int,
    m: np.ndarray,
    p: np.ndarray,
) -> None:
    rows, n = len(p) // rank, len(q) // rank
    for i in range(rows):
        row, e, g = m[i * n : i * n + n], error[i * n : i * n + n], gradient[i * n : i * n + n]
        for j in range(n):
            row[j] = e[j] + factor * g[j]
        for k in range(rank):
            p[k * rows + i] = _dot(row, q[k * n : k * n + n])


@kernel(_IN, _IN, INT, _OUT)
def _right(p: np.ndarray, m: np.ndarray, rank: int, q: np.ndarray) -> None:
    rows, n = len(p) // rank, len(q) // rank
    for i in range(rows):
        row = m[i * n : i * n + n]
        for k in range(rank):
            weight, total = p[k * rows + i], q[k * n : k * n + n]
            for j in range(n):
                total[j] += weight * row[j]


@kernel(_IN, _IN, _IN, INT, _OUT, _OUT)
def _split(
    p: np.ndarray, own_q: np.ndarray, q: np.ndarray, rank: int, m: np.ndarray, out: np.ndarray
) -> None:
    rows, n = len(p) // rank, len(q) // rank
    for i in range(rows):
        row, update = m[i * n : i * n + n], out[i * n : i * n + n]
        update[:] = 0
        for k in range(rank):
            weight, own, common = p[k * rows + i], own_q[k * n : k * n + n], q[k * n : k * n + n]
            for j in range(n):
                row[j] -= weight * own[j]
            for j in range(n):
                update[j] += weight * common[j]
