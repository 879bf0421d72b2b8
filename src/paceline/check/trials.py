"""One short run of the script, through the launcher, and what it has left behind."""

import importlib
import io
import os
import re
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec
import torch._dynamo  # noqa: F401  # once, for the forks of all trials
from msgspec.structs import replace

from paceline import linux
from paceline.check import records
from paceline.check.probe import Recorder
from paceline.check.records import FileWrite, Moment, Orders, ScriptFacts
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.pauses import Halt
from paceline.coordinator.shares import Shares
from paceline.errors import RunFailed
from paceline.launcher import forked, machine
from paceline.worker.job import Job

STOPPED = "stopped by the check"

_GRACE = 5.0  # seconds for the processes of a trial that was cut off to end
_LAST_LINES = 24
_PLUMBING = re.compile(
    r'  File "(<frozen runpy>|.*/(runpy|contextlib|eval_frame)\.py|.*/paceline/(?!recipes))'
)


@dataclass
class Trial:
    failure: str | None
    output: str  # the end of what the script printed, or where it stood still
    facts: ScriptFacts  # of all its processes together
    moments: list[Moment]
    writes: list[FileWrite]
    events: list[dict[str, Any]]

    @property
    def steps(self) -> int:
        return max((moment.steps for moment in self.moments), default=0)

    def logged(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == kind]


class _Stalled(Exception):
    pass


def run_trial(job: Job, orders: Orders, folder: Path, scratch: Path) -> Trial:
    """A folder that an earlier trial has stopped in is resumed."""
    job = replace(job, out=None if orders.alone else str(folder / "run"), resume=folder.exists())
    (folder / "records").mkdir(parents=True, exist_ok=True)
    (folder / "records").touch()
    printed, failure, stalled = io.StringIO(), None, False
    try:
        with ExitStack() as stack:
            stack.enter_context(_leaving_no_process())
            stack.enter_context(_watching(folder / "records", orders.timeout))
            stack.enter_context(_coordinating(orders))
            stack.enter_context(redirect_stdout(printed))
            stack.enter_context(redirect_stderr(printed))
            forked.run(job, lambda: Recorder(job, orders, folder, scratch).run())
    except RunFailed as error:
        failure = str(error)
    except _Stalled:
        failure, stalled = f"it made no step for {orders.timeout:g} s, which is --timeout", True
    found = records.read(folder / "records")
    facts = _merged([each for each in found if isinstance(each, ScriptFacts)])
    if orders.alone and not stalled:  # the launcher knows only that nobody has joined its run
        failure = None if facts.ended else str(failure).partition(" before it ")[0]
        failure = failure and failure.replace("worker 0", "it")
    log = folder / "run" / "events.jsonl"
    return Trial(
        failure,
        _stack_in(folder) if stalled else _last_lines(printed.getvalue()),
        facts,
        [each for each in found if isinstance(each, Moment)],
        [each for each in found if isinstance(each, FileWrite)],
        [*map(msgspec.json.decode, log.read_bytes().split(b"\n")[:-1])] if log.exists() else [],
    )


def preload(modules: list[str]) -> None:
    """So that each later process need not. With GPUs an import may start CUDA, and spoil forks."""
    for module in () if machine.gpus() else modules:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)


@contextmanager
def _coordinating(orders: Orders) -> Iterator[None]:
    """The coordinator is a fork of this process. Its shares are uneven, and do not follow the
    clock, and it takes a SIGTERM's way out at the step that is ordered."""
    advance = PauseControl.advance

    def costs(shares: Shares, live: list[int]) -> dict[int, float]:
        return {w: 1 / (len(live) - n) if shares._adaptive else 1.0 for n, w in enumerate(live)}

    def halt_if_due(control: PauseControl, steps: int, *args: Any, **kwargs: Any) -> bool:
        if orders.stop_at is not None and steps >= orders.stop_at:
            control.hear(0, Halt(STOPPED))
        return advance(control, steps, *args, **kwargs)

    with (
        patch.multiple(Shares, _known_costs=costs, observe=lambda *_: None),
        patch.object(PauseControl, "advance", halt_if_due),
    ):
        yield


@contextmanager
def _watching(folder: Path, timeout: float) -> Iterator[None]:
    """Raises `_Stalled` in the block if nothing is added to the folder for so long."""

    def look(number: int, frame: object) -> None:
        if (left := folder.stat().st_mtime + timeout - time.time()) <= 0:
            raise _Stalled
        signal.setitimer(signal.ITIMER_REAL, left)

    earlier = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """When a launcher is killed, its processes end a moment later, and may still write."""
    linux.adopt_orphans()
    try:
        yield
    finally:
        deadline = time.monotonic() + _GRACE
        with suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.01)


def _merged(all_facts: list[ScriptFacts]) -> ScriptFacts:
    merged = ScriptFacts(0)
    for facts in all_facts:
        for name, value in msgspec.structs.asdict(facts).items():
            known = getattr(merged, name)
            setattr(merged, name, known | value if name == "changes" else value or known)
    return merged


def _last_lines(text: str) -> str:
    """The first traceback if there is one, without paceline's frames and the launcher's lines."""
    lines, skipping = [], False
    if raised := re.search(r"^paceline: [^\n]* raised:\n(.*?)(^paceline: |\Z)", text, re.M | re.S):
        text = raised[1]
    for line in text.splitlines():
        skipping = bool(_PLUMBING.match(line)) or (skipping and line.startswith("    "))
        if not (skipping or line.startswith("paceline: ")):
            lines.append(line)
    return "\n".join(lines[-_LAST_LINES:])


def _stack_in(folder: Path) -> str:
    """That of a main thread which stands in the script, and does not only wait for the others."""
    dumps = [file.read_text().rpartition("first):\n")[2] for file in folder.glob("stack-*")]
    stack = min(filter(None, dumps), key=lambda dump: bool(_PLUMBING.match(dump)), default="")
    return stack and "It stood here:\n" + _last_lines("\n".join(stack.splitlines()[::-1]))
