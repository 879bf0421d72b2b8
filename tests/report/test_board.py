"""`--tensorboard`, read back by TensorBoard."""

import shutil
import subprocess
import sys
import time

import pytest
import torch
import torch._dynamo  # or every launch would import it
from torch.utils.data import DataLoader

import paceline
from paceline import cli
from paceline.report.board import Board

pytest.importorskip("tensorboard")  # an extra, which the tests on a GPU do without

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def train(shift):
    """The weight stays 0, so batch n of an epoch has the loss 4n + 1.5 + shift."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with paceline.join(model, optimizer, evaluate=lambda _: {"score": 0.25}) as run:
        for _ in run.epochs(2):
            for x in run.batches(DataLoader(torch.arange(12.0)[:, None], 4)):
                time.sleep(0.06)  # so that each update has a point of its own
                loss = (model(x) + x + shift).mean()
                loss.backward()
                run.step(loss, twice=2 * loss)


def test_a_run_and_its_resumption_make_one_curve(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = {"workers": 2, "out": tmp_path, "checkpoint_every": "4steps", "resume": True}
    paceline.launch(lambda: train(0), tensorboard=True, **flags)
    found = scalars(tmp_path / "tensorboard")
    losses = list(enumerate([1.5, 5.5, 9.5] * 2, 1))
    assert found["train/loss"] == losses
    assert found["train/twice"] == [(step, 2 * loss) for step, loss in losses]
    assert found["epoch/loss"] == [(3, 5.5), (6, 5.5)]
    assert {(0, 0.25), (3, 0.25), (6, 0.25)} <= set(found["evaluation/score"])
    assert {value for _, value in found["run/workers"]} == {2}
    assert all(0 < value < 4 / 0.05 for _, value in found["run/samples_per_second"])

    first, *later = sorted((tmp_path / "checkpoints").iterdir())
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    kept = int(first.name.rpartition("-")[2])
    assert kept < 6
    paceline.launch(lambda: train(100), tensorboard=True, **flags)
    expected = [(step, loss + 100 * (step > kept)) for step, loss in losses]
    assert scalars(tmp_path / "tensorboard")["train/loss"] == expected


def update(steps, seconds, loss, weight):
    piece = {"samples": 1, "weight": weight, "staleness": 0, "sums": {"loss": loss * weight}}
    piece["arrived"] = seconds
    return {"event": "update", "time": seconds, "steps": steps, "contributions": [piece]}


def test_fast_updates_share_a_point(tmp_path):
    board = Board(tmp_path / "board")
    board.record([update(1, 0.01, 1.0, 3), update(2, 0.06, 5.0, 1), update(3, 0.07, 7.0, 1)])
    assert scalars(tmp_path / "board")["train/loss"] == [(2, 2.0)]  # while the run goes on
    board.record([{"event": "end", "time": 0.08}])
    board.close()
    assert scalars(tmp_path / "board")["train/loss"] == [(2, 2.0), (3, 7.0)]


def test_a_failure_to_write_is_told_once(tmp_path, capsys):
    (tmp_path / "board").touch()
    board = Board(tmp_path / "board")
    for step in (1, 2):
        board.record([update(step, step, 1.0, 1)])
    assert capsys.readouterr().err.count("end here") == 1


def test_the_launcher_needs_no_torch_for_it(tmp_path):
    program = (
        "import pathlib, sys; from paceline.report.board import Board; "
        f"Board(pathlib.Path(sys.argv[1])).record([{update(1, 1.0, 1.0, 1)}]); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert scalars(tmp_path)["train/loss"] == [(1, 1.0)]


@pytest.mark.parametrize(
    ("flags", "message"), [([], "with --out"), (["--out", "a"], "pip install 'tensorboard>=")]
)
def test_refusals(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert cli.main(["run", "--tensorboard", *flags, __file__]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
