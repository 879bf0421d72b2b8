"""A process's link to the coordinator."""

from paceline.coordinator.messages import Hello
from paceline.errors import ProtocolError, RunFailed
from paceline.net import keepalive
from paceline.net.lasting import LastingLink
from paceline.net.link import Link
from paceline.recovery.journal.etcd import Etcd
from paceline.worker.placement import Placement

_PATIENCE = 30.0  # seconds for a coordinator to answer, beyond the timeout


def connect(place: Placement, hello: Hello) -> Link:
    """The caller says `hello`."""
    succession = place.succession
    servers = place.servers * place.replicas if hello.settings.exchange == "server" else 0
    if succession and succession.covers(servers):
        leader = Etcd(succession.etcd, succession.key).leader if succession.etcd else None
        patience = place.timeout + _PATIENCE
        return LastingLink(
            place.coordinator, place.secret, place.address, hello.life, patience, leader
        )
    try:
        return Link(keepalive.dial(place.coordinator, place.secret, place.timeout + _PATIENCE))
    except (OSError, ProtocolError) as error:
        raise RunFailed(f"the coordinator cannot be reached: {error}") from None
