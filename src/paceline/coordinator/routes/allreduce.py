"""The route on which workers sum their gradients among themselves.

A sum goes to scratch, and only `Apply` changes weights. So whatever breaks a round, the survivors
agree on which updates there were.
"""

from collections import Counter
from collections.abc import Mapping

from paceline.coordinator.log import Staged
from paceline.coordinator.messages import (
    Contribution,
    Gone,
    Grant,
    Message,
    Site,
    Term,
    Update,
    names_of,
)
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import (
    Apply,
    Cut,
    Formed,
    GradientReady,
    Offer,
    Proposal,
    Publish,
    Reduce,
    Reduced,
    Regroup,
    Roster,
)
from paceline.coordinator.routes.base import Route
from paceline.coordinator.team import Team
from paceline.errors import RunFailed

_TRIES = 3  # failures in a row, with no worker lost to explain them, that end the run


class AllreduceRoute(Route):
    def __init__(
        self, team: Team, out: Outbox, sites: Mapping[int, Site], overlap: bool, coded: bool
    ) -> None:
        super().__init__(team, out)
        self._sites = dict(sites)
        self._unshared: set[str] = set()  # hosts on which memory could not be shared
        self._nccl = self._own_gpus()
        self._overlap = overlap
        self._coded = coded
        self._in_pass = False
        self._generation = 0
        self._hosts: list[list[int]] = []
        self._connected = False
        self._admitted = 0  # up to this generation, a rank may have meant an earlier process
        self._proven = False  # a group has formed
        self._offers: dict[int, Offer] = {}
        self._unformed: set[int] = set()
        self._direct = False  # updates are made straight from the workers' gradients
        self._failures = 0
        self._handovers: dict[int, GradientReady] = {}
        self._attempts = 0
        self._reduce: Reduce | None = None  # the attempt that may serve this round
        self._unreduced: set[int] = set()  # leaders that have not finished the newest attempt
        self._traffic: dict[int, tuple[int, int]] = {}  # of the newest attempt, by worker
        self._expected: set[int] = set()  # tensors that this pass has touched
        self._weight = 1.0  # of the last update
        self._proposal: Proposal | None = None

    @property
    def blocked_by(self) -> list[int]:
        return sorted(self._unformed - self._offers.keys() or self._unformed)

    def open(self) -> None:
        self._in_pass = True
        self._expected.clear()
        self._connected &= not self._unreduced
        self._regroup()

    def reopen(self) -> None:
        """To map its memory again would cost a group more than the checkpoint does."""
        lasting = all(offer.lasting for offer in self._offers.values())
        if lasting and self._connected and not self._unreduced:
            self._in_pass = True
        else:
            self.open()

    def receive(self, sender: int, message: Message) -> Contribution | None:
        match message:
            case GradientReady():
                if message.contribution.samples:
                    self._handovers[sender] = message
                if message.amended:
                    self._stop_overlap(sender)
                return message.contribution
            case Proposal() if not self._proposal:
                self._proposal = message
                self._out.remark(message.summary)
                self._broadcast(message)
            case Offer() | Publish() | Formed() | Reduced() if (
                message.generation != self._generation or not self._in_pass
            ):
                pass
            case Offer():
                self._offered(sender, message)
            case Publish():
                for host in self._hosts:
                    self._out.send(host[0], message)
            case Formed():
                self._formed(sender, message)
            case Reduced(failure=str(failure)):
                self._network_failed(sender, failure)
            case Reduced() if message.attempt == self._attempts:
                self._unreduced.discard(sender)
                if message.traffic:
                    self._traffic[sender] = message.traffic
        return None

    def lending(self, workers: list[int], whole_round: bool) -> None:
        self._reduce = None
        if not (whole_round and self._overlap and self._expected and len(self._hosts) > 1):
            return
        if not self._coded or all(offer.advances for offer in self._offers.values()):
            self._start(workers, self._expected, self._weight, early=True)
        if self._coded:  # that attempt only moves payloads
            self._reduce = None

    def prepare(self, buffer: list[Staged]) -> bool:
        if self._direct:
            return True
        workers = sorted({staged.lease.worker for staged in buffer})
        touched = {i for worker in workers for i in self._handovers[worker].contribution.touched}
        attempt = self._reduce
        if not (attempt and attempt.workers == workers and touched.issubset(attempt.indices)):
            weight = sum(staged.term.weight for staged in buffer)
            self._start(workers, touched, weight or 1.0, early=False)
        return not self._unreduced

    def commit(self, update: Update, buffer: list[Staged]) -> None:
        weights: dict[int, float] = dict.fromkeys([term.worker for term in update.terms], 0.0)
        samples = dict.fromkeys(weights, 0)
        for staged in buffer:
            weights[staged.lease.worker] += staged.term.weight
            samples[staged.lease.worker] += staged.contribution.samples
        if self._traffic:
            self._book_traffic(buffer)
        handovers = [self._handovers[worker] for worker in weights]
        touched, partial = _coverage([h.contribution for h in handovers], weights)
        terms = [Term(t.worker, t.factor * update.scale, weights[t.worker]) for t in update.terms]
        exact = {i: value for h in reversed(handovers) for i, value in h.exact.items()}
        divisor = self._reduce.divisor if self._reduce else None
        counts = list(samples.values())
        self._broadcast(
            Apply(update.version, update.batches, terms, counts, touched, partial, exact, divisor)
        )
        if not self._direct:
            self._expected.update(touched)
            self._weight = sum(weights.values()) or 1.0
        self._reduce = None
        self._failures = 0

    def discard(self) -> None:
        self._reduce = None

    def grant(self, worker: int, grant: Grant, lag: float) -> None:
        if grant.span is None:
            self._in_pass = False
        self._out.send(worker, grant)

    def lose(self, worker: int) -> None:
        self._broadcast(Gone(worker, ""))
        self._connected = False
        self._failures = 0
        if self._in_pass:
            self._regroup()

    def admit(self, worker: int, site: Site) -> None:
        self._sites[worker], self._admitted = site, self._generation
        self._nccl, self._connected = self._own_gpus(), False

    def cut_off(self, sender: int, cut: Cut) -> dict[int, str]:
        """The smaller side goes. A network that has never worked ends the run instead."""
        live = self._team.live
        far = [w for host in self._hosts if host[0] in cut.leaders for w in host if w in live]
        if not (far and self._proven and cut.generation > self._admitted):
            return {}
        sides = far, [worker for worker in live if worker not in far]
        gone, kept = sorted(sides, key=lambda side: (len(side), self._team.state_source() in side))
        return dict.fromkeys(gone, f"it cannot reach {names_of(kept)}")

    def _own_gpus(self) -> bool:
        gpus = [site.gpu for site in self._sites.values()]
        return None not in gpus and len(set(gpus)) == len(gpus)

    def _regroup(self) -> None:
        by_host: dict[object, list[int]] = {}
        for worker in self._team.live:
            host = self._sites[worker].host
            apart = self._nccl or host in self._unshared
            by_host.setdefault(worker if apart else host, []).append(worker)
        hosts = list(by_host.values())
        reconnect = not (self._connected and hosts == self._hosts)
        self._generation += 1
        self._hosts, self._connected = hosts, False
        self._offers = {}
        self._unformed = set(self._team.live)
        self._reduce = None
        self._unreduced.clear()
        if self._proposal:  # for a joiner
            self._broadcast(self._proposal)
        self._broadcast(Regroup(self._generation, hosts, self._nccl, reconnect))

    def _offered(self, worker: int, offer: Offer) -> None:
        if offer.failure:
            self._split_host(worker, offer.failure)
            return
        self._offers[worker] = offer
        if len(self._offers) < len(self._team.live):
            return
        flat = all(offer.flat for offer in self._offers.values())
        self._direct = flat and len(self._hosts) == 1
        for host in self._hosts:
            segments = {w: segment for w in host if (segment := self._offers[w].segment)}
            for member in host:
                self._out.send(member, Roster(self._generation, segments, flat))

    def _formed(self, worker: int, formed: Formed) -> None:
        if formed.network_failure:
            self._network_failed(worker, formed.network_failure)
        elif formed.sharing_failure:
            # The first may be a death that is not known yet. The dead make no second offer.
            self._failures += 1
            if self._failures > 1:
                self._split_host(worker, formed.sharing_failure)
            else:
                self._regroup()
        else:
            self._unformed.discard(worker)
            self._connected = not self._unformed
            self._proven |= self._connected

    def _split_host(self, worker: int, why: str) -> None:
        self._unshared.add(self._sites[worker].host)
        self._out.remark(f"workers on worker {worker}'s machine fall back to TCP: {why}")
        self._failures = 0
        self._regroup()

    def _network_failed(self, worker: int, why: str) -> None:
        self._failures += 1
        if self._failures >= _TRIES:
            raise RunFailed(
                f"the workers reach the coordinator but not each other (worker {worker}: {why}). "
                "Allreduce needs a connection between every two machines; if the network does "
                "not allow that, use the strategy sync:via=server."
            )
        self._connected = False
        self._regroup()

    def _start(self, workers: list[int], indices: set[int], divisor: float, early: bool) -> None:
        self._attempts += 1
        self._reduce = Reduce(self._attempts, sorted(workers), sorted(indices), divisor, early)
        if not early:
            self._reduce.sizes = [self._handovers[worker].sizes for worker in sorted(workers)]
        self._traffic = {}
        self._unreduced = {host[0] for host in self._hosts}
        self._broadcast(self._reduce)

    def _book_traffic(self, buffer: list[Staged]) -> None:
        """Put the workers' counts in place of their estimates, once for each worker."""
        for staged in buffer:
            contribution = staged.contribution
            contribution.sent, contribution.received = self._traffic.pop(
                staged.lease.worker, (0, 0)
            )

    def _stop_overlap(self, worker: int) -> None:
        self._reduce = None
        if self._overlap:
            self._overlap = False
            self._out.remark(
                f"worker {worker} changed a gradient after backward had produced it, so from now "
                "on gradients leave at run.step. The result is not affected."
            )


def _coverage(
    contributions: list[Contribution], weights: Mapping[int, float]
) -> tuple[list[int], dict[int, float]]:
    """The tensors that anyone touched, and the weight behind each that not everyone did."""
    first = contributions[0].touched
    if all(contribution.touched == first for contribution in contributions):
        return first, {}
    counts = Counter(index for contribution in contributions for index in contribution.touched)
    partial = {index: 0.0 for index, count in counts.items() if count < len(contributions)}
    for contribution in contributions:
        for index in partial.keys() & contribution.touched:
            partial[index] += weights[contribution.worker]
    return sorted(counts), partial
