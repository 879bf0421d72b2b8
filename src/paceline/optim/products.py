"""Inner products of vectors that are held as several tensors."""

import torch
from torch import Tensor

from paceline.optim.rule import Tensors


def inner(these: Tensors, those: Tensors) -> float:
    """Over the indices that both have. A sparse tensor meets a dense one, or itself."""
    products = [_product(this, those[index]) for index, this in these.items() if index in those]
    if not products:
        return 0.0
    if len({(product.device, product.dtype) for product in products}) > 1:
        return sum([product.item() for product in products])
    return float(sum(torch.stack(products).tolist()))


def _product(this: Tensor, that: Tensor) -> Tensor:
    if this.is_sparse:
        this = this.coalesce()
        rows = that.coalesce().values() if that.is_sparse else that[tuple(this.indices())]
        this, that = this.values(), rows
    if this.dtype in (torch.float32, torch.float64):
        return this.reshape(-1).dot(that.reshape(-1))
    wide = torch.promote_types(this.dtype, torch.float32)
    return torch.vdot(this.reshape(-1).to(wide), that.reshape(-1).to(wide)).real
