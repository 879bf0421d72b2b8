"""The process that rank 0 starts: a launcher with no workers of its own.

It has its own session, so that it survives rank 0, for the others' sake and for their last
checkpoint. It ends with the run, or when none of the engine's processes is left.
"""

import os
import sys
import time

import msgspec

from paceline.coordinator.messages import Message, names_of
from paceline.errors import PacelineError, RunFailed, UsageError
from paceline.launcher.engines.plan import EnginePlan
from paceline.launcher.engines.variables import reworded
from paceline.launcher.head_server import REFUSED, HeadServer, Hosting
from paceline.launcher.local import launch
from paceline.net.addresses import listen
from paceline.net.connection import Connection
from paceline.net.head_server_messages import Enrolled, Register, Shutdown
from paceline.net.hub import Closed, Hub
from paceline.net.secret import Secret, read_secret
from paceline.report.view import View

_DESERTED = 2.0  # seconds without a task, within which the coordinator gives its own verdict
_TURN = 0.1


class _EngineView(View):
    """Never a panel, as the tasks write to the same terminal."""

    def note(self, text: str) -> None:
        super().note(reworded(text).removesuffix(". Ctrl-C leaves without one"))


class _TaskWatch:
    def __init__(self, plan: EnginePlan, starter: int) -> None:
        self.begun = False
        self._plan = plan
        self._starter = starter
        self._absent = set(range(plan.job.founders))
        self._started = self._needed = self._enough = time.monotonic()

    def turn(self, head_server: HeadServer) -> None:
        self.begun, now = True, time.monotonic()
        present = {machine.offer.address for machine in head_server.machines} - {None}
        self._absent -= present
        if present or (0 in self._absent and os.getppid() == self._starter):
            self._needed = now
        elif now - self._needed > _DESERTED:
            raise RunFailed("all of the job's processes have ended")
        if head_server.wanted_workers and now - self._started > self._plan.patience:
            who = names_of(sorted(self._absent))
            raise RunFailed(f"{who} did not reach paceline.join in {self._plan.patience:g} s")
        if self._absent or len(present) >= (least := self._plan.job.min_workers):
            self._enough = now
        elif now - self._enough > self._plan.patience:  # srun starts no task again
            raise RunFailed(
                f"there have been fewer than {least} workers for {self._plan.patience:g} s, and "
                "--min-workers asks for that many"
            )


def _turn_away(plan: EnginePlan, secret: Secret, starter: int, farewell: Shutdown) -> None:
    """There will be no run. srun would leave the other tasks waiting for one."""
    untold = set(range(plan.job.founders))
    callers: set[Connection] = set()

    def answer(connection: Connection, message: Message | Closed) -> None:
        if isinstance(message, Register):
            hub.send(connection, Enrolled(plan.job.timeout))
            hub.send(connection, farewell)
            untold.discard(message.address or 0)
            callers.add(connection)
        elif isinstance(message, Closed):
            callers.discard(connection)
        # Whatever else a caller says is stale, since it has been told to end.

    hub = Hub(listen(plan.job.listen, plan.head_server[1]), secret, answer)
    deadline = time.monotonic() + plan.job.timeout
    while (untold or callers) and os.getppid() == starter and time.monotonic() < deadline:
        hub.serve(_TURN)
    hub.close()


def main(plan: EnginePlan, starter: int) -> int:
    view, watch = _EngineView(), _TaskWatch(plan, starter)
    secret = msgspec.structs.replace(read_secret(plan.widest), encrypt=plan.encrypt)
    try:
        listen(plan.job.listen, plan.head_server[1]).close()
    except UsageError as error:
        cause = str(error).replace(" Choose another, or 0 for any.", "")
        view.note(f"error: {cause} Name another HOST:PORT in PACELINE_LISTEN.")
        return REFUSED
    try:
        status = launch(plan.job, view, Hosting(secret, plan.head_server[1], turn=watch.turn))
        reason = None
    except PacelineError as error:
        view.note(f"error: {error}")
        status, reason = REFUSED, "rank 0 could not begin the run, and has said why"
    if not watch.begun:
        _turn_away(plan, secret, starter, Shutdown(status, reason))
    return status


if __name__ == "__main__":
    sys.exit(
        main(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=EnginePlan), int(sys.argv[1]))
    )
