"""Refuses what a script could do inside a run that would train wrongly without a word."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.comm.base import TrainContext
from paceline.errors import UsageError
from paceline.state.devices import Later
from paceline.state.fingerprint import Fingerprint
from paceline.state.optimizers import StepGuard


class Guards:
    """A worker that is `alone` holds the only weights and state, and so may edit them.

    Weights that are `shared` change under the script's hands, so its edits cannot be told.
    """

    def __init__(
        self, context: TrainContext, scaler: Any, alone: bool, shared: bool = False
    ) -> None:
        self.shared = shared
        self.steps = StepGuard(context.replica.parameters)
        self.unstepped = False  # the last gradient of a loop was dropped, for want of a step
        self._context = context
        self._scaler = scaler
        self._alone = alone
        self._patches = ExitStack()
        self._scaled = False
        self._structure = self._count_parameters()
        self._hooks = context.optimizers.hooks
        self._addresses: list[int] = []
        self._fingerprint = Fingerprint([])
        self._weights = self._fingerprint.take_later()
        self.note_settings()

    def install(
        self, on_step: Callable[[int, Callable[[], Any]], Any], on_scaler: Callable[[], None]
    ) -> None:
        """`on_step` takes the place of each optimizer's `step`, with its number and the real call.
        `on_scaler` comes before any call with which a script drives its scaler."""
        remote_state = self._context.remote_state
        self._patches.callback(register_optimizer_step_pre_hook(self.steps).remove)
        for number, optimizer in enumerate(self._context.optimizers.members):
            step = partial(self._real_step, optimizer.step)
            self._patch(optimizer, "step", _routed(partial(on_step, number), step))
            # A wrapper may keep state where the remote state does not see it being read.
            self._patch(
                optimizer, "state_dict", _preceded(remote_state.recall, optimizer.state_dict)
            )
        if scaler := self._scaler:
            for name in ("unscale_", "step", "update"):
                self._patch(scaler, name, _preceded(on_scaler, getattr(scaler, name)))
            self._patch(scaler, "scale", _preceded(self._note_scaled, scaler.scale))

    def remove(self) -> None:
        self._patches.close()

    def note_settings(self) -> None:
        self.options = self._context.optimizers.options()
        self.note_positions()

    def note_positions(self) -> None:
        self._positions = list(map(_position, self._context.optimizers.batch_schedulers))

    def check_structure(self) -> None:
        optimizers = self._context.optimizers
        # A pass may begin by adopting or releasing schedulers, which come last.
        positions = zip(optimizers.batch_schedulers, self._positions, strict=False)
        moved = [each for each, position in positions if _position(each) != position]
        if moved and moved[0] in optimizers.schedulers:
            raise UsageError(
                "the script stepped the batch_scheduler, which paceline does for every committed "
                "batch. Remove that call. A scheduler that is stepped once an epoch needs no "
                "batch_scheduler=."
            )
        if moved:
            raise UsageError(
                f"the script stepped its {type(moved[0]).__name__} both in the loop over "
                f"run.batches and outside it. Under {self._context.strategy} paceline steps it "
                "once for each batch of the run. Remove the call outside the loop."
            )
        if self._count_parameters() != self._structure:
            raise UsageError(
                "parameters were added to the optimizer after join. Give it all of them "
                "beforehand, with requires_grad=False on those that start later."
            )
        if optimizers.hooks != self._hooks and not self._alone:
            raise UsageError("an optimizer's step hooks changed after join. Register them before.")

    def check_settings(self) -> None:
        self.check_structure()
        optimizers = self._context.optimizers
        if optimizers.options() != self.options and any(edits := optimizers.changes(self.options)):
            keys = ", ".join(sorted({key for group in edits for key in group}))
            raise UsageError(
                f"param_groups was edited in the middle of an epoch ({keys}), where under "
                f"{self._context.strategy} other workers would not see it. Use a scheduler "
                "(LambdaLR takes any function), and pass it to join as batch_scheduler= or step it "
                "after every optimizer.step(). Or edit between epochs."
            )

    def check_scaled(self) -> None:
        if self._scaler and not self._scaled and self._context.gradients.present:
            raise UsageError("join was given scaler=, so call scaler.scale(loss).backward().")
        self._scaled = False

    def note_weights(self) -> None:
        if self._alone:
            return
        replica = self._context.replica
        if (addresses := self._present_addresses()) != self._addresses:
            for index, address in zip(replica.present, addresses, strict=True):
                if replica.committed[index].data_ptr() != address:  # the optimizer has rebound it
                    replica.committed[index] = replica.parameters[index].data
            self._addresses = addresses
            self._fingerprint = Fingerprint([replica.committed[i] for i in replica.present])
        self._weights = self._fingerprint.take_later()

    def forget_weights(self) -> None:
        self._addresses, self._fingerprint = [], Fingerprint([])

    def check_weights(self) -> None:
        self.check_weights_later()()

    def check_weights_later(self) -> Later[None]:
        if self._alone:
            return lambda: None
        replica = self._context.replica
        if self._present_addresses() != self._addresses:
            # Other weights may have been swapped in and out, say to validate an average.
            for index in replica.present:
                parameter, data = replica.parameters[index], replica.committed[index]
                if parameter.data_ptr() != data.data_ptr():
                    parameter.data = data.copy_(parameter.data)
        return partial(
            self._require_unedited, None if self.shared else self._fingerprint.take_later()
        )

    def _require_unedited(self, weights: Later[list[bytes]] | None) -> None:
        if weights and weights() != self._weights():
            raise UsageError(
                "the script changed the weights in the middle of an epoch, where under "
                f"{self._context.strategy} other workers would not see it. Edit them between "
                "epochs, or apply a constraint with optimizer.register_step_post_hook before join."
            )
        if self._context.remote_state.edited():
            raise UsageError(
                "the script changed the optimizer's state in the middle of an epoch. Do that "
                "between epochs."
            )

    def _real_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.unstepped and not (args or kwargs or self._context.gradients.present):
            raise UsageError(
                "optimizer.step() came after the loop over run.batches, and under "
                f"{self._context.strategy} a gradient does not outlast its batch. Step in the "
                "loop's body, or use the default sync."
            )
        return step(*args, **kwargs)

    def _present_addresses(self) -> list[int]:
        replica = self._context.replica
        return [replica.parameters[index].data_ptr() for index in replica.present]

    def _count_parameters(self) -> list[int]:
        return [len(group["params"]) for group in self._context.optimizers.groups]

    def _note_scaled(self) -> None:
        self._scaled = True

    def _patch(self, target: object, name: str, function: Callable[..., Any]) -> None:
        own = vars(target)
        if name in own:
            self._patches.callback(own.__setitem__, name, own[name])
        else:
            self._patches.callback(own.pop, name, None)
        own[name] = MethodType(function, target)


@dataclass
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def arguments_of(step: Callable[[], Any]) -> list[Any]:
    """What the script passed to the call of an optimizer's `step` that `on_step` was given."""
    assert isinstance(step, _Call)
    return [*step.args, *step.kwargs.values()]


def _routed(
    handler: Callable[[Callable[[], Any]], Any], step: Callable[..., Any]
) -> Callable[..., Any]:
    def wrapper(optimizer: object, *args: Any, **kwargs: Any) -> Any:
        return handler(_Call(step, args, kwargs))

    wrapper._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # or schedulers warn
    return wrapper


def _preceded(first: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(owner: object, *args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return wrapper


def _position(scheduler: object) -> object:
    inner = getattr(scheduler, "_schedulers", ())
    return getattr(scheduler, "last_epoch", None), [_position(part) for part in inner]
