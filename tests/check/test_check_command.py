"""`paceline check`, on a script whose faults are known because they were put there."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from live import warm

SCRIPT = str(Path(__file__).with_name("train.py"))


@pytest.fixture
def check(tmp_path):
    """Each check must leave the script's folder as it was, and nothing in the temporary one."""
    best = tmp_path / "project" / "out" / "best.pt"
    best.parent.mkdir(parents=True)
    best.write_text("of a real run")

    with tempfile.TemporaryDirectory() as temporary:  # a short path, for Unix sockets

        def run(*faults, flags=()):
            environment = {"TEST_FOLDER": str(best.parents[1]), "TMPDIR": temporary}
            environment["HANGING"] = str(tmp_path / "hanging")
            status = warm.run(["check", *flags, SCRIPT, *faults], tmp_path, environment, False)
            return status, "".join((tmp_path / name).read_text() for name in ("stdout", "stderr"))

        run.temporary = temporary
        yield run
        assert [name for name in os.listdir(temporary) if "torchinductor" not in name] == []
    assert [*best.parents[1].rglob("*")] == [best.parent, best]
    assert best.read_text() == "of a real run"


def test_an_ordinary_script_passes(check):
    status, said = check(flags=["-n", "2"])
    assert status == 0, said
    for phrase in (
        "12 steps, in 3 loops",
        "2 workers    the weights agree",
        "killed and joined again, and no sample was lost",
        "resumed after step 6, and the weights agree",
        "Dropout was off",
        "Batch norm normalised",
        "Each sample was augmented",
        "Random tensors",
        "2 processes write out/summary.json, at train.py:",
    ):
        assert phrase in said
    assert "best.pt" not in said


def test_a_constant_factor_is_named(check):
    status, said = check("divided", flags=["-n", "2", "--steps", "3"])
    assert status == 1, said
    assert "FAILED: at step 1 the gradient of" in said
    assert "the whole gradient is 0.5 times" in said


@pytest.mark.parametrize(
    ("faults", "flags", "status", "phrases"),
    [
        ("run.step loaders", "", 0, ["joined again, and the weights agree"]),
        ("bf16", "", 0, ["3 workers    the weights agree"]),
        ("bf16 divided", "", 1, ["at step 1 the gradient", "is 0.33"]),
        ("accumulate", "", 0, ["3 workers    the weights agree"]),
        ("", "--strategy async", 0, ["not compared", "under sync   one worker was stopped"]),
        ("", "--compress fp16", 0, ["not compared"]),
        ("forgetful", "", 1, ["a resume     FAILED", "the learning rate", "keep="]),
        ("forgetful", "--strategy async", 1, ["under sync   FAILED", "the learning rate"]),
        ("drifting", "", 1, ["a resume     FAILED", "the data. batch[0]"]),
        ("own-loss", "", 1, ["after step 4 6.weight differs", "between two epochs"]),
        ("numpy", "", 3, ["no verdict", "cannot make equal"]),
        ("crash", "", 1, ["3 workers    FAILED", "too few rows", "train.py"]),
        ("second-optimizer", "", 1, ["FAILED", "an optimizer that join was not given"]),
        ("no-join", "", 1, ["without a call of paceline.join"]),
        ("hang", "--timeout 15s", 1, ["no step for 15 s", "It stood here", "train.py"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verdicts(check, faults, flags, status, phrases):
    found, said = check(*faults.split(), flags=flags.split())
    assert found == status, said
    assert [phrase for phrase in phrases if phrase not in said] == [], said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(check, tmp_path, number):
    cache = tmp_path / "cache"  # where the script may write
    cache.mkdir()
    hanging = cache / "hanging"
    environment = {"TMPDIR": check.temporary, "HANGING": str(hanging), "XDG_CACHE_HOME": cache}
    command = subprocess.Popen(
        [sys.executable, "-m", "paceline", "check", SCRIPT, "hang"],
        cwd=tmp_path / "project",
        env=os.environ | environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not hanging.exists() and command.poll() is None:
            time.sleep(0.05)
        processes = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
        assert command.wait(30) == 128 + number
    finally:
        command.kill()
    assert len(processes) > 3
    assert [each for each in processes if each.is_running()] == []
