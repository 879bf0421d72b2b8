"""Notices silence from a process, and a run that is not moving."""

SILENT = "silent for"

_FIRST_REMARK = 5.0  # seconds
_LATER_REMARKS = 30.0
_QUIET = 4.0


def heartbeat_period(timeout: float) -> float:
    return min(1.0, timeout / 5)


class Watch:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stalling = False
        self._heard: dict[int, float] = {}
        self._last_tick: float | None = None
        self._progress: object = None
        self._since = 0.0
        self._remark_at = 0.0

    def hear(self, address: int, now: float) -> None:
        self._heard[address] = now

    def forget(self, address: int) -> None:
        self._heard.pop(address, None)

    def silent(self, now: float) -> dict[int, str]:
        """The processes that have not been heard for the timeout, and a reason. Each comes once."""
        if self._last_tick is not None and now - self._last_tick > self.timeout / 2:
            # It was the coordinator that was not listening.
            self._heard = dict.fromkeys(self._heard, now)
        self._last_tick = now
        silent = [address for address, heard in self._heard.items() if now - heard > self.timeout]
        for address in silent:
            self.forget(address)
        return dict.fromkeys(silent, f"{SILENT} {self.timeout:g} s")

    def silence(self, address: int, now: float) -> float:
        return now - self._heard.get(address, now)

    def quiet(self, now: float) -> list[int]:
        """The processes that have missed several heartbeats."""
        return [address for address, heard in self._heard.items() if now - heard > _QUIET]

    def stalled(self, progress: object, now: float) -> float:
        """Seconds for which `progress` has not changed, when it is time to say so; else 0."""
        if progress != self._progress:
            self._progress, self._since, self._remark_at = progress, now, now + _FIRST_REMARK
            self.stalling = False
        if now < self._remark_at:
            return 0.0
        self.stalling = True
        self._remark_at = now + _LATER_REMARKS
        return now - self._since
