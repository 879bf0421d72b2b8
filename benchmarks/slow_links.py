"""Time to 97.5% on MNIST with the wide MLP, for two workers on a slow link.

Every contestant has the same weights, batches and schedule. Each trains once to the end, live: on
the slowest link if it sends little, else on loopback. On the other links some steps are timed, and
its time is that step times the steps that it needed. Evaluation is off the clock.
With --live nothing is extrapolated.

Each contestant has one seed, so a tenth of a point or 50 steps decides nothing.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import common, network
from benchmarks.ddp.contestants import contest

TARGET, STEPS, RATE = 0.975, 700, 0.1
FIRST_LOOK, LOOK_EVERY = 300, 50
LINKS = ("100mbit", "1gbit")
DDP, HOOK = "DDP", "DDP, PowerSGD hook rank"

LIGHT = {
    **{f"{HOOK} {rank}": {"by": "ddp", "hook": rank} for rank in (1, 2, 4, 8)},
    **{
        codec: {"compress": codec} for codec in ("top-k:ratio=0.001", "powersgd:rank=2", "powersgd")
    },
    "dgc": {"compress": "dgc:ratio=0.001,mask=true"},
    "dgc:warmup=0": {"compress": "dgc:ratio=0.001,mask=true,warmup=0"},
    "top-k:ratio=0.001 via=server": {
        "compress": "top-k:ratio=0.001",
        "strategy": "sync:via=server",
    },
    **{codec: {"compress": f"{codec}:theta=0.01"} for codec in ("threshold", "strom")},
    **{codec: {"compress": codec} for codec in ("1bit", "factors")},
    "local-sgd, top-k": {"strategy": "local-sgd:lr_scale=1", "compress": "top-k"},
}
HEAVY = {
    DDP: {"by": "ddp"},
    **{codec: {"compress": codec} for codec in ("fp16", "bf16", "fixed")},
    **{name: {"strategy": f"{name}:lr_scale=1"} for name in ("local-sgd", "easgd", "gossip")},
    "diloco:steps=25": {"strategy": "diloco:steps=25,outer_lr=0.7,outer_momentum=0.9,lr_scale=1"},
}


class Referee:
    """On worker 0: keeps the clock, and stops it to evaluate."""

    def __init__(self, model: Any, test_set: Any, looks: bool, curve: int | None = None) -> None:
        """With `curve` it evaluates once in so many steps, from the first to the last."""
        self._model, self._test_set, self._looks, self._curve = model, test_set, looks, curve
        self.every = curve or LOOK_EVERY
        self.stamps = [0.0]  # at each step
        self.reached: int | None = None
        self.accuracies: list[tuple[int, float]] = []  # after so many steps
        self._start = time.perf_counter()

    def begin(self) -> None:
        self._start = time.perf_counter()

    def due(self, steps: int) -> bool:
        self.stamps += [time.perf_counter() - self._start] * (steps + 1 - len(self.stamps))
        wanted = bool(self._curve) or steps == STEPS or (not self.reached and steps >= FIRST_LOOK)
        return self._looks and wanted

    def look(self, steps: int) -> None:
        import torch

        start = time.perf_counter()
        x, y = self._test_set[:]
        with torch.no_grad():
            accuracy = float((self._model(x.flatten(1)).argmax(1) == y).float().mean())
        self.accuracies.append((steps, accuracy))
        if accuracy >= TARGET and not self.reached:
            self.reached = steps
        self._start += time.perf_counter() - start


def learn(order: dict[str, Any]) -> None:
    import torch

    from benchmarks import workloads
    from paceline.recipes import mnist, training

    train_set, test_set = mnist.load_data(order["mnist"] and Path(order["mnist"]))
    workload = workloads.build("wide_mlp", order["seed"])
    x, y = train_set[:]
    workload.rows = workloads.Rows(x.flatten(1), y)
    workload.optimizer = torch.optim.SGD(workload.model.parameters(), RATE, 0.9, fused=True)
    scheduler = training.warmup_then_decay(workload.optimizer, STEPS)
    looks = order["rank"] == 0 and (order["steps"] == STEPS or "curve" in order)
    referee = Referee(workload.model, test_set, looks, order.get("curve"))
    (_with_ddp if order["by"] == "ddp" else _with_paceline)(order, workload, scheduler, referee)
    if order["rank"] == 0:
        common.report([referee.stamps, referee.reached, referee.accuracies])


def _with_paceline(order: dict[str, Any], workload: Any, scheduler: Any, referee: Referee) -> None:
    from torch.nn.functional import cross_entropy

    import paceline

    options = {key: order.get(key) for key in ("strategy", "compress")}
    model, begun = workload.model, False
    with paceline.join(model, workload.optimizer, batch_scheduler=scheduler, **options) as run:
        for x, y in run.batches(workload.loader(order["steps"])):
            if not begun:
                referee.begin()
                begun = True
            run.step(run.backward(x, y, loss_fn=cross_entropy))
            if referee.due(run.steps) and run.every(referee.every):
                referee.look(run.steps)


def _with_ddp(order: dict[str, Any], workload: Any, scheduler: Any, referee: Referee) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    from torch.nn.functional import cross_entropy

    store = dist.FileStore(order["store"], 2)
    dist.init_process_group("gloo", store=store, rank=order["rank"], world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(
        workload.model, bucket_cap_mb=100 if order.get("hook") else 8, gradient_as_bucket_view=True
    )
    if rank := order.get("hook"):  # it allows no earlier start with error feedback
        state = power.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, power.powerSGD_hook)
    dist.barrier()
    referee.begin()
    for steps, (x, y) in enumerate(workload.loader(order["steps"], order["rank"], 2), 1):
        cross_entropy(model(x), y).backward()
        workload.optimizer.step()
        workload.optimizer.zero_grad()
        scheduler.step()
        if referee.due(steps) and steps % referee.every == 0:
            referee.look(steps)


def race(name: str, links: dict[str, list[str]], options: argparse.Namespace) -> list[Any]:
    """Pushed bytes a step, final accuracy, steps to the target, and seconds on each link."""
    order = {"by": "paceline", "workers": 2, "mnist": options.mnist, "seed": options.seed}
    order |= (LIGHT | HEAVY)[name]
    live = options.live or (LINKS[0] if name in LIGHT else None)
    with tempfile.TemporaryDirectory() as folder:
        where = {"namespaces": links[live]} if live else {"tcp": True}
        stamps, reached, accuracies = contest(learn, steps=STEPS, out=folder, **order, **where)
        pushed = _pushed(Path(folder, "events.jsonl"))
    seconds = []
    for link in links:
        if not reached:
            seconds.append(math.inf)
        elif link == live:
            seconds.append(stamps[reached])
        else:
            steps = 128 if name in LIGHT or "strategy" in order else 8
            timed = contest(learn, steps=steps + 1, namespaces=links[link], **order)[0]
            last = steps - 100 if "dgc" in name else steps // 2  # those after any warm-up
            step = (timed[steps] - timed[steps - last]) / last
            seconds.append(timed[steps] + (reached - steps) * step)
    return [pushed, accuracies[-1][1], reached, *seconds]


def _pushed(log: Path) -> float | None:
    """By one worker in a step, over the second half of the run."""
    if not log.exists():
        return None
    updates = [e for e in map(json.loads, log.read_text().splitlines()) if e["event"] == "update"]
    later = [c for update in updates[len(updates) // 2 :] for c in update["contributions"]]
    return sum(c["sent"] for c in later) / len(later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONTESTANT", help="default: all")
    parser.add_argument("--mnist", metavar="DIR", help="default: download it")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--live", choices=LINKS, help="train everyone on this link, and no other")
    options = parser.parse_args()
    common.describe_machine()
    with network.two_hosts(LINKS[0]) as slow, network.two_hosts(LINKS[1]) as fast:
        links = dict(zip(LINKS, (slow, fast), strict=True))
        links = {options.live: links[options.live]} if options.live else links

        def row(name: str) -> list[object]:
            pushed, accuracy, reached, *seconds = race(name, links, options)
            times = [f"{value:.1f}" if reached else "never" for value in seconds]
            return [name, f"{pushed:,.0f}" if pushed else "", f"{accuracy:.2%}", reached, *times]

        common.table(
            f"Wide MLP on MNIST, 2 workers, {STEPS} steps. Live, seconds to {TARGET:.1%}.",
            ["contestant", "bytes pushed a step", "final accuracy", "steps", *links],
            map(row, options.names or [*HEAVY, *LIGHT]),
        )


if __name__ == "__main__":
    from benchmarks import slow_links  # so that contestants can find `learn` by its module

    slow_links.main()
