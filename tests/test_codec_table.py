"""The manual's table of codecs and strategies. As a script, this prints it."""

from pathlib import Path

from paceline.codecs import CODECS
from paceline.codecs.pairings import why_not
from paceline.core.policies import STRATEGIES, as_strategy

OPTIONS = ["sync:via=server", "async:max_staleness=8", "async:look_ahead=true"]


def table():
    rows = {}
    for spec in [*STRATEGIES, *OPTIONS]:
        strategy = as_strategy(spec)._resolved(0.1)
        fitting = [
            f"`{name}`"
            for name, codec in CODECS.items()
            if any(not why_not(codec(), strategy, way) for way in strategy._exchanges())
        ]
        codecs = "all" if len(fitting) == len(CODECS) else ", ".join(fitting) or "none"
        rows.setdefault(codecs, []).append(f"`{spec}`")
    lines = [f"| {', '.join(specs)} | {codecs} |" for codecs, specs in rows.items()]
    return "\n".join(["| Strategy | Codecs |", "|---|---|", *lines])


def test_the_manual_has_the_table_that_join_goes_by():
    assert table() in (Path(__file__).parent.parent / "docs" / "compression.md").read_text()


if __name__ == "__main__":
    print(table())
