"""The servers: which shard each holds, and how a lost replica is replaced.

Hello                   from a newcomer, which then waits for a pause
Copy, Copied            with a live replica of the shard that has fewest
Inherit, Inherited      with the newcomer
Gone                    to it, for each worker that has been lost since the copy
ServerList              to the workers, as after every loss
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from paceline.coordinator import messages as m
from paceline.coordinator.barrier import require_same
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Paused
from paceline.errors import RunFailed


class ServerSet:
    def __init__(self, shards: int, replicas: int, out: Outbox) -> None:
        self.shards = shards
        self.replicas = replicas
        self.live = [m.server_address(index) for index in range(shards * replicas)]
        # Once the run has begun. A shard's senior comes first.
        self.server_infos: dict[int, m.ServerInfo] = {}
        self.newcomers: list[int] = []
        self.digests: dict[int, tuple[int, str]] = {}  # from each `Paused` of this pause
        self._out = out
        self._hellos: dict[int, m.Hello] = {}
        self._donor: int | None = None  # that owes a copy
        self._heir: m.ServerInfo | None = None  # that is being brought up to date
        self._missed: list[int] = []  # workers of whose loss the heir's copy knows nothing

    @property
    def seniors(self) -> list[int]:
        """For each shard, the replica that sends the weights."""
        first = {
            server_info.shard: server_info.address
            for server_info in reversed(self.server_infos.values())
        }
        return [first[shard] for shard in sorted(first)]

    def __contains__(self, address: int) -> bool:
        return address in self.live or address in self.newcomers

    def welcome(self, late: bool = False) -> m.Welcome:
        return m.Welcome(list(self.server_infos.values()), late, self.replicas > 1)

    def expect(self, address: int, hello: m.Hello, traits: Mapping[str, str]) -> None:
        """A server has said Hello, perhaps in the place of a lost one. `traits` are the run's."""
        self._hellos[address] = hello
        if self.server_infos:
            self.newcomers.append(address)
            try:
                require_same({"the run": traits, m.name_of(address): hello.traits})
            except RunFailed as error:
                self.lose(address, str(error), ())
        elif address not in self.live:
            self.live.append(address)

    def server_info(self) -> None:
        """Deal out the shards host by host, so that a host gets none twice before it has all."""
        order, hosts = self.live, [*map(self._host, self.live)]
        if self.replicas > 1:
            order = sorted(order, key=lambda address: hosts.index(self._host(address)))
        places = [(divmod(place, self.shards), address) for place, address in enumerate(order)]
        places.sort(key=lambda each: sum(each[0]) % self.replicas)  # the seniors are spread too
        for (_, shard), address in places:
            self.server_infos[address] = self._server_info(address, shard)

    def spare(self, address: int) -> bool:
        """Whether the run can do without this server."""
        if address not in self.live:
            return True
        if not self.server_infos:
            return len(self.live) > self.shards
        return self._counts()[self.server_infos[address].shard] > 1

    def lose(self, address: int, reason: str, workers: Iterable[int]) -> None:
        name = m.name_of(address)
        self._out.send(address, m.Dismiss(f"{name} was dropped from the run: {reason}"))
        self.digests.pop(address, None)
        if address == self._donor:
            self._donor = self._heir = None
        if self._heir and self._heir.address == address:
            self._heir = None
        self._record("server-lost", address, reason=reason)
        if address in self.newcomers:
            self.newcomers.remove(address)
            self._out.remark(f"{name} could not join: {reason}")
            return
        self.live.remove(address)
        if server_info := self.server_infos.pop(address, None):
            self._out.remark(f"{name} is lost ({reason}); {self._describe(server_info.shard)}")
            self._announce(workers)
        else:
            self._out.remark(f"{name} is lost ({reason}); the run begins without it")

    def lose_worker(self, worker: int) -> None:
        if self._heir:
            self._missed.append(worker)

    def replace(self) -> bool:
        """In a pause: bring the newcomers up to date in turn. True when none is left."""
        if self.newcomers and self._heir is None and self._donor is None:
            address, counts = self.newcomers[0], self._counts()
            beside = {
                s.shard
                for a, s in self.server_infos.items()
                if self._host(a) == self._host(address)
            }
            shard = min(range(self.shards), key=lambda each: (counts[each], each in beside))
            self._heir, self._donor = self._server_info(address, shard), self.seniors[shard]
            self._missed = []
            self._out.send(self._donor, m.Copy())
        return not self.newcomers and self._donor is None

    def hear(
        self, sender: int, message: m.Copied | m.Inherited | Paused, workers: Iterable[int]
    ) -> dict[int, str]:
        """Returns the servers that must go, and why."""
        heir = self._heir
        if isinstance(message, Paused) and message.weights and sender in self.server_infos:
            self.digests[sender] = message.weights
            return self._strays(self.server_infos[sender].shard)
        if isinstance(message, m.Copied) and sender == self._donor:
            self._donor = None
            if heir and message.failure:
                return {
                    heir.address: f"{m.name_of(sender)} could not make a copy: {message.failure}"
                }
            if heir:
                self._out.send(heir.address, m.Inherit(heir.shard, message.state))
        elif isinstance(message, m.Inherited) and heir and sender == heir.address:
            self._heir = None
            self.newcomers.remove(sender)
            self.server_infos[sender] = heir
            self.live.append(sender)
            for worker in self._missed:
                self._out.send(sender, m.Gone(worker, ""))
            self._record("server-joined", sender, shard=heir.shard)
            self._out.remark(f"{m.name_of(sender)} is up to date; {self._describe(heir.shard)}")
            self._announce(workers)
        return {}

    def _strays(self, shard: int) -> dict[int, str]:
        """The senior is taken to be right, since workers have trained on its weights."""
        if (senior := self.seniors[shard]) not in self.digests:
            return {}
        version, digest = self.digests[senior]
        reason = (
            f"its weights differ from {m.name_of(senior)}'s. A replica needs a deterministic step, "
            "and an optimizer whose state_dict() holds all its state"
        )
        return {
            address: reason
            for address, (at, other) in self.digests.items()
            if self.server_infos[address].shard == shard and at == version and other != digest
        }

    def _counts(self) -> Counter[int]:
        return Counter(server_info.shard for server_info in self.server_infos.values())

    def _host(self, address: int) -> str:
        return self._hellos[address].site.host

    def _server_info(self, address: int, shard: int) -> m.ServerInfo:
        hello = self._hellos[address]
        return m.ServerInfo(address, hello.life, shard, hello.endpoint or ("", 0))

    def _describe(self, shard: int) -> str:
        return f"shard {shard} has {self._counts()[shard]} of {self.replicas} replicas"

    def _record(self, kind: str, address: int, **fields: object) -> None:
        life = self._hellos[address].life if address in self._hellos else 0
        self._out.record(kind, server=m.server_address(address), life=life, **fields)

    def _announce(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._out.send(worker, m.ServerList(list(self.server_infos.values())))
