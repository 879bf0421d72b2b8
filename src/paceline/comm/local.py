"""The exchange of a worker that is alone: nothing travels."""

from paceline.comm.base import Exchange, TrainContext, step_whole
from paceline.coordinator.messages import Contribution, Discard, Grant, Update
from paceline.net.link import Channel, reject
from paceline.optim.rates import scaled_rates
from paceline.state.optimizers import scale_all_


class LocalExchange(Exchange):
    def __init__(self, context: TrainContext, channel: Channel) -> None:
        super().__init__(context)
        self._channel = channel
        self._touched: list[int] = []

    def count_bytes(self, contribution: Contribution) -> None:
        pass

    def submit(self, contribution: Contribution) -> None:
        self._touched = contribution.touched
        self._channel.send(contribution)

    def next_grant(self) -> Grant:
        while not isinstance(message := self._channel.receive(), Grant):
            if isinstance(message, Update):
                self._apply(message)
            else:
                reject(message, Discard)  # it has no running sum to forget
        return message

    def _apply(self, update: Update) -> None:
        replica, held = self._context.replica, self._context.gradients.held
        (term,) = update.terms
        scale_all_(list(held.values()), term.factor * update.scale)
        with scaled_rates(self._context.optimizers.members, update.lr_scale):
            step_whole(self._context, held)
        replica.commit_buffers(self._touched[len(held) :])
