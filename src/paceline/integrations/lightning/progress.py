"""Lightning's counters, and the state of its callbacks, for checkpoints and joiners."""

from typing import Any

from paceline.integrations.attributes import numbers_in, restore_tensors, tensors_in
from paceline.state import tree


class LightningProgress:
    """It is in `keep=`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, bytes]:
        """It is packed, or a tensor such as a best score would pass for an average of weights."""
        trainer, module = self._trainer, self._trainer.lightning_module
        callbacks = {each.state_key: each for each in trainer.callbacks}
        state = {
            "counters": counters_of(trainer),
            "callbacks": {key: each.state_dict() for key, each in callbacks.items()},
            "numbers": {key: _own_numbers(each) for key, each in callbacks.items()},
            "tensors": {
                key: tensors_in(each, module)
                for key, each in callbacks.items()
                if not _is_lightnings(each) or type(each).__name__.endswith("WeightAveraging")
            },
            "module": _own_numbers(module),
            "metrics": dict(trainer.callback_metrics),
        }
        return {"packed": tree.pack(state)}

    def load_state_dict(self, saved: dict[str, bytes]) -> None:
        trainer, state = self._trainer, tree.unpack(saved["packed"])
        restore_counters(trainer, state["counters"])
        for callback in trainer.callbacks:
            vars(callback).update(state["numbers"].get(callback.state_key, {}))
            tensors = state["tensors"].get(callback.state_key, {})
            restore_tensors(callback, trainer.lightning_module, tensors)
            if own := state["callbacks"].get(callback.state_key):
                if "dirpath" in own:  # each worker's logger has chosen a version of its own
                    callback.dirpath = own["dirpath"]
                callback.load_state_dict(own)
        vars(trainer.lightning_module).update(state["module"])
        trainer.callback_metrics.update(state["metrics"])


def counters_of(trainer: Any) -> dict[str, Any]:
    states = {name: each.state_dict() for name, each in _trackers(trainer).items()}
    return states | {"stepped": trainer.fit_loop.epoch_loop._batches_that_stepped}


def restore_counters(trainer: Any, counters: dict[str, Any]) -> None:
    for name, each in _trackers(trainer).items():
        each.load_state_dict(counters[name])
    trainer.fit_loop.epoch_loop._batches_that_stepped = counters["stepped"]


def tallies_of(trainer: Any) -> list[object]:
    """The objects that hold the counts of batches and steps."""
    trackers = _trackers(trainer)
    counted = trackers["batches"], trackers["automatic"].optimizer.step, trackers["manual"]
    return [tally for each in counted for tally in (each.current, each.total)]


def set_all(progress: Any, current: int, total: int) -> None:
    """So many have begun, and all of them have ended."""
    for tracker, count in ((progress.current, current), (progress.total, total)):
        vars(tracker).update(dict.fromkeys(vars(tracker), count))


def _trackers(trainer: Any) -> dict[str, Any]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "batches": loop.batch_progress,
        "automatic": loop.automatic_optimization.optim_progress,
        "manual": loop.manual_optimization.optim_step_progress,
    }


def _is_lightnings(holder: object) -> bool:
    return type(holder).__module__.startswith(("lightning.", "pytorch_lightning."))


def _own_numbers(holder: object) -> dict[str, Any]:
    """Those of Lightning's own classes are settings, or else in their `state_dict`."""
    if _is_lightnings(holder):
        return {}
    return {name: value for name, value in numbers_in(holder).items() if name[0] != "_"}
