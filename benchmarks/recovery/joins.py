"""What a join over a slow link costs a worker that trains. As a script, this is what is launched.

Worker 1 is killed, and its successor starts at the far end of the link. Its transfer lasts from its
first loop to its first piece. Gaps are those between the coordinator's commits.
"""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from benchmarks import common, network
from benchmarks.board import Board, wait_until
from benchmarks.recovery import endless

_RATE = "100mbit"
_AFTER = 4  # updates with the joiner, of which the first two count as part of the join
_CASES = {
    "allreduce": {},
    "the same, if it falls back on a pause": {"without_catchup": True},
    "`fp16`": {"compress": "fp16"},
    "`powersgd`": {"compress": "powersgd"},
    "a server": {"strategy": "sync:via=server"},
}


def _lines(path: Path) -> list:
    return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def _round(board: Board, number: int) -> tuple[float, ...]:
    board.closed = True
    wait_until(lambda: board.running("worker").get("worker 1"), "worker 1").kill()
    wait_until(lambda: board.events("lost")[number:], "its loss")
    alone = board.advance(2)
    board.advance(10)
    board.closed = False
    ((first, last, seconds),) = wait_until(
        lambda: _lines(board.folder / "transfers")[number:], "the joiner"
    )

    def commits() -> list[float] | None:
        events = _lines(board.folder / "run" / "events.jsonl")
        times = [event["time"] for event in events if event["event"] == "update"]
        return times if len(times) >= last + _AFTER else time.sleep(0.5)

    gaps = [0.0, 0.0, *(b - a for a, b in pairwise(wait_until(commits, "its updates")))]  # by step
    before, after = gaps[int(alone) : int(alone) + 10], gaps[last + 3 : last + _AFTER + 1]
    longest = max(gaps[first : last + 3])
    return statistics.median(before), seconds, last - first, longest, statistics.median(after)


def _row(title: str, hosts: list[str], rounds: int) -> list[str]:
    order = json.dumps(_CASES[title] | {"hosts": hosts})
    with endless.started(["-m", __name__, "launch", "{}", order]) as board:
        board.advance(3)
        columns = zip(*[_round(board, number) for number in range(rounds)], strict=True)
    styles = (".2f", ".1f", ".0f", ".2f", ".2f")
    show = common.spread if rounds > 1 else common.median
    return [title, *(show(column, style) for column, style in zip(columns, styles, strict=True))]


def over_a_slow_link(rounds: int) -> None:
    if not network.possible():
        print("For joins over a slow link: run as root, with iproute2\n")
        return
    with network.two_hosts(_RATE) as hosts:
        common.table(
            "Join over 100 Mbit/s, wide MLP, one worker training under sync. Live, in seconds.",
            ["", "a step before", "transfer", "updates meanwhile", "longest gap", "a step after"],
            (_row(title, hosts, rounds) for title in _CASES),
        )


def _launch(folder: str, order: str) -> int:
    from paceline.launcher.local import launch
    from paceline.report.view import View
    from paceline.worker.job import Job

    network.enter(json.loads(order)["hosts"][0])
    job = Job(
        program=__spec__.name,
        is_module=True,
        arguments=["train", folder, order],
        workers=2,
        seed=0,
        out=f"{folder}/run",
        listen=network.ADDRESSES[0],
        max_restarts=1000,
    )
    return launch(job, View())


def _train(folder: str, text: str) -> None:
    from torch.nn.functional import cross_entropy

    import paceline
    from benchmarks import workloads
    from paceline.comm.catchup.client import CatchupClient
    from paceline.coordinator.pauses import JoinRequest
    from paceline.worker import placement

    board, workload, order = Board(folder), workloads.build("wide_mlp"), json.loads(text)
    if joins := bool(placement.current.life):
        network.enter(order["hosts"][1])
        wait_until(lambda: not board.closed, "its turn")
    if order.get("without_catchup"):
        CatchupClient.catch_up = lambda catchup_client, fixed, arrival: JoinRequest(fixed)
    board.sign(common.launched_address())
    options = {key: order.get(key) for key in ("strategy", "compress")}
    options["strategy"] = common.with_every_worker(options["strategy"])
    with paceline.join(workload.model, workload.optimizer, **options) as run:
        first, start = int(board.steps), time.monotonic()
        for x, y in run.batches(workload.loader(5000)):
            if joins:
                joins = False
                with (board.folder / "transfers").open("a") as file:
                    print(json.dumps([first, run.steps, time.monotonic() - start]), file=file)
            run.step(run.backward(x, y, loss_fn=cross_entropy))
            board.reach(run.steps)


if __name__ == "__main__":
    sys.exit({"launch": _launch, "train": _train}[sys.argv[1]](*sys.argv[2:]))
