"""What pip makes of this tree, as a newcomer would use it."""

import importlib.metadata
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from manual.pages import PAGES

from paceline import cli
from paceline.errors import UsageError
from paceline.extras import EXTRAS

ROOT = Path(__file__).parent.parent


def test_the_install_lines_are_those_of_the_extras():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS.values()) == {
        (extra, requirement)
        for extra, requirements in declared["optional-dependencies"].items()
        for requirement in requirements
        if extra not in ("examples", "dev", "bench")
    }


@pytest.mark.parametrize(("installed", "recipe"), [(True, "digits"), (False, "synthetic")])
def test_the_demo_needs_no_extra(installed, recipe, monkeypatch, capsys):
    jobs = []
    monkeypatch.setattr(cli.demo, "run_job", lambda job: jobs.append(job) or 0)
    if not installed:
        monkeypatch.setitem(sys.modules, "sklearn", None)
    assert cli.main(["demo"]) == 0
    assert [job.program for job in jobs] == [f"paceline.recipes.{recipe}"]
    assert ("pip install 'scikit-learn>=" in capsys.readouterr().err) != installed


class Environment:
    """A new one. It borrows torch's own files, which are large, but none of its dependencies."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        torch = importlib.metadata.distribution("torch")
        for name in {file.parts[0] for file in torch.files} - {"..", "__pycache__"}:
            (self.packages / name).symlink_to(torch.locate_file(name))

    def run(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"PIP_NO_COMPILE": "0"}  # pip reads the value as that of --compile
        command = [self.folder / "venv" / "bin" / program, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def demo(self, least):
        said = self.run("paceline", "demo")
        assert float(re.search(r"test accuracy: ([\d.]+)%", said)[1]) > least, said
        return said


@pytest.fixture
def checkout(tmp_path):
    """The working tree, as a repository of its own, so that no earlier build can help."""
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init -q", "add .", "commit -qm all", "clean -qfdx"):
        subprocess.run([*git, *command.split()], cwd=copy, check=True)
    return copy


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git", "readme"])
def test_an_installed_paceline_runs_its_demo(source, checkout, tmp_path):
    shipped = {path.relative_to(checkout / "src") for path in checkout.glob("src/**/*.*")}
    assert {Path("paceline/py.typed"), Path("paceline/report/page/style.css")} < shipped
    new = Environment(tmp_path)
    if source == "wheel":
        new.run("pip", "wheel", "--no-deps", checkout)
        new.run("pip", "install", *tmp_path.glob("paceline-*.whl"))
    elif source == "git":
        new.run("pip", "install", f"git+file://{checkout}")
    else:
        assert PAGES["README.md"].blocks("sh")[0] == "pip install .\npaceline demo\n"
        new.run("pip", "install", checkout)
    shutil.rmtree(checkout)
    new.run("pip", "check")
    assert [path for path in shipped if not (new.packages / path).is_file()] == []

    advice = re.search(r"Run: (pip install .*)", new.demo(least=70))
    if source == "wheel":
        new.run(*shlex.split(advice[1]))
        assert "pip install" not in new.demo(least=95)


def test_no_two_classes_have_one_name():
    sources = (ROOT / "src").rglob("*.py")
    found = (re.findall(r"^class ([A-Z]\w*)", file.read_text(), re.M) for file in sources)
    counts = Counter(name for names in found for name in names)
    assert counts and [name for name, count in counts.items() if count > 1] == []


def test_a_torch_that_has_moved_a_private_name_is_refused_with_the_fix(monkeypatch):
    monkeypatch.delattr("torch._C._storage_Use_Count")
    with pytest.raises(UsageError, match=r"_storage_Use_Count.*pip install 'torch"):
        runpy.run_path(ROOT / "src/paceline/torch_internals.py")


def test_what_only_linux_has_is_in_one_module():
    calls = (
        r"memfd_create|eventfd\w*|pidfd\w*|epoll|EPOLL\w+|POLLRDHUP|prctl|sched_\w+|pipe2|splice"
    )
    calls += r"|posix_fa\w+|malloc_trim|MADV_REMOVE|O_TMPFILE|O_PATH|SO_PEERCRED|unshare|setns"
    calls += r"|TCP_(INFO|CONGESTION|KEEPIDLE|USER_TIMEOUT|QUICKACK|CORK)"
    pattern = re.compile(rf"""(?<!linux)\.({calls})\b|["']/?(proc|sys)/""")
    sources = (ROOT / "src" / "paceline").rglob("*.py")
    assert [file.name for file in sources if pattern.search(file.read_text())] == ["linux.py"]
