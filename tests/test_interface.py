"""What is public stays so. `python tests/test_interface.py` prints the lines of interface.txt."""

import argparse
import inspect
from pathlib import Path

import paceline
from paceline.cli import build_parser
from paceline.codecs import CODECS
from paceline.launcher.engines import variables
from paceline.parallel.splits import SPLITS
from paceline.strategies import STRATEGIES

PROMISED = set((Path(__file__).parent / "interface.txt").read_text().splitlines())


def arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{position}: "
        yield f"{name}({place}{each.replace(annotation=each.empty)})"


def library():
    for name in paceline.__all__:
        yield name
        value = getattr(paceline, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        elif callable(value) and value is not paceline.Run:
            yield from arguments(name, value)
    for name, member in inspect.getmembers(paceline.Run):
        if not name.startswith("_"):
            yield f"Run.{name}"
            yield from arguments(f"Run.{name}", member) if callable(member) else ()
    for name, kind in {**STRATEGIES, **CODECS, **SPLITS}.items():
        yield f"the spec {name} is {kind.__name__}"


def flags(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from flags(f"{name} {command}", inner)
        else:
            values = {None: " VALUE", 0: ""}.get(action.nargs, f" {action.nargs}")
            yield from (f"{name} {flag}{values}" for flag in action.option_strings)


def interface():
    environment = map(variables.variable_for, variables.FLAGS)
    return {*library(), *flags("paceline", build_parser()), *environment}


def test_nothing_public_is_changed_or_removed():
    assert sorted(PROMISED - interface()) == [], "programs rely on these, so put them back"


def test_all_that_is_public_is_listed():
    assert sorted(interface() - PROMISED) == [], "if these are to stay for good, list them"


if __name__ == "__main__":
    print("\n".join(sorted(interface())))
