"""The script's optimizers and batch schedulers, and how paceline steps them under `run.step`."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.weak import WeakTensorKeyDictionary

from paceline.errors import UsageError
from paceline.optim.lars import LARS
from paceline.state import devices, stored, tree
from paceline.state.fingerprint import OptimizerAttributes
from paceline.state.randomness import Streams
from paceline.torch_internals import global_post_hooks, global_pre_hooks

Options = list[dict[str, Any]]

_PLAIN = frozenset([type(None), bool, int, float, str, tuple])


class StepGuard:
    """A hook on every optimizer in the process, which refuses a step in the loop's body.

    It is lifted for those that `join` was given. Another's parameters would be trained on one
    worker's samples. That does no harm to a tensor that lasts for one piece, such as an adversarial
    perturbation.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.body: int | None = None  # the thread, while it runs the body of a loop over batches
        self._piece = 0
        self._stepped = WeakTensorKeyDictionary(dict.fromkeys(parameters, 0))  # in which piece

    def begin_piece(self) -> None:
        self.body, self._piece = threading.get_ident(), self._piece + 1

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a call that the body makes on the run."""
        body, self.body = self.body, None
        try:
            yield
        finally:
            self.body = body

    def __call__(self, optimizer: Optimizer, *arguments: object) -> None:
        if self.body != threading.get_ident():
            return
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if any(self._stepped.setdefault(tensor, self._piece) != self._piece for tensor in tensors):
            raise UsageError(
                f"an optimizer that join was not given ({type(optimizer).__name__}) stepped inside "
                "the loop over run.batches, where each worker would train a copy of its own on its "
                "own samples. Pass all optimizers to join as a list. "
                "To train something on the main worker alone, such as a probe, do so "
                "under run.every."
            )


class Optimizers:
    def __init__(self, optimizer: object, scheduler: object) -> None:
        self.members: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[Any] = _listed(scheduler)
        _require_usable(self.members, self.schedulers)
        self.attributes = OptimizerAttributes(self.members)
        self._steps: list[Callable[..., object]] = [member.step for member in self.members]
        self._patched = any(
            "step" in vars(member) and not hasattr(member.step, "_wrapped_by_lr_sched")
            for member in self.members
        )
        self.steps = 0  # committed batches that the schedulers have been told of
        self.adopted: dict[str, Any] = {}  # by name: see `state.schedulers`
        self.unfound: list[str] = []  # the names of adopted schedulers that this process lacks
        self.searched = False  # a body has had its chance to show which are to be adopted
        self.advancing = False  # it is paceline that steps a scheduler now
        self.streams: Streams | None = None  # a worker's. The step draws from the run's
        self.around_step: Callable[[], AbstractContextManager[object]] = nullcontext  # unless stock
        self.own_keys: set[str] = set()  # entries of the groups where a server's step keeps state
        for member in self.members:  # or a scheduler warns that it was stepped first
            member._opt_called = True  # type: ignore[attr-defined]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Not to be kept: `load_state_dict` replaces them."""
        return [group for member in self.members for group in member.param_groups]

    @property
    def hooks(self) -> int:
        return sum(
            len(member._optimizer_step_pre_hooks) + len(member._optimizer_step_post_hooks)
            for member in self.members
        )

    @property
    def stock(self) -> bool:
        """Whether a step is known to move each parameter by its own gradient, and keep none."""
        others = any(type(hook) is not StepGuard for hook in global_pre_hooks.values())
        hooked = self.hooks or others or global_post_hooks
        return not (hooked or self._patched) and all(
            kind is LARS or (kind.__module__.startswith("torch.optim.") and kind is not LBFGS)
            for kind in map(type, self.members)
        )

    def unwrap(self) -> None:
        """Skip torch's wrapper for hooks and profiling, which costs as much as a small step."""
        if self.stock:
            steps = [type(member).step for member in self.members]
            self._steps = [
                partial(getattr(step, "__wrapped__", step), member)
                for step, member in zip(steps, self.members, strict=True)
            ]

    def step(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Step the parameters that have a gradient, if any has. The others keep `grad=None`."""
        if gradients:
            with self.stepping():
                self._step(gradients)

    def stepping(self) -> AbstractContextManager[None]:
        """Around a step. Unless that is stock, it may run the script's code and draw numbers."""
        alone = not self.streams and self.around_step is nullcontext
        return nullcontext() if alone or self.stock else self._as_the_script()

    @contextmanager
    def _as_the_script(self) -> Iterator[None]:
        with self.around_step(), self.streams.shared() if self.streams else nullcontext():
            yield

    def _step(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for member, step in zip(self.members, self._steps, strict=True):
            if isinstance(member, LBFGS):
                step(lambda: 0.0)  # one iteration reads the gradient, and not the loss
            else:
                step()
        for parameter in gradients:
            parameter.grad = None

    def step_without_momentum(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """For SGD and gradients that have had their momentum. Weight decay keeps its own."""
        decaying = {}
        for group in self.groups:
            for parameter in group["params"]:
                if parameter in gradients and group["weight_decay"]:
                    decaying[parameter] = torch.zeros_like(parameter)
        if decaying:
            self.step(decaying)
        for group in self.groups:
            for parameter in group["params"]:
                if parameter in gradients:
                    parameter.data.add_(gradients[parameter], alpha=-float(group["lr"]))

    def schedule(self, steps: int) -> None:
        """Bring the batch schedulers to `steps` committed batches."""
        if self.unfound and steps > self.steps:
            raise UsageError(
                f"the loop steps a {self.unfound[0]}, which this process lacks. A server runs the "
                "script only as far as paceline.join, so make the scheduler before that call."
            )
        self.advance(self.batch_schedulers, steps - self.steps)
        self.steps = max(steps, self.steps)

    @property
    def batch_schedulers(self) -> list[Any]:
        """All that paceline steps."""
        return [*self.schedulers, *self.adopted.values()]

    def advance(self, schedulers: Collection[Any], batches: int) -> None:
        self.advancing = True
        try:
            for _ in range(batches if schedulers else 0):
                for scheduler in schedulers:
                    scheduler.step()
        finally:
            self.advancing = False

    def release_schedulers(self) -> None:
        """The script's own calls step the adopted schedulers from now on."""
        self.adopted, self.unfound, self.searched = {}, [], False

    def options(self) -> Options:
        """A snapshot of the groups' settings, which later changes leave alone."""
        snapshot = [group.copy() for group in self.groups]
        for values in snapshot:
            del values["params"]
            if not _PLAIN.issuperset(map(type, values.values())):
                values.update({key: _frozen(value) for key, value in values.items()})
        return snapshot

    def settings(self) -> Options:
        """The groups' settings as they can travel, without any state that a server keeps there."""
        ignored = {"params", *self.own_keys}
        return portable([{k: v for k, v in g.items() if k not in ignored} for g in self.groups])

    def changes(self, before: Options) -> Options:
        """The settings that differ from a snapshot, as the groups hold them."""
        return [
            {
                key: group[key]
                for key, value in now.items()
                if key not in self.own_keys
                and (key not in old or (old[key] is not value and old[key] != value))
            }
            for group, now, old in zip(self.groups, self.options(), before, strict=True)
        ]

    def set_options(self, options: Options) -> None:
        for group, values in zip(self.groups, options, strict=True):
            for key, value in values.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    value = value.to(group[key].device)
                group[key] = value

    def load(self, states: Sequence[dict[str, Any]]) -> None:
        """They keep the tensors that they are given, and read each `Stored` onto its device."""
        for member, state in zip(self.members, states, strict=True):
            if stored.holds_stored(state):
                state = _read_state(member, state)
            # A group may hold a function, which does not travel.
            own = [{k: v for k, v in g.items() if k != "params"} for g in member.param_groups]
            groups = [a | b for a, b in zip(own, state["param_groups"], strict=True)]
            for group, mine in zip(groups, own, strict=True):
                if "capturable" in mine:  # it says where the counts go, and a server's differs
                    group["capturable"] = mine["capturable"]
            member.load_state_dict(state | {"param_groups": groups})
            for key, parameter in keyed(member, state).items():
                if key in state["state"] and parameter in member.state:
                    cast = member.state[parameter]
                    member.state[parameter] = _uncast(cast, state["state"][key], parameter)

    def adapt_to_cpu(self) -> None:
        """Change the settings that a step on the CPU would refuse."""
        for group in self.groups:
            if group.get("capturable"):
                group["capturable"] = False
            for key, value in group.items():
                if isinstance(value, Tensor):
                    group[key] = value.cpu()
                elif type(value) is tuple:
                    group[key] = tuple(v.cpu() if isinstance(v, Tensor) else v for v in value)
        for member in self.members:  # loading a state leaves its counts where they were
            for state in member.state.values():
                if isinstance(state, dict) and isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].cpu()

    def dump(self) -> list[dict[str, Any]]:
        states = [member.state_dict() for member in self.members]
        return [state | {"param_groups": portable(state["param_groups"])} for state in states]


def portable(options: Sequence[Mapping[str, Any]]) -> Options:
    """Without the entries that are code, which every process has made for itself."""
    return [{k: v for k, v in values.items() if tree.encodable(v)} for values in options]


def keyed(member: Optimizer, state: Mapping[str, Any]) -> dict[Any, Tensor]:
    """An optimizer's parameters, by their keys in a state that it could load."""
    return {
        key: parameter
        for saved, group in zip(state["param_groups"], member.param_groups, strict=False)
        for key, parameter in zip(saved["params"], group["params"], strict=False)
    }


def squared_norm(gradient: Tensor) -> float:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return float(torch.linalg.vector_norm(gradient, dtype=dtype)) ** 2


def total_squared_norm(gradients: Sequence[Tensor]) -> float:
    if devices.dense_on_gpu(gradients):
        return devices.total_norm(gradients).item() ** 2
    return sum(map(squared_norm, gradients))


def clip_factor(squared: float, limit: float) -> float:
    """The rule of `torch.nn.utils.clip_grad_norm_`."""
    return float(min(1.0, limit / (squared**0.5 + 1e-6)))


def clip_(gradients: Sequence[Tensor], limit: float) -> None:
    """On one GPU it waits for nothing."""
    if devices.dense_on_gpu(gradients) and len({each.device for each in gradients}) == 1:
        factor = (limit / (devices.total_norm(gradients) + 1e-6)).clamp_(max=1.0)
        torch._foreach_mul_(list(gradients), factor)
    else:
        scale_all_(gradients, clip_factor(total_squared_norm(gradients), limit))


def scale_(tensor: Tensor, factor: float) -> Tensor:
    return tensor if _is_one(factor) else tensor.mul_(factor)


def scale_all_(tensors: Sequence[Tensor], factor: float) -> None:
    if _is_one(factor):
        return
    if devices.dense_on_gpu(tensors):
        torch._foreach_mul_(list(tensors), factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def _read_state(member: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    if type(member).load_state_dict is Optimizer.load_state_dict:
        member.state = defaultdict(dict)  # it would be replaced, but only once both took memory
    places = {key: parameter.device for key, parameter in keyed(member, state).items()}
    each = {key: stored.loaded(value, places.get(key)) for key, value in state["state"].items()}
    return stored.loaded(state | {"state": {}}) | {"state": each}


def _uncast(loaded: Any, saved: Any, parameter: Tensor) -> Any:
    """Torch gives all state its parameter's type, which rounds master weights, and spoils text."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        cast = saved.dtype != loaded.dtype == parameter.dtype and saved.shape == loaded.shape
        return saved.to(loaded.device) if cast else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys():
            loaded[key] = _uncast(loaded[key], saved[key], parameter)
    elif type(loaded) is type(saved):
        if isinstance(saved, str):
            return saved
        if type(saved) in (list, tuple, deque) and len(loaded) == len(saved):
            items = [_uncast(a, b, parameter) for a, b in zip(loaded, saved, strict=True)]
            return deque(items, saved.maxlen) if type(saved) is deque else type(saved)(items)
    return loaded


def _is_one(factor: float) -> bool:
    """But for the rounding of w * (1 / w)."""
    return abs(factor - 1) < 3e-16


def _frozen(value: object) -> object:
    if type(value) is list:
        return [*value]
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _require_usable(optimizers: list[Optimizer], schedulers: list[Any]) -> None:
    if not optimizers or not all(isinstance(member, Optimizer) for member in optimizers):
        raise UsageError(
            "join's second argument must be a torch.optim.Optimizer, or a list of them."
        )
    for member in optimizers:
        if isinstance(member, LBFGS) and any(
            group["max_iter"] != 1 or group["line_search_fn"] for group in member.param_groups
        ):
            raise UsageError(
                "LBFGS would evaluate the loss again inside its step, and a run has one gradient "
                "an update. Build it with max_iter=1 and no line_search_fn."
            )
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs a metric, so it cannot be the batch_scheduler. Step it "
                "on the main worker between epochs, and pass it in keep=."
            )
        if not callable(getattr(scheduler, "step", None)):
            raise UsageError(f"batch_scheduler= is {scheduler!r}, which has no step().")
        if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise UsageError("the batch_scheduler belongs to an optimizer that join was not given.")
