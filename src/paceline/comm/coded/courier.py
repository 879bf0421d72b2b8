"""Takes a round over the wire on a thread, so that the worker still hears of a lost peer."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter

import torch

from paceline.comm.coded.advance import Advance
from paceline.comm.coded.method import Round
from paceline.comm.coded.peers import Peers
from paceline.comm.coded.sums import Sums
from paceline.coordinator.rounds import Reduce, Reduced
from paceline.errors import PacelineError


class Courier:
    """Serves one generation of the group. It reports the end of each attempt, or its failure."""

    def __init__(self, peers: Peers, generation: int, report: Callable[[Reduced], None]) -> None:
        self.peers = peers
        self.sums = Sums()
        self.bandwidth: float | None = None  # bytes a second, if it has been measured
        self.computed = 0.0  # seconds of the last attempt that were not spent on the wire
        self.error: Exception | None = None  # that was not the network's
        self._generation = generation
        self._report = report
        self._counted = False  # the peers' counts are those of a whole round
        self._jobs: SimpleQueue[tuple[int, Callable[[], None]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="paceline-courier", daemon=True)
        self.thread.start()

    def start(self, attempt: Reduce, round_: Round, sound: bool) -> None:
        """`sums` must have been loaded. All workers must agree on whether to `sound` the link."""
        self._jobs.put((attempt.attempt, partial(self._carry, round_, sound)))

    def start_early(self, attempt: Reduce, advance: Advance) -> None:
        """Its bytes count with the next round that is summed, even if its own is dropped."""
        self._jobs.put((attempt.attempt, partial(self._carry_ahead, advance)))

    def stop(self) -> None:
        self._jobs.put(None)

    @torch.no_grad()
    def _serve(self) -> None:
        while job := self._jobs.get():
            answer = Reduced(self._generation, job[0])
            try:
                job[1]()
                answer.traffic = self.peers.sent, self.peers.received
            except PacelineError as error:
                answer.failure = str(error)
            except Exception as error:  # the worker raises it when the answer makes it regroup
                self.error, answer.failure = error, repr(error)
            del job
            self._report(answer)

    def _carry_ahead(self, advance: Advance) -> None:
        if self._counted:
            self.peers.restart_counts()
        self._counted = False
        advance.travel(self.peers)

    def _carry(self, round_: Round, sound: bool) -> None:
        peers = self.peers
        if sound:
            self.bandwidth = peers.sound()
        if self._counted or sound:
            peers.restart_counts()
        self._counted = True
        start = perf_counter() - peers.waited
        self.sums.travel(peers)
        round_.travel(peers, self.sums.tensors)
        self.computed = perf_counter() - start - peers.waited
