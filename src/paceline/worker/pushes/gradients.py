"""What the script finds in `.grad`, when `optimizer.step()` hands the gradient to paceline."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.state.replica import Replica
from paceline.torch_internals import DisableTorchFunctionSubclass, tree_leaves, tree_map_only

_ZEROING = {"zero_", "_foreach_zero_"}
_HARMLESS = {"_version", "detach_", "device", "dtype", "grad_fn", "is_cuda", "is_sparse", "layout"}
_HARMLESS |= {"ndim", "numel", "requires_grad", "requires_grad_", "shape", "size"}


class BodyGradients:
    """For a worker that has a whole batch, so that the script may do anything to `.grad`.

    A step takes the gradient, and leaves the script a copy to log and to clear. Whatever the script
    has in `.grad` is put away while paceline runs, since an update may step this process's
    optimizers.
    """

    def __init__(self, replica: Replica) -> None:
        self.carried = False  # the body has added to a gradient that an earlier batch had left
        self.used = False  # the script has read or edited a gradient that it must leave alone
        self._parameters = replica.parameters
        self._taken: dict[int, Tensor] = {}  # by the steps of the body in hand
        self._away: dict[int, Tensor] = {}
        self._old: dict[int, tuple[Tensor, int]] = {}  # with their versions, as the body began

    def begin_body(self) -> None:
        self.carried = self.used = False
        self._taken = {}
        self.put_back()
        self._old = {index: (each, each._version) for index, each in self.present().items()}

    def before_backward(self) -> None:
        self._drop_old(even_if_rewritten=True)

    def after_backward(self) -> None:
        pass

    def before_step(self) -> None:
        self._drop_old(even_if_rewritten=False)

    def before_run_step(self) -> None:
        """The script has turned out to call `run.step`, which reads `.grad` itself."""
        self.before_step()

    def present(self, indices: Iterable[int] | None = None) -> dict[int, Tensor]:
        indices = range(len(self._parameters)) if indices is None else indices
        return {i: each for i in indices if (each := self._parameters[i].grad) is not None}

    def take(self, indices: Sequence[int], scale: Tensor | None) -> None:
        """An optimizer steps. A fused one is given the `scale` by which to divide."""
        for index, gradient in self.present(indices).items():
            if scale is not None:
                gradient.detach().div_(scale.to(gradient.device))
            self._taken[index] = gradient
            self._parameters[index].grad = gradient.detach().clone()

    def hand_over(self) -> None:
        """Leave only the taken gradients in `.grad`, until `put_back`."""
        self.put_away()
        taken, self._taken = self._taken, {}
        self._set(taken)

    def put_away(self) -> None:
        self._away = self.present()
        self._set(dict.fromkeys(self._away))

    def put_back(self) -> None:
        away, self._away = self._away, {}
        self._set(away)

    def _set(self, gradients: dict[int, Any]) -> None:
        for index, gradient in gradients.items():
            self._parameters[index].grad = gradient

    def _drop_old(self, even_if_rewritten: bool) -> None:
        old, self._old = self._old, {}
        for index, (gradient, version) in old.items():
            parameter = self._parameters[index]
            if parameter.grad is gradient and (even_if_rewritten or gradient._version == version):
                parameter.grad = zeros = self._if_zero(gradient)
                self.carried |= zeros is None

    def _if_zero(self, gradient: Tensor) -> Tensor | None:
        return None if (gradient._values() if gradient.is_sparse else gradient).any() else gradient


class WatchedGradients(BodyGradients):
    """For a worker whose `.grad` is not the update's, so that the script may only clear it.

    `.grad` holds stand-ins that note any other use. They still compute as the gradients would,
    because a script that turns out to call `run.step` may use those.

    Args:
        refusal: the message for a use of a gradient after its step.
    """

    def __init__(self, replica: Replica, refusal: str) -> None:
        super().__init__(replica)
        self.refusal = refusal

    def before_backward(self) -> None:
        super().before_backward()
        self._unwatch()

    def after_backward(self) -> None:
        for index, gradient in self.present().items():
            self._parameters[index].grad = _Watched.of(self._parameters[index], gradient, self)

    def before_step(self) -> None:
        super().before_step()
        self.used |= not all(isinstance(each, _Watched) for each in self.present().values())

    def before_run_step(self) -> None:
        super().before_run_step()
        self._unwatch()

    def take(self, indices: Sequence[int], scale: Tensor | None) -> None:
        for index, watched in self.present(indices).items():
            assert isinstance(watched, _Watched)
            if (gradient := watched.forget()) is not None:
                self._taken[index] = gradient

    def put_away(self) -> None:
        super().put_away()
        for each in self._away.values():
            if isinstance(each, _Watched):
                each.forget()

    def _unwatch(self) -> None:
        self._set({i: w.value for i, w in self.present().items() if isinstance(w, _Watched)})

    def _if_zero(self, gradient: Tensor) -> Tensor | None:
        if not isinstance(gradient, _Watched):
            return super()._if_zero(gradient)
        return gradient.zeros() if gradient.cleared else None


class _Watched(Tensor):
    """Stands in for a gradient, and has no memory of its own."""

    value: Tensor | None  # until a step takes it, or its body ends
    cleared: bool
    _owner: WatchedGradients
    _sparse_dims: int  # 0 for a dense gradient

    @classmethod
    def of(cls, parameter: Tensor, value: Tensor, owner: WatchedGradients) -> "_Watched":
        watched = Tensor._make_subclass(cls, parameter.new_zeros(()).expand(parameter.shape))
        watched.value, watched.cleared, watched._owner = value, False, owner
        watched._sparse_dims = value.sparse_dim() if value.is_sparse else 0
        return watched

    def forget(self) -> Tensor | None:
        value, self.value = self.value, None
        return value

    def zeros(self) -> Tensor:
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.to_sparse(self._sparse_dims) if self._sparse_dims else zeros

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        stand_ins = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Watched)]
        if name in _ZEROING:
            for each in tree_leaves(args):
                if isinstance(each, _Watched):
                    each.cleared, each = True, each.value
                if each is not None:
                    each.zero_()
            return args[0]
        if any(each.value is None for each in stand_ins):
            if name in ("data", "detach"):  # as in `p.grad.data.zero_()`
                return args[0]
            if name not in _HARMLESS:
                raise UsageError(stand_ins[0]._owner.refusal)
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        for each in stand_ins:
            each._owner.used |= name not in _HARMLESS
        args, kwargs = tree_map_only(_Watched, lambda each: each.value, (args, kwargs or {}))
        return func(*args, **kwargs)
