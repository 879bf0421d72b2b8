"""Tokens, the learning rate and machine names, from a script's batches to the view and the page."""

from pathlib import Path

import pytest
import torch
from live.launching import launch
from report.test_views import progress_of, steady, worker
from rich.console import Console
from torch.utils.data import DataLoader

import paceline
from paceline.report.page.document import write_report
from paceline.report.records import read_run
from paceline.report.terminal import panel
from paceline.report.view import View
from paceline.worker.readouts import TokenCounter

IDS = torch.arange(60).view(12, 5)
MASK = torch.arange(5) <= torch.arange(12)[:, None] % 5


@pytest.mark.parametrize(
    ("batch", "tokens"),
    [
        ({"input_ids": IDS, "attention_mask": MASK}, 33),
        ({"input_ids": IDS}, 60),
        ({"input_ids": IDS, "attention_mask": torch.ones(12, 1, 5, 5)}, 60),
        (({"attention_mask": MASK}, IDS), 33),
        ({"input_ids": [[1, 2]], "attention_mask": None}, 0),
        ((IDS, IDS), 0),
    ],
)
def test_tokens_are_counted_where_a_batch_shows_them(batch, tokens):
    counter = TokenCounter()
    counter.add(batch)
    assert (counter.take(), counter.take()) == (tokens, 0)


@pytest.mark.gpu
def test_nothing_waits_for_a_mask_on_a_gpu():
    counter, mask = TokenCounter(), MASK.cuda()
    counter.add({"attention_mask": mask})
    torch.cuda.synchronize()
    torch.cuda._sleep(10**10)
    counter.add({"attention_mask": mask})
    assert counter.take() == 33 and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert counter.take() == 33


def test_the_view_shows_them(capsys):
    def status(t):
        workers = [worker(0, 300 * t), worker(1, 100 * t)]
        for each, name in zip(workers, ("desktop", "laptop"), strict=True):
            each.tokens, each.process = 20 * each.samples, (name, 7)
        return steady(t, workers=workers, lr=2e-4)

    view, statuses = View(), list(map(status, range(12)))
    for each in statuses:
        view.update(each)
    view.finish(None, None)
    lines = capsys.readouterr().err
    assert "lr 0.0002, 400 samples/s, 8,000 tokens/s" in lines and "88,000 tokens" in lines
    assert "on desktop/laptop, shares 75%/25%" in lines
    Console(width=100).print(panel(progress_of(*statuses), 100, None))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[-3][2] == "tokens/s" and rows[-1] == ["1", "25%", "2,000", "laptop", "7"]


def train(driven):
    model = torch.nn.Embedding(60, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    rows = [{"input_ids": i, "attention_mask": m} for i, m in zip(IDS, MASK, strict=True)]
    with paceline.join(model, optimizer, batch_scheduler=scheduler if driven else None) as run:
        for batch in run.batches(DataLoader(rows, 4)):
            (loss := model(batch["input_ids"]).mean()).backward()
            if driven:
                run.step(loss)
            else:
                optimizer.step()
                scheduler.step()


@pytest.mark.parametrize("driven", [False, True])
def test_the_log_and_the_report_have_them(tmp_path, driven):
    launched = launch(tmp_path, train, 2, hosts="ab", driven=driven).finished()
    assert "12 samples, 33 tokens" in launched.stderr
    record = read_run(tmp_path / "run")
    assert record.updates.lr.tolist() == [0.5, 0.25, 0.125]
    assert record.machines == {0: ["a"], 1: ["b"]}
    assert record.tokens_per_second == pytest.approx(33 / record.duration)
    write_report([tmp_path / "run"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(each in page for each in ("tokens/s", "Learning rate against", ">a, b<", "b 1<"))


def test_an_older_log_has_none_of_them(tmp_path):
    write_report([Path(__file__).parents[1] / "live" / "format-1"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "samples/s" in page
    assert not any(each in page for each in ("tokens/s", "Learning rate", ">machines<"))
