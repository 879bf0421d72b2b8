"""The manual's examples, as a newcomer would try them."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from live import warm
from manual.pages import PAGES, TASKS, every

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


def build_model():
    hidden = [nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(32, 5))


x = torch.randn(4096, 20)
dataset = TensorDataset(x, x[:, :5].argmax(1))
loader = DataLoader(dataset, batch_size=128, shuffle=True)
model = build_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


def validate(model):
    model(dataset.tensors[0])


"""
EPILOGUE = """
if run.is_main:
    print("last loss", run.metrics["loss"])
"""
TRAINER_EPILOGUE = 'print("last loss", trainer.evaluate(data)["eval_loss"])\n'
OPEN_ITERATOR = """\
def get_batch():
    return dataset[torch.randint(len(dataset), (64,))]


run = paceline.join(model, optimizer)
batches = iter(run.batches(iter(get_batch, None)))
x, y = next(batches)
F.cross_entropy(model(x), y).backward()
optimizer.step()
"""
LEARNT = 1.0  # a guess has a loss of 1.6


def whole(block):
    return block if block.startswith("import torch") else PREAMBLE + block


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
            script = PAGES["README.md"].blocks("python")[0]
            exec(script[script.index("for epoch") :], names)
    assert run is None or run.metrics["loss"] < LEARNT


@pytest.mark.parametrize("name", every("toml"))
def test_toml_is_a_cluster_file(name, tmp_path):
    (tmp_path / "lab.toml").write_text(every("toml")[name])
    assert read_cluster(tmp_path / "lab.toml").workers


class Terminal:
    """A folder that is also the user's home, and the commands that are typed in it."""

    def __init__(self, folder):
        self.folder, self.head = folder, None
        self.variables = {name: str(folder) for name in ("TEST_FOLDER", "HOME")}
        self.variables |= {"XDG_CACHE_HOME": str(folder / ".cache"), "CUDA_VISIBLE_DEVICES": ""}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"

    def enter(self, line):
        """Returns what the command has printed. A head goes on beside the later commands."""
        program, *words = shlex.split(re.sub(r"[\d.]*:7000", self.address, line), comments=True)
        if program == "export":
            name, path = words[0].replace("~", str(self.folder)).split("=")
            self.variables[name] = shutil.copy(self.folder / ".cache/paceline/secret", path)
            return ""
        if program == "paceline" and "--listen" not in words:
            status = warm.run(words, self.folder, self.variables, cold=False)
            assert status == 0, (line, (self.folder / "stderr").read_text())
            return (self.folder / "stdout").read_text() + (self._wait() if self.head else "")
        start = {"python": [], "paceline": ["-m", "paceline"]}[program]
        self.head = subprocess.Popen(
            [sys.executable, *start, *words],
            cwd=self.folder,
            env=os.environ | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if "--listen" not in words:
            return self._wait()
        assert any("--join" in said for said in self.head.stdout)
        return ""

    def _wait(self):
        said, _ = self.head.communicate()
        assert self.head.returncode == 0, said
        self.head = None
        return said


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["README.md", *TASKS])
def test_a_pages_commands_run(name, tmp_path):
    """In order and in one folder, on the last script above them, or else on the README's."""
    terminal, script, losses = Terminal(tmp_path), PAGES["README.md"].blocks("python")[0], []
    try:
        for language, text in PAGES[name].fences:
            assert language in ("python", "sh")
            if language == "python":
                script = text
            elif not text.startswith("pip install"):  # which tests/test_package.py runs
                ending = EPILOGUE if "paceline.join" in script else TRAINER_EPILOGUE
                (tmp_path / "train.py").write_text(whole(script) + ending)
                said = "".join(map(terminal.enter, text.splitlines()))
                losses += map(float, re.findall(r"last loss (\S+)", said))
    finally:
        if terminal.head:
            terminal.head.terminate()
            terminal.head.communicate()
    assert max(losses, default=0) < LEARNT
    assert losses or name == "docs/differences.md"  # `check` shows none of the script's output


@pytest.mark.parametrize("line", ["dist.init_process_group('gloo')", "os.environ['LOCAL_RANK']"])
def test_a_script_that_still_sets_up_ddp_is_sent_to_the_manual(line, tmp_path):
    (tmp_path / "train.py").write_text(f"import os\nimport torch.distributed as dist\n{line}\n")
    assert warm.run(["run", "train.py"], tmp_path, {"TEST_FOLDER": str(tmp_path)}, cold=False) == 1
    assert "as docs/first-run.md shows" in (tmp_path / "stderr").read_text()


def test_a_script_that_ends_with_its_iterator_open_ends_quietly(tmp_path):
    """As the manual has it for nanoGPT."""
    (tmp_path / "train.py").write_text(PREAMBLE + OPEN_ITERATOR)
    assert Terminal(tmp_path).enter("python train.py") == ""


def test_the_readme_lists_seven_tasks():
    assert len(TASKS) == 7
