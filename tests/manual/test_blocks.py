"""The manual's examples, as a newcomer would try them."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from live import warm
from manual.pages import PAGES, every

from paceline.cluster.file import read_cluster
from paceline.codecs import CODECS
from paceline.strategies import STRATEGIES

PREAMBLE = """\
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline

x = torch.randn(4096, 20)
dataset = TensorDataset(x, x[:, :5].argmax(1))
loader = DataLoader(dataset, batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


def validate(model):
    model(dataset.tensors[0])


"""
EPILOGUE = """
if run.is_main:
    print("last loss", run.metrics["loss"])
"""
LEARNT = 1.0  # a guess has a loss of 1.6
NEEDS_OTHERS = {"--listen", "--join", "--ray", "--etcd", "status"}
LONG = {"--parallel", "--compress", "--cluster", "compare", "plan", "demo"}


def whole(block):
    return block if re.search(r"^import paceline$", block, re.M) else PREAMBLE + block


@pytest.mark.parametrize("name", every("python"))
def test_python_runs(name, tmp_path, monkeypatch):
    block = every("python")[name]
    monkeypatch.chdir(tmp_path)
    if "paceline.launch(" in block:
        subprocess.run([sys.executable, "-c", whole(block)], check=True)
        return
    (tmp_path / "runs" / "a").mkdir(parents=True)
    saving = 'safetensors.torch.save_model(model, "runs/a/model.safetensors")\n'
    with mock.patch.dict(STRATEGIES), mock.patch.dict(CODECS), torch.random.fork_rng([]):
        torch.manual_seed(0)
        exec(PREAMBLE + saving, {})
        exec(whole(block), names := {"__name__": "__main__"})
        if (run := names.get("run")) and "run.batches" not in block:
            loop = PAGES["docs/scripts.md"].blocks("python")[0]
            exec(loop.partition("\n")[2], names)
    assert run is None or run.metrics["loss"] < LEARNT


@pytest.mark.parametrize("name", every("toml"))
def test_toml_is_a_cluster_file(name, tmp_path):
    (tmp_path / "lab.toml").write_text(every("toml")[name])
    assert read_cluster(tmp_path / "lab.toml").workers


@pytest.mark.timeout(900)
@pytest.mark.parametrize("which", ["short", "all"])
def test_the_readmes_commands_run_on_its_script(which, tmp_path):
    """In their order, and in one folder, since a report needs the runs before it."""
    (tmp_path / "lab.toml").write_text(PAGES["docs/clusters.md"].blocks("toml")[0])
    variables = {"TEST_FOLDER": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    left_out = NEEDS_OTHERS | (LONG if which == "short" else set())
    commands = [words for words in PAGES["README.md"].commands if not left_out & set(words)]
    assert any(words[:2] == ["paceline", "run"] for words in commands)
    for number, (program, *words) in enumerate(commands):
        page = "docs/parallel.md" if "--parallel" in words else "README.md"  # for run.backward
        (tmp_path / "train.py").write_text(whole(PAGES[page].blocks("python")[0]) + EPILOGUE)
        if program == "paceline" and which == "short":
            (output := tmp_path / str(number)).mkdir()
            status = warm.run(words, output, variables, cold=False)
            said, errors = ((output / name).read_text() for name in ("stdout", "stderr"))
        else:
            command = [sys.executable, *["-m", "paceline"] * (program == "paceline"), *words]
            options = {"cwd": tmp_path, "env": os.environ | variables, "text": True}
            done = subprocess.run(command, capture_output=True, **options)
            status, said, errors = done.returncode, done.stdout, done.stderr
        assert status == 0, (words, errors)
        if words[0] in ("train.py", "run", "simulate") and "train.py" in words:
            assert float(re.search(r"last loss (\S+)", said)[1]) < LEARNT, words
