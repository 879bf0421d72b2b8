"""Shows the script the committed model, where its worker computes on another."""

from torch import Tensor

from paceline.errors import UsageError
from paceline.state.replica import Replica
from paceline.worker.worker import Worker


class CommittedModel:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._own: list[Tensor] = []  # the tensors to compute on, while the committed are shown
        self._gradients: list[object] = []  # their stamps at that time

    @property
    def shown(self) -> bool:
        return bool(self._own)

    def show(self) -> None:
        """Until `hide`."""
        worker = self._worker
        if not self._own:
            worker.guards.check_weights()
            self._own = [tensor.clone() for tensor in self._overwritten()]
            self._gradients = gradient_stamps(worker.context.replica)
            self.load()
            worker.guards.note_weights()

    def load(self) -> None:
        replica = self._worker.context.replica
        self._worker.exchange.fetch_committed()
        replica.restore_buffers(replica.buffers)

    def hide(self) -> None:
        if self._own:
            self._worker.guards.check_weights()
            for tensor, value in zip(self._overwritten(), self._own, strict=True):
                tensor.copy_(value)
            self._own = []
            self._worker.guards.note_weights()

    def forget(self) -> None:
        """The exchange closes, and brings the committed model for good."""
        self._own = []

    def require_no_gradient_since(self) -> None:
        if self._own and gradient_stamps(self._worker.context.replica) != self._gradients:
            raise UsageError(
                "run.every loaded the committed weights before backward(), and under "
                "this strategy or codec a piece must be computed on others. Call "
                "run.every after run.step."
            )

    def _overwritten(self) -> list[Tensor]:
        """All that `load` writes to."""
        replica = self._worker.context.replica
        live = [replica.live(entry.index) for entry in replica.layout.entries]
        return live + replica.committed[replica.buffers.start :]


def gradient_stamps(replica: Replica) -> list[object]:
    """Each changes with its gradient. A stand-in for `.grad` has that as its value."""
    gradients = [getattr(each.grad, "value", each.grad) for each in replica.parameters]
    return [None if each is None else (id(each), each._version) for each in gradients]
