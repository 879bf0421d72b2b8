"""Has a launched worker report a logical time for its rows, whatever the machine's load.

A row takes whole seconds, so that no window is lengthened: shares then follow within a fixed number
of batches, however late the coordinator runs.
"""

from live.launching import address


def report_seconds_a_row(run, *seconds):
    """`seconds` are by rank."""

    def pace(contribution):
        contribution.busy = seconds[address()] * (contribution.samples + contribution.skipped)

    run._worker.pace = pace
