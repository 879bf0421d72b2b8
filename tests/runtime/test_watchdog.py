"""What counts as standing still."""

import queue
import time

import pytest

from paceline.worker.checks.watchdog import Watchdog


def next_batch():
    time.sleep(0.02)


def validate(reported):
    for _ in range(60):
        next_batch()


def poll(reported):
    """As a loader does whose process hangs."""
    reported.get(timeout=30)
    reported.put("again")


@pytest.mark.parametrize(("script", "stuck"), [(validate, False), (poll, True)])
def test_the_same_lines_in_ever_new_calls_are_progress(script, stuck):
    reported = queue.Queue()
    with Watchdog().watching(0.05, reported.put):
        script(reported)
    assert reported.empty() != stuck
