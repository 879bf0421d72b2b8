"""Runs a script in this process as far as its first `run.backward`, and ends the process there."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from paceline.api.run import Run
from paceline.errors import PacelineError, UsageError
from paceline.launcher.script import run_script, script_traceback
from paceline.parallel.task import PieceTask
from paceline.worker import placement
from paceline.worker.job import Job
from paceline.worker.worker import Worker


class RehearsalSetup(NamedTuple):
    worker: Worker
    call: PieceTask  # of a whole loader batch, or of `micro_batch=` samples
    parallel: str | None  # the script's own


def rehearse(job: Job, study: Callable[[RehearsalSetup], Iterable[str]]) -> int:
    """Prints the study's lines, and the script's go to stderr. Returns only if the script fails."""
    out = sys.stdout

    def end(scene: Callable[[], RehearsalSetup]) -> NoReturn:
        """Without unwinding, so that no `finally` or `atexit` of the script's saves anything."""
        status = 1
        try:
            print(*study(scene()), sep="\n", file=out, flush=True)
            status = 0
        except PacelineError as error:
            print(f"paceline: error: {error}", file=sys.stderr)
            status = 2
        except KeyboardInterrupt:
            status = 130
        except Exception:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            for child in multiprocessing.active_children():  # the loader's
                child.terminate()
            os._exit(status)

    class Rehearsal(Run):
        def __init__(self, worker: Worker, parallel: str | None) -> None:
            super().__init__(worker, None)
            self._parallel = parallel

        def backward(self, x: Any, y: Any, *, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
            model = self._worker.context.replica.model
            end(
                lambda: RehearsalSetup(
                    self._worker, PieceTask(model, x, y, loss_fn), self._parallel
                )
            )

        def step(self, loss: Tensor | float, **metrics: Tensor | float) -> None:
            end(_without_backward)

    placement.rehearsal, placement.seek = Rehearsal, lambda: None
    try:
        with redirect_stdout(sys.stderr):
            run_script(job)
    except SystemExit as ending:
        if ending.code:
            raise UsageError(f"the script exited with {ending.code!r}.") from None
    except PacelineError:
        raise
    except Exception as error:
        print(script_traceback(error), end="", file=sys.stderr)
        return 1
    raise UsageError("the script ended before it called run.backward, so there is nothing to plan.")


def _without_backward() -> RehearsalSetup:
    raise UsageError(
        "the script reached run.step without run.backward, which a split model needs. Write "
        "run.step(run.backward(x, y, loss_fn=...))."
    )
