"""The README's table: paceline beside a tuned peer in five settings, in under ten minutes.

Each part runs the contestants of another benchmark, whose docstring has the method. All but
one-host and slow-worker need root and iproute2. torchft takes part if it is installed, which
`make bench-env` does. Progress goes to standard error, and the table to standard output.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import common, far_hosts, latency, network
from benchmarks.ddp import throughput
from benchmarks.recovery import churn

Row = tuple[str, str, str, str]  # the setting, paceline's figure, the peers' and the gains
_KILLS, _KILL_PERIOD = 3, 6.0


def _row(
    setting: str, ours: Sequence[float], peers: dict[str, Sequence[float]], unit: str, how: str = ""
) -> Row:
    """A gain is above 1 where paceline is better, whether the unit is a rate or seconds."""

    def figure(values: Sequence[float]) -> str:
        return f"{common.median(values, '.3g' if unit == 's' else ',.0f')} {unit}"

    def gain(theirs: Sequence[float]) -> str:
        pair = (theirs, ours) if unit == "s" else (ours, theirs)
        return common.ratios(*pair) if len(ours) > 1 else f"{pair[0][0] / pair[1][0]:.2f}"

    figures = "; ".join(f"{name}: {figure(values)}" for name, values in peers.items())
    return setting, how + figure(ours), figures, "; ".join(map(gain, peers.values()))


def _against_ddp(setting: str, contestants: dict[str, Callable[[], float]], rounds: int) -> Row:
    rates = common.in_turn({name: contestants[name] for name in ("paceline", "ddp")}, rounds)
    return _row(setting, rates["paceline"], {"DDP": rates["ddp"]}, "samples/s")


def one_host(rounds: int) -> Iterator[Row]:
    """One model whose step is mostly its exchange, and one whose step is mostly computation."""
    for name, model in {"wide_mlp": "a wide MLP", "small_cnn": "a small CNN"}.items():
        setting = f"Two equal workers on one host, {model} (live)"
        yield _against_ddp(setting, throughput.on_one_host(name), rounds)


def slow_worker(rounds: int) -> Iterator[Row]:
    setting = "Four workers, one of them four times slower (paced)"
    yield _against_ddp(setting, throughput.with_a_slow_worker(), rounds)


def far_link(rounds: int) -> Iterator[Row]:
    cell = latency.Cell()
    with far_hosts.far_hosts(cell.hosts, cell.rtt, cell.mbit) as hosts:
        entrants = latency.entrants([latency.SYNC, latency.DDP, latency.ALONE], cell, hosts, 3)
        results = common.in_turn(entrants, rounds)
    ours, ddp, alone = ([rate for rate, _ in trials] for trials in results.values())
    setting = (
        f"Exact training on two hosts {cell.rtt} ms apart at {cell.mbit} Mbit/s, a model of "
        f"{cell.model.replace('kB', ' kB')} (paced)"
    )
    yield _row(setting, ours, {"DDP": ddp, "one machine": alone}, "samples/s")


def time_to_loss(rounds: int) -> Iterator[Row]:
    """It has one seed whatever the rounds, and takes the rivals' figures afresh.

    DDP has its fp16 hook. Its PowerSGD hook is slower on this link.
    """
    from benchmarks.time_to_loss import __main__ as races
    from benchmarks.time_to_loss import tasks

    rivals = {"ddp:hook=fp16": "DDP's fp16 hook"}
    if importlib.util.find_spec("torchft"):
        rivals["torchft"] = "torchft's Streaming DiLoCo"
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        text.write_bytes(tasks.language_reference())
        flags = ["--model", "small", "--batch-ms", "100", "--slow", "2", "--seeds", "0"]
        names = [*races.OURS, *rivals]
        options = races.parse([str(text), "--cache", folder, *flags, "--contestants", *names])
        task, link = races.prepare(options)
        times = {name: own[0][0] for name, own in races.race(task, link, options).items()}
    peers = {
        title + " (extrapolated)" * (times[name].how != "measured"): [times[name].seconds]
        for name, title in (rivals | {races.ALONE: races.ALONE}).items()
    }
    setting = (
        f"Time to one machine's loss with `--strategy auto` on four hosts {link.rtt:g} ms apart, "
        f"where a gradient takes {options.ratio:g} batches to send (paced)"
    )
    ours = times[races.OURS[0]]
    yield _row(setting, [ours.seconds], peers, "s", races.MARKS[ours.how])


def pause(rounds: int) -> Iterator[Row]:
    """Each kill is a round, and contestants have no turns, so their medians are compared."""
    with churn.contestants() as commands:
        pauses = {
            title: [statistics.median(churn.measure(command, _KILLS, period=_KILL_PERIOD).pauses)]
            for title, command in commands.items()
        }
    ours = pauses.pop("paceline")
    yield _row("The pause after `kill -9` of one of four workers (paced)", ours, pauses, "s")


PARTS = {
    "one-host": one_host,
    "slow-worker": slow_worker,
    "far-link": far_link,
    "time-to-loss": time_to_loss,
    "pause": pause,  # last, since it cuts this process off from the network
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.headline", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=latency.positive, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    chosen = [name for name in PARTS if name in (options.parts or PARTS)]
    if set(chosen) - {"one-host", "slow-worker"}:
        network.require_root()
    common.unwind_on_signals()
    common.describe_machine()
    rows: list[Row] = []
    with redirect_stdout(sys.stderr):
        for name in chosen:
            started = time.monotonic()
            for row in PARTS[name](options.rounds):
                rows.append(row)
                print(*row, sep=" | ", flush=True)
            print(f"{name} took {time.monotonic() - started:.0f} s\n", flush=True)
    title = "A gain is the median of the rounds' ratios, with the least and the greatest."
    common.table(title, ["Setting", "paceline", "Peer", "Gain"], rows)


if __name__ == "__main__":
    main()
