"""The model worker's half of each exchange."""

from core import allreduce, stepping
from core.chaos.servers import Attach
from core.chaos.workers import Worker
from core.models import COORDINATOR, Died

from paceline.coordinator import messages as m
from paceline.coordinator import peers, rounds
from paceline.coordinator.catchup import Catchup, CatchupRequest, ServeCatchup
from paceline.coordinator.pauses import Invite, JoinRequest


class ServerWorker(Worker):
    """It pushes to every replica, and waits for all that it still has a line to."""

    tries = 1
    inner = False  # its next lease may have been granted ahead

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lines = {}  # by server entry
        self._dialled = set()

    def connect_exchange(self, fresh):
        yield from self._answers(self._dial(Attach(fresh, quiet=False)))

    def open_exchange(self):
        self._dial(Attach(fresh=False, quiet=True))
        yield from ()

    def hand_in(self, contribution, grant):
        assert not grant.append
        self.inner = contribution.kept and bool(contribution.round_trip)
        if self.inner:
            self.send(contribution)
            return
        for server in list(self.lines.values()):
            self.net.send(self, server, server.deliver, self, (contribution, self.staged))
            self.reach("pushing")

    def next_grant(self):
        inner, self.inner = self.inner, False
        (grant, log), *others = yield from self._answers(self.lines, inner)
        assert all(other == grant for other, _ in others), f"{self.name}'s shards differ"
        self.granted = grant.number
        self.log = list(log) if grant.span is None else self.log
        return grant

    def peek(self, grant):
        self.send(m.Peek(self.address))
        self.reach("peeking")
        versions = yield from self._answers(self.lines)
        assert len(set(versions)) == 1, f"{self.name} peeks at versions {versions}"

    def hang_up(self):
        super().hang_up()
        for server in self.lines.values():
            self.net.send(self, server, server.deliver, self, None)

    def _dial(self, attach):
        new = [server_info for server_info in self.servers if server_info not in self._dialled]
        self._dialled.update(new)
        for server_info in new:
            self.lines[server_info] = server = self.cluster.processes[
                server_info.address, server_info.life
            ]
            server.dial(self, attach)
        return new

    def _answers(self, server_infos, inner=False):
        """One from each line that lasts. None is the end of a connection."""
        awaited, answers = list(server_infos), []
        while True:
            for entry in self.inbox if inner else ():
                if (
                    entry[0] == COORDINATOR
                    and isinstance(entry[1], m.Grant)
                    and entry[1].number == self.granted + 1
                ):
                    self.inbox.remove(entry)
                    self.cluster.faults.fired["inner step granted ahead"] += 1
                    return [(entry[1], None)]
            self._end_lines()
            if len({server_info.shard for server_info in self.lines}) < self.scenario.servers:
                self.send(m.Gone(self.address, "its connection to a server failed"))
                yield from self.take(lambda sender, message: False)
            for server_info in awaited[:]:
                server = self.lines.get(server_info)
                entry = next((entry for entry in self.inbox if entry[0] is server), None)
                if entry:
                    self.inbox.remove(entry)
                    answers.append(entry[1])
                if entry or server is None:
                    awaited.remove(server_info)
            if not awaited:
                self.reach("got answers")
                return answers
            if self.dismissed:
                raise Died("dismissed")
            yield None

    def _end_lines(self):
        for server_info, server in list(self.lines.items()):
            closed = next((said for by, said in self.inbox if by is server), True) is None
            if closed and sum(other.shard == server_info.shard for other in self.lines) > 1:
                self.send(
                    m.Gone(
                        server_info.address, f"{self.name}'s connection failed", server_info.life
                    )
                )
            if closed or server_info not in self.servers:
                del self.lines[server_info]
                self.net.send(self, server, server.deliver, self, None)


class AllreduceWorker(Worker, allreduce.AllreduceWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.set_up()

    @property
    def endpoint(self):
        return str(self.address), self.nth

    @property
    def excused(self):
        return self.cluster.oracle.excused(self)

    def peer_at(self, endpoint):
        return self.cluster.processes[int(endpoint[0]), endpoint[1]]

    def send_to(self, peer, frame):
        self.net.send(self, peer, peer.deliver, self, frame)

    def hear(self, message):
        if isinstance(message, ServeCatchup):
            self.send(Catchup(message.joiner, message.life, ("", 0)))
        else:
            assert isinstance(message, Catchup), f"{self.name} got {message}"

    def apply(self, version, gradient, led):
        """In a window it may be the only one to make an update, which its loss then undoes."""
        assert version == len(self.log) + 1
        self.log.append(gradient)
        self.cluster.oracle.confirmed(self, version - (not led))
        if not led:
            self.cluster.faults.fired["update in a window"] += 1

    def next_grant(self):
        grant = yield from super().next_grant()
        if not self._protocol.in_window:
            self.cluster.oracle.confirmed(self, grant.version)
        return grant

    def heard(self, message):
        if isinstance(message, rounds.Settle) and message.headers:
            self.cluster.faults.note("handed-on update", f"{self.name} is one update behind")
        super().heard(message)

    def expect(self, *kinds):
        while True:
            match (yield from super().expect(Catchup, *kinds)):
                case Catchup() if Catchup not in kinds:
                    pass
                case message:
                    return message

    def catch_up(self):
        rng = self.cluster.rng
        self.send(CatchupRequest(""))
        if not (yield from self.expect(Catchup)).endpoint:
            return None
        self.cluster.faults.note("catchup_source", f"{self.name} catches up")
        yield rng.random()
        self.send(JoinRequest("", by_catchup=True))
        invite = yield from self.expect(Invite)
        return invite if rng.random() < 0.6 else None  # its digest may turn out to differ


class SelfStepping(Worker):
    """It applies its own updates, so the oracle's log stands for the weights."""

    tries = 2

    def hand_in(self, contribution, grant):
        if self.cluster.members[self.address] is self:
            self.cluster.handed[self.address] = self.staged
        self.send(contribution)

    def step(self, update):
        yield self.cluster.rng.random() * self.scenario.latency
        self.reach("stepping")
        self.cluster.stepping.pop(update.version)
        self.send(rounds.Applied())

    def require_quiet(self):
        excused = self.cluster.oracle.excused
        busy = [each.name for each in self.cluster.stepping.values() if not excused(each)]
        assert excused(self) or not busy, f"{self.name} reads weights that {busy} are stepping"

    def close_exchange(self, grant):
        self.require_quiet()
        oracle = self.cluster.oracle
        self.log = oracle.log[: grant.version if oracle.excused(self) else None]


class SharedWorker(SelfStepping):
    home = None  # the segment that it steps

    def directions(self):
        return self, self.home

    def follow(self, directions):
        guide, self.home = directions
        found = guide.running and guide.home == self.home
        yield self.cluster.rng.random() * self.scenario.latency
        return found

    def next_grant(self):
        cluster = self.cluster
        while True:
            match (yield from self.expect(m.Grant, m.Update, rounds.Regroup, rounds.Roster)):
                case rounds.Regroup(generation, [[first, *_]]) if first == self.address:
                    handle = rounds.Handle(first, self.nth, str(generation).encode())
                    self.send(rounds.Offer(generation, handle, False))
                    self.reach("offered")
                case rounds.Roster(generation, segments) if not segments:
                    token = str(generation).encode()
                    assert self.home and self.home.token == token, f"{self.name} has old memory"
                case rounds.Roster(generation, segments):
                    yield cluster.rng.random() * self.scenario.latency
                    (handle,) = segments.values()
                    if cluster.processes[handle.pid, handle.fd].running:
                        self.home = handle
                        self.send(rounds.Formed(generation))
                    else:
                        self.send(rounds.Formed(generation, sharing_failure="no such process"))
                    self.reach("formed")
                case m.Update() as update:
                    yield from self.step(update)
                case m.Grant() as grant:
                    home = cluster.memory.setdefault(self.stretch, self.home)
                    assert self.home and self.home == home, f"{self.name} has other memory"
                    return grant

    def close_exchange(self, grant):
        super().close_exchange(grant)
        self.home = None


class GossipWorker(SelfStepping):
    mean = None  # the attempt that it holds the result of

    def directions(self):
        return self

    def follow(self, directions):
        yield self.cluster.rng.random() * self.scenario.latency
        return directions.running

    def open_exchange(self):
        self.mean, self._peers, self._opening = None, {}, None
        self.reach("opening")
        self.send(peers.Listening(("", self.nth)))
        yield from ()

    def next_grant(self):
        processes, kinds = self.cluster.processes, (m.Grant, m.Update, peers.PeerList, peers.Gather)
        while True:
            match (yield from self.expect(*kinds)):
                case peers.PeerList(endpoints, passes):
                    self._opening = passes
                    self._peers = {
                        rank: processes[rank, nth] for rank, (_, nth) in endpoints.items()
                    }
                    assert self._peers[self.address] is self
                case m.Update(peer=peer) as update:
                    assert peer in (None, *self._peers.keys() - {self.address}), "no such peer"
                    yield from self.step(update)
                case peers.Gather(attempt, root):
                    assert root in self._peers, f"{self.name} does not know its peers"
                    self.require_quiet()
                    yield self.cluster.rng.random() * self.scenario.latency
                    self.reach("gathering")
                    if root == self.address:
                        self.cluster.memory["averaged", attempt] = set(self._peers)
                    if self._peers[root].running:
                        self.mean = attempt
                        self.send(peers.Gathered(attempt))
                case grant:
                    return grant

    def close_exchange(self, grant):
        super().close_exchange(grant)
        first = self.cluster.memory.setdefault(self._opening, self.mean)
        assert self.mean and self.mean == first, f"{self.name} has another mean than the others"
        assert self.address in self.cluster.memory["averaged", first], f"{self.name} is left out"


def kind_for(strategy, exchange):
    kinds = {
        "server": ServerWorker,
        "allreduce": AllreduceWorker,
        "shared": SharedWorker,
        "gossip": GossipWorker,
    }
    if not strategy._steps_locally:
        return kinds[exchange]
    keeping = stepping.Averaging if strategy._policy().averaged else stepping.Stepping
    return type("KeepingWorker", (keeping, kinds[exchange]), {})
