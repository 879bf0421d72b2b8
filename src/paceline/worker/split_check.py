"""Decides when to try whether cutting a batch changes what a split model learns.

A trial runs on the lead, with the whole model: before the first step, after a run that has
shown a new kind of loss or a new write to a buffer, and at other steps as time allows.
"""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

from paceline.errors import UsageError, headline
from paceline.state.replica import Replica
from paceline.torch_internals import NormBase
from paceline.worker.cutting.losses import Losses
from paceline.worker.cutting.refusals import PER_WORKER, unweighable
from paceline.worker.split_losses import WeighedTask
from paceline.worker.split_trial import BUFFER_FIXES, Cuts, Differs, LossFails, SplitTrial

_SIZES = ((3, 2), (2, 2))  # of the parts. Some models and losses need an even number of rows
_THRIFT = 1000  # times as long is trained as a trial took, before the next
_THRIFT_AFTER_CHANGE = 200
_MOST_EXTRA = 16  # trials that do not wait for that


class SplitCheck:
    def __init__(self, replica: Replica) -> None:
        self.losses = Losses()
        self._buffers = [replica.layout.entries[index].name for index in replica.buffers]
        self._settled = {  # a cut has been seen to leave these right, or may change them
            name
            for name in self._buffers
            if isinstance(replica.model.get_submodule(name.rpartition(".")[0]), NormBase)
        }
        self._cuts: set[Cuts] = set()
        self._forms: set[object] = set()
        self._counted = 0
        self._extra = _MOST_EXTRA
        self._ended = self._cost = 0.0  # of the latest trial
        self._tried = False  # before the run in hand

    def before(self, task: WeighedTask, cuts: Cuts, whole: Callable[[], Any]) -> None:
        self._tried = cuts not in self._cuts or self._is_due(_THRIFT)
        if self._tried:
            self._examine(task, cuts, whole)

    def after(self, task: WeighedTask, cuts: Cuts, whole: Callable[[], Any]) -> None:
        written = {self._buffers[number] for number in task.written}
        new = not task.forms <= self._forms and (self._extra or self._is_due(_THRIFT_AFTER_CHANGE))
        if (new and not self._tried) or not written <= self._settled:
            self._extra = max(0, self._extra - 1)
            self._examine(task, cuts, whole)
        if new:
            self._forms |= task.forms
        if task.counted < self._counted and not task.weigh:
            why = "the model computes it in compiled code or several stages, which hides its count"
            raise UsageError(unweighable(task.line, why))
        for name in sorted(written - self._settled):
            raise UsageError(
                f"the buffer {name} is written at some steps only, or for some sizes of a batch, "
                f"so paceline cannot tell whether cutting the batch changes it. {BUFFER_FIXES}"
            )

    def _is_due(self, thrift: int) -> bool:
        return perf_counter() - self._ended > thrift * self._cost

    def _examine(self, task: WeighedTask, cuts: Cuts, whole: Callable[[], Any]) -> None:
        start, conclusive, failure = perf_counter(), False, None
        with whole():
            for sizes in _SIZES:
                trial = SplitTrial(task, cuts, sizes)
                try:
                    conclusive, failure = trial.run(), None
                except Differs as error:
                    raise UsageError(str(error)) from None
                except Exception as error:  # these rows may not suit it
                    failure = error
                else:
                    self._settled |= trial.settled
                    self._counted = trial.counted
                    break
        if isinstance(failure, LossFails) and not task.weigh:
            raise UsageError(
                f"loss_fn= of run.backward at {task.line} fails on a few of the piece's rows: "
                f"{str(failure).rstrip('.')}. Under parallel= it must take any rows, so pass all "
                f"that belongs to them in y. {PER_WORKER}"
            ) from failure.__cause__
        if failure:
            warnings.warn(
                "paceline cannot check whether cutting the batch changes the result, since the "
                f"model or its loss fails on a few rows: {headline(failure)}",
                stacklevel=1,
            )
        if failure or (conclusive and task.size > 1) or not self._extra:
            self._cuts.add(cuts)
        else:
            self._extra -= 1
        self._ended = perf_counter()
        self._cost = self._ended - start
