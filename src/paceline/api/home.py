"""Brings what a script has saved on another machine to the one where the user started the run."""

import os
import stat
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

from paceline.api.run import Run
from paceline.net.head_server_messages import Stamp
from paceline.net.shared import host_name

_COARSEST = 2.0  # seconds, of any file system's times


def bring_home(run: Run, folder: Path, only: Collection[str] = ()) -> None:
    """Copy the files that have been written under `folder` since this process began to the head.

    The head chooses their place and names it. A file that is there already is not sent again, so
    this can follow every save, also after the run has ended. It does nothing where the head
    sees the same folder. `only` names files of the folder itself, and must include those of earlier
    calls, or the head takes them for deleted.

    Raises:
        OSError: the files could not be copied, and training is over. Before that it warns.
    """
    worker = run._worker
    if not (worker.recovery and (remote_store := worker.recovery.remote_store)):
        return
    folder = Path(os.path.abspath(folder))
    try:
        with worker.session.watchdog.during("waiting"):
            if files := _written_files(folder, only):
                remote_store.deliver(folder, files)
    except OSError as error:
        text = (
            f"{folder} could not be copied to the head, and is only on {host_name()}: "
            f"{error.strerror or error}"
        )
        if not run._loops.open:
            raise OSError(text) from None
        print(f"paceline: warning: {text}", file=sys.stderr)


def _written_files(folder: Path, only: Collection[str]) -> dict[str, Stamp]:
    """Plain files only. The folder may also hold the data, or an earlier run's checkpoints."""
    since, files = psutil.Process().create_time() - _COARSEST, {}
    for parent, _, names in [(str(folder), [], list(only))] if only else os.walk(folder):
        for path in (Path(parent, name) for name in sorted(names)):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_ctime >= since:
                files[str(path.relative_to(folder))] = Stamp(status.st_size, status.st_mtime_ns)
    return files
