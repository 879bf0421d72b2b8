"""Weight stashing: backward sees the weights that its forward saw, despite the steps since."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakSet

from torch import Tensor, strided
from torch.autograd.graph import saved_tensors_hooks


@dataclass(eq=False)
class _Saved:
    tensor: Tensor
    version: int


class Stash:
    """A weight is copied only if autograd has saved it, and only when it is about to change."""

    def __init__(self) -> None:
        self._saved = WeakSet[_Saved]()

    def watching(self) -> saved_tensors_hooks:
        """Around a forward pass."""
        return saved_tensors_hooks(self._pack, _unpack)

    def protect(self, weights: Iterable[Tensor]) -> None:
        """Call it before writing them. Whatever is saved of their memory moves to one copy."""
        changing, copies = {weight.untyped_storage().data_ptr() for weight in weights}, {}
        for saved in self._saved:
            old = saved.tensor
            if (address := old.untyped_storage().data_ptr()) in changing:
                if address not in copies:
                    copies[address] = old.untyped_storage().clone()  # type: ignore[no-untyped-call]
                place = old.storage_offset(), old.shape, old.stride()
                new = old.new_empty(0).set_(copies[address], *place)
                new = new.conj() if old.is_conj() else new
                saved.tensor, saved.version = new, new._version

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor.detach(), tensor._version)
        if tensor.layout == strided:
            self._saved.add(saved)
        return saved


def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor._version != saved.version:  # which autograd does not check under hooks
        raise RuntimeError(
            f"a tensor of shape {tuple(saved.tensor.shape)} that backward needs has been modified "
            "by an in-place operation. Make that operation work on a copy."
        )
    return saved.tensor
