"""`paceline.launch`: `paceline run` for a function. Its keywords go through the same parser."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

from paceline.cli import ray, run
from paceline.codecs import as_codec
from paceline.codecs.base import Codec
from paceline.coordinator.policy import Strategy
from paceline.errors import UsageError
from paceline.launcher import options
from paceline.parallel.splits import Split, as_split
from paceline.strategies import as_strategy
from paceline.worker import placement


def launch(
    function: Callable[[], object],
    *,
    workers: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    strategy: str | Strategy | None = None,
    compress: str | Codec | None = None,
    parallel: str | Split | None = None,
    servers: int | None = None,
    replicas: int | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    timeout: float | str | None = None,
    checkpoint_every: str | None = None,
    resume: bool = False,
    max_restarts: int | None = None,
    min_workers: int | None = None,
    etcd: str | None = None,
    stagger: bool = False,
    tensorboard: bool = False,
    trust_network: bool = False,
) -> Any:
    """Run `function` on this machine as `paceline run` runs a script.

    Every process is a fork of this one, and calls `function()`, which must call `paceline.join`.
    So it may be a closure, or come from a notebook, and nothing that it changes is seen here.
    The keywords are the flags of `paceline run`, with their defaults.

    Any thread may call it, but only a call on the main thread sees signals. No process outlives
    the call, and none runs `atexit` handlers. With `resume`, a run that has finished calls the
    function again for its result, and an edit of the function is not noticed.

    Returns:
        What it has returned on the main worker: numbers, strings, arrays and tensors, in lists
        and dicts. A module comes back as its `state_dict()`.

    Raises:
        UsageError: the arguments or the result are refused.
        RunFailed: training, or the function, did not end well.
        KeyboardInterrupt: after a checkpoint, if the run has any.
    """
    keywords = dict(locals())
    del keywords["function"]
    if not callable(function):
        raise UsageError(
            f"launch takes a function, not a {type(function).__name__}. Write launch(train), or "
            "launch(lambda: train(lr=0.1)) to give it arguments."
        )
    if placement.current:
        raise UsageError(
            "paceline.launch was called in a process that has been launched already. Start this "
            "script with python, or have it call the function itself."
        )
    for choice, read in ((strategy, as_strategy), (compress, as_codec), (parallel, as_split)):
        if isinstance(choice, Strategy | Codec | Split):
            _require_spec(choice, read)
    job = options.make_job(_parse(keywords), _name_of(function), True, [])
    options.remark_on_copies()

    from paceline.launcher import forked  # it needs torch

    return forked.run(job, function)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"paceline.launch: {message}")


def _parse(keywords: dict[str, Any]) -> argparse.Namespace:
    words = ["run"]
    for name, value in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not None and value is not False:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            words.append(flag if value is True else f"{flag}={text}")
    parser = _Parser()
    run.register(parser.add_subparsers())
    parsed = parser.parse_args(words)
    ray.refuse_its_flags(parsed)
    return parsed


def _require_spec(choice: object, read: Callable[[str], object]) -> None:
    """Only its spec string reaches the run, and a subclass has that of its base."""
    try:
        same = read(str(choice)) == choice
    except UsageError:
        same = False
    if not same:
        raise UsageError(
            f"{choice!r} cannot be written as a flag. Pass it to paceline.join, in the function."
        )


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"
