"""Draw the test error against time in the race of slow_links.py, at 100 Mbit/s."""

import argparse
from pathlib import Path

from benchmarks import common, network, slow_links
from benchmarks.ddp.contestants import contest

# Plain DDP is stopped at about the time at which its hook has finished.
CONTESTANTS = {
    "DDP": ({"by": "ddp", "steps": 40, "curve": 4}, "#6b7280"),
    "DDP with its PowerSGD hook": ({"by": "ddp", "hook": 8}, "#b45309"),
    "paceline --compress powersgd": ({"by": "paceline", "compress": "powersgd"}, "#1d4ed8"),
}

Curve = list[tuple[float, float]]  # seconds, and percent wrong


def measure(mnist: str | None) -> dict[str, Curve]:
    curves = {}
    with network.two_hosts(slow_links.LINKS[0]) as link:
        usual = {"workers": 2, "mnist": mnist, "seed": 1, "steps": slow_links.STEPS, "curve": 50}
        for name, (order, _) in CONTESTANTS.items():
            stamps, _, accuracies = contest(slow_links.learn, namespaces=link, **usual | order)
            curves[name] = [(stamps[steps], 100 * (1 - right)) for steps, right in accuracies]
    return curves


def draw(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), ".-", color=CONTESTANTS[name][1], label=name)
    axes.set(xlabel="seconds of training", ylabel="test error", yscale="log", xlim=(0, None))
    axes.set_title("MNIST, a wide MLP, two workers at 100 Mbit/s (live)", loc="left")
    ticks = [2, 5, 10, 20, 50]
    axes.set_yticks(ticks, [f"{tick}%" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="y", color="#e5e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="DIR", help="default: download it")
    parser.add_argument("--out", type=Path, nargs="+", default=[Path("slow-link.svg")])
    options = parser.parse_args()
    common.unwind_on_signals()
    curves = measure(options.mnist)
    for path in options.out:
        draw(curves, path)


if __name__ == "__main__":
    main()
