"""An agent's wait for a head that has yet to start, is out of reach, or is being restarted."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from paceline.errors import Unreachable
from paceline.launcher.enrolment import Enrolment
from paceline.net.head_server_messages import Shutdown
from paceline.net.loop import in_thread
from paceline.report.view import View

_LONGEST_WAIT = 24  # hours, which outlast a night without a link
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds between two calls
_TURN = 0.1  # seconds


def await_head(
    enrol: Callable[[], Enrolment],
    trouble: str | None,
    view: View,
    leave: Callable[[], str | None],
) -> Enrolment | Shutdown:
    """Call `enrol` until the head answers, or else say why the agent is to end. Raises a refusal.

    Args:
        trouble: why the last enrolment has ended, if there was one.
        leave: asked each turn. A reason ends the wait at once.
    """

    def say(trouble: str) -> None:
        limit = f"{_LONGEST_WAIT:g} h"
        view.note(f"{trouble.rstrip('.')}. This machine keeps calling the head, for up to {limit}")

    if trouble:
        say(trouble)
    deadline, pause = time.monotonic() + _LONGEST_WAIT * 3600, _FIRST_PAUSE
    call = _call_after(pause if trouble else 0, enrol)
    while not (reason := leave()):
        if not wait([call], _TURN).done:
            continue
        try:
            return call.result()
        except Unreachable as error:
            if time.monotonic() > deadline:
                return Shutdown(1, f"the head has not answered for {_LONGEST_WAIT:g} h: {error}")
            if not trouble:
                say(trouble := str(error))
        call = _call_after(pause := min(2 * pause, _LONGEST_PAUSE), enrol)
    return Shutdown(1, reason)


def _call_after(seconds: float, enrol: Callable[[], Enrolment]) -> Future[Enrolment]:
    """On a thread, since a call to an address that drops packets takes seconds to fail."""

    def call() -> Enrolment:
        time.sleep(seconds)
        return enrol()

    return in_thread(call)
