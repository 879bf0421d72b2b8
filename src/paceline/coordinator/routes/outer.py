"""The route of local SGD and DiLoCo by allreduce. `comm.outer` is the workers' half.

Every lease is answered with a plain `Contribution`. A worker's last in a round is preceded by a
`GradientReady` for its pseudo-gradient. The coordinator leads the sum, since only it knows when a
round has ended and who has taken part.
"""

from paceline.coordinator.messages import Contribution, Message
from paceline.coordinator.routes.allreduce import AllreduceRoute


class OuterRoute(AllreduceRoute):
    def receive(self, sender: int, message: Message) -> Contribution | None:
        if isinstance(message, Contribution):
            return message
        super().receive(sender, message)
        return None

    def window_terms(self) -> None:
        return None
