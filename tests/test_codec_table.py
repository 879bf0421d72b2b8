"""The manual's tables of codecs and strategies. As a script, this prints them."""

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


def tables():
    rows, reasons = {}, {}
    for spec in [*STRATEGIES, *OPTIONS]:
        strategy, fitting = as_strategy(spec)._resolved(0.1), []
        for name, codec in CODECS.items():
            refusals = [why_not(codec(), strategy, way) for way in strategy._exchanges()]
            if not all(refusals):
                fitting.append(name)
                continue
            reason = refusals[0].partition(". ")[0]
            specs, names = reasons.setdefault(reason, ({}, {}))
            specs[spec] = names[name] = None
        rows.setdefault(_codecs(fitting), []).append(spec)
    lines = ["| Strategy | Codecs |", "|---|---|"]
    lines += [f"| {_listed(specs)} | {codecs} |" for codecs, specs in rows.items()]
    lines += ["", "| Refused | Under | Because |", "|---|---|---|"]
    for reason, (specs, names) in reasons.items():
        under = _listed(specs) if len(specs) < 5 else "the others"
        lines.append(f"| {_codecs(names)} | {under} | {reason} |")
    return "\n".join(lines)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _codecs(names):
    return "all" if len(names) == len(CODECS) else _listed(names) or "none"


def test_the_manual_has_the_tables_that_join_goes_by():
    assert tables() in (Path(__file__).parent.parent / "docs" / "compression.md").read_text()


if __name__ == "__main__":
    print(tables())
