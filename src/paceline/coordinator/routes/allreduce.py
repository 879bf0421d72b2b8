"""The route on which workers sum their gradients among themselves.

A sum goes to scratch, and changes weights only when it is sure that all survivors can have it. So
whatever breaks a round, they agree on which updates there were. A model that is whole nowhere has
no room for scratch. Its gradient is summed in place, and computed again if that sum breaks.
"""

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
    Formed,
    GradientReady,
    Offer,
    Proposal,
    Publish,
    Reduce,
    Reduced,
    Regroup,
    Roster,
    apply_for,
)
from paceline.coordinator.routes.base import Route
from paceline.coordinator.team import Team
from paceline.errors import RunFailed

_TRIES = 3  # failures in a row, with no worker lost to explain them, that end the run


class AllreduceRoute(Route):
    def __init__(
        self,
        team: Team,
        out: Outbox,
        sites: Mapping[int, Site],
        overlap: bool,
        coded: bool,
        served: bool = False,
    ) -> None:
        super().__init__(team, out)
        self._sites = dict(sites)
        self._unshared: set[str] = set()  # hosts on which memory could not be shared
        self._nccl_failure: str | None = None  # for which the run has given NCCL up
        self._transport = ""  # as it was last announced
        self._overlap = overlap
        self._coded = coded
        self._served = served  # one worker sums for all, even if no link is relayed
        self._in_pass = False
        self._generation = 0
        self._hosts: list[list[int]] = []
        self._connected = False
        self._proven = False  # a group has formed
        self._offers: dict[int, Offer] = {}
        self._unformed: set[int] = set()
        self._direct = False  # updates are made straight from the workers' gradients
        self._failures = 0
        self._handovers: dict[int, GradientReady] = {}
        self._attempts = 0
        self._reduce: Reduce | None = None  # the attempt that may serve this round
        self._in_window = False
        self._steady = False  # the last round has made an update, so a window may follow
        self._relayed = False  # some link of this group is
        self._redial = False
        self._unreduced: set[int] = set()  # leaders that have not finished the newest attempt
        self._traffic: dict[int, tuple[int, int]] = {}  # of the newest attempt, by worker
        self._expected: set[int] = set()  # tensors that this pass has touched
        self._weight = 1.0  # of a sample in the last update, or of all of it with local data
        self._proposal: Proposal | None = None

    @property
    def blocked_by(self) -> list[int]:
        return sorted(self._unformed - self._offers.keys() or self._unformed)

    def open(self) -> None:
        self._in_pass = True
        self._expected.clear()
        self._steady = False
        self._regroup()

    def reopen(self) -> None:
        """To map its memory again would cost a group more than the checkpoint does."""
        lasting = all(offer.lasting for offer in self._offers.values())
        self._in_pass = True
        if not (lasting and self._connected):
            self._regroup()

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

    def window_terms(self) -> tuple[list[int], float, bool, int | None] | None:
        offers = self._offers.values()
        if not (self._steady or self.spmd):
            return None
        overlap = self._overlap and (not self._coded or all(offer.advances for offer in offers))
        return sorted(self._expected), self._weight, overlap, self.root

    def begin_spmd(self) -> bool:
        self.spmd = True
        self._regroup()  # each worker must have the whole of the optimizer's state
        return True

    def enter_window(self) -> None:
        self._in_window = True

    def leave_window(self, progressed: bool) -> None:
        broken, self._in_window, self.broken = self.broken, False, False
        self._steady &= progressed
        self._failures = min(self._failures, 1) if progressed else self._failures
        if broken:
            self._regroup()

    def prepare(self, buffer: list[Staged]) -> bool:
        if self._direct:
            return True
        workers = sorted({staged.lease.worker for staged in buffer})
        touched = {i for worker in workers for i in self._handovers[worker].contribution.touched}
        attempt = self._reduce
        if not (attempt and attempt.workers == workers and touched.issubset(attempt.indices)):
            weight = sum(staged.contribution.weight for staged in buffer)
            self._start(workers, touched, weight or 1.0)
        return not self._unreduced

    def commit(self, update: Update, buffer: list[Staged]) -> None:
        weights: dict[int, float] = dict.fromkeys([term.worker for term in update.terms], 0.0)
        samples = dict.fromkeys(weights, 0)
        for staged in buffer:
            weights[staged.lease.worker] += staged.contribution.weight
            samples[staged.lease.worker] += staged.contribution.samples
        if self._traffic:
            self._book_traffic(buffer)
        ready = [self._handovers[worker] for worker in weights]
        terms = [Term(t.worker, t.factor * update.scale, weights[t.worker]) for t in update.terms]
        divisor = self._reduce.divisor if self._reduce else None
        counts = list(samples.values())
        entry = apply_for(update.version, update.batches, terms, counts, ready, divisor)
        entry.schedulers = update.schedulers
        self._broadcast(entry)
        self._expected.update(entry.touched)
        size = sum([staged.lease.span.size for staged in buffer])
        self._weight = sum(weights.values()) / max(size, 1)
        self._steady = bool(update.batches and self._weight)
        self._reduce = None
        self._failures = 0

    def finish(self) -> bool:
        """The script's code between passes must not meet a collective in flight."""
        return not self._unreduced

    def discard(self) -> None:
        self._reduce = None

    def grant(self, worker: int, grant: Grant, lag: float) -> None:
        if grant.span is None:
            self._in_pass = False
        self._out.send(worker, grant)

    def lose(self, worker: int) -> None:
        self._broadcast(Gone(worker, ""))
        self._connected = self._redial = False  # the loss explains any link that has failed
        self._failures = 0
        if self._in_pass:
            self._regroup()

    def admit(self, worker: int, site: Site) -> None:
        self._sites[worker] = site
        self._connected = False

    def cut_off(self, sender: int, formed: Formed) -> dict[int, str]:
        """The smaller side goes. A network that has never worked ends the run instead."""
        live = self._team.live
        hosts = [host for host in self._hosts if set(host) & set(formed.unreachable)]
        far = [worker for host in hosts for worker in host if worker in live]
        if not (far and self._proven and formed.generation == self._generation):
            return {}
        sides = far, [worker for worker in live if worker not in far]
        gone, kept = sorted(sides, key=lambda side: (len(side), self._team.state_source() in side))
        if not gone:
            return {}
        return dict.fromkeys(gone, f"it cannot reach {names_of(kept)}")

    @property
    def root(self) -> int | None:
        near = (host[0] for host in self._hosts if self._sites[host[0]].near)
        if self._served:
            return next(near, self._hosts[0][0])
        return next(near, None) if self._relayed else None

    def _choose_nccl(self) -> list[int]:
        """The workers that are to use it. If several could, say so each time that this changes."""
        gpus = {worker: gpu for worker in self._team.live if (gpu := self._sites[worker].gpu)}
        others = [worker for worker in self._team.live if worker not in gpus]
        obstacle, transport = self._nccl_failure, "NCCL"
        if len(set(gpus.values())) < len(gpus):
            obstacle = obstacle or "some workers share a GPU"
        if others and (self._coded or len(gpus) < 2):  # a codec's payloads are in host memory
            obstacle = obstacle or f"the model of {names_of(others)} is not on one GPU"
        if obstacle:
            transport = f"host memory and not NCCL: {obstacle}"
        elif others:
            transport += f", and reach {names_of(others)} through host memory"
        if len(gpus) > 1 and transport != self._transport:
            self._transport = transport
            self._out.remark(f"the GPUs sum their gradients through {transport}")
        return [] if obstacle else sorted(gpus, key=lambda worker: not self._sites[worker].near)

    def _regroup(self) -> None:
        if self._in_window:  # its group must first settle where it has ended
            self.broken = True
            return
        gpus = self._choose_nccl()
        nccl = len(gpus) == len(self._team.live)
        by_host: dict[object, list[int]] = {}
        for worker in self._team.live:
            host = self._sites[worker].host
            apart = worker in gpus or host in self._unshared
            by_host.setdefault(worker if apart else host, []).append(worker)
        hosts = list(by_host.values())
        reconnect = not (self._connected and hosts == self._hosts)
        self._generation += 1
        self._hosts, self._connected = hosts, False
        self._offers, self._relayed = {}, False
        self._unformed = set(self._team.live)
        self._reduce = None
        self._unreduced.clear()
        if self._proposal:  # for a joiner
            self._broadcast(self._proposal)
        some = [] if nccl else gpus
        self._broadcast(Regroup(self._generation, hosts, nccl, reconnect, self.spmd, some))

    def _offered(self, worker: int, offer: Offer) -> None:
        if offer.failure:
            self._split_host(worker, offer.failure)
            return
        self._offers[worker] = offer
        if len(self._offers) < len(self._team.live):
            return
        flat = all(offer.flat for offer in self._offers.values())
        self._direct = flat and len(self._hosts) == 1
        endpoints = {worker: offer.endpoints for worker, offer in sorted(self._offers.items())}
        redial, self._redial = self._redial, False
        for host in self._hosts:
            segments = {w: segment for w in host if (segment := self._offers[w].segment)}
            for member in host:
                self._out.send(member, Roster(self._generation, segments, flat, endpoints, redial))

    def _formed(self, worker: int, formed: Formed) -> None:
        if formed.network_failure:
            self._network_failed(worker, formed.network_failure)
        elif formed.sharing_failure or formed.nccl_failure:
            # The first may be a death that is not known yet. The dead make no second offer.
            self._failures += 1
            if self._failures == 1:
                self._regroup()
            elif formed.sharing_failure:
                self._split_host(worker, formed.sharing_failure)
            else:
                self._nccl_failure = f"on worker {worker}, {formed.nccl_failure}"
                self._failures = 0
                self._regroup()
        else:
            self._unformed.discard(worker)
            self._relayed |= formed.relayed
            self._connected = not self._unformed
            self._proven |= self._connected

    def _split_host(self, worker: int, why: str) -> None:
        self._unshared.add(self._sites[worker].host)
        self._out.remark(f"workers on worker {worker}'s machine fall back to TCP: {why}")
        self._failures = 0
        self._regroup()

    def _network_failed(self, worker: int, why: str) -> None:
        if self.broken:
            return
        self._failures += 1
        if self._failures >= _TRIES:
            raise RunFailed(
                f"the workers reach the coordinator but not each other (worker {worker}: {why}). "
                "Check any firewall between the machines, and PACELINE_INTERFACE, or go through "
                "servers, as with the strategy sync:via=server."
            )
        self._connected, self._redial = False, True
        self._regroup()

    def _start(self, workers: list[int], indices: set[int], divisor: float) -> None:
        self._attempts += 1
        sizes = [self._handovers[worker].sizes for worker in workers]
        self._reduce = Reduce(
            self._attempts, workers, sorted(indices), divisor, False, sizes, self.root
        )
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
        if self._overlap:
            self._overlap = False
            self._out.remark(
                f"worker {worker} changed a gradient after backward had produced it, so from now "
                "on gradients leave at run.step. The result is not affected."
            )


class OuterRoute(AllreduceRoute):
    """The route of local SGD and DiLoCo by allreduce. `comm.outer` is the workers' half.

    Every lease is answered with a plain `Contribution`. A worker's last in a round is preceded by a
    `GradientReady` for its pseudo-gradient. The coordinator leads the sum, since only it knows when
    a round has ended and who has taken part.
    """

    def receive(self, sender: int, message: Message) -> Contribution | None:
        if isinstance(message, Contribution):
            return message
        super().receive(sender, message)
        return None

    def window_terms(self) -> None:
        return None
