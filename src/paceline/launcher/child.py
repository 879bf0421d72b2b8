"""The life of one launched process: take its place, run the script, and report how that ended."""

import faulthandler
import gc
import io
import logging
import os
import re
import signal
import socket
import sys
from functools import partial
from pathlib import Path

from paceline.coordinator.pauses import Notice, RecoverySettings
from paceline.errors import RunFailed, WorkerSetAside
from paceline.launcher import script
from paceline.launcher.job import ProcessSpec
from paceline.launcher.script import run_script, script_traceback
from paceline.net.connection import keep_from_forks
from paceline.net.handover import PeerListener
from paceline.net.link import Link
from paceline.net.messages import Crashed
from paceline.recovery.checkpoint.manifest import cursor_of
from paceline.worker import placement
from paceline.worker.coordinating.hosting import CoordinatorHost
from paceline.worker.coordinating.succeeding import coordinate
from paceline.worker.resume.notice import NoticeHandler

_DDP_SET_UP = re.compile(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|variable RANK expected")
_DDP_ADVICE = (
    "paceline run sets none of torchrun's variables. Remove init_process_group and the DDP "
    "wrapper, use the device 'cuda', and call paceline.join, as docs/first-run.md shows.\n"
)


def main(process_spec: ProcessSpec, fds: list[int]) -> None:
    """`fds` are standard output and error, a socket to the launcher, and perhaps a listener.

    In a run with a head, the listener is followed by its inbox.
    """
    for target, (fd, stream) in enumerate(zip(fds, (sys.stdout, sys.stderr), strict=False), 1):
        os.dup2(fd, target)
        os.close(fd)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2, all_threads=False)
    os.environ.update(process_spec.environment)
    gc.freeze()  # or each collection walks, and so copies, all that the fork server has imported
    for fd in fds[2:]:
        os.set_inheritable(fd, False)
    sockets = [socket.socket(fileno=fds[2])]
    if fds[3:]:
        sockets.append(PeerListener(*fds[3:]) if fds[4:] else socket.socket(fileno=fds[3]))
    for sock in sockets:
        keep_from_forks(sock)

    job = process_spec.job
    place = take_place(process_spec, Link(sockets[0]), sockets[1] if len(sockets) > 1 else None)
    pid = os.getpid()
    try:
        if process_spec.address is None:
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
        place.launcher.send(crash_of(error, script_traceback(error)))
        raise SystemExit(1) from None


def crash_of(error: BaseException, traceback: str) -> Crashed:
    if _DDP_SET_UP.search(f"{type(error).__name__}: {error}"):
        traceback += _DDP_ADVICE
    aside = isinstance(error, WorkerSetAside)
    return Crashed(f"{error}\n" if aside else traceback, isinstance(error, RunFailed), aside)


def take_place(
    process_spec: ProcessSpec, launcher: Link, listener: socket.socket | None
) -> placement.Placement:
    job = process_spec.job
    _log_as_asked(process_spec.name)
    joiner = process_spec.life and (process_spec.address is None or process_spec.address >= 0)
    place = placement.Placement(
        job=job,
        address=process_spec.address or 0,
        workers=job.founders,
        servers=process_spec.servers,
        coordinator=process_spec.coordinator,
        secret=process_spec.secret,
        launcher=launcher,
        listener=listener,
        succession=process_spec.succession,
        life=process_spec.life,
        checkpoint=Path(process_spec.checkpoint)
        if process_spec.checkpoint and not joiner
        else None,
        finished_before=None if joiner else process_spec.finished_before,
        remote_store=process_spec.remote_store,
        inherits=script.stand_in is not None,
    )
    if place.listener:
        place.workers //= process_spec.size
        place.recovery = _recovery(process_spec, place.checkpoint)
    vital = process_spec.address is None or (process_spec.address < 0 and job.replicas == 1)
    # A cluster may signal every process at once, and the last checkpoint needs these.
    if process_spec.address is None and place.succession:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    elif job.saves and vital:
        tell_head = partial(launcher.send, Notice())
        place.on_notice = (
            tell_head
            if process_spec.remote_store
            else partial(os.kill, process_spec.launcher, signal.SIGTERM)
        )
        NoticeHandler(place.on_notice)
    return place


def _log_as_asked(name: str) -> None:
    """With PACELINE_LOG=debug, each process logs its messages to its standard error."""
    if os.environ.get("PACELINE_LOG", "").lower() == "debug":
        handler, logger = logging.StreamHandler(), logging.getLogger("paceline")
        handler.setFormatter(logging.Formatter(f"%(asctime)s {name} %(name)s: %(message).400s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False


def _recovery(process_spec: ProcessSpec, checkpoint: Path | None) -> RecoverySettings:
    job, size = process_spec.job, process_spec.size
    return RecoverySettings(
        seconds=job.checkpoint_seconds if job.saves else None,
        steps=job.checkpoint_steps if job.saves else None,
        thrifty=job.thrifty,
        min_workers=max(1, job.min_workers // size),
        cursor=cursor_of(checkpoint) if checkpoint else None,
        limits=process_spec.limits,
    )
