"""What the launcher, Ray's driver and the agents tell each other."""

from msgspec import Struct

from paceline.net.addresses import Endpoint


class Demand(Struct, frozen=True, kw_only=True):
    """What a run asks of a cluster."""

    address: str
    least: int  # workers
    most: int
    cpus: float = 1.0  # for each worker and each server
    gpus: float | None = None  # for each worker. None is 1 if the cluster has any
    shards: int = 0  # none if the run needs no server, or only the one in the coordinator's process
    replicas: int = 1
    excludes: tuple[str, ...] = ()  # of the working directory, as in .gitignore


class Invitation(Struct, frozen=True):
    """It holds the run's key, so it travels only through pipes and as the argument of a call."""

    head_server: Endpoint
    key: bytes
    tls: str | None

    def __repr__(self) -> str:
        return f"Invitation({self.head_server}, ...)"


class Connected(Struct, frozen=True, tag=True):
    host: str  # at which the other nodes reach this one


class DriverRemark(Struct, frozen=True, tag=True):
    text: str


class Failure(Struct, frozen=True, tag=True):
    reason: str


News = Connected | DriverRemark | Failure
LARGEST = 1 << 17  # bytes in a message
