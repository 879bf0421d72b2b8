"""A process of a group runs out of memory. No run here has a restart to spare."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from parallel.splitting import mlp
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.parallel.exchange.member import GroupMember

PIPELINE = "pipeline:cut=even,micro_batches=1"


def train(parallel=None, short=None, order="run", room=5, own_step=False, dies=None):
    """The process `short` holds `room` rows from its third `order` on. Some targets are ignored,
    so pieces must be weighed by their counts."""
    torch.manual_seed(0)
    this, calls, method = mlp(), [], getattr(GroupMember, order)
    targets = torch.randint(3, (48,)).masked_fill(torch.rand(48) < 0.3, -100)
    loader = DataLoader(TensorDataset(torch.randn(48, 8).double(), targets), 16)
    rows = Path(f"rows-{address() // 2}")  # that the lead has been given

    def limited(*arguments):
        calls.append(None)
        if len(calls) == 3 and address() == dies:
            os.kill(os.getpid(), signal.SIGKILL)
        is_short = address() == short and (len(calls) >= 3 or Path("fired").exists())
        if is_short and int(rows.read_text()) > room:
            Path("fired").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return method(*arguments)

    if parallel:
        setattr(GroupMember, order, limited)
    optimizer = this.optimizer
    run = parallel and paceline.join(this.model, optimizer, parallel=parallel)
    for _ in run.epochs(2) if run else range(2):
        for x, y in run.batches(loader) if run else loader:
            if run:
                rows.with_suffix(".new").write_text(str(len(x)))
                rows.with_suffix(".new").replace(rows)
                loss = run.backward(x, y, loss_fn=F.cross_entropy)
            else:
                F.cross_entropy(this.model(x), y).backward()
            if run and not own_step:
                run.step(loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
    return this.model.state_dict()


def started(folder, processes, **options):
    flags = "--strategy", "sync:balance=false", "--checkpoint-every", "1steps"
    return launch(folder, train, processes, *flags, **options)


def assert_plain(run):
    torch.testing.assert_close(run.finished().results[0], train(), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("parallel", "processes", "short", "limits"),
    [
        (PIPELINE, 4, 3, [4]),
        ("tensor", 4, 2, [4]),
        ("tensor", 2, 1, [8, 4]),
        (PIPELINE, 2, 0, [8, 4]),
    ],
    ids=["follower", "lead", "lone follower", "lone lead"],
)
def test_the_group_lowers_its_limit_and_the_batch_is_done_again(
    tmp_path, parallel, processes, short, limits
):
    run = started(tmp_path, processes, parallel=parallel, short=short)
    assert_plain(run)
    assert [(e["worker"], e["rows"]) for e in run.events("limit")] == [
        (short // 2, rows) for rows in limits
    ]


def test_a_lone_survivor_weighs_the_lost_rows_and_gets_no_more_than_it_has_held(tmp_path):
    run = started(tmp_path, 4, parallel="tensor", short=1, room=8, dies=3)
    assert_plain(run)
    assert [each["worker"] for each in run.events("lost")] == [1]
    assert not (tmp_path / "fired").exists()


@pytest.mark.parametrize(
    "options",
    [{"short": 1, "order": "step"}, {"short": 0, "own_step": True}],
    ids=["in the step", "own step"],
)
def test_what_cannot_be_cut_is_an_error_that_names_the_fix(tmp_path, options):
    run = started(tmp_path, 2, parallel=PIPELINE, **options)
    run.failed_with("OutOfMemoryError", "more micro_batches=", "calls run.step")
    assert not run.events("limit")
