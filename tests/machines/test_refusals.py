"""Each mistake has its own message, and a head is none the worse for any."""

import socket
import subprocess
import sys

import pytest
from machines.conftest import SECRET

from paceline import cli
from paceline.launcher import enrolment
from paceline.net import handshake, secret


@pytest.fixture
def refused(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PACELINE_SECRET", SECRET)
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "other.py"):
        (tmp_path / name).write_text("pass\n")

    def run(command, status=2):
        assert cli.main(command.split()) == status
        return capsys.readouterr().err

    return run


def test_a_joiner_is_told_what_is_wrong(world, refused, monkeypatch):
    head = world.head("-n 1")
    join = f"run --join {head.address}"
    assert "runs another job: its script is train.py, not other.py" in refused(f"{join} other.py")
    assert "runs another job: its train.py has other contents" in refused(f"{join} train.py")
    script = head.folder / "train.py"
    assert "its script's arguments are none, not --lr 1" in refused(f"{join} {script} --lr 1")
    with monkeypatch.context() as patch:
        patch.setenv("PACELINE_SECRET", SECRET[::-1])
        for command in (f"{join} {script}", f"status {head.address}"):
            assert "has another secret" in refused(command)
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "__version__", "0.0.0")
        assert "runs another version of paceline" in refused(f"{join} {script}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"nothing listens at {nowhere}" in refused(f"status {nowhere}")
        with monkeypatch.context() as patch:
            patch.setattr(enrolment, "_LONGEST_WAIT", 0.0001)
            said = refused(f"run --join {nowhere} {script}", status=1)
        assert said.count("keeps calling the head") == 1
        assert (
            f"error: the head has not answered for 0.0001 h: nothing listens at {nowhere}" in said
        )
    assert "the port is in use" in refused(f"run --listen {head.address} {script}")
    head.says("is turned away", times=3)

    check = "import sys; from paceline.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check, "status", head.address], check=True)
    world.ends_as_plain(head)
    assert "is listening: it has ended" in refused(f"status {world.run}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run -n 0 train.py", "unless --listen"),
        ("run --listen 7000 train.py", "is not HOST:PORT"),
        ("run --listen localhost:0 --cluster lab.toml train.py", "--cluster paces"),
        ("run --join localhost:1 --strategy async train.py", "--strategy is for the head"),
        ("run --join localhost:1 --listen localhost:0 train.py", "--listen is for the head"),
        ("run --join localhost:1 --trust-network train.py", "--trust-network is for the head"),
        ("run --join localhost:1 -n 0 train.py", "no worker"),
        ("status .", "holds no run"),
        ("status runs/a", "neither a run's folder nor HOST:PORT"),
    ],
)
def test_flags_that_make_no_sense(refused, command, message):
    assert message in refused(command)


def test_beyond_loopback_a_joiner_needs_a_secret(refused, monkeypatch, tmp_path):
    monkeypatch.delenv("PACELINE_SECRET")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(secret, "is_loopback", lambda host: False)
    assert "the run needs a secret" in refused("run --join 127.0.0.1:1 train.py")
