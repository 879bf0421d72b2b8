"""A run from its opening to its exit: what it installs in the script's process, and how it ends."""

import traceback
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from paceline.api.steps import OptimizerSteps
from paceline.coordinator.messages import Ending, Left, Remark
from paceline.coordinator.pauses import DEPARTED
from paceline.errors import RunFailed, UsageError
from paceline.state.free_memory import is_out_of_memory
from paceline.worker.data import loader_signals
from paceline.worker.loops import Loops
from paceline.worker.result import save_result
from paceline.worker.resume.notice import NoticeHandler
from paceline.worker.worker import Worker


class Lifetime:
    def __init__(self, worker: Worker, loops: Loops, model_file: Path | None) -> None:
        self._worker = worker
        self._session = worker.session
        self._loops = loops
        self._model_file = model_file
        self._exits = ExitStack()
        self._notice: NoticeHandler | None = None
        self._entered = self._closed = False

    @property
    def unopened(self) -> bool:
        return not (self._loops.open or self._closed)

    def open(self, around: AbstractContextManager[Any]) -> None:
        """`around` is entered until the run ends."""
        worker, self._loops.open = self._worker, True
        self._exits.enter_context(worker.script.watching_scalers())
        self._exits.enter_context(around)
        steps = OptimizerSteps(worker, self._loops)
        worker.guards.install(steps, partial(worker.choose_form, "script"))
        self._exits.callback(worker.guards.remove)
        if timeout := self._worker.timeout:
            watchdog, tell = self._session.watchdog, self._session.channel.send
            self._exits.enter_context(watchdog.watching(timeout, tell))
        if (recovery := self._worker.recovery) and recovery.writer:
            self._notice = NoticeHandler(recovery.give_notice)
            self._exits.callback(self._notice.remove)
            self._exits.enter_context(loader_signals.ignored_in_loaders())

    def enter(self) -> None:
        """The script's `with` block begins."""
        if self._entered or self._closed:
            raise UsageError("a run is entered once. Call paceline.join for another.")
        self._entered = True

    def exit(self, error: BaseException | None) -> None:
        worker, loops = self._worker, self._loops
        exits = isinstance(error, SystemExit) and not error.code
        try:
            if error is None or (exits and (self._session.stopped or not loops.interrupted)):
                try:
                    self._finish(exits and self._entered)  # without a block, as in sys.exit(main())
                except BaseException as late:
                    self._confess(late)
                    if not (exits and DEPARTED in str(late)):
                        raise
            else:
                self._confess(error)
        finally:
            if loops.current:  # its generator may be collected with nobody left to tell
                loops.current.left = True
            loops.open, self._closed, loops.current = False, True, None
            self._exits.close()
            worker.exchange.leave()
            with suppress(RunFailed):
                worker.exchange.keep_state()
            self._session.channel.close()
        if self._notice and self._notice.postponed and isinstance(error, RunFailed | None):
            raise self._notice.postponed
        if loops.nothing_left and error is None:  # the code after the block has run before
            raise SystemExit(0)

    def _finish(self, exits: bool) -> None:
        """`exits` says that the script has called `sys.exit(0)`, where it may have been done."""
        worker, session, loops = self._worker, self._session, self._loops
        loops.repeating = False
        loops.rest()
        before = worker.recovery.finished_before if worker.recovery else None
        if before and (session.stopped if loops.behind else worker.steps == loops.first_steps):
            loops.nothing_left = True
        if before and loops.nothing_left:
            if session.is_main:
                session.channel.send(Remark("the run has finished already"))
            session.reach_exit(before)
            session.say_goodbye(Left())
            return
        if loops.behind:
            raise loops.places.missed()
        if worker.form == "unknown" and worker.steps > loops.first_steps and session.is_main:
            text = "the script has called backward(), but never optimizer.step() or run.step"
            result = "so nothing was trained, unless it changes the weights by hand"
            session.channel.send(Remark(f"{text}, {result}"))
        if worker.evaluator and session.is_main:
            worker.evaluator.now(worker.steps)
        saves = bool(worker.recovery and not loops.complete and worker.recovery.can_save_end())
        ending: Ending = "open" if saves or exits else "complete" if loops.complete else "left"
        session.reach_exit(ending, bool(session.parts) and (exits or not session.is_main), saves)
        session.watchdog.enter("waiting")  # a large model may be long on its way to the head
        if worker.on_exit:
            worker.on_exit()
        if session.is_main and self._model_file:
            save_result(worker, self._model_file.parent)
        worker.exchange.keep_state()
        if worker.recovery and worker.recovery.writer:
            worker.recovery.writer.wait()
        session.say_goodbye(Left())

    def _confess(self, error: BaseException) -> None:
        if self._session.parts:
            current, shortage, advice = self._loops.current, None, None
            samples, batch = (current.samples, current.batch) if current else (None, None)
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                shortage = current.shortage if current else None
                local = bool(current and current.has_local_batch)
                advice = None if shortage else self._worker.memory.advice(local)
            error = self._worker.script.variables.rows.explain(error)
            self._session.confess(error, samples, batch, shortage, advice)
