"""Shares Lightning's validation. The workers record what `validation_step` logs for their batches,
and what it gives to torchmetrics. Each then has Lightning's own loop go over all the records."""

import dis
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from paceline.integrations.front_end import FrontEnd
from paceline.integrations.hooks import Hooks
from paceline.torch_internals import tree_map_only

# In these a script may read what `validation_step` has put aside, which no record has.
_READERS = [f"on_validation_{each}" for each in ("batch_start", "batch_end", "epoch_end", "end")]
_EFFECTS = {"append", "extend", "compute", "reset", "logger", "loggers", "save", "write"}
_LIGHTNING = ("lightning.", "pytorch_lightning.")

Record = tuple[Any, list[tuple[str, str, Any, Any]]]
"""A step's output, and its calls: the name of a submodule, its method, and the arguments."""


def share_validation(trainer: Any, front: FrontEnd, hooks: Hooks) -> None:
    loop, module = trainer.fit_loop.epoch_loop.val_loop, trainer.lightning_module
    step = trainer.strategy.validation_step
    records: dict[int, Record] = {}

    def run(run: Callable[[], Any]) -> Any:
        front.show_committed()
        with front.drawing_as_the_run():  # each loop over a loader draws a seed
            return run()

    def on_run_start(start: Callable[[], None]) -> None:
        start()
        records.clear()
        loader = loop._combined_loader.flattened[0]
        whole = hasattr(loader, "__len__") and [len(loader)] == loop.max_batches
        if whole and not (trainer.sanity_checking or _has_readers(trainer) or _has_effects(module)):
            records.update(front.outputs(loader, record))

    def record(number: int, batch: Any) -> Record:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        arguments = trainer.strategy.batch_to_device(batch), number
        wanted = len(inspect.signature(module.validation_step).parameters)
        return _recorded(module, partial(step, *arguments[:wanted]))

    def validation_step(step: Callable[..., Any], *args: Any) -> Any:
        if not (found := records.pop(loop.batch_progress.current.ready - 1, None)):
            return step(*args)
        output, calls = tree_map_only(Tensor, lambda each: each.to(module.device), found)
        for path, method, given, options in calls:
            if method == "log_metric":
                method, given = "log", (given[0], module.get_submodule(given[1]), *given[2:])
            getattr(module.get_submodule(path), method)(*given, **options)
        return output

    hooks.wrap(loop, "run", run)
    hooks.wrap(loop, "on_run_start", on_run_start)
    hooks.wrap(trainer.strategy, "validation_step", validation_step)


def _recorded(module: Any, step: Callable[[], Any]) -> Record:
    """The step changes no metric."""
    calls: list[tuple[str, str, Any, Any]] = []
    paths = {id(each): path for path, each in module.named_modules()}

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        named = isinstance(value, Metric)
        value = paths[id(value)] if named else value
        calls.append(("", "log_metric" if named else "log", (name, value, *args), options))

    def update(path: str, clone: Any, *args: Any, **options: Any) -> Any:
        calls.append((path, "forward" if clone else "update", args, options))
        return clone(*args, **options) if clone else None

    metrics = [
        (p, m) for p, m in module.named_modules() if isinstance(m, Metric | MetricCollection)
    ]
    clones = [each.clone() for _, each in metrics]
    with Hooks() as hooks:
        hooks.replace(module, "log", log)
        for (path, metric), clone in zip(metrics, clones, strict=True):
            hooks.replace(metric, "update", partial(update, path, None))
            hooks.replace(metric, "forward", partial(update, path, clone.forward))
        return step(), calls


def _has_effects(module: Any) -> bool:
    """Whether `validation_step`, or a method that it calls, seems to do what no record has."""
    names = ["validation_step"]
    for name in names:
        method = inspect.unwrap(getattr(type(module), name, object))
        if inspect.isfunction(method) and not method.__module__.startswith((*_LIGHTNING, "torch.")):
            used = set(method.__code__.co_names)
            if used & _EFFECTS or any(i.opname == "STORE_ATTR" for i in dis.Bytecode(method)):
                return True
            names += used.difference(names)
    return False


def _has_readers(trainer: Any) -> bool:
    owners = [trainer.lightning_module, *trainer.callbacks]
    methods = [getattr(owner, name) for owner in owners for name in _READERS]
    methods.append(trainer.lightning_module.on_train_epoch_end)
    return not all(each.__module__.startswith(_LIGHTNING) for each in methods)
