import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

from paceline.errors import UsageError
from paceline.recovery.checkpoint.lock import hold

HOLDER = """
import os, subprocess, sys
from pathlib import Path
from paceline.recovery.checkpoint.lock import hold

with hold(Path(sys.argv[1])):
    subprocess.Popen(["cat"], close_fds=False)
    if os.fork() == 0:
        print("held", flush=True)
    sys.stdin.read()
"""

RIVAL = """
import sys
from pathlib import Path
from paceline.recovery.checkpoint.lock import hold
from paceline.errors import UsageError

folder, turns = Path(sys.argv[1]), 0
while turns < 100:
    try:
        with hold(folder):
            (folder / "alone").mkdir()
            (folder / "alone").rmdir()
            turns += 1
    except UsageError as error:
        assert "in use" in str(error), error
"""


def test_a_holder_is_named_and_its_lock_dies_with_it_though_its_children_live(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        for _ in range(2):
            with pytest.raises(UsageError) as caught, hold(tmp_path):
                pass
            assert str(tmp_path) in str(caught.value)
            assert f"process {holder.pid} on {socket.gethostname()}" in str(caught.value)
        holder.kill()
        holder.wait()
        with hold(tmp_path):
            pass
    assert not os.listdir(tmp_path)


def test_rivals_never_hold_it_at_once(tmp_path):
    rivals = [subprocess.Popen([sys.executable, "-c", RIVAL, tmp_path]) for _ in range(3)]
    assert [rival.wait() for rival in rivals] == [0, 0, 0]


def test_a_folder_that_it_made_goes_if_it_ends_empty(tmp_path):
    with pytest.raises(KeyError), hold(tmp_path / "a"):
        raise KeyError
    with hold(tmp_path / "b"):
        (tmp_path / "b" / "result").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["b", "result"]


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(UsageError, match="not a folder"), hold(tmp_path / "a"):
        pass


def test_a_full_disk_does_not_stop_it(disk):
    folder, full = disk
    with full(0), hold(folder), pytest.raises(UsageError, match="in use"), hold(folder):
        pass


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="without locks"), hold(tmp_path):
        pass
