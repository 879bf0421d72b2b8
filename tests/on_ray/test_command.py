"""What is refused before Ray is imported."""

import sys

import pytest

from paceline.cli import main
from paceline.launcher.ray import head
from paceline.worker.job import Job


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").touch()
    (tmp_path / "outside.py").touch()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setitem(sys.modules, "ray", None)  # so no mistake here can start it
    for name in ("RAY_ADDRESS", "PACELINE_SECRET_FILE", "PACELINE_TLS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "project"


def refusal(capsys, command):
    try:
        status = main(["run", *command.split()])
    except SystemExit as ending:
        status = ending.code
    assert status == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--ray auto", "pip install 'ray>="),
        ("--ray local", "paceline starts no cluster itself"),
        ("--ray=", "paceline starts no cluster itself"),
        ("--ray localhost", "Give HOST:PORT"),
        ("--ray ray://localhost:10001", "must run on one of the cluster's nodes"),
        ("--ray auto -n 4:2", "write 2:4"),
        ("--ray auto -n 0:2", "at least 1 worker"),
        ("--ray auto -n 2:", "not a whole number"),
        ("--ray auto -n 4 --min-workers 2", "write -n MIN:MAX"),
        ("--ray auto --listen localhost:0", "Leave out --listen"),
        ("--ray auto --cpus 0", "not an amount"),
        ("--ray auto --cpus 1.5", "not an amount"),
        ("--ray auto --cpus inf", "not an amount"),
        ("--ray auto --gpus 2", "not an amount"),
        ("-n 1:2", "-n MIN:MAX is for a Ray cluster"),
        ("--listen localhost:0 -n 1:2", "-n MIN:MAX is for a Ray cluster"),
        ("--gpus 0", "--gpus is for a Ray cluster"),
    ],
)
def test_refusals(capsys, flags, phrase):
    assert phrase in refusal(capsys, f"{flags} train.py")


def test_rays_own_variable_cannot_make_it_start_a_cluster(capsys, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert "paceline starts no cluster itself" in refusal(capsys, "--ray auto train.py")


def test_a_script_that_would_not_be_shipped_is_refused(capsys):
    assert "../outside.py is outside it" in refusal(capsys, "--ray auto ../outside.py")


def test_a_run_in_the_working_directory_itself_keeps_only_its_own_files_back(project):
    job = Job(program="train.py", arguments=[], workers=1, seed=0, out=str(project))
    excludes = head.excludes(job)
    assert {"/checkpoints", "/logs", "/model.safetensors"} <= set(excludes)
    assert not {"/", "/.", "/train.py"} & set(excludes)
