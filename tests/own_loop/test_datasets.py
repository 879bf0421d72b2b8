"""Streaming datasets of Hugging Face, from local files. The oracle is a plain loop."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live.interrupting import checkpoints, cut_power, die
from live.launching import launch
from own_loop.scripts.common import mlp, points
from torch.utils.data import DataLoader

import paceline

EPOCHS, ROWS, FILES, BATCH = 3, 45, 3, 8  # a batch has as many rows as a row has features
COLUMNS = [f"x{number}" for number in range(8)]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    x, y = (each.tolist() for each in points(ROWS).tensors)
    rows = [dict(zip(COLUMNS, x[n], strict=True), label=y[n], text=f"row {n}") for n in range(ROWS)]
    for number in range(FILES):
        own = rows[number::FILES]
        (tmp_path / f"{number}.json").write_text("\n".join(map(json.dumps, own)))
        with open(tmp_path / f"{number}.csv", "w") as file:
            writer = csv.DictWriter(file, list(own[0]))
            writer.writeheader()
            writer.writerows(own)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("datasets")
    return tmp_path


def with_features(row):
    return {"x": [row[name] for name in COLUMNS]}


def as_tensors(rows):
    x = torch.tensor([row["x"] for row in rows], dtype=torch.float64)
    return {"x": x, "label": torch.tensor([row["label"] for row in rows])}


def open_stream(kind):
    """Returns the dataset, and a function that gives an epoch's batches."""
    from datasets import load_dataset

    form = "csv" if kind in ("batch", "processes") else "json"
    files = [f"{number}.{form}" for number in range(FILES)]
    data = load_dataset(form, data_files=files, split="train", streaming=True, cache_dir="cache")
    data = data.shuffle(seed=3, buffer_size=20).map(with_features, remove_columns=COLUMNS)
    if kind == "iter":
        return data, lambda: data.iter(BATCH)
    if kind == "batch":
        data = data.batch(BATCH)
        return data, lambda: data
    if kind == "loader":
        loader = DataLoader(data := data.with_format("torch"), BATCH)
    else:
        options = {"num_workers": 2, "persistent_workers": kind == "persistent"}
        loader = DataLoader(data, BATCH, collate_fn=as_tensors, **options)
    return data, lambda: loader


KINDS = ["iter", "batch", "loader", "processes", "persistent"]


def train(kind, form="script", fault=None):
    torch.manual_seed(0)
    model, (data, batches) = mlp(), open_stream(kind)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    run = None if form == "plain" else paceline.join(model, optimizer)
    for epoch in run.epochs(EPOCHS) if run else range(EPOCHS):
        data.set_epoch(epoch)
        for batch in run.batches(batches()) if run else batches():
            if fault == "power":
                cut_power(run, 8)
            elif fault == "death":
                die(run, 1, 8)
            x = torch.as_tensor(batch["x"], dtype=torch.float64)
            (loss := F.cross_entropy(model(x), torch.as_tensor(batch["label"]))).backward()
            if form == "run":
                run.step(loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def assert_plain(run, kind):
    expected = train(kind, "plain")
    assert run.finished().results
    for result in run.results.values():
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_without_a_launcher_the_bits_are_the_same(folder, kind):
    torch.testing.assert_close(train(kind), train(kind, "plain"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_in_the_second_epoch_on_other_workers(folder, kind):
    arguments = {"environment": OFFLINE, "kind": kind, "fault": "power"}
    launch(folder, train, 2, "--checkpoint-every", "8steps", **arguments)
    assert (folder / "fired-power").exists() and checkpoints(folder)[-1] == 8
    Path("resumed").touch()
    assert_plain(launch(folder, train, 3, "--resume", **arguments), kind)


@pytest.mark.parametrize("kind", ["iter", "processes"])
def test_under_run_step_a_worker_dies_and_another_joins(folder, kind):
    flags = "--max-restarts", 1, "--min-workers", 2
    arguments = {"environment": OFFLINE, "kind": kind, "form": "run", "fault": "death"}
    run = launch(folder, train, 2, *flags, **arguments)
    assert_plain(run, kind)
    assert (folder / "fired-1").exists() and len(run.results) == 2
