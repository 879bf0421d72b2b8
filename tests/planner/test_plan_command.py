"""The real command, and what it measures against a live run. No time is asserted."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.cluster.description import Cluster
from paceline.sim.planner.choosing import measure
from paceline.worker.job import Job

SCRIPT = str(Path(__file__).with_name("planned.py"))
ENTRIES = 40 * 64 + 64 + 64 * 4 + 4


def paceline(folder, *words, status=0):
    command = [sys.executable, "-m", "paceline", *map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stderr
    return done


def rows_of(text):
    return {
        flags.strip(): (list(map(float, numbers.replace(",", "").split())), exact)
        for flags, numbers, exact in re.findall(
            r"^(--strategy .*?) {2,}((?:[\d.,]+ +){5})(yes|no)", text, re.MULTILINE
        )
    }


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    flags = ["-n", 2, "--strategy", "sync:via=server", "--compress", "fixed", "--out", "run"]
    return folder, paceline(folder, "run", *flags, SCRIPT, "saved")


def test_measured_bytes_are_those_of_a_live_run(live, tmp_path):
    job = Job(program=SCRIPT, arguments=[str(tmp_path / "saved")], workers=2, seed=0)
    profile = measure(job, Cluster.equal(2), [])
    assert not (tmp_path / "saved").exists()
    assert (profile.batch, profile.batches, profile.own) == (16, 7, ["compress"])
    assert [part for part, _ in profile.curve] == [3 / 16, 0.5, 1]
    assert "needs torch.optim.SGD" in profile.refused["sync+dgc"]
    options = {str(option.choice): option for option in profile.options}
    assert options["sync"].travel.traffic.sent(2) == 4 * ENTRIES
    assert options["sync+powersgd"].travel.traffic.sent(2) == 4 * (4 * (40 + 64) + 64 + 64 * 4 + 4)
    assert options["sync+factors"].travel.traffic.sent(2) == 4 * (8 * (40 + 64) + 64 + 64 * 4 + 4)

    events = list(map(json.loads, (live[0] / "run/events.jsonl").read_text().splitlines()))
    pieces = [piece for event in events for piece in event.get("contributions", ())]
    sent, received = (
        sorted(p[key] for p in pieces)[len(pieces) // 2] for key in ("sent", "received")
    )
    served = options["sync:via=server+fixed"]
    assert served.travel.size == pytest.approx(sent, rel=0.1)  # which has the frames too
    assert served.serving.reply_size == pytest.approx(received, rel=0.1)
    assert re.search(r"the workers' time: \d+% compute, \d+% exchange, \d+% codec", live[1].stderr)


def test_a_plan_from_a_run(live):
    out = paceline(live[0], "plan", "--from", "run", SCRIPT, "a b").stdout
    assert "2 workers on 2 hosts" in out and "Mbit/s" in out
    rows = rows_of(out)
    steps = [numbers[0] for numbers, _ in rows.values()]
    assert len(rows) > 15 and steps == sorted(steps)
    for (step, *parts), _ in rows.values():
        assert sum(parts) == pytest.approx(step, rel=0.02, abs=0.25)
    exact = [flags for flags, (_, exact) in rows.items() if exact == "yes"]
    assert {flags.removeprefix("--strategy ") for flags in exact} == {
        "sync --compress none",
        "sync --compress factors",
        "sync:via=server --compress none",
    }
    head = "paceline run -n 1 --listen HOST:PORT --min-workers 2"
    assert f"would:\n  {head} {exact[0]} {shlex.join([SCRIPT, 'a b'])}\n" in out
    assert "Left out, sync+dgc" in out and "hogwild" not in out


def test_trials(tmp_path):
    (tmp_path / "slow.toml").write_text('[workers]\ncount = 2\nbandwidth = "100 kbit/s"\n')
    out = paceline(tmp_path, "plan", "--cluster", "slow.toml", "--trial", SCRIPT, "saved").stdout
    assert "It would take about --strategy streaming-diloco:steps=" in out
    header, *rows = out[out.index("\nchoice") + 1 :].split("\n\n")[0].splitlines()
    assert "training loss" in header and len(rows) == 5
    assert rows[0].split()[:2] == ["sync+factors", "35"]
    assert {path.name for path in tmp_path.iterdir()} == {"slow.toml", "saved"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--from", "."], "is not a run"), (["--from", ".", "-n", 2], "Leave out -n")],
)
def test_refusals(tmp_path, flags, words):
    assert words in paceline(tmp_path, "plan", *flags, SCRIPT, status=2).stderr
