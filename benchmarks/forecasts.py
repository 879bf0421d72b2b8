"""What the planner predicts for 100 and 1,000 workers, and the live cost of a message.

Each worker is a host with one core and 1 Gbit/s, and the one server has 10 Gbit/s. The figures are
times for a batch, and not progress. They charge the coordinator for every step of `sync` and keep
every worker, so a live run may be faster. They leave out the forming of an allreduce's group, in
which every host connects to every other, and which may limit `sync` sooner.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from benchmarks import common, planner
from paceline.cluster.description import Cluster, Machine, NetworkLink
from paceline.sim.planner.choosing import measure
from paceline.sim.planner.forecast import Setting, forecast

CHOICES = ("sync", "sync+powersgd", "sync:via=server", "async", "local-sgd", "gossip")
WORKER, SERVER = NetworkLink(125e6, 50e-6), NetworkLink(1250e6, 50e-6)
WORKERS = (100, 1000)


def predictions(model: str) -> Iterator[list[object]]:
    columns = []
    for workers in WORKERS:
        cluster = Cluster((Machine("", link=WORKER),) * workers, SERVER)
        profile = replace(measure(planner.job_for(model), cluster, []), batches=1_000_000)
        options = {str(option.choice): option for option in profile.options}
        cells = []
        for name in CHOICES:
            found = forecast(Setting(profile, cluster), options[name])
            parts = {"compute": found.compute, "wire": found.wire, "codec": found.codec}
            limit = found.limit or max(parts, key=parts.__getitem__)
            cells.append(f"{1000 * found.step:.3g} ({limit})")
        columns.append(cells)
    yield [model, "one worker", *[f"{1000 * profile.alone:.3g}"] * len(WORKERS)]
    yield from ([model, *row] for row in zip(CHOICES, *columns, strict=True))


def messages(steps: int = 4000) -> list[object]:
    """A lone server takes one and sends one for each batch, and here steps a single weight."""
    import torch

    import paceline

    spent = multiprocessing.get_context("fork").Array("d", 3)

    def train() -> None:
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(1, 1)
        start = time.process_time()
        try:
            with paceline.join(model, optimizer) as run:
                for batch in run.batches([x] * (steps // 2), local=True):
                    run.step(run.backward(batch, x, loss_fn=torch.nn.functional.mse_loss))
        finally:
            spent[common.launched_address()] = time.process_time() - start

    paceline.launch(train, workers=2, strategy="async")
    return [f"{1e6 * spent[-1] / steps / 2:.0f}", f"{1e6 * (spent[0] + spent[1]) / steps:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="of messages, cnn and mlp (default: all)")
    parts = parser.parse_args().parts or ["messages", *planner.MODELS]
    os.environ.update(common.ONE_THREAD)
    common.describe_machine()
    if "messages" in parts:
        planner.warm_up(set())
        title = "Microseconds of CPU, with the arithmetic of one weight. Live."
        common.table(title, ["a server's message", "a worker's lease"], [messages()])
    common.table(
        "Milliseconds for a batch of 128, and what limits. Simulated.",
        ["model", "choice", *[f"{workers:,} workers" for workers in WORKERS]],
        (row for model in planner.MODELS if model in parts for row in predictions(model)),
    )


if __name__ == "__main__":
    main()
