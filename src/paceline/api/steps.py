"""Takes the script's calls of `optimizer.step()`, within a loop over batches and outside any."""

from collections.abc import Callable
from typing import Any

from paceline.coordinator.messages import Remark
from paceline.errors import UsageError
from paceline.worker.loops import Loops
from paceline.worker.worker import Worker

_MOST_PRIVATE_STEPS = 10  # before the first loop, without a remark


class OptimizerSteps:
    def __init__(self, worker: Worker, loops: Loops) -> None:
        self._worker = worker
        self._loops = loops
        self._private = 0

    def __call__(self, number: int, step: Callable[[], Any]) -> Any:
        worker, loops = self._worker, self._loops
        if loops.current and loops.in_pass:
            return loops.current.optimizer_step(number, step)
        if worker.form == "run":
            worker.choose_form("script")
        loops.settle()  # after a `break`, gradients from `no_sync` may have yet to be summed
        if worker.workers > 1 and not (worker.steps or loops.behind):
            self._note_private_step()
        return None if loops.repeating else step()

    def _note_private_step(self) -> None:
        """An optimizer steps outside a loop over batches, and none of those has trained yet."""
        session = self._worker.session
        if self._loops.has_been_idle and self._worker.context.gradients.present:
            raise UsageError(
                "optimizer.step() came after a loop over run.batches that had no backward(), so "
                "it would train on one worker's rows alone. Train in the body of that loop, and "
                "do not collect its batches first."
            )
        self._private += 1
        if self._private == _MOST_PRIVATE_STEPS and session.is_main:
            text = (
                "the script steps its optimizer outside any loop over run.batches, so every worker "
                "trains a model of its own. Take the batches from run.batches, which accepts any "
                "iterable, such as iter(get_batch, None)"
            )
            session.channel.send(Remark(text))
