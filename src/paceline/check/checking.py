"""Which trials a check runs, and what it says of each."""

import math
import os
import shutil
import signal
import tempfile
import textwrap
from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from paceline.check import comparison
from paceline.check.comparison import Comparison, Moments, percent
from paceline.check.records import Change, Orders
from paceline.check.trials import STOPPED, Trial, preload, run_trial
from paceline.errors import UsageError
from paceline.launcher.job import misfit
from paceline.launcher.signals import ENDINGS
from paceline.parallel.splits import as_split
from paceline.report.view import counted
from paceline.worker.job import Job

FAILED, NO_VERDICT = 1, 3

_EPOCHS = 3
_MOST_BATCHES = 300  # to which an epoch grows while the script has made too few updates
_COARSEST = 0.5  # of an update. If rounding may do more, agreement means nothing
_MOST_FILES = 5
_CHANGES: dict[Change, str] = {
    "dropout": "Dropout was off for the comparison. In a real run each worker draws its own.",
    "augmentation": "Each sample was augmented under a seed of its own, the same in every trial.",
    "draws": "Random tensors had the same values in every row, and in every trial.",
    "batch norm": (
        "Batch norm normalised each sample by itself. In a real run it sees one worker's rows, as "
        "under DDP, so the weights then differ from those of one process."
    ),
    "scaler": "The GradScaler began with a low scale, so that no step was skipped.",
    "launch": "The function of the first paceline.launch was checked, without its keywords.",
}


class _CheckEnded(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def check(job: Job, steps: int, timeout: float, workers_given: bool) -> int:
    """Prints what it finds, and returns the exit status."""
    with ExitStack() as stack, np.errstate(all="ignore"):
        for number in ENDINGS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, _interrupt))
        scratch = Path(tempfile.mkdtemp(prefix="paceline-")).resolve()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        orders = Orders(steps=steps, batches=math.ceil(steps / _EPOCHS), timeout=timeout)
        return _Check(job, orders, scratch, workers_given).run()


class _Check:
    _reference: Trial
    _one: Moments

    def __init__(self, job: Job, orders: Orders, scratch: Path, workers_given: bool) -> None:
        self._job, self._orders, self._scratch = job, orders, scratch
        self._workers_given = workers_given
        self._notes: list[str] = []
        self._changes: set[Change] = set()
        self._undecided = False
        self._stage = ""
        self._trials = 0

    def run(self) -> int:
        try:
            self._in_one_process()
            several = self._on_several_workers()
            self._with_a_kill(several)
            self._with_a_resume(several)
            status = NO_VERDICT if self._undecided else 0
        except _CheckEnded as verdict:
            status = verdict.status
        print()
        for note in [*(_CHANGES[each] for each in sorted(self._changes)), *self._notes]:
            _say("note", note)
        verdicts = {0: "passed", FAILED: "failed", NO_VERDICT: "has no verdict"}
        print(f"The check of {self._job.program} {verdicts[status]}.")
        return status

    def _in_one_process(self) -> None:
        """Epochs are made longer if the script has few of them, or accumulates gradients."""
        self._stage, wanted = "one process", self._orders.steps
        while True:
            trial = self._launch(self._job, alone=True)
            preload(trial.facts.libraries)
            if trial.failure and not trial.facts.stopped:
                if trial.output.endswith("StopIteration") and self._orders.batches < wanted:
                    self._orders = replace(self._orders, batches=wanted)  # its data had no end
                    continue
                if trial.facts.shortened:
                    self._notes.append(f"Each epoch was cut to {self._orders.batches} batches.")
                self._fail(trial.failure, trial.output)
            if not trial.facts.joined:
                self._fail("the script ended without a call of paceline.join", trial.output)
            self._reference, self._one, orders = trial, Moments(trial), self._orders
            updates = sum(any("gradient" in k for k in each.tensors) for each in trial.moments)
            enough = trial.steps >= wanted and updates >= 2
            more = trial.facts.shortened or trial.facts.stopped
            if enough or not (more and trial.steps) or orders.batches >= max(_MOST_BATCHES, wanted):
                break
            steps = orders.steps * (_EPOCHS if trial.steps >= wanted else 1)
            self._orders = replace(orders, batches=_EPOCHS * orders.batches, steps=steps)
        if not updates:
            text = (
                f"the optimizer never stepped in a loop over run.batches, in {trial.steps} batches"
            )
            self._fail(text, trial.output)
        if spoilt := comparison.not_finite(self._one):
            self._fail(f"{spoilt}, so there is nothing to compare", status=NO_VERDICT)
        if trial.failure:
            self._notes.append(
                f"The code after the loops was not checked. After so short a run, {trial.failure}: "
                + trial.output.rpartition("\n")[2].strip()
            )
        passes = {each.place[:-1] for each in trial.moments if each.rows}
        _say(
            self._stage,
            f"{counted(trial.steps, 'step')}, in {counted(len(passes), 'loop')} over run.batches",
        )

    def _on_several_workers(self) -> Trial:
        job = self._job
        split = as_split(job.parallel or self._reference.facts.parallel)
        size = split._processes if split else 1
        if split and not self._workers_given:
            job = replace(job, workers=2 * size)
        if reason := misfit(job, size):
            raise UsageError(reason)
        self._job, self._workers = job, job.workers // size
        self._stage = counted(self._workers, "group" if split else "worker")
        trial = self._launch(job)
        self._note_files(trial)
        self._require_finished(trial)
        if not trial.logged("lost"):
            self._notes += [f"The run said: {each['text']}" for each in trial.logged("remark")]
        if reason := trial.facts.inexact:
            self._require_sound(trial, trial)
            _say(self._stage, f"ran with finite weights. They are not compared, since {reason}")
        else:
            self._compare(trial, "")
        return trial

    def _with_a_kill(self, several: Trial) -> None:
        """The run waits for the worker to join again. Where the weights cannot be compared, the
        script runs with its own dropout, batch norm and random numbers."""
        self._stage, facts = "a kill", several.facts
        if self._workers < 2:
            _say(self._stage, "not tried, since there is only one group")
            return
        exact = not (facts.inexact or facts.requeues or self._undecided)
        job = replace(self._job, max_restarts=1, min_workers=self._job.workers)
        trial = self._launch(job, kill_at=max(0, self._middle - 1), alike=exact)
        if "is carried by row" in (trial.failure or ""):
            _say(self._stage, "ends the run, since the loop carries state by row. Use --resume")
            return
        self._require_finished(trial)
        if not trial.logged("lost"):
            _say(self._stage, "not tried, since the run was too short. Raise --steps")
            return
        done = "a worker was killed" + " and joined again" * bool(trial.logged("joined"))
        if exact:
            self._compare(trial, f"{done}, and ", "a worker that joins")
            return
        self._require_sound(trial, several)
        if not facts.inexact and (text := comparison.workers_differ(Moments(trial), self._epsilon)):
            self._fail(f"{done}, and {text}")
        why = ". Its rows joined the next batch, which rightly changes the weights" * facts.requeues
        _say(self._stage, done if facts.local else f"{done}, and no sample was lost{why}")

    def _with_a_resume(self, several: Trial) -> None:
        self._stage = "a resume"
        if self._reference.steps < 2:
            _say(self._stage, "not tried, since the script makes only one step")
            return
        trial, done = self._resumed(self._job)
        if not (several.facts.inexact or self._undecided):
            self._compare(trial, f"{done}, and ", "a resumed run")
            return
        self._require_sound(trial, several)
        if several.facts.local or self._undecided:
            _say(self._stage, f"{done}, and ran to the end")
            return
        _say(self._stage, f"{done}, and no sample was lost")
        # What a script forgets at a resume shows only where the weights can be compared.
        self._stage = "under sync"
        plain = replace(self._job, workers=1, strategy="sync", compress="none", parallel="none")
        trial, done = self._resumed(plain)
        self._compare(trial, f"one worker was {done}, and ", "a resumed run")

    def _resumed(self, job: Job) -> tuple[Trial, str]:
        trial = self._launch(replace(job, checkpoint_steps=self._middle), stop_at=self._middle)
        if STOPPED not in (trial.failure or ""):
            self._require_finished(trial)
        if not (saved := trial.logged("checkpoint")):
            self._fail(
                "no checkpoint was written", "\n".join(e["text"] for e in trial.logged("remark"))
            )
        trial = self._launch(job, resume=True)
        self._require_finished(trial)
        return trial, f"stopped and resumed after step {saved[-1]['steps']}"

    def _compare(self, trial: Trial, done: str, newcomer: str | None = None) -> None:
        one, other, epsilon = self._one, Moments(trial), self._epsilon
        if one.at(one.places[0]).tensors["weight"] != other.at(other.places[0]).tensors["weight"]:
            self._cannot_tell("the model starts from other weights each time, whatever the seed")
            return
        found = comparison.compare(one, other, None, epsilon)
        if found.first:
            found = comparison.compare(one, other, self._control, epsilon)
        if gap := found.first:
            if comparison.draws_differ(one, other, gap):
                self._cannot_tell(
                    f"{comparison.describe(gap, one)}, but the loop's body draws random numbers "
                    "for its rows that the check cannot make equal, as from NumPy or randperm"
                )
                return
            cause = (
                comparison.inputs_differ(one, other, gap) or "something is not in the run's state"
                if newcomer
                else comparison.likely_cause(one, other, gap, epsilon)
            )
            advice = (
                f" The weights agree without the interruption. But {newcomer} skips the epochs "
                "that are done, so whatever the script carries from them must be in keep=."
            )
            text = f"Likely cause: {cause}.{advice if newcomer else ''}"
            self._fail(f"{done}{comparison.describe(gap, one)}", _wrapped(text))
        last = (each.places[-1][:-1] for each in (one, other))
        if len({*last}) > 1 and not (trial.facts.stopped and self._reference.facts.stopped):
            self._fail(
                f"{done}the run made {trial.steps} steps, and one process {self._reference.steps}",
                "Likely cause: the script stops early by something that is one worker's own.",
            )
        self._agree(found, done)

    def _agree(self, found: Comparison, done: str) -> None:
        if found.resolution > _COARSEST:
            self._cannot_tell(
                "two runs in one process differ as much as these do. The script may draw from a "
                "generator that has no seed, or its arithmetic is too coarse for its updates"
            )
            return
        text = f"the weights agree to {percent(found.largest)} of their change"
        text += ", which is rounding" * (found.largest > 1e-3)
        text = text if found.largest else "the weights are equal"
        if found.resolution > 0.02:
            text += f". Rounding could hide a fault of under {percent(found.resolution)} of a step"
        _say(self._stage, done + text)

    def _require_finished(self, trial: Trial) -> None:
        if trial.failure and not (self._reference.failure and trial.facts.stopped):
            self._fail(trial.failure, trial.output)
        lost = trial.logged("lost")[self._stage == "a kill" :]
        if lost and not self._reference.failure:
            self._fail(f"worker {lost[0]['worker']} was lost: {lost[0]['reason']}", trial.output)

    def _require_sound(self, trial: Trial, uninterrupted: Trial) -> None:
        """What holds under every strategy."""
        if spoilt := comparison.not_finite(Moments(trial)):
            self._fail(f"{spoilt}, though it is in one process")
        if trial.facts.left_early or trial.facts.local:
            return
        these, those = (
            {e["epoch"]: e["samples"] + sum(e["dropped"].values()) for e in each.logged("epoch")}
            for each in (trial, uninterrupted)
        )
        for epoch in sorted(these.keys() & those.keys()):
            if these[epoch] != those[epoch]:
                self._fail(f"epoch {epoch} had {these[epoch]} samples, and not {those[epoch]}")

    def _note_files(self, trial: Trial) -> None:
        writers, lines = defaultdict(set), {}
        for write in trial.writes:
            writers[write.path].add(write.rank)
            lines[write.path] = write.line and f", at {write.line}"
        for path in [path for path, ranks in writers.items() if len(ranks) > 1][:_MOST_FILES]:
            shown = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
            self._notes.append(
                f"{len(writers[path])} processes write {shown}{lines[path]}, and may spoil it for "
                "each other. Write it under `if run.is_main:`, or put run.rank in its name."
            )

    @property
    def _middle(self) -> int:
        return max(1, self._reference.steps // 2)

    @property
    def _epsilon(self) -> float:
        return self._reference.facts.epsilon or float(np.finfo(np.float32).eps)

    @cached_property
    def _control(self) -> Moments:
        nudge = comparison.nudge_for(self._epsilon)
        return Moments(self._launch(self._job, alone=True, nudge=nudge))

    def _launch(self, job: Job, resume: bool = False, **changes: object) -> Trial:
        orders = replace(self._orders, **changes)
        if orders.alone:
            job = replace(job, workers=1, parallel=None)
        self._trials += not resume
        trial = run_trial(job, orders, self._scratch / str(self._trials), self._scratch)
        self._changes |= trial.facts.changes
        return trial

    def _cannot_tell(self, reason: str) -> None:
        self._undecided = True
        _say(self._stage, f"no verdict: {reason}")

    def _fail(self, reason: str, details: str = "", status: int = FAILED) -> NoReturn:
        if "paceline.errors." in reason:  # the traceback would repeat the message
            reason = reason.replace("paceline.errors.", "")
            details = details.partition("\npaceline.errors.")[0]
        _say(self._stage, f"{'FAILED' if status == FAILED else 'no verdict'}: {reason}")
        if details:
            print("", textwrap.indent(details, "    "), sep="\n")
        raise _CheckEnded(status)


def _say(subject: str, text: str) -> None:
    print(_wrapped(text, f"{subject:<13}"), flush=True)


def _wrapped(text: str, head: str = "") -> str:
    """A log gets whole lines, for grep."""
    if not os.isatty(1):
        return head + text
    width = max(60, shutil.get_terminal_size().columns - 4)
    return textwrap.fill(text, width, initial_indent=head, subsequent_indent=" " * len(head))


def _interrupt(number: int, frame: object) -> NoReturn:
    """No checkpoint is worth waiting for, so the trial is killed. The clean-up is not."""
    for each in ENDINGS:
        signal.signal(each, signal.SIG_IGN)
    os.write(2, f"paceline: error: interrupted by {signal.Signals(number).name}\n".encode())
    raise SystemExit(128 + number)
