"""A whole paced run under paceline, with one worker on each host. It is also their script."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import common, latency
from benchmarks.time_to_loss import tasks
from benchmarks.time_to_loss.pace import Batch, Pace, Piece
from benchmarks.time_to_loss.setting import Outcome, Setting, parts_of_time
from benchmarks.time_to_loss.tasks import Task

MODULE = "benchmarks.time_to_loss.launched"


def train(task: Task, setting: Setting, cache: Path, folder: Path) -> None:
    import paceline

    host = int(os.environ["HOST_NUMBER"])
    learner = tasks.build(task, cache)
    pace = Pace(learner.trained, setting.pace(host))

    def save() -> None:
        (folder / f"pieces-{os.getpid()}").write_text(json.dumps(pace.pieces))

    def mortal(batches: Iterable[Batch]) -> Iterator[Batch]:
        order = folder / f"kill-{host}"
        for batch in batches:
            if len(pace.pieces) == 1:
                (folder / "started").open("a").close()
            if setting.kill_every and order.exists():
                order.rename(folder / f"killed-{os.getpid()}")
                pace.pieces.pop()
                save()
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    with paceline.join(learner.model, learner.optimizer) as run:
        try:
            learner.train(mortal(pace.over(run.batches(learner.loader()))))
        finally:
            end = time.monotonic()
            save()
    if run.is_main:
        (folder / "result").write_text(json.dumps([end, learner.held_out_loss()]))


def outcome(flags: list[str], task: Task, setting: Setting, cache: Path) -> tuple[Outcome, str]:
    """Also gives what the head has said. The clock runs from the first piece to the loop's end."""
    with setting.hosts() as hosts, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        said = _run(hosts, flags, [task, setting, str(cache), name], setting, folder)
        end, loss = json.loads((folder / "result").read_text())
        files = folder.glob("pieces-*")
        pieces = [Piece(*piece) for path in files for piece in json.loads(path.read_text())]
        if setting.kill_every:
            said += f"{len(list(folder.glob('killed-*')))} workers were killed.\n"
    seconds = end - min(piece.start for piece in pieces)
    parts = parts_of_time(pieces, seconds, len(hosts))
    return Outcome(task.steps, loss, seconds / setting.slow, *parts), said


def _run(
    hosts: dict[str, str], flags: list[str], order: list[Any], setting: Setting, folder: Path
) -> str:
    head, secret = f"{next(iter(hosts.values()))}:7000", secrets.token_hex()
    processes: list[subprocess.Popen[str]] = []
    with ExitStack() as stack:
        for number, host in enumerate(hosts):
            own = ["--join", head] if number else ["--listen", head, *flags]
            if not number:
                own += ["--min-workers", len(hosts) - bool(setting.kill_every)]
                own += ["--max-restarts", 1000 if setting.kill_every else 0]
            command = ["-m", "paceline", "run", *own, "-m", MODULE, json.dumps(order)]
            variables = {"PACELINE_SECRET": secret, "PACELINE_HOST": host}
            process = common.start(
                ["-m", latency.__name__, "become", host, *command],
                variables | {"HOST_NUMBER": str(number)},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
            if not number:
                latency.await_listening(process)
        said = _watch(processes[0], setting, folder)
    if processes[0].returncode or not (folder / "result").exists():
        raise SystemExit(f"a contestant failed:\n{said[-4000:]}")
    return said


def _watch(head: subprocess.Popen[str], setting: Setting, folder: Path) -> str:
    """Until the head ends. The other hosts' workers are killed in turn, each as a piece begins."""
    deadline, kills = time.monotonic() + latency.PATIENCE * setting.slow, 0
    while time.monotonic() < deadline:
        try:
            return head.communicate(timeout=0.2)[0]
        except subprocess.TimeoutExpired:
            if setting.kill_every and (started := folder / "started").exists():
                elapsed = (time.time() - started.stat().st_mtime) / setting.slow
                if elapsed >= (kills + 0.5) * setting.kill_every:
                    (folder / f"kill-{1 + kills % (len(setting.speeds) - 1)}").touch()
                    kills += 1
    raise SystemExit("a contestant did not end")


if __name__ == "__main__":
    task, setting, cache, folder = json.loads(sys.argv[1])
    train(Task(*task), Setting(*setting), Path(cache), Path(folder))
