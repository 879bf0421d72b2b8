"""The flags of `paceline run` as variables, for a script whose command line is all its own."""

import argparse
import re
from collections.abc import Mapping

from paceline.errors import UsageError

_SWITCHES = ("--resume", "--tensorboard", "--trust-network")
FLAGS = (
    "--strategy",
    "--compress",
    "--parallel",
    "--servers",
    "--replicas",
    "--out",
    "--seed",
    "--timeout",
    "--checkpoint-every",
    "--max-restarts",
    "--min-workers",
    "--etcd",
    "--listen",
    *_SWITCHES,
)
_TRUTH = {"1": True, "true": True, "0": False, "false": False}
_FLAG = re.compile(rf"(?<!\S)({'|'.join(FLAGS)})(?![\w-])")


def variable_for(flag: str) -> str:
    return "PACELINE_" + flag[2:].upper().replace("-", "_")


def reworded(text: str) -> str:
    """A message about flags, as one about variables."""
    return _FLAG.sub(lambda flag: variable_for(flag[0]) + "=1" * (flag[0] in _SWITCHES), text)


def given(environment: Mapping[str, str]) -> dict[str, str]:
    """By flag. An empty variable counts as unset."""
    return {flag: text for flag in FLAGS if (text := environment.get(variable_for(flag)))}


def options_in(environment: Mapping[str, str], workers: int) -> argparse.Namespace:
    """All but `--listen`, by which `paceline run` means more than an address."""
    from paceline.launcher.options import add_launch_flags  # not needed by a script that runs alone

    words = []
    for flag, text in given(environment).items():
        if flag in _SWITCHES:
            if text.lower() not in _TRUTH:
                raise UsageError(f"{variable_for(flag)} is {text!r}, but must be 1 or 0.")
            words += [flag] * _TRUTH[text.lower()]
        elif flag != "--listen":
            words.append(f"{flag}={text}")
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_launch_flags(parser, workers)
    try:
        return parser.parse_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(f"{variable_for(str(error.argument_name))}: {error.message}") from None
