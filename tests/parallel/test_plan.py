"""`paceline plan`, as a user runs it."""

import re
import shlex
import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch, paceline
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

mode = sys.argv[1]
with torch.device("meta" if mode == "meta" else "cpu"):
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten(), *blocks)
loader = DataLoader(TensorDataset(torch.randn(512, 1, 256), torch.arange(512) % 256), 256)
optimizer, loss_fn = torch.optim.AdamW(model.parameters()), nn.functional.cross_entropy
print("the script's own")
try:
    with paceline.join(model, optimizer, parallel="hybrid" if mode == "own" else None) as run:
        for x, y in run.batches(loader):
            if mode == "plain":
                (loss := loss_fn(model(x), y)).backward()
            else:
                loss = run.backward(x, y, loss_fn=loss_fn)
            run.step(loss)
finally:
    open("saved", "w").close()
"""
LAB = '[workers.fast]\nmemory = "{0}"\n[workers.slow]\nspeed = 0.25\nmemory = "{0}"\n'


@pytest.fixture
def paceline(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "lab.toml").write_text(LAB.format("1G"))
    (tmp_path / "small.toml").write_text(LAB.format("3 MiB"))

    def call(line, status=0):
        command = [sys.executable, "-m", "paceline", *shlex.split(line)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout if status == 0 else done.stderr

    return call


def test_the_printed_command_runs_the_plan_and_planning_writes_nothing(paceline, tmp_path):
    before = set(tmp_path.iterdir())
    text = paceline("plan --parallel pipeline --cluster lab.toml train.py 'a b'")
    assert set(tmp_path.iterdir()) == before and "script's own" not in text
    assert re.search(r"1 \(slow\) .* of 1 GiB", text) and "bubble" in text
    assert float(re.search(r"the even cut +\S+ m?s +(\S+)", text)[1]) > 1.3
    command = text.splitlines()[-1]
    assert re.fullmatch(
        r"paceline run --cluster lab.toml --parallel \S+cut=\S+ train.py 'a b'", command
    )
    paceline(command.removeprefix("paceline "))
    assert (tmp_path / "saved").exists()


def test_the_scripts_own_split_is_planned_with_its_bytes(paceline):
    text = paceline("plan train.py own")
    assert "by columns" in text and text.endswith(
        "paceline run -n 2 --parallel hybrid train.py own\n"
    )
    # Seven sums of 256 x 256 floats, and half as much twice at the boundary.
    assert re.search(r"^  1 .* 2 MiB$", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--parallel pipeline --cluster small.toml train.py x", "has 3 MiB.* 8.03 MiB in all"),
        ("--parallel tensor --cluster small.toml train.py x", "does not fit.*has 3 MiB"),
        ("--parallel pipeline train.py plain", "without run.backward"),
        ("--parallel pipeline -n 3 train.py x", "-n"),
        ("-n 3 train.py own", "-n"),
        ("--parallel hybrid --trial train.py x", "for a model that is whole"),
    ],
)
def test_what_cannot_be_planned_is_explained(paceline, line, words):
    assert re.search(words, paceline(f"plan {line}", status=2))


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_a_model_on_the_meta_device_is_planned_at_its_full_size(paceline, split):
    line = f"plan --parallel {split} --cluster small.toml train.py meta"
    assert re.search("has 3 MiB", paceline(line, status=2))
    assert "one device" in paceline(line.replace("small", "lab"))
