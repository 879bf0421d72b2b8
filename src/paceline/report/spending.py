"""The lines with which a run says where its time went, and what to try."""

from paceline.codecs.fixed import Fixed
from paceline.codecs.pairings import why_not
from paceline.coordinator.status import Status, Times
from paceline.strategies import BUILT_IN, STRATEGIES

_MUCH = 0.3  # of the time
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
    workers = sum(not worker.lost for worker in status.workers)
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
        flag = "a cheaper one" if status.linked else "--compress none"
        return f"much of the time went to the codec. Try {flag}{_plan(status)}"
    if max(exchanging, waiting) < _MUCH:
        return None
    if cores and workers > cores and not status.linked:
        return f"{workers} workers take turns on {cores} cores. Try -n {cores}"
    if exchanging >= _MUCH:
        return f"much of the time went to the exchange. Try {_for_exchange(status)}{_plan(status)}"
    return f"workers waited for the slowest. Try {_for_waiting(status)}{_plan(status)}"


def _plan(status: Status) -> str:
    return "" if status.parallel else ". paceline plan ranks the choices"


def _for_exchange(status: Status) -> str:
    """It goes by names, since the launcher does not have a script's own classes."""
    name, codec = (spec.partition(":")[0] for spec in (status.strategy, status.codec or ""))
    larger = "a larger batch"
    if status.parallel or name == "lbfgs":
        return larger
    if name in ("local-sgd", "diloco", "easgd", "gossip"):
        return f"more steps between exchanges: --strategy {name}:steps=N"
    if not status.linked:  # a codec would only add work
        return "--compress none" if codec else f"{larger}, or --strategy local-sgd"
    if status.bound_by_delay:  # which no codec shortens
        return f"{larger}, or --strategy local-sgd" + " --compress none" * bool(codec)
    if name == "sync" and status.exchange == "allreduce" and codec != "powersgd":
        return "--compress powersgd"
    if not codec and name in BUILT_IN and not why_not(Fixed(), STRATEGIES[name](), status.exchange):
        return "--compress fixed, or --strategy local-sgd"
    return "--strategy local-sgd" + " --compress none" * bool(codec)


def _for_waiting(status: Status) -> str:
    name, _, options = status.strategy.partition(":")
    uneven = "balance=false" in options and name in ("sync", "local-sgd", "diloco")
    if uneven or (name == "sync" and "split=false" in options):
        return f"--strategy {name}, which gives slow workers less"
    if status.parallel or name == "lbfgs":
        return "a larger batch, which evens out more"
    if name in ("local-sgd", "diloco"):
        return f"longer rounds: --strategy {name}:steps=N"
    if name in _NOBODY_WAITS or (name == "easgd" and "mode=sync" not in options):
        return "epochs=N in run.batches, since they wait only at the end of an epoch"
    if name == "easgd":
        return "--strategy easgd:mode=async"
    return "--strategy adaptive" + " --compress none" * bool(status.codec)
