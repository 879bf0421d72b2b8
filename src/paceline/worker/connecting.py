"""A process's link to the coordinator."""

import torch

from paceline.coordinator.messages import Hello, Obstacle
from paceline.errors import ProtocolError, RunFailed
from paceline.net import keepalive
from paceline.net.lasting import LastingLink
from paceline.net.link import Link
from paceline.recovery.journal.etcd import Etcd
from paceline.worker.placement import Placement

_PATIENCE = 30.0  # seconds for a coordinator to answer, beyond the timeout


def connect(place: Placement, hello: Hello) -> Link:
    """The caller says `hello`, which this completes."""
    hello.pinned = _obstacle(place) if place.job.engine else None
    succession = place.succession
    servers = place.servers * place.job.replicas if hello.settings.exchange == "server" else 0
    if succession and succession.covers(servers):
        leader = Etcd(succession.etcd, succession.key).leader if succession.etcd else None
        patience = place.job.timeout + _PATIENCE
        return LastingLink(
            place.coordinator, place.secret, place.address, hello.life, patience, leader
        )
    try:
        return Link(keepalive.dial(place.coordinator, place.secret, place.job.timeout + _PATIENCE))
    except (OSError, ProtocolError) as error:
        raise RunFailed(f"the coordinator cannot be reached: {error}") from None


def _obstacle(place: Placement) -> Obstacle | None:
    """Under torchrun and srun a worker that is set aside runs its script again by itself.

    It may then never get past `join`, so whatever the script leaves to rank 0 would not be done.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "process group"
    return "rank 0" if place.address == 0 else None
