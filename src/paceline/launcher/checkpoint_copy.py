"""An agent's copy of the newest checkpoint, from which the run can go on if the head is lost."""

import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from paceline.cache import cache_folder
from paceline.errors import PacelineError, UsageError
from paceline.net.addresses import Endpoint
from paceline.net.head_server_messages import CopyCheckpoint
from paceline.net.loop import in_thread
from paceline.recovery.checkpoint import files
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.recovery.checkpoint.lock import hold
from paceline.report.events import EVENTS, SETTINGS
from paceline.worker.resume.remote_store import RemoteStore

_LARGEST = 1 << 30  # bytes of a copy that nobody has asked for
_ROOM = 10  # times as much of the disk must be free
_THRIFT = 30  # times as long as one such copy took passes before the next


class CheckpointCopy:
    """A run folder with the settings and one checkpoint. Only the agent's thread calls it.

    Args:
        out: the folder, if the user has named one. Otherwise it is in the cache, holds only
            checkpoints that cost little, and is removed when the head ends the run.
    """

    def __init__(self, out: Path | None, head: Endpoint, tell: Callable[[str], None]) -> None:
        self.asked = out is not None
        self._folder = out
        self._name = f"{head[0]}-{head[1]}".replace(":", "_")
        self._tell = tell
        self._stack = ExitStack()
        self._next: tuple[RemoteStore, CopyCheckpoint] | None = None
        self._copying: Future[None] | None = None
        self._steps: int | None = None  # of the checkpoint that it holds
        self._rest_until = 0.0
        self._remarked = False
        if out:
            self._take(out)

    def want(self, store: RemoteStore, sealed: CopyCheckpoint) -> None:
        self._next = store, sealed

    def tend(self) -> None:
        """It never waits."""
        if self._copying and self._copying.done():
            copying, self._copying = self._copying, None
            try:
                copying.result()
            except (OSError, PacelineError) as error:
                if self.asked or not self._remarked:
                    self._remarked, cause = True, getattr(error, "strerror", None) or error
                    self._tell(f"this machine has no copy of the newest checkpoint: {cause}")
        if self._next and not self._copying and time.monotonic() >= self._rest_until:
            (store, sealed), self._next = self._next, None
            self._copying = in_thread(lambda: self._copy(store, sealed))

    def part(self, head_is_lost: bool) -> None:
        """This machine is no longer in the run."""
        self._next = None
        if head_is_lost and self._steps is not None:
            self._tell(
                f"{self._folder} has a copy of the checkpoint of step {self._steps:,}. If the "
                "head's machine is lost for good, end this command, and start a head here with "
                "that --out and --resume"
            )
        elif not (head_is_lost or self.asked) and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        self._stack.close()

    def _take(self, folder: Path) -> None:
        with ExitStack() as stack:
            stack.enter_context(hold(folder))
            if os.path.lexists(folder / EVENTS):
                raise UsageError(
                    f"{folder} already holds a run, and paceline never overwrites one. With "
                    "--join, --out is for a copy of the head's checkpoints: choose another."
                )
            self._folder, self._stack = folder, stack.pop_all()

    def _copy(self, store: RemoteStore, sealed: CopyCheckpoint) -> None:
        start = time.monotonic()
        if not self._folder:
            self._take(cache_folder("checkpoints") / self._name)
        assert self._folder
        affordable = min(_LARGEST, shutil.disk_usage(self._folder).free / _ROOM)
        if sealed.size > affordable and not self.asked:
            raise OSError(f"it has {sealed.size / 1e6:,.0f} MB. To keep one, give --join an --out")
        checkpoints = CheckpointDir(self._folder / "checkpoints", keep=1)
        checkpoints.prepare()
        try:
            store.fetch(sealed.name, draft := checkpoints.draft("copy"))
            for path in draft.iterdir():
                files.sync(path)
            files.write_durably(draft / SETTINGS, sealed.settings)
            (draft / SETTINGS).replace(self._folder / SETTINGS)
            self._steps = sealed.steps
            checkpoints.publish("copy", sealed.steps)
        finally:
            checkpoints.discard("copy")
        if not self.asked:
            self._rest_until = start + _THRIFT * (time.monotonic() - start)
