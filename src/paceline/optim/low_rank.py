"""PowerSGD's arithmetic: one step of subspace iteration for each gradient, with error feedback.

Each worker has M = its part of the mean gradient + its error, with one row for each output:

    P = orthonormalise(sum(M Q))    Q = sum(M' P)    update = P Q'    error = M - P P' M

The sums are over the workers. All else is linear in M, so N workers equal one. P and Q are kept
transposed here, in which form BLAS multiplies them three to seven times faster.

Reference: Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression for
Distributed Optimization", 2019.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline.codecs.collective import PowerSGD

if TYPE_CHECKING:
    from paceline.optim.low_rank_loops import LowRankKernels

_THIN = 8  # the rank above which BLAS is faster than our loops
_NOISE = 256  # roundings. A direction that is this much weaker than the strongest means nothing


def gains(options: PowerSGD, shape: Sequence[int]) -> bool:
    """Whether P and Q are smaller than the tensor."""
    if len(shape) < 2:
        return False
    rows, columns = shape[0], math.prod(shape[1:])
    return options.rank * (rows + columns) < rows * columns


def wire_bytes(options: PowerSGD, shapes: Iterable[Sequence[int]], width: int = 4) -> int:
    """The bytes that are summed in a step, for elements of `width` bytes."""
    total = 0
    for shape in shapes:
        if gains(options, shape):
            total += options.rank * (shape[0] + math.prod(shape[1:])) * max(width, 4)
        else:
            total += math.prod(shape) * width
    return total


class Products:
    """The passes over a matrix. Each has `out=` or is in place, which keeps it from autocast."""

    def left(self, error: Tensor, gradient: Tensor, factor: float, m: Tensor, q: Tensor) -> Tensor:
        """Write M, and return M Q."""
        torch.add(error, gradient, alpha=factor, out=m)
        return torch.mm(q, m.T, out=m.new_empty(len(q), len(m)))

    def right(self, p: Tensor, m: Tensor) -> Tensor:
        return torch.mm(p, m, out=m.new_empty(len(p), m.shape[1]))

    def split(self, p: Tensor, own_q: Tensor, q: Tensor, m: Tensor, out: Tensor) -> None:
        """Turn M into the error, and write the update."""
        m.addmm_(p.T, own_q, alpha=-1)
        torch.mm(p.T, q, out=out)


def products_for(like: Tensor, rank: int) -> "Products | LowRankKernels":
    """The first call for the CPU compiles the loops, or loads them from numba's cache."""
    if not like.is_cpu or like.dtype == torch.float64 or rank > _THIN:
        return Products()
    from paceline.optim.low_rank_loops import LowRankKernels

    return LowRankKernels()


class Matrix:
    """One tensor's state on one worker. Only `commit` changes it, so a step can be begun again."""

    def __init__(self, like: Tensor, rank: int, seed: int) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._shape = like.shape
        self._products = products_for(like, rank)
        self.error = like.new_zeros(len(like), like[0].numel(), dtype=dtype)
        self._m = torch.empty_like(self.error)
        generator = torch.Generator().manual_seed(seed)
        size = (rank, self.error.shape[1])
        self.q = torch.randn(size, generator=generator, dtype=torch.float64, device="cpu").to(
            self._m
        )

    def left(self, gradient: Tensor | None, factor: float) -> Tensor:
        """Begin a step with `gradient * factor`. Returns this worker's term of P."""
        if gradient is None:
            gradient, factor = self.error, 0.0
        gradient = gradient.reshape(self._m.shape).to(self._m)
        return self._products.left(self.error, gradient, factor, self._m, self.q)

    def right(self, p: Tensor) -> Tensor:
        """This worker's term of Q."""
        return self._products.right(p.to(self._m), self._m)

    def commit(self, p: Tensor, own_q: Tensor, q: Tensor) -> Tensor:
        """Returns the update, in memory that the next step overwrites."""
        q = q.to(self._m)
        self._products.split(p.to(self._m), own_q, q, self._m, out=self.error)
        self.error, self._m = self._m, self.error
        # A zero in Q would stay zero, and one made of rounding errors would differ with N.
        norms = torch.linalg.vector_norm(q, dim=1, keepdim=True, dtype=torch.float64)
        found = norms > norms.max() * _NOISE * torch.finfo(q.dtype).eps
        self.q = torch.where(found, (q / norms).to(q.dtype), self.q)
        return self._m.view(self._shape)


def orthonormal(p: Tensor) -> Tensor:
    """Householder's method, which never divides by the length of a zero row."""
    basis: Tensor = torch.linalg.qr(p.T.double()).Q
    return basis.T.to(p.dtype).contiguous()


class LowRank:
    """The matrices of one worker. A tensor's index seeds its first Q, so all workers agree."""

    def __init__(self, options: PowerSGD) -> None:
        self._options = options
        self.matrices: dict[int, Matrix] = {}

    def matrix(self, index: int, like: Tensor) -> Matrix | None:
        """None for a tensor that travels as it is."""
        if index not in self.matrices and gains(self._options, like.shape):
            self.matrices[index] = Matrix(like, self._options.rank, seed=index)
        return self.matrices.get(index)

    def compress(self, gradients: Mapping[int, Tensor]) -> None:
        """Overwrite the mean gradient with what any number of workers would step with."""
        for index, gradient in gradients.items():
            if matrix := self.matrix(index, gradient):
                p = orthonormal(matrix.left(gradient, 1.0))
                q = matrix.right(p)
                gradient.copy_(matrix.commit(p, q, q))
