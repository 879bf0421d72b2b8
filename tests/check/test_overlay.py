"""The same operations on a real folder and under the overlay must show a script the same files."""

import contextlib
import glob
import gzip
import logging
import multiprocessing
import os
import random
import shutil
import sqlite3
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.check.overlay import Overlay

NAMES = ["a", "b", "old", "old/best", "old/new", "old/deep", "old/deep/log", "new", "new/a"]


def contents(folder="."):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def furnished(folder):
    (folder / "old" / "deep").mkdir(parents=True)
    for name in ("a", "old/best", "old/deep/log"):
        (folder / name).write_text(name)
    return folder


def in_a_fork(function, folder, overlay=None):
    def life():
        os.chdir(folder)
        if overlay:
            overlay()
        theirs.send(function())

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=life)
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


@pytest.fixture
def both(tmp_path):
    def run(function):
        plain, covered = furnished(tmp_path / "plain"), furnished(tmp_path / "covered")
        before, scratch = contents(covered), tmp_path / "scratch"
        found = in_a_fork(function, covered, lambda: Overlay(scratch / "1", scratch, id).install())
        assert contents(covered) == before
        assert found == in_a_fork(function, plain)
        return found

    return run


def append(name):
    with open(name, "a") as file:
        file.write("more")


OPERATIONS = [
    lambda a, b: Path(a).write_text(b),
    lambda a, b: append(a),
    lambda a, b: Path(a).touch(exist_ok=False),
    lambda a, b: Path(a).read_text(),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: os.replace(a, b),
    lambda a, b: shutil.copy(a, b),
    lambda a, b: sorted(os.listdir(a)),
    lambda a, b: sorted(glob.glob("*/*")),
]


@pytest.mark.parametrize("seed", range(3))
def test_random_operations(both, seed):
    def operate():
        draw, seen = random.Random(seed), []
        for _ in range(150):
            number, names = draw.randrange(len(OPERATIONS)), draw.sample(NAMES, 2)
            try:
                result = OPERATIONS[number](*names)
            except OSError:
                result = "refused"
            seen.append((number, names, result, contents()))
        return seen

    assert 20 < sum(result != "refused" for _, _, result, _ in both(operate)) < 140


def test_libraries_read_what_they_have_written(both):
    def save_and_load():
        tensor = torch.arange(3.0)
        torch.save(tensor, "old/best")
        save_file({"t": tensor}, Path("a"))
        np.save("old/array", tensor.numpy())
        with gzip.open("old/z", "wt") as file:
            file.write("text")
        with tarfile.open("old/t", "w") as archive:
            archive.add("old/deep/log")
        with contextlib.closing(sqlite3.connect("old/db")) as database:
            database.execute("create table t (a)")
        with tempfile.NamedTemporaryFile(dir="old", delete=False) as draft:
            draft.write(b"whole")
        os.replace(draft.name, "b")
        logging.FileHandler("old/deep/log").emit(logging.makeLogRecord({"msg": "!"}))
        os.symlink(os.path.abspath("old/deep/log"), "latest")
        append("latest")
        loaded = torch.load("old/best", mmap=True), load_file("a")["t"], np.load("old/array.npy")
        texts = [Path(name).read_text() for name in ("b", "old/deep/log")]
        return [each.tolist() for each in loaded], texts, sorted(contents())

    assert both(save_and_load)[:2] == ([[0, 1, 2]] * 3, ["whole", "old/deep/log!\nmore"])


def test_libraries_that_are_imported_later(both):
    pytest.importorskip("tensorboard")

    def log():
        from tokenizers import Tokenizer, models
        from torch.utils.tensorboard import SummaryWriter

        Tokenizer(models.BPE()).save("a")
        with SummaryWriter("runs/one") as writer:
            writer.add_scalar("loss", 1.0, 0)
        return len(os.listdir("runs/one")), Tokenizer.from_file("a").get_vocab_size()

    assert both(log) == (1, 0)


def test_downloads_and_caches_are_kept(tmp_path, monkeypatch):
    folder, scratch = furnished(tmp_path / "project"), tmp_path / "scratch"
    monkeypatch.setenv("HF_HOME", str(cache := tmp_path / "cache"))

    def download():
        os.makedirs("data")
        urllib.request.urlretrieve((folder / "a").as_uri(), "data/set")
        cache.mkdir()
        (cache / "model").write_text("weights")
        return Path("data/set").read_text()

    assert in_a_fork(download, folder, lambda: Overlay(scratch / "1", scratch, id).install()) == "a"
    assert (folder / "data/set").read_text() == "a"
    assert (cache / "model").read_text() == "weights"
