"""Many simulated jobs, side by side, in a way that can be interrupted and continued.

A trial writes to a hidden folder, which takes the job's own name only when the trial has ended.
"""

import atexit
import fcntl
import gc
import importlib
import io
import json
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from paceline.errors import UsageError
from paceline.launcher import machine
from paceline.launcher.folder import settings_of
from paceline.launcher.fork_server import fork_session, kill_group
from paceline.report.view import View
from paceline.sim.driver import simulate
from paceline.worker.job import Job

_LAST_LINES = 12
_FAILED = "failed"  # an empty file, since a script can fail after its model has been saved


def run_trials(folder: Path, jobs: Sequence[Job], view: View, processes: int) -> list[Job]:
    """Run the jobs that have not finished before, and return those that failed.

    Every job's `out` lies inside `folder`.
    """
    with _locked(folder):
        waiting = [job for job in jobs if not _finished(job)]
        if len(waiting) < len(jobs):
            view.note(
                f"{len(jobs) - len(waiting)} of {len(jobs)} runs were finished before. If a file "
                "that the script reads or imports has changed since, choose another --out"
            )
        if waiting:
            _load_torch(min(processes, len(waiting)))
        running: dict[int, Job] = {}
        failed, shown = [], set()
        try:
            while waiting or running:
                while waiting and len(running) < processes:
                    running[_start(waiting[0])] = waiting[0]
                    del waiting[0]
                pid, status = os.wait()
                if (job := running.pop(pid, None)) is None:
                    continue
                kill_group(pid)
                said = _keep(job, failed=bool(status))
                name = Path(job.out or "").relative_to(folder)
                done = f"[{len(jobs) - len(waiting) - len(running)}/{len(jobs)}]"
                view.note(f"{done} {name} {_ending(status)}")
                if status:
                    failed.append(job)
                    if (tail := "\n".join(said[-_LAST_LINES:])) and said[-1] not in shown:
                        shown.add(said[-1])
                        view.output(tail, is_error=True)
        finally:
            for pid, job in running.items():
                kill_group(pid)
                os.waitpid(pid, 0)
                shutil.rmtree(_hidden(job), ignore_errors=True)
    return failed


def stored_settings(job: Job) -> dict[str, object] | None:
    """Those of the finished run in the job's folder, if there is one."""
    try:
        folder = Path(job.out or "")
        if (folder / "model.safetensors").exists() and not (folder / _FAILED).exists():
            return dict(json.loads((folder / "settings.json").read_text()))
    except (OSError, ValueError, TypeError):
        pass
    return None


def _finished(job: Job) -> bool:
    if (stored := stored_settings(job)) is None:
        if os.path.lexists(job.out or "") and not _is_failed_trial(job):
            raise UsageError(f"{job.out} is in the way, and is no trial. Choose another --out.")
        return False
    for key, value in settings_of(job).items():
        if stored.get(key) != value:
            what = "another version of the script" if key == "digest" else f"other settings ({key})"
            raise UsageError(
                f"{job.out} holds a run with {what}, so this is not the same comparison. Choose "
                "another --out, or remove the whole of the old one."
            )
    return True


def _is_failed_trial(job: Job) -> bool:
    try:
        settings = json.loads(Path(job.out or "", "settings.json").read_text())
        return bool(settings["simulated"] and settings["seed"] == job.seed)
    except (OSError, ValueError, LookupError, TypeError):
        return False


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"--out {folder} cannot be written: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another comparison is running in {folder}. Wait for it.") from None
        yield
    finally:
        os.close(fd)


def _load_torch(processes: int) -> None:
    """Once for all trials. This process must compute nothing with it, or it could not fork."""
    if "torch" not in sys.modules:
        os.environ.update(machine.thread_environment(processes))
    for module in ("paceline.api.joining", "torch._dynamo"):
        importlib.import_module(module)


def _hidden(job: Job) -> Path:
    folder = Path(job.out or "")
    return folder.with_name(f".{folder.name}.running")


def _start(job: Job) -> int:
    hidden = _hidden(job)
    shutil.rmtree(hidden, ignore_errors=True)
    hidden.mkdir(parents=True)
    sys.stdout.flush()
    sys.stderr.flush()
    if (pid := fork_session()) == 0:
        _be_trial(msgspec.structs.replace(job, out=str(hidden)))
    return pid


def _be_trial(job: Job) -> NoReturn:
    status = 1
    try:
        atexit._clear()
        gc.freeze()  # what the parent has made is not this process's to flush
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with open(Path(job.out or "", "output.log"), "w", buffering=1, errors="replace") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            sys.stdout = sys.stderr = output
            try:
                status = simulate(job, View())
                _tidy_up()
            except BaseException:
                traceback.print_exc()
    finally:
        os._exit(status)


def _tidy_up() -> None:
    """What the interpreter would do for the script at its exit."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(OSError, ValueError):
                each.flush()


def _keep(job: Job, failed: bool) -> list[str]:
    """Give an ended trial's folder its name, if it trained at all. Returns what it printed."""
    hidden, said = _hidden(job), []
    with suppress(OSError):
        said = (hidden / "output.log").read_text(errors="replace").splitlines()
    if (hidden / "settings.json").exists():
        (hidden / "output.log").rename(hidden / "logs" / "worker-0.log")
        if failed:
            (hidden / _FAILED).touch()
        shutil.rmtree(job.out or "", ignore_errors=True)  # an earlier failure
        hidden.rename(job.out or "")
    else:
        shutil.rmtree(hidden, ignore_errors=True)
    return said


def _ending(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return "failed" if code else "finished"
