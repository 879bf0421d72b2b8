"""The manual's table of codecs and strategies. As a script, this prints it."""

from pathlib import Path

from paceline.codecs import CODECS
from paceline.codecs.pairings import why_not
from paceline.strategies import STRATEGIES, as_strategy

OPTIONS = [
    "sync:via=server",
    "sync:overlap=true",
    "async:max_staleness=8",
    "async:look_ahead=true",
]


def table():
    rows = {}
    for spec in [*STRATEGIES, *OPTIONS]:
        strategy = as_strategy(spec)._resolved(0.1)
        fitting = [
            name
            for name, codec in CODECS.items()
            if not all(why_not(codec(), strategy, way) for way in strategy._exchanges())
        ]
        rows.setdefault(_codecs(fitting), []).append(spec)
    lines = ["| Strategy | Codecs |", "|---|---|"]
    lines += [f"| {_listed(specs)} | {codecs} |" for codecs, specs in rows.items()]
    return "\n".join(lines)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _codecs(names):
    return "all" if len(names) == len(CODECS) else _listed(names) or "none"


def test_the_manual_has_the_table_that_join_goes_by():
    assert table() in (Path(__file__).parent.parent / "docs" / "compression.md").read_text()


if __name__ == "__main__":
    print(table())
