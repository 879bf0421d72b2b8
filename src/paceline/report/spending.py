"""The lines with which a run says where its time went, and what to try.

Advice that adds traffic is given only if it pays on the links that the run has measured. It goes by
names, since the launcher does not have a script's own classes.
"""

from math import isfinite

from paceline.coordinator.exchange_time import Traffic, allreduce_time
from paceline.coordinator.status import Status, Times

_MUCH = 0.3  # of the time
_WORTH = 0.8  # of the time, that another choice must be predicted to take at most
_PLAIN = "--strategy sync --compress none"
_LEAST_STEPS = 20  # before anything is advised
_LEAST_SECONDS = 3.0
_NOBODY_WAITS = ("adaptive", "async", "softsync", "dc-asgd", "downpour", "gossip", "hogwild")
_NAMES = {
    "compute": "compute",
    "stalled": "waiting within the split",
    "exchange": "exchange",
    "codec": "codec",
    "waiting": "waiting for other workers",
    "outside": "between steps and epochs",
}


def spending(status: Status, cores: int | None = None) -> list[str]:
    """`cores` are those of the host, if all workers compute on them."""
    times = status.times
    parts = {name: max(0.0, getattr(times, name)) for name in _NAMES}
    # Workers that average in the background catch up later with time that counted as waiting.
    parts["waiting"] = max(0.0, times.waiting + min(0.0, times.exchange))
    parts["outside"] += times.aside
    if (total := sum(parts.values())) <= 0:
        return []
    shares = {name: seconds / total for name, seconds in parts.items()}
    facts = [f"{share:.0%} {_NAMES[name]}" for name, share in shares.items() if share >= 0.005]
    lines = [f"the workers' time: {', '.join(facts)}"]
    if status.steps >= _LEAST_STEPS and total >= _LEAST_SECONDS * len(status.workers):
        lines += filter(None, [_advice(status, times, shares, cores)])
    return lines


def _advice(
    status: Status, times: Times, shares: dict[str, float], cores: int | None
) -> str | None:
    workers = _live(status)
    if shares["stalled"] >= _MUCH:
        pipeline = status.parallel.startswith("pipeline")
        flag = "more micro_batches=" if pipeline else "--parallel pipeline"
        return f"the processes of a worker wait for each other. Try {flag}, or a larger batch"
    if len(status.workers) == 1 and not status.linked:
        return None
    # While the main worker runs the script's own code, the others may be waiting for that.
    held_up = min(times.waiting, times.aside * (workers - 1)) / (times.waiting or 1)
    waiting = shares["waiting"] * (1 - held_up)
    if shares["outside"] + shares["waiting"] * held_up >= _MUCH + 0.1:
        return (
            "workers wait while the script evaluates or saves, and meet between epochs. Do that "
            "less often, or pass epochs=N to run.batches"
        )
    # A worker that is slow to send keeps the others waiting, so this comes first.
    exchanging = shares["exchange"] / (1 - shares["waiting"] - shares["outside"] or 1)
    if shares["codec"] >= max(_MUCH, shares["exchange"]):
        flag = _PLAIN if _plain_sync_pays(status) else _for_exchange(status)
        return f"much of the time went to the codec. Try {flag}{_plan(status)}"
    if max(exchanging, waiting) < _MUCH:
        return None
    if cores and workers > cores and not status.linked:
        return f"{workers} workers take turns on {cores} cores. Try -n {cores}"
    if exchanging >= _MUCH:
        return (
            f"much of the time went to the exchange{_links(status)}. Try "
            f"{_for_exchange(status)}{_exact(status)}{_plan(status)}"
        )
    return f"workers waited for the slowest. Try {_for_waiting(status)}{_plan(status)}"


def _plan(status: Status) -> str:
    return "" if status.parallel else ". paceline plan ranks the choices"


def _links(status: Status) -> str:
    return f" ({status.wire})" if status.linked and str(status.wire) else ""


def _for_exchange(status: Status) -> str:
    name, larger = status.strategy.partition(":")[0], "a larger batch"
    no_codec = " --compress none" * bool(status.codec)
    if status.parallel or name in ("lbfgs", "auto"):
        return larger
    if status.linked and not status.only_sync:
        return f"--strategy auto{no_codec}"
    if name in ("local-sgd", "diloco", "easgd", "gossip"):
        return f"more steps between exchanges: --strategy {name}:steps=N"
    if status.codec and not status.linked:  # it only adds work
        return no_codec.strip()
    return larger


def _exact(status: Status) -> str:
    """A codec or a server can cost more crossings of a far link than plain `sync` does."""
    if not _plain_sync_pays(status):
        return ""
    return f". {_PLAIN} is exact, and would be faster than this too"


def _plain_sync_pays(status: Status) -> bool:
    """Whether an allreduce without a codec would take clearly less than the exchange and codec."""
    name, _, options = status.strategy.partition(":")
    by_choice = "via=server" in options or (status.codec and status.exchange == "allreduce")
    # Small messages are not timed. That matters only if a codec has made them small.
    timed = isfinite(status.wire.bandwidth) or not status.codec
    if not (status.linked and name == "sync" and by_choice and timed and status.size):
        return False
    workers, times = _live(status), status.times
    plain = allreduce_time(Traffic(status.size), [1] * workers, status.wire).seconds
    updates = status.steps / (workers if "split=false" in options else 1)
    return plain * workers * updates < _WORTH * (times.exchange + times.codec)


def _live(status: Status) -> int:
    return sum(not worker.lost for worker in status.workers) or 1


def _for_waiting(status: Status) -> str:
    name, _, options = status.strategy.partition(":")
    uneven = "balance=false" in options and name in ("sync", "local-sgd", "diloco")
    if uneven or (name == "sync" and "split=false" in options):
        return f"--strategy {name}, which gives slow workers less"
    if name in ("local-sgd", "diloco"):
        return f"longer rounds: --strategy {name}:steps=N"
    if name in _NOBODY_WAITS or (name == "easgd" and "mode=sync" not in options):
        return "epochs=N in run.batches, since they wait only at the end of an epoch"
    if name == "easgd":
        return "--strategy easgd:mode=async"
    return "a larger batch, which evens out more"
