"""The launcher holds several descriptors for each process."""

import resource
import subprocess
import sys

from paceline.launcher import machine

LAUNCH = """
import resource, sys
from paceline.cli import main

resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
sys.exit(main(["run", "--workers", "5", "script.py"]))
"""


def test_a_low_soft_limit_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
        with machine.many_open_files():
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(before[1], 65_536)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_low_hard_limit_is_explained(tmp_path):
    (tmp_path / "script.py").touch()
    command = [sys.executable, "-c", LAUNCH]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2 and "ulimit -Hn" in run.stderr and "Traceback" not in run.stderr
