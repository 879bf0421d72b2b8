"""The peak memory of a resume and of a join. As a script, this is what is launched.

A process's peak is the most that was resident until its sixth piece, less what it had before it
built the model. No checkpoint is written by then, since that takes a copy of the state.

A joiner's temporary file and the coordinator's memory are not counted.
"""

import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common

_WIDTH, _LAYERS = 1024, 25  # 100 MiB
_PIECES = 4
_CASES = {
    "`run.step`, one host": {},
    "`run.step`, two hosts": {"apart": True},
    "the script steps, two hosts": {"own_step": True, "apart": True},
    "an average of the weights in `keep=`": {"own_step": True, "average": True},
    "a server, the workers' peak": {"strategy": "sync:via=server"},
}


def peaks(rounds: int) -> None:
    common.table(
        "Peak memory of a worker with a 100 MiB model and AdamW, one of two. Live.",
        [
            "",
            "fresh start, MiB",
            "resume",
            "join",
            "the other worker, through the loss and the join",
        ],
        ([title, *_row(case, rounds)] for title, case in _CASES.items()),
    )


def _row(case: dict, rounds: int) -> list[str]:
    fresh, *others = zip(*[_round(case) for _ in range(rounds)], strict=True)
    usual = statistics.median(fresh)
    return [f"{usual:.0f}", *(common.median([x / usual for x in each], ".2f") for each in others)]


def _round(case: dict) -> list[float]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-n", 2, "--out", f"{folder}/run", "--resume", "--timeout", "60s"]
        for phase in ("fresh", "again"):
            order = json.dumps(case | {"phase": phase, "folder": folder})
            common.results_of(common.launch(flags, __name__, order))
        for path in Path(folder).glob("*.peak"):
            found.append((path.stem.partition("-")[0], float(path.read_text())))
    return [
        max(peak for label, peak in found if label == name)
        for name in ("fresh", "resume", "join", "source")
    ]


def _status(field: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def _train(order: dict) -> None:
    """The first launch trains one epoch. The second resumes, and then loses worker 1."""
    import torch
    from torch.optim.swa_utils import AveragedModel
    from torch.utils.data import DataLoader

    import paceline
    from paceline.worker import placement

    rank, joins = common.launched_address(), placement.current.life
    if order.get("apart"):
        os.environ["PACELINE_HOST"] = str(rank)
    fresh, folder = order["phase"] == "fresh", Path(order["folder"])

    def note(label: str) -> None:
        (folder / f"{label}-{rank}.peak").write_text(str(_status("VmHWM") - before))

    torch.optim.AdamW([torch.zeros(1)])  # its imports are not the model's memory
    before, turns = _status("VmRSS"), itertools.count(1)  # a plain counter would be resumed
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)])
    optimizer = torch.optim.AdamW(model.parameters())
    keep = {"average": AveragedModel(model)} if order.get("average") else {}
    loader = DataLoader(torch.randn(8 * _PIECES, _WIDTH), 8)
    strategy = common.with_every_worker(order.get("strategy"))
    with paceline.join(model, optimizer, keep=keep, strategy=strategy) as run:
        for _ in run.epochs(2 if fresh else 1000):
            for x in run.batches(loader):
                loss = model(x).pow(2).mean()
                loss.backward()
                if order.get("own_step"):
                    optimizer.step()
                    optimizer.zero_grad()
                else:
                    run.step(loss)
                if (turn := next(turns)) == _PIECES + 2:
                    note("fresh" if fresh else "join" if joins else "resume")
                if rank == 1 and turn == _PIECES + 3 and not (fresh or joins):
                    os.kill(os.getpid(), signal.SIGKILL)
            if run.is_main and (folder / "join-1.peak").exists():
                note("source")
                run.stop()


if __name__ == "__main__":
    _train(json.loads(sys.argv[1]))
