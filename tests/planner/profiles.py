"""A script's profile with round numbers, and clusters for it."""

from paceline.cluster.description import Cluster, Machine, NetworkLink
from paceline.coordinator.exchange_time import Traffic
from paceline.sim.planner.forecast import Setting, forecast
from paceline.sim.planner.profile import Basics, Choice, Option, Profile, ServerCosts, Travel

COMPUTE, SIZE, BATCH = 0.12, 1_000_000, 96
PAYLOAD = 0.95  # of a link's bytes


def profile(options=(), step=0.0, **changes):
    basics = Basics(SIZE, check=0.0, copy=0.0, add=0.0, step=step, socket=1e15, flat=True)
    given = {"batch": BATCH, "batches": 100_000, "curve": [(1.0, COMPUTE)], "leaving": []}
    return Profile(basics=basics, options=list(options), **given | changes)


def ring(strategy="sync", size=SIZE):
    return Option(Choice(strategy), "allreduce", Travel(size, Traffic(size)))


def coded(codec, traffic, **times):
    return Option(Choice("sync", codec), "allreduce", Travel(traffic.size, traffic, **times))


def served(strategy, update=0.0):
    return Option(
        Choice(strategy), "server", Travel(SIZE, Traffic(SIZE)), ServerCosts(0, 0, update, 0, SIZE)
    )


def machines(count, seconds=None, server=None, **traits):
    """A link carries the model in so many `seconds`."""

    def link(seconds):
        return NetworkLink(seconds and SIZE / seconds / PAYLOAD)

    workers = tuple(Machine(str(rank), link=link(seconds), **traits) for rank in range(count))
    return Cluster(workers, link(server))


def predict(option, cluster, servers=1, **changes):
    return forecast(Setting(profile([option], **changes), cluster, servers), option)
