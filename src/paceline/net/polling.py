"""Timeouts in the form that `poll` takes."""


def poll_milliseconds(seconds: float) -> float:
    """At most about 25 days, since `poll` overflows beyond that."""
    return min(seconds * 1000, 2**31 - 1)
