"""The plain allreduce, with a further communicator for the means of the workers' changes."""

from typing import Any

from paceline.codecs.kernels import compile_for
from paceline.codecs.quantize import Quantize
from paceline.comm.allreduce.worker import AllreduceExchange
from paceline.comm.background.weights import OuterState
from paceline.comm.base import TrainContext
from paceline.coordinator.rounds import Regroup, Roster
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.strategies.background import Background, Timings


class BackgroundExchange(AllreduceExchange):
    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        super().__init__(context, link, rank, secret, timeout)
        assert isinstance(context.strategy, Background)
        self.strategy = context.strategy
        self.chooser = self.strategy._chooser()
        self.outer = OuterState()
        self.means = self._headers.on_channel(2)
        self.timings = Timings()  # that the others have yet to be told
        self.timed: set[int] = set()  # the workers whose links this process has had timed
        self.apart = False  # the workers' optimizers may have different states
        self._prepared = False
        if secret.head:  # there may be other machines, for which it would only wait meanwhile
            self.prepare()

    @property
    def hosts(self) -> list[int]:
        """How many workers each has."""
        return [len(host) for host in self._regroup.hosts]

    @property
    def is_far(self) -> bool:
        return len(self._regroup.hosts) > 1

    def prepare(self) -> None:
        """Before any exchange is timed or waited for."""
        if not self._prepared:
            self._prepared = True
            compile_for(Quantize())

    def own_state(self) -> dict[str, Any]:
        return {"residual": self.outer.residual}

    def restore_own(self, state: dict[str, Any]) -> None:
        self.outer.residual = state.get("residual", b"")

    def common_state(self) -> dict[str, Any]:
        return {"background": self.outer.common()}

    def restore_common(self, state: dict[str, Any]) -> None:
        if "background" in state:
            self.outer.restore_common(state["background"])

    def _needs_mesh(self, regroup: Regroup) -> bool:
        return sum(map(len, regroup.hosts)) > 1

    def _connect(self, roster: Roster) -> None:
        super()._connect(roster)
        self.means = self._headers.on_channel(2)

    def _retire_communicators(self) -> None:
        super()._retire_communicators()
        self.means.abort()
