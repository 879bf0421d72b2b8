"""Watches the network between the hosts' leaders. On a silent one, gloo waits for ever."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from paceline.net import keepalive
from paceline.net.addresses import listen
from paceline.net.connection import keep_from_forks

if TYPE_CHECKING:
    from paceline.comm.allreduce.wire import Rendezvous

_SPREAD = 1.2  # seconds between the ends of keepalive sockets that were cut at once
LAG = keepalive.SLACK + _SPREAD + 2
"""Seconds beyond the timeout within which a cut is reported."""


class PartitionDetector:
    """Holds a keepalive socket to every other leader. Its listener accepts nothing, and so reads
    nothing.

    Args:
        report: is called on a thread, with the leaders that cannot be reached.
    """

    def __init__(
        self,
        store: "Rendezvous",
        host: str,
        rank: int,
        leaders: list[int],
        timeout: float,
        report: Callable[[list[int]], None],
    ) -> None:
        self._store = store
        self._patience = timeout + keepalive.SLACK
        self._report = report
        self._unreachable: list[int] = []
        self._listener = listen(host)
        keep_from_forks(self._listener)
        store.set(f"partition detector {rank}", f"{host} {self._listener.getsockname()[1]}")
        for peer in set(leaders) - {rank}:
            name = "paceline-partition_detector"
            threading.Thread(target=self._watch, args=(peer,), name=name, daemon=True).start()

    def close(self) -> None:
        """This ends the others' keepalive sockets, as their closing ends this one's."""
        self._listener.close()

    def _watch(self, peer: int) -> None:
        try:
            host, port = self._store.get(f"partition detector {peer}").decode().split()
            if not keepalive.breaks(keepalive.connect((host, int(port)), self._patience)):
                return
        except (RuntimeError, ConnectionError):  # the group has been given up, here or there
            return
        except OSError:
            pass
        self._unreachable.append(peer)
        time.sleep(_SPREAD)
        self._report(sorted(self._unreachable))
