"""`paceline run --cluster`: a live worker sleeps until it is as slow as its machine in the file."""

import os
import signal
import threading
import time

from paceline.cluster.description import Cluster, Pace
from paceline.coordinator.messages import Contribution


class Pacer:
    def __init__(self, cluster: Cluster, seed: int, rank: int, linked: bool) -> None:
        """A worker that is not `linked` exchanges nothing over its link."""
        self._machine = cluster.workers[rank]
        self._pace = Pace(self._machine, seed, rank)
        self._links = (self._machine.link, cluster.server) if linked else ()
        self._timer: threading.Timer | None = None

    def begin(self) -> None:
        """Time in the cluster file counts from the first call."""
        if self._timer is None and self._machine.die is not None:
            left = self._machine.die - (self._machine.join or 0.0)
            self._timer = threading.Timer(left, os.kill, (os.getpid(), signal.SIGKILL))
            self._timer.daemon = True
            self._timer.start()

    def end(self) -> None:
        """The run is over, and the script may be saving its result."""
        if self._timer:
            self._timer.cancel()

    def __call__(self, contribution: Contribution) -> None:
        """Both ways over the link are slept here, which to the others looks the same."""
        took = contribution.busy
        contribution.busy = max(took, self._pace.busy(contribution.batches, took))
        size = contribution.sent + contribution.received
        wire = max([link.seconds(size) for link in self._links], default=0.0)
        latency = 2 * sum(link.latency for link in self._links)
        time.sleep(contribution.busy - took + wire + latency)
