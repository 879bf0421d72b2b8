"""What the processes of a run are told of how one coordinator follows another."""

from msgspec import Struct


class Succession(Struct, frozen=True):
    folder: str  # of the journal
    etcd: tuple[str, ...] = ()
    key: str = ""  # in etcd
    apart: bool = False  # even a lone server has a process of its own

    def covers(self, servers: int) -> bool:
        """Whether the coordinator can be replaced. Otherwise it shares a lone server's process."""
        return bool(self.etcd) or self.apart or servers != 1
