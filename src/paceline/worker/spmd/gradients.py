"""Keeps `.grad` what it would be in one process, while each backward pass sees only some rows."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from paceline.comm.averaging import Terms
from paceline.errors import UsageError
from paceline.state.optimizers import scale_all_
from paceline.state.replica import Replica


class SharedGradients:
    """A `.grad` is the same on all workers, or else it is *pending*: a worker's term of a sum that
    `run.no_sync()` has put off."""

    def __init__(self, replica: Replica) -> None:
        self.pending: set[int] = set()
        self._parameters = replica.parameters
        self._entries = replica.layout.entries
        self._earlier: Terms = {}  # stashed during a backward pass and its sync point
        self._shares: list[float] = []  # this worker's, of each backward pass that is pending
        self._known: dict[int, weakref.ref[Tensor]] = {}  # the tensors that all workers have
        self._note(range(len(self._parameters)))

    def stash(self) -> bool:
        """Before a backward pass, so that its own gradients can be told. True if there were any."""
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                self._earlier[index], parameter.grad = gradient, None
        return bool(self._earlier)

    def of(self, indices: Iterable[int] | None = None) -> Terms:
        parameters, terms = self._parameters, {}
        for index in range(len(parameters)) if indices is None else indices:
            if (gradient := parameters[index].grad) is None:
                continue
            if gradient.is_sparse:
                raise UsageError(
                    f"{self._entries[index].name} has a sparse gradient, which allreduce cannot "
                    "carry. Use the strategy sync:via=server."
                )
            terms[index] = gradient.data if gradient.requires_grad else gradient
        return terms

    def put_back(self, terms: Terms) -> None:
        """Add the terms to what was stashed, in that memory, as backward itself would."""
        earlier, self._earlier, parameters = self._earlier, {}, self._parameters
        for index, term in terms.items():
            if index in earlier:
                earlier[index].data.add_(term)
            elif parameters[index].grad is None:
                parameters[index].grad = term
        for index, gradient in earlier.items():
            parameters[index].grad = gradient
        self._note(terms)

    def put_off(self, terms: Terms, share: float, indices: set[int]) -> None:
        """Make `indices` pending, with this worker's `share` of the terms and of what all had."""
        common = [
            g.data for i, g in self._earlier.items() if i in indices and i not in self.pending
        ]
        scale_all_([*terms.values(), *common], share)
        self.put_back(terms)
        self.pending.update(indices)
        self._shares.append(share)

    def forget_backward(self) -> None:
        """It has raised an exception."""
        for parameter in self._parameters:
            parameter.grad = None
        self.put_back({})

    @property
    def pending_share(self) -> float:
        """Those of all workers add up to 1, unless some have been lost."""
        return sum(self._shares) / len(self._shares) if self._shares else 0.0

    def make_up_for_losses(self, total_share: float) -> None:
        """Scale the survivors' pending terms up. It is exact if their shares have not varied."""
        if 0 < total_share < 1 - 1e-9:
            pending = [g.data for index, g in self._earlier.items() if index in self.pending]
            scale_all_(pending, 1 / total_share)
            self._shares = [share / total_share for share in self._shares]

    def settle_pending(self, means: Terms) -> None:
        self.put_back(means)
        self.pending, self._shares = set(), []

    def own_memory(self, terms: Terms) -> Terms:
        """For gradients that the script has assigned, which may be views of anything."""
        for index, term in terms.items():
            self._parameters[index].grad = torch.empty_like(self._parameters[index]).copy_(term)
        return self.of(terms)

    def nonzero(self) -> list[int] | None:
        """The gradients that are there, or None if there are some and all are zero."""
        terms = self.of()
        return list(terms) if not terms or any(term.any() for term in terms.values()) else None

    def unknown(self, indices: Iterable[int]) -> list[int]:
        """Those that the script has assigned, and that may therefore be of its own rows."""
        parameters, known = self._parameters, self._known
        return [
            index
            for index in indices
            if (gradient := parameters[index].grad) is not None
            and (index not in known or known[index]() is not gradient)
        ]

    def copy(self, during_backward: bool) -> Terms:
        """What a worker has that leaves the body at this point, before any such backward pass."""
        present = self._earlier if during_backward else self.of()
        return {index: gradient.detach().clone() for index, gradient in present.items()}

    def load(self, gradients: Terms) -> None:
        for index, parameter in enumerate(self._parameters):
            parameter.grad = gradients.get(index)
        self._note(gradients)

    def _note(self, indices: Iterable[int]) -> None:
        for index in indices:
            if (gradient := self._parameters[index].grad) is not None:
                self._known[index] = weakref.ref(gradient)
