"""The parts of the training state that all processes take from the main worker at a barrier.

Each part is named by a digest, and travels only if it differs or a script has edited it. The main
worker runs its code between passes first, so that a successor has yet to run it.
"""

from collections.abc import Mapping
from itertools import compress
from typing import Any

from torch import nn

from paceline.comm.base import TrainContext
from paceline.coordinator.messages import Blob
from paceline.state import randomness, tree
from paceline.state.optimizers import portable
from paceline.worker.checks.drift import DriftCheck
from paceline.worker.resume import kept
from paceline.worker.resume.scores import Scores


class SharedParts:
    """The parts are "model", "weights", "optimizer", "groups", "modes" and "keep".

    After `join`, the run itself keeps the model and the optimizer alike everywhere. They travel
    again only if a script has edited them between passes, or the trained "weights" have drifted.

    Args:
        drift: if every worker steps the optimizer by itself, and all must get the same result.
    """

    def __init__(
        self, context: TrainContext, keep: Mapping[str, Any], drift: DriftCheck | None = None
    ) -> None:
        self._context = context
        self.keep = keep
        self.drift = drift
        self._model: dict[str, str] = {}  # its digests at the end of the last pass
        self._options = context.optimizers.options()
        self._trained = self._trainable()
        self._kept: dict[str, str] = {}  # digests, from when all workers last had the same
        self.known_edits: set[str] = set()

    def settle(self) -> None:
        """Whatever changes from now on is the script's edit."""
        self.known_edits.clear()
        self._trained = self._trainable()
        self._model = self._model_digests()
        self._options = self._context.optimizers.options()

    def modes(self) -> dict[str, bool]:
        return modes_of(self._context.replica.model, self.keep)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        set_modes(self._context.replica.model, self.keep, modes)

    def initial_digests(self) -> dict[str, str]:
        return {
            "model": self._context.replica.digest(),
            "optimizer": tree.digest(self._context.optimizers.dump()),
            "groups": tree.digest(
                [self._context.optimizers.settings(), self._trainable(), self._schedules()]
            ),
        } | self._keep_digest()

    def digests(self) -> dict[str, str]:
        optimizers = self._context.optimizers
        weights = self.drift.digest(self._model["trained"]) if self.drift else ""
        # An optimizer may have a copy of the weights, and then goes wherever those do.
        follows = not (optimizers.stock or self._context.replica.lender)
        return {
            "modes": tree.digest(list(self.modes().values())),
            "model": self._model["frozen"],
            "weights": weights,
            "optimizer": weights if follows else "",
            "groups": tree.digest([optimizers.settings(), self._trainable()]),
        } | self._keep_digest()

    def edited(self) -> list[str]:
        edits = {
            "model": self._model_digests() != self._model,
            "optimizer": self._context.remote_state.edited(),
            "groups": any(self._context.optimizers.changes(self._options))
            or self._trainable() != self._trained,
        }
        return [name for name, edited in edits.items() if edited or name in self.known_edits]

    def frozen(self) -> str:
        """Their summary, as of the last call of `initial_digests` or `edited`."""
        return self._context.replica.frozen.summary()

    def encode(self, name: str, shared: str = "") -> Blob:
        """`shared` is the summary of the frozen parameters that all at the barrier have alike."""
        context = self._context
        if name == "model":
            frozen = context.replica.frozen
            held = frozen.among(shared) - frozen.changed  # servers are only at the first barrier
            return tree.encode(context.replica.for_barrier(held))
        if name == "weights" and self.drift:
            return self.drift.encode(with_optimizers=False)
        if name == "modes":
            return tree.encode(self.modes())
        if name == "optimizer":
            return tree.encode(context.optimizers.dump(), "the optimizer's state")
        if name == "random":
            return tree.encode(randomness.capture())
        if name == "keep":
            return tree.encode(kept.states_of(self.keep), "keep")
        groups = {"all": self._context.optimizers.settings(), "trainable": self._trainable()}
        if not self._model:
            return tree.encode(groups | {"schedules": self._schedules()})
        # A server's groups may hold the optimizer's own state, so it takes only the edits.
        edits = portable(context.optimizers.changes(self._options))
        return tree.encode(groups | {"edits": edits})

    def agreed_weights(self) -> Blob:
        """This worker's, for all others to take in a pause, since theirs have drifted."""
        assert self.drift
        weights = self.drift.encode(with_optimizers=not self._context.optimizers.stock)
        self.drift.note_agreement()
        return weights

    def load(self, parts: Mapping[str, Blob], on_server: bool = False) -> None:
        context = self._context
        if "weights" in parts and self.drift:
            self.drift.adopt(parts["weights"])
        if "modes" in parts:  # before the model, since a module's `train` may edit its weights
            self.set_modes(tree.decode(parts["modes"]))
        if "model" in parts:
            context.replica.load(tree.decode(parts["model"], lazy=True))
        if "optimizer" in parts:
            context.remote_state.cancel()
            context.optimizers.load(tree.decode(parts["optimizer"], lazy=True))
        if "keep" in parts:
            kept.restore(self.keep, tree.decode(parts["keep"], lazy=True))
            self._kept = self._digests_of_keep()
        if "earlier keep" in parts:
            self._inherit(tree.decode(parts["earlier keep"], lazy=True))
        if "groups" in parts:
            groups = tree.decode(parts["groups"])
            context.optimizers.set_options(
                groups.get("edits" if on_server else "all", groups["all"])
            )
            for parameter, trainable in zip(
                context.replica.parameters, groups["trainable"], strict=True
            ):
                parameter.requires_grad_(trainable)
            states = groups.get("schedules", ())
            for scheduler, state in zip(context.optimizers.schedulers, states, strict=False):
                if state:
                    scheduler.load_state_dict(scheduler.state_dict() | state)

    def _model_digests(self) -> dict[str, str]:
        replica = self._context.replica
        outline, names = replica.outline(), [entry.name for entry in replica.layout.entries]
        pairs = zip(names, self._trained, strict=False)
        frozen = [*(name for name, trained in pairs if not trained), *replica.fixed]
        return {
            "trained": tree.digest([outline[name] for name in compress(names, self._trained)]),
            "frozen": tree.digest([outline[name] for name in frozen]),
            "buffers": tree.digest([replica.live(index) for index in replica.buffers]),
        }

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._context.replica.parameters]

    def _schedules(self) -> list[dict[str, Any]]:
        schedulers = self._context.optimizers.schedulers
        return portable([s.state_dict() if hasattr(s, "state_dict") else {} for s in schedulers])

    def _keep_digest(self) -> dict[str, str]:
        self._kept = self._digests_of_keep()
        return {"keep": tree.digest(self._kept)} if self.keep else {}

    def _digests_of_keep(self) -> dict[str, str]:
        return {name: tree.digest(state) for name, state in kept.states_of(self.keep).items()}

    def _inherit(self, states: Mapping[str, Any]) -> None:
        """From a lost main worker. What this one has changed too is newer, but for best scores."""
        changed = {
            n for n, digest in self._digests_of_keep().items() if digest != self._kept.get(n)
        }
        kept.restore(self.keep, {name: states[name] for name in states if name not in changed})
        Scores({name: self.keep[name] for name in changed}).show_best(states)


def modes_of(model: nn.Module, keep: Mapping[str, Any]) -> dict[str, bool]:
    """Each module's `training`, by a name that checkpoints store."""
    return {name: module.training for name, module in _modules(model, keep).items()}


def set_modes(model: nn.Module, keep: Mapping[str, Any], modes: Mapping[str, bool]) -> None:
    apply_modes([(m, modes[name]) for name, m in _modules(model, keep).items() if name in modes])


def apply_modes(modules: list[tuple[nn.Module, bool]]) -> None:
    """Through `train`, parents first, since a module may do more there than set its flag."""
    for module, training in modules:
        if module.training != training:
            module.train(training)
    for module, training in modules:
        module.training = training


def _modules(model: nn.Module, keep: Mapping[str, Any]) -> dict[str, nn.Module]:
    roots = {"model": model} | {f"keep[{name!r}]": value for name, value in keep.items()}
    return {
        name: module
        for prefix, root in roots.items()
        if isinstance(root, nn.Module)
        for name, module in root.named_modules(prefix=prefix)
    }
