"""The life of one launched process: take its place, run the script, and report how that ended."""

import faulthandler
import gc
import io
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path

from paceline.coordinator.driver.hosting import CoordinatorHost
from paceline.coordinator.driver.succeeding import coordinate
from paceline.coordinator.pauses import Notice, Recovery
from paceline.errors import RunFailed
from paceline.launcher.job import Birth, Job
from paceline.launcher.script import run_script, script_traceback
from paceline.net.connection import keep_from_forks
from paceline.net.link import Link
from paceline.net.messages import Crashed
from paceline.recovery.checkpoint.bookmarks import bookmark_of
from paceline.recovery.resume.notice import NoticeHandler
from paceline.worker import placement


def main(birth: Birth, fds: list[int]) -> None:
    """`fds` are standard output and error, a socket to the launcher, and perhaps a listener."""
    for target, (fd, stream) in enumerate(zip(fds, (sys.stdout, sys.stderr), strict=False), 1):
        os.dup2(fd, target)
        os.close(fd)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2, all_threads=False)
    os.environ.update(birth.environment)
    gc.freeze()  # or each collection walks, and so copies, all that the nursery has imported
    sockets = [socket.socket(fileno=fd) for fd in fds[2:]]
    for sock in sockets:
        sock.set_inheritable(False)
        keep_from_forks(sock)

    job = birth.job
    place = take_place(birth, Link(sockets[0]), sockets[1] if len(sockets) > 1 else None)
    pid = os.getpid()
    try:
        if birth.address is None:
            if place.succession:
                coordinate(place, place.succession)
            else:
                CoordinatorHost(place).run()
            os._exit(0)
        placement.current = place
        run_script(job)
    except Exception as error:
        if os.getpid() != pid:  # a process that the script has forked
            raise
        place.launcher.send(Crashed(script_traceback(error), isinstance(error, RunFailed)))
        raise SystemExit(1) from None


def take_place(birth: Birth, launcher: Link, listener: socket.socket | None) -> placement.Placement:
    job = birth.job
    joiner = birth.life and (birth.address is None or birth.address >= 0)
    place = placement.Placement(
        address=birth.address or 0,
        workers=job.founders,
        servers=birth.servers,
        coordinator=birth.coordinator,
        secret=birth.secret,
        timeout=job.timeout,
        strategy=job.strategy,
        model_file=job.model_file,
        logged=job.out is not None,
        launcher=launcher,
        listener=listener,
        cluster=job.cluster,
        seed=job.seed,
        compress=job.compress,
        parallel=job.parallel,
        replicas=job.replicas,
        succession=birth.succession,
        life=birth.life,
        shelf=job.shelf if job.saves else None,
        checkpoint=Path(birth.checkpoint) if birth.checkpoint and not joiner else None,
        finished_before=None if joiner else birth.finished_before,
        wildcard=birth.wildcard,
        depot=birth.depot,
    )
    if place.listener:
        place.workers //= birth.size
        place.recovery = _recovery(job, birth.size, place.checkpoint)
    vital = birth.address is None or (birth.address < 0 and job.replicas == 1)
    # A cluster may signal every process at once, and the last checkpoint needs these.
    if birth.address is None and place.succession:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    elif job.saves and vital:
        tell_head = partial(launcher.send, Notice())
        place.on_notice = (
            tell_head if birth.depot else partial(os.kill, birth.launcher, signal.SIGTERM)
        )
        NoticeHandler(place.on_notice)
    return place


def _recovery(job: Job, size: int, checkpoint: Path | None) -> Recovery:
    return Recovery(
        seconds=job.checkpoint_seconds if job.saves else None,
        steps=job.checkpoint_steps if job.saves else None,
        thrifty=job.thrifty,
        min_workers=max(1, job.min_workers // size),
        bookmark=bookmark_of(checkpoint) if checkpoint else None,
    )
