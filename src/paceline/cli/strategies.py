"""`paceline strategies`."""

import argparse
import shutil
import textwrap
from typing import Any

from paceline.codecs import CODECS
from paceline.codecs.base import Codec
from paceline.coordinator import spec
from paceline.coordinator.policy import Strategy
from paceline.strategies import STRATEGIES
from paceline.strategies.base import Relaxed


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "strategies",
        help="list the strategies and codecs, with their options",
        description="List every strategy and codec, when to use it, and its options.",
        allow_abbrev=False,
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this one alone")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    width = max(60, min(100, shutil.get_terminal_size().columns))
    if options.name:
        every: dict[str, Any] = {**STRATEGIES, **CODECS}
        found: Any = spec.find(options.name.partition(":")[0], every, "strategy or codec")
        print(_entry(found, width, common=True))
        return 0
    print("Write one as NAME:option=value,... for --strategy, or for join's strategy=.\n")
    for kind in STRATEGIES.values():
        print(_entry(kind, width, common=False) + "\n")
    relaxed = [name for name, kind in STRATEGIES.items() if issubclass(kind, Relaxed)]
    print(textwrap.fill(f"Further options of {', '.join(relaxed)}:", width))
    print("\n".join(_option(*item, width) for item in spec.describe(Relaxed)))
    print("\nCodecs, for --compress or for join's compress=:")
    for codec in CODECS.values():
        print("\n" + _entry(codec, width, common=True))
    return 0


def _entry(kind: type[Strategy | Codec], width: int, common: bool) -> str:
    summary = (kind.__doc__ or "").partition("\n")[0]
    lines = [kind.name]
    for text in (summary, f"Use it when {kind.use}."):
        lines.append(textwrap.fill(text, width, initial_indent="  ", subsequent_indent="  "))
    hidden = [] if common else spec.describe(Relaxed)
    lines += [_option(*item, width) for item in spec.describe(kind) if item not in hidden]
    return "\n".join(lines)


def _option(setting: str, meaning: str, width: int) -> str:
    return textwrap.fill(
        meaning, width, initial_indent=f"    {setting:<19} ", subsequent_indent=" " * 24
    )
