"""Whenever the coordinator goes, the run ends with the weights of an undisturbed one."""

import json
import os
import signal
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from live import cases, etcd, faults
from live.launching import address, launch

import paceline
from paceline.errors import UsageError
from paceline.recovery.journal.etcd import Etcd, parse_endpoints

JOURNAL = Path("run/journal")
SERVER = "sync:via=server"


def leader():
    """The newest term, and its holder's process."""
    term = len(list(JOURNAL.glob("term-*")))
    return term, int((JOURNAL / f"term-{term}").read_text())


class Blow(faults.Fault):
    """The coordinator is frozen first, so that it dies with messages unread."""

    def reached(self, position):
        self.count -= position == self.position
        if position == self.position and self.count == 0:
            term, pid = leader()
            Path(f"struck-{term}").touch()
            os.kill(pid, signal.SIGSTOP)
            if self.how == "kill":
                threading.Timer(0.05, os.kill, (pid, signal.SIGKILL)).start()


def train(name, positions, how="kill"):
    mine = [Blow(position, count, how) for position, count in positions if address() == 0]
    return cases.train(name, lambda place, run: [blow.reached(place) for blow in mine])


def struck(run):
    return sorted(int(file.name.split("-")[1]) for file in run.folder.glob("struck-*"))


def assert_whole(run, terms):
    """Nobody was lost, and each event came once, on one clock."""
    lines = (run.folder / "run" / "events.jsonl").read_text().splitlines()
    times = [json.loads(line)["time"] for line in lines]
    assert times == sorted(times)
    versions = [event["version"] for event in run.events("update")]
    assert versions == list(range(1, len(versions) + 1))
    assert [len(run.events(kind)) for kind in ("start", "lost", "end")] == [1, 0, 1]
    assert [event["dropped"] for event in run.events("epoch")] == [{}] * cases.EPOCHS
    assert [event["term"] for event in run.events("succession")] == list(range(2, terms + 1))
    assert not (run.folder / JOURNAL).exists()


def longest_pause(run):
    return max(b["time"] - a["time"] for a, b in pairwise(run.events("update")))


@pytest.mark.parametrize(
    ("strategy", "hosts", "name", "positions"),
    [
        ("sync", "aaa", "adamw", [("forming", 1), ("handed over", 3), ("between", 2)]),
        ("sync", "aab", "wide", [("on the wire", 4), ("before the update", 9), ("saving", 1)]),
        (SERVER, "aab", "edits", [("pushed", 2), ("between", 1), ("backward", 9)]),
    ],
    ids=str,
)
def test_killed(tmp_path, strategy, hosts, name, positions):
    flags = ["--strategy", f"{strategy}{',' if ':' in strategy else ':'}balance=false"]
    flags += ["--servers", 2, "--max-restarts", 3]
    run = launch(tmp_path, train, 3, *flags, hosts=hosts, name=name, positions=positions).finished()
    assert struck(run) == [1, 2, 3]
    assert_whole(run, terms=4)
    assert longest_pause(run) < 10
    cases.assert_matches_plain(run.results, name)


def test_killed_under_gossip(tmp_path):
    positions = [("between", 1), ("between", 3)]
    arguments = {"name": "branches", "positions": [("forward", 1), *positions]}
    run = launch(
        tmp_path, train, 2, "--strategy", "gossip", "--max-restarts", 3, **arguments
    ).finished()
    assert len(struck(run)) == 3
    assert_whole(run, terms=4)
    spans = [c["span"] for update in run.events("update") for c in update["contributions"]]
    assert sorted(batch for batch, _, _ in spans) == sorted([*range(7)] * cases.EPOCHS)
    torch.testing.assert_close(run.results[0]["model"], run.results[1]["model"], rtol=0, atol=0)


def test_a_frozen_one_is_replaced_after_the_timeout(tmp_path):
    arguments = {"name": "momentum", "positions": [("backward", 3)], "how": "freeze"}
    run = launch(tmp_path, train, 2, "--timeout", 2, "--max-restarts", 1, **arguments).finished()
    assert "coordinator has been silent for 2 s" in run.stderr
    assert_whole(run, terms=2)
    cases.assert_matches_plain(run.results, "momentum")


def test_restarts_are_counted(tmp_path):
    arguments = {"name": "momentum", "positions": [("backward", 2), ("between", 2)]}
    run = launch(tmp_path, train, 2, "--max-restarts", 1, **arguments)
    run.failed_with("coordinator was killed by signal 9")
    assert "coordinator is not started again: --max-restarts is 1" in run.stderr
    assert struck(run) == [1, 2]


def until(text, file):
    while text not in Path(file).read_text():
        time.sleep(0.01)


def halted():
    """The launcher's request for a checkpoint goes to a coordinator that never reads it."""

    def at(place, run):
        if address() == 0 and place == "backward" and run.steps == 2 and leader()[0] == 1:
            until('"update"', "run/events.jsonl")
            os.kill(pid := leader()[1], signal.SIGSTOP)
            psutil.Process().parent().parent().terminate()
            until("writing a checkpoint", "stderr")
            os.kill(pid, signal.SIGKILL)

    return cases.train("momentum", at)


def test_a_halt_reaches_the_successor_and_a_resumed_run_has_successors_too(tmp_path):
    flags = ["--max-restarts", 1, "--strategy", "sync:balance=false", "--resume"]
    run = launch(tmp_path, halted, 2, *flags)
    assert run.status == 128 + signal.SIGTERM, run.stderr
    assert [len(run.events(kind)) for kind in ("succession", "checkpoint")] == [1, 1]
    # By the blow, the checkpoint that it began from has made way for later ones.
    arguments = {"name": "momentum", "positions": [("backward", 7)]}
    run = launch(tmp_path, train, 2, *flags, "--checkpoint-every", "1step", **arguments).finished()
    assert struck(run) == [1] and len(run.events("resumed")) == 1
    for result in run.results.values():
        torch.testing.assert_close(result["model"], cases.plain("momentum")["model"])


@pytest.fixture
def members(tmp_path):
    with etcd.cluster(tmp_path) as started:
        yield started


def depose_and_wake(member):
    """One member of etcd dies and the coordinator freezes. It wakes once the run has gone on."""
    frozen = []

    def at(place, run):
        if address() or place != "backward":
            return
        if run.steps >= 2 and not frozen:
            os.kill(member, signal.SIGKILL)
            frozen.append(psutil.Process(leader()[1]))
            frozen[0].suspend()  # with this round yet to arrive, which it could commit on waking
        elif run.steps >= 6 and frozen[0].is_running():
            frozen[0].resume()
            while frozen[0].is_running():
                time.sleep(0.01)
            Path("woken").touch()

    return cases.train("momentum", at)


def test_a_frozen_one_is_deposed_through_etcd_and_commits_nothing(tmp_path, members):
    endpoints, processes = members
    flags = ["--etcd", ",".join(endpoints), "--strategy", f"{SERVER},balance=false"]
    member = processes[etcd.raft_leader(endpoints)].pid
    run = launch(tmp_path, depose_and_wake, 2, *flags, "--timeout", 100, member=member).finished()
    assert (tmp_path / "woken").exists()
    assert "silent" not in run.stderr and "has been deposed" in run.stderr
    assert_whole(run, terms=2)
    assert longest_pause(run) < 20
    cases.assert_matches_plain(run.results, "momentum")


def many_steps(endpoints, members):
    """Counts requests over the first epoch. In the second there is no etcd, and a death."""
    model = torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.randn(2000, 2), batch_size=4)
    with paceline.join(model, torch.optim.SGD(model.parameters(), lr=0.01)) as run:
        for epoch in run.epochs(cases.EPOCHS):
            counting = run.is_main and epoch == 0
            before, start = counting and etcd.requests_to(endpoints), time.monotonic()
            for x in run.batches(loader):
                run.step(run.backward(x, x[:, :1], loss_fn=torch.nn.functional.mse_loss))
            if counting:
                after = etcd.requests_to(endpoints)
                made = {method: count - before[method] for method, count in after.items()}
                Path("requests").write_text(json.dumps([made, time.monotonic() - start]))
                for member in members:
                    os.kill(member, signal.SIGKILL)
            elif run.is_main and epoch == 1:
                os.kill(leader()[1], signal.SIGKILL)


def test_no_step_goes_through_etcd_and_the_run_outlives_it(tmp_path, members):
    endpoints, processes = members
    arguments = {"endpoints": endpoints, "members": [process.pid for process in processes]}
    run = launch(tmp_path, many_steps, 2, "--etcd", ",".join(endpoints), **arguments).finished()
    made, seconds = json.loads((tmp_path / "requests").read_text())
    assert made["Put"] <= 1 and made["Txn"] <= 1
    assert sum(made.values()) <= 8 + 6 * seconds < 500
    assert len(run.events("update")) == 1500
    assert_whole(run, terms=2)


def test_etcd_that_cannot_be_reached_is_refused_at_once(tmp_path):
    (port,) = etcd.free_ports(1)
    run = launch(tmp_path, train, 1, "--etcd", f"127.0.0.1:{port}", name="momentum", positions=[])
    assert run.status == 2
    assert f"etcd does not answer at http://127.0.0.1:{port} (no connection)" in run.stderr
    assert not (tmp_path / "run").exists()


def test_the_client_ignores_proxy_variables(members, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{etcd.free_ports(1)[0]}")
    monkeypatch.setenv("no_proxy", "")
    assert Etcd(members[0], "absent").holder() is None


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "etcd3gw", None)
    with pytest.raises(UsageError, match="pip install 'etcd3gw>="):
        Etcd(["http://127.0.0.1:1"], "key")


def test_endpoints():
    assert parse_endpoints("a, https://b:1/,[::1]:2") == (
        "http://a:2379",
        "https://b:1",
        "http://[::1]:2",
    )
    for text in ("", "a,", "a:", "a:port", "a:0", "ftp://a", "a/path", "me:secret@a", "[::1"):
        with pytest.raises(UsageError, match="not an endpoint"):
            parse_endpoints(text)


def terminated():
    def at(place, run):
        if address() == 0 and place == "backward" and run.steps == 2:
            Path("struck-1").touch()
            os.kill(leader()[1], signal.SIGTERM)

    return cases.train("momentum", at)


def test_sigterm_to_the_coordinator_is_ignored(tmp_path):
    run = launch(tmp_path, terminated, 2).finished()
    assert struck(run) == [1]
    assert_whole(run, terms=1)
