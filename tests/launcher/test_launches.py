import json
import os
import pty
import re
import signal
from contextlib import suppress

import pytest
from live.interrupting import wait_for
from safetensors.numpy import load_file


def events_of(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]


def test_a_run_from_start_to_folder(launch):
    seed = 2**63 - 1
    run = launch(f"run -n 2 --strategy async --seed {seed} --out a SCRIPT train -n 7 --out b --")
    assert run.finish() == 0, run.err
    facts, folder = list(run.facts().values()), run.folder / "a"
    arguments = ["train", "-n", "7", "--out", "b", "--"]
    assert sorted(fact["role"] for fact in facts) == ["server", "worker", "worker"]
    for fact in facts:
        assert (fact["arguments"], fact["RANK"]) == (arguments, None)
        assert fact["draws"] == facts[0]["draws"]

    weights = load_file(folder / "model.safetensors")["weight"].tolist()
    assert run.out == f"out of 0\ntraining\nweights {weights}\n"
    assert "err of 0" in run.err
    assert "of 1" not in run.err
    assert "8 steps, 64 samples" in run.err
    log = (folder / "logs/worker-1.log").read_text()
    assert sorted(log.splitlines()) == ["err of 1", "out of 1"]

    settings = json.loads((folder / "settings.json").read_text())
    expected = {"format": 1, "workers": 2, "seed": seed, "arguments": arguments}
    assert settings.items() >= expected.items()
    header, *_, end = events_of(folder)
    assert (header["event"], header["format"]) == ("header", 1)
    assert (end["event"], end["finished"], end["steps"]) == ("end", True, 8)

    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    again = launch("run --out ../launch-0/a SCRIPT train")
    assert again.finish() == 2
    assert "never overwrites" in again.err
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_a_launch_that_raised_before_join_can_be_retried_with_stagger(launch, tmp_path):
    failed = launch("run -n 3 --out ../a SCRIPT early")
    assert failed.finish() == 1
    assert failed.err.count("Traceback") == failed.err.count("ValueError: early trouble") == 1
    assert "runpy" not in failed.err
    assert "before it had joined the run" in failed.err

    run = launch("run -n 3 --stagger --out ../a SCRIPT train")
    assert run.finish() == 0, run.err
    earlier = [fact["earlier"] for fact in run.facts().values()]
    assert len(earlier) >= 3
    assert earlier.count(0) == 1
    assert (tmp_path / "a/model.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "once"),
    [
        ("SCRIPT leave", "exited with status 0 before it reached paceline.join"),
        ("SCRIPT refused", "exited with status 1 before it had joined the run"),
        ("SCRIPT nonsense", "invalid choice: 'nonsense'"),
        ("-m no_such_module", "No module named no_such_module"),
        ("SCRIPT during", "Traceback"),
        ("SCRIPT late", "training finished, but then worker 0 exited with status 1"),
    ],
)
def test_a_failing_script_fails_the_launch(launch, arguments, once):
    run = launch(f"run -n 2 {arguments}")
    assert run.finish() == 1
    assert run.err.count(once) == 1, run.err
    assert run.err.splitlines()[-1].startswith("paceline: error: ")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_a_signalled_launcher(launch, name):
    run = launch("run -n 2 --out a SCRIPT endless").until_training()
    number = signal.Signals[name]
    workers = [process for process in run.alive() if process.pid in run.facts()]
    # They share memory during an epoch, and not between two.
    wait_for(lambda: any(str(run.shm) in m.path for each in workers for m in each.memory_maps()))
    run.process.send_signal(number)
    if name == "SIGKILL":
        assert run.finish() == -number
        return
    assert run.finish() == 128 + number
    assert run.err.endswith(f"error: interrupted by {name}\n")
    assert "Traceback" not in run.err

    assert events_of(run.folder / "a")[-1]["reason"] == f"interrupted by {name}"


@pytest.mark.parametrize(
    ("flags", "victim", "name"),
    [
        ("--strategy async", "server", "SIGKILL"),
        ("--strategy async", "server", "SIGSTOP"),
        ("--strategy async --servers 2", "server", "SIGSTOP"),
        ("--strategy async --servers 2", "coordinator", "SIGKILL"),
        ("--strategy async --servers 2", "coordinator", "SIGSTOP"),
    ],
)
def test_a_lost_service_ends_the_run_and_is_named(launch, flags, victim, name):
    run = launch(f"run -n 2 --timeout 2 {flags} SCRIPT endless").until_training()
    facts = run.facts()
    if victim == "server":
        pid = min(pid for pid, fact in facts.items() if fact["role"] == "server")
    else:
        parent = next(p for p in run.alive() if p.pid in facts).parent()
        (pid,) = {child.pid for child in parent.children()} - set(facts)
    os.kill(pid, signal.Signals[name])
    assert run.finish() == 1
    cause = "silent for 2 s" if name == "SIGSTOP" else "killed by signal 9"
    assert re.match(f"paceline: error: .*{victim}.*{cause}", run.err.splitlines()[-1]), run.err


def test_the_demo_learns_under_the_live_view(launch):
    ours, theirs = pty.openpty()
    run = launch("demo --seed 0", stderr=theirs)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # EIO is its end
        while data := terminal.read(65536):
            screen += data
    assert run.finish() == 0, screen
    assert float(re.search(r"test accuracy: ([\d.]+)%", run.out)[1]) >= 95
    assert "\x1b" not in run.out
    for part in ["━", "100%", "samples/s", "share", "finished in"]:
        assert part in screen.decode()
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") >= 0  # the cursor is back
