"""Whether an exception is the script's fault, or only that of the process that raised it."""

from paceline.coordinator.ledger import Ledger
from paceline.coordinator.messages import Raised, name_of
from paceline.coordinator.team import Team
from paceline.errors import RunFailed


class Blame:
    """It lasts for one pass, and the pause after it."""

    def __init__(self, team: Team, ledger: Ledger | None) -> None:
        self._team = team
        self._ledger = ledger
        self._raised: dict[int, int] = {}  # batch: the worker on which it raised

    def judge(self, address: int, raised: Raised, spare: bool, in_window: bool) -> str:
        """Why the process is to be dropped. Raises `RunFailed` if the run cannot go on."""
        ledger = self._ledger
        lease = (ledger.leases.get(address) or ledger.overtaken.get(address)) if ledger else None
        batch = lease.span.batch if lease else raised.batch if in_window else None
        in_piece = batch is not None and raised.samples is not None
        if raised.refusal or not spare or (address == self._team.main and not in_piece):
            raise RunFailed(f"{name_of(address)} raised {raised.error}")
        if batch is None or not in_piece:
            return f"raised {raised.error}"
        first = self._raised.setdefault(
            ledger.origins.get(batch, batch) if ledger else batch, address
        )
        if first != address or len(self._team.live) == 1:
            who = f"worker {address}" if first == address else f"workers {first} and {address}"
            raise RunFailed(f"{raised.samples} raised on {who}: {raised.error}")
        return f"raised on {raised.samples}: {raised.error}"
