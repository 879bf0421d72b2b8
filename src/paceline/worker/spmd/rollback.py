"""Undoes the rest of the loop's body, on the workers that go on with a batch that has been dropped.

Their optimizers do not step. But they cannot be made to `continue`, so they still step schedulers,
update averages, count and so on, which the worker that has left the body does not.
"""

import copy
from typing import TYPE_CHECKING

from paceline.comm.averaging import Terms
from paceline.state.frozen import without
from paceline.state.reserve import Reserve
from paceline.worker.resume import kept, schedulers
from paceline.worker.spmd.notes import Note

if TYPE_CHECKING:
    from paceline.worker.worker import Worker


class Rollback:
    """Args:
    gradients: copies of `.grad` as it was before the call that met the others.
    skipper: the note of a worker that has left the body. It may have cleared gradients first.
    """

    def __init__(self, worker: "Worker", gradients: Terms, skipper: Note | None) -> None:
        self._worker, context = worker, worker.context
        self._keep = worker.session.parts.keep if worker.session.parts else {}
        frozen = context.replica.frozen
        named = without(context.replica.named(), frozen.parameters)
        self._model = {name: tensor.to("cpu", copy=True) for name, tensor in named.items()}
        self._reserve = Reserve(frozen, frozen.digests())
        self._groups = copy.deepcopy(context.optimizers.settings())
        self._kept = copy.deepcopy(kept.states_of(self._keep))
        self._schedulers = schedulers.loose_states(context.optimizers, self._keep.values())
        self._schedulers = copy.deepcopy(self._schedulers)
        self._script = worker.script.state(with_gradients=False)
        self._tensors = copy.deepcopy(worker.script.variables.tensors.state(self._keep))
        self._assignments = worker.script.assignments
        self._variables = self._assignments.as_dropped(skipper.assigned if skipper else None)
        if skipper and skipper.gradients is None:
            gradients = {index: gradient.zero_() for index, gradient in gradients.items()}
        elif skipper and skipper.gradients is not None:
            gradients = {i: gradients[i] for i in skipper.gradients if i in gradients}
        self._gradients = gradients

    def restore(self) -> Terms:
        """Returns the gradients."""
        context = self._worker.context
        self._reserve.close()
        self._reserve.restore()
        context.replica.load(self._model)
        schedulers.load_loose_states(context.optimizers, self._keep.values(), self._schedulers)
        kept.restore(self._keep, self._kept)
        self._worker.script.variables.tensors.restore(self._keep, self._tensors)
        if self._assignments.is_open:
            for variable, value in self._variables.items():
                variable.set(value)
        context.optimizers.set_options(self._groups)
        self._worker.script.restore(self._script)
        return self._gradients
