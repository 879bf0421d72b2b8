"""A job that trains until the benchmark has seen enough. As a script, this is what is launched."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks import common
from benchmarks.board import Board

_STEPS = {"tiny_mlp": 4000, "wide_mlp": 2000}  # of an epoch


@contextmanager
def started(command: Sequence[object], **environment: str) -> Iterator[Board]:
    """Run Python with these arguments, in which `{}` stands for the board's folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        board, log = Board(folder), f"{folder}/output"
        with open(log, "w") as output:
            process = subprocess.Popen(
                [sys.executable, *(str(word).replace("{}", folder) for word in command)],
                env=os.environ | common.ONE_THREAD | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            yield board
        except TimeoutError as error:
            with open(log) as output:
                raise SystemExit(f"{error}:\n{output.read()[-4000:]}") from None
        finally:
            process.kill()
            process.wait()


def command(workload: str, *flags: object, out: bool = True, apart: bool = False) -> list[object]:
    """Workers that are `apart` share no memory with anyone, as if on machines of their own."""
    flags += ("--out", "{}/run") * out + ("--max-restarts", 1000, "--seed", 0)
    return ["-m", "paceline", "run", *flags, "-m", __name__, "{}", workload, int(apart)]


def _train(folder: str, name: str, apart: str) -> None:
    from torch.nn.functional import cross_entropy

    import paceline
    from benchmarks import workloads
    from paceline.worker import placement

    board, workload, address = Board(folder), workloads.build(name), common.launched_address()
    if int(apart):
        os.environ["PACELINE_HOST"] = str(address)
    while placement.current.life and board.closed:
        time.sleep(0.01)
    board.sign(address)
    with paceline.join(workload.model, workload.optimizer) as run:
        for _ in run.epochs(1000):
            for x, y in run.batches(workload.loader(_STEPS[name])):
                board.obey(run.steps)
                run.step(run.backward(x, y, loss_fn=cross_entropy))
                board.reach(run.steps)


if __name__ == "__main__":
    _train(*sys.argv[1:])
