"""A worker's changes on their way, until it has merged their means.

All workers send the same fragments in the same order, so one count says how far each has got. After
a loss nothing more is sent or merged until the survivors have compared their counts. Those that are
ahead then hand over the means that others lack, and the rest is sent again.
"""

import logging
import math
import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import perf_counter

from paceline.comm.background.exchange import BackgroundExchange
from paceline.comm.background.weights import CommonWeights, Fragment, mean_of
from paceline.comm.protocol import Steps
from paceline.coordinator.exchange_time import ring_bytes
from paceline.strategies.background import Timings

Means = list[bytes]
"""Of one change, with a slice from each owner."""

_FIRST_PROBE, _PROBE_GROWTH = 128 << 10, 4
_LONG_ENOUGH = 0.08  # seconds of a probe beyond the latency
_ENOUGH = struct.Struct("?")
_log = logging.getLogger(__name__)


@dataclass
class _Transfer:
    change: Fragment
    due: int  # the batch after which it is merged
    merged: int  # the count when it was sent, which every worker has reached once it is done
    future: Future[list[memoryview]]
    started: float
    ended: float = 0.0


class GroupLinks:
    """The links of the group that a sync point has found, for as long as that stands.

    Args:
        poll: hears the coordinator, and moves any open sync point on, without waiting.
    """

    def __init__(
        self, exchange: BackgroundExchange, generation: int, poll: Callable[[], None]
    ) -> None:
        self._protocol = exchange.protocol
        self._generation, self._poll = generation, poll
        self._communicator = communicator = exchange.means
        root = self._protocol.root
        communicator.root = None if root is None else self._protocol.members.index(root)
        self.owners = len(communicator.owners)
        self.is_root = communicator.root == communicator.position
        if self.is_root:
            _log.debug("worker %d takes all means", root)

    @property
    def broken(self) -> bool:
        return not self._protocol.formed or self._protocol.generation != self._generation

    def start(
        self, parcels: Sequence[bytes], combine: Callable[[list[memoryview]], bytes]
    ) -> Future[list[memoryview]]:
        return self._communicator.reduce_with(parcels, combine)

    def wait(self, future: Future[list[memoryview]]) -> Steps[bool]:
        """False if the group has broken."""

        def goes_on() -> Steps[bool]:
            yield from ()
            self._poll()
            return not self.broken

        return self._protocol.wait_for(future, goes_on)

    def traffic(self, size: int) -> int:
        """What this worker sends, and receives, for the mean of so many bytes."""
        workers = self._communicator.size
        if self._communicator.root is None:
            return ring_bytes(size, workers)
        return size * (workers - 1) if self.is_root else size

    def probe(self, most: int) -> Steps[Timings | None]:
        """Time exchanges of nothing, and then of more and more, up to `most` bytes."""
        timings, enough, size = Timings(), False, 0
        for turn in count():
            parcel, start = _ENOUGH.pack(enough) + bytes(size // self.owners), perf_counter()
            future = self.start([parcel] * self.owners, lambda parcels: max(map(bytes, parcels)))
            if not (yield from self.wait(future)):
                return None
            seconds = perf_counter() - start
            if any(_ENOUGH.unpack_from(each)[0] for each in future.result()):
                break
            if turn == 1:  # the first has only brought the workers level
                timings.latency, size = seconds, min(_FIRST_PROBE, most)
            elif turn:
                before = (
                    timings.exchanges[0][1] - timings.latency if timings.exchanges else math.inf
                )
                timings.exchanges = [(size, seconds)]
                enough = size >= most or _is_full(
                    seconds - timings.latency, before, timings.latency
                )
                size = 0 if enough else min(size * _PROBE_GROWTH, most)
        return timings


class FragmentQueue:
    """Args:
    timed: is told the bytes and the seconds of a batch's exchanges.
    """

    def __init__(
        self, weights: CommonWeights, links: GroupLinks, timed: Callable[[int, float], None]
    ) -> None:
        self.merged = 0
        self.links = links
        self._weights, self._timed = weights, timed
        self._open: deque[_Transfer] = deque()
        self._kept: dict[int, Means] = {}  # by number, while another worker may lack them

    @property
    def sent(self) -> int:
        return self.merged + len(self._open)

    def send(self, changes: Iterable[Fragment], due: int) -> int:
        """Returns their bytes."""
        size = 0
        for change in () if self.links.broken else changes:
            start = perf_counter()
            future = self.links.start(change.parcels, partial(mean_of, bits=change.plan.bits))
            self._open.append(transfer := _Transfer(change, due, self.merged, future, start))
            future.add_done_callback(partial(_note_end, transfer))
            size += change.size
        return size

    def merge_due(self, batch: float) -> Steps[float]:
        """Returns the seconds that it has waited."""
        waited, done = 0.0, []
        while self._open and (transfer := self._open[0]).due <= batch:
            start = perf_counter()
            arrived = yield from self.links.wait(transfer.future)
            waited += perf_counter() - start
            if not arrived:
                break
            done.append(transfer)
            self._merge([bytes(each) for each in transfer.future.result()])
        # The root does not see its means arrive.
        if done and batch < math.inf and not self.links.is_root:
            seconds = max([each.ended or perf_counter() for each in done]) - done[0].started
            self._timed(sum([each.change.size for each in done]), seconds)
        return waited

    def since(self, count: int) -> dict[int, Means]:
        return {number: means for number, means in self._kept.items() if number >= count}

    def catch_up(self, given: dict[int, Means]) -> None:
        while self.merged in given:
            self._merge(given[self.merged])

    def restart(self, links: GroupLinks) -> None:
        """All survivors have the same count."""
        self.links = links
        self._open.clear()
        self._weights.forget_sent()

    def _merge(self, means: Means) -> None:
        transfer = self._open.popleft()
        self._weights.merge(transfer.change, means)
        self._kept = self.since(transfer.merged) | {self.merged: means}
        self.merged += 1


def _note_end(transfer: _Transfer, _: object) -> None:
    transfer.ended = perf_counter()


def _is_full(transfer: float, before: float, latency: float) -> bool:
    """Whether a probe has filled the link. While TCP speeds up, more bytes take little longer."""
    grown = transfer > max(latency, 0.6 * _PROBE_GROWTH * before)
    return transfer > _LONG_ENOUGH and (grown or transfer > 5 * latency)
