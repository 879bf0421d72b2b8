"""Whenever a replicated server goes, the run ends as if it had not."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from live import cases, full_batch, interrupting, replaying
from live.launching import address, launch
from live.server_faults import count, plant
from live.test_interleavings import around

from paceline.comm.server.shard import Shard
from paceline.coordinator import messages as m
from paceline.net.connection import Connection
from paceline.net.hub import Hub
from paceline.recovery.journal.line import Numbered, unpack
from paceline.worker import placement
from paceline.worker.resume.writer import Writer
from paceline.worker.serving import Server

SYNC = "sync:via=server,balance=false"


def train(name, faults, how="kill", replaced=False):
    return cases.train(name, plant(faults, how, replaced))


def disturb(folder, function, strategy, faults, *flags, workers=2, replaced=False, **arguments):
    flags = ["--strategy", strategy, "--replicas", 2, *flags]
    if replaced:
        flags += ["--max-restarts", len(faults)]
    run = launch(folder, function, workers, *flags, faults=faults, replaced=replaced, **arguments)
    run.finished()
    assert count("fired", folder) == len(faults)
    assert sorted(e["server"] for e in run.events("server-lost")) == sorted(f[0] for f in faults)
    assert len(run.results) == workers and not (run.events("lost") or run.events("resumed"))
    return run


def log_of(run):
    return [*map(json.loads, (run.folder / "run" / "events.jsonl").read_text().splitlines())]


# Of four servers on one host, 0 and 3 send the weights, and 2 and 1 stand by for them.
@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("adamw", [(0, "attaching", 2), (1, "welcomed", 1)]),
        ("own_optimizer", [(1, "starting", 1)]),
        ("edits", [(0, "edited", 1), (3, "asked for state", 2)]),
        (
            "sparse",
            [(2, "staging", 3), (3, "asked for state", 2)],
        ),  # after the main worker has left
    ],
    ids=str,
)
def test_killed(tmp_path, name, faults):
    servers = 1 if name == "own_optimizer" else 2
    run = disturb(tmp_path, train, SYNC, faults, "--servers", servers, name=name)
    cases.assert_matches_plain(run.results, name)


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        (
            "wide_scheduled",
            [
                (0, "mid-reply", 2),
                (1, "mid-push", 2),
                (1, "inheriting", 1),
                (0, "committed", 1),
                (0, "answered", 1),
                (1, "releasing", 2),
                (0, "last grant", 1),
            ],
        ),
        ("own_optimizer", [(0, "staging", 3), (1, "last grant", 2)]),
    ],
    ids=["wide_scheduled", "own_optimizer"],
)
def test_each_is_killed_once_the_other_has_been_replaced(tmp_path, name, faults):
    run = disturb(tmp_path, train, SYNC, faults, replaced=True, name=name)
    assert len(run.events("server-joined")) == sum(at != "inheriting" for _, at, _ in faults)
    cases.assert_matches_plain(run.results, name)


def woken(faults, replaced):
    """The frozen server wakes two steps after it has been dropped, to do its worst."""
    plant(faults, "freeze")
    steps = []

    def at(place, run):
        if place == "forward" and address() == 0 and count("fired"):
            steps.append(run.steps)
            if run.steps == steps[0] + 2:
                os.kill(int(Path("fired-0").read_text()), signal.SIGCONT)

    return cases.train("wide_scheduled", at)


@pytest.mark.parametrize("fault", [(0, "mid-reply", 2), (1, "mid-push", 5)], ids=str)
def test_frozen_and_woken(tmp_path, fault):
    run = disturb(tmp_path, woken, SYNC, [fault], "--timeout", 3)
    assert "silent for 3 s" in run.events("server-lost")[0]["reason"]
    cases.assert_matches_plain(run.results, "wide_scheduled")


def test_a_server_that_stays_frozen_is_replaced(tmp_path):
    faults, options = [(0, "attaching", 1)], {"name": "momentum", "how": "freeze", "replaced": True}
    run = disturb(tmp_path, train, SYNC, faults, "--timeout", 3, **options)
    assert len(run.events("server-joined")) == 1
    cases.assert_matches_plain(run.results, "momentum")


def preempted(faults, replaced):
    plant(faults, "preempt")

    def at(place, run):  # or the run may end before the notice has been acted on
        if place == "between" and run.steps == 8:
            interrupting.wait_for(interrupting.checkpoints)

    return cases.train("momentum", at)


def test_a_replica_that_is_told_to_leave_does_not_end_the_run(tmp_path):
    run = disturb(tmp_path, preempted, SYNC, [(0, "attaching", 1)])
    assert "SIGTERM" in run.events("server-lost")[0]["reason"]
    cases.assert_matches_plain(run.results, "momentum")


def resumed():
    """Server 1 dies as it starts, and the run waits for its next life before it goes on."""
    if not Path("resumed").exists():
        return interrupting.until_power_cut("adamw", 5)
    plant([(1, "starting", 1)])
    if address() == -1:
        interrupting.wait_for(lambda: count("knocked"))
    return cases.train("adamw")


def test_a_run_is_resumed_on_replicas_of_other_shards(tmp_path):
    flags = ["--strategy", SYNC, "--replicas", 2, "--checkpoint-every", "5steps"]
    assert launch(tmp_path, resumed, 2, *flags, "--servers", 2).status == 1
    (tmp_path / "resumed").touch()
    run = launch(tmp_path, resumed, 2, *flags, "--resume", "--max-restarts", 1).finished()
    assert [event["steps"] for event in run.events("resumed")] == [5]
    assert len(run.events("server-lost")) == 1 and not run.events("server-joined")
    expected = cases.plain("adamw")
    for result in run.results.values():
        for key in ("model", "state"):
            torch.testing.assert_close(result[key], expected[key], **replaying.CLOSE)


def relaxed(name, faults, replaced):
    wait = plant(faults, replaced=replaced)

    def at(place, run):
        wait(place, run)
        if faults and faults[0][1] == "peeking":  # which the main worker might not do often enough
            run._loops.current.show_committed()

    return replaying.train(name, at)


@pytest.mark.parametrize(
    ("strategy", "name", "faults", "replaced"),
    [
        ("async:look_ahead=true", "normed", [(0, "peeking", 2), (3, "releasing", 9)], False),
        ("downpour:fetch=3,push=2", "normed", [(0, "releasing", 5), (3, "staging", 12)], False),
        ("dc-asgd:adaptive=true", "scheduled", [(0, "answered", 4), (2, "releasing", 3)], True),
    ],
    ids=str,
)
def test_the_log_explains_the_weights(tmp_path, strategy, name, faults, replaced):
    options = {"workers": 3, "replaced": replaced, "name": name}
    run = disturb(tmp_path, relaxed, strategy, faults, "--servers", 2, **options)
    replaying.assert_explained(name, log_of(run), list(run.results.values()), exact=False)


def test_a_death_changes_nothing_under_a_codec(tmp_path):
    flags, faults = ["--compress", "top-k:ratio=0.2"], [(0, "releasing", 12)]
    run = disturb(tmp_path, relaxed, SYNC, faults, *flags, name="scheduled")
    (calm := tmp_path / "calm").mkdir()
    options = {"name": "scheduled", "faults": [], "replaced": False}
    alone = launch(calm, relaxed, 2, "--strategy", SYNC, *flags, **options).finished()
    for result in run.results.values():
        torch.testing.assert_close(result["model"], alone.results[0]["model"], rtol=0, atol=0)


def lbfgs(faults, replaced):
    return full_batch.train(12, True, plant(faults, replaced=replaced))


def test_a_replacement_has_the_history_of_lbfgs(tmp_path):
    faults = [(0, "committed", 4), (1, "answered", 2)]
    run = disturb(tmp_path, lbfgs, "lbfgs:history=3", faults, replaced=True)
    full_batch.assert_matches_plain(run.results.values(), run.events("evaluation"), 12, 3, False)


def test_the_death_of_the_last_replica_fails_the_run(tmp_path):
    faults = [(0, "staging", 2), (1, "staging", 8)]
    run = launch(
        tmp_path, train, 2, "--strategy", SYNC, "--replicas", 2, name="adamw", faults=faults
    )
    run.failed_with("server")
    assert count("fired", tmp_path) == 2


def test_replicas_without_servers_get_a_remark(tmp_path):
    run = launch(tmp_path, train, 1, "--replicas", 2, name="momentum", faults=[]).finished()
    assert "--replicas has no effect" in run.stderr


def poor_donor():
    """Its first copy cannot be made, its second cannot be sent, and its third is slow."""
    plant([(0, "staging", 2)])
    if address() == -1 and (life := placement.current.life):
        around(Hub, "serve", lambda *_: Path(f"hello-{life}").touch())

    def at(place, run):  # or the run may end before a replacement has come
        if count("fired") and not Path("fired-slow").exists():
            life = 1 + Path("fired-copy").exists() + Path("fired-send").exists()
            interrupting.wait_for(Path(f"hello-{life}").exists)

    def copying(server):
        if interrupting.once("copy"):
            raise MemoryError
        if Path("fired-send").exists() and interrupting.once("slow"):
            time.sleep(4)

    def sending(connection, frame, *payload):
        copy = isinstance(frame, Numbered) and isinstance(unpack(frame.data), m.Copied)
        if copy and unpack(frame.data).state and interrupting.once("send"):
            raise MemoryError

    if address() == -2:
        around(Server, "_copy", copying)
        around(Connection, "queue", sending)
    return cases.train("momentum", at)


def test_a_copy_that_fails_costs_only_the_newcomer(tmp_path):
    flags = ["--strategy", SYNC, "--replicas", 2, "--max-restarts", 3, "--timeout", 3]
    run = launch(tmp_path, poor_donor, 2, *flags).finished()
    assert all((tmp_path / f"fired-{name}").exists() for name in ("copy", "send", "slow"))
    assert run.stderr.count("server 1 could not make a copy: MemoryError") == 2
    assert len(run.events("server-joined")) == 1 and not run.events("resumed")
    cases.assert_matches_plain(run.results, "momentum")


def straying():
    def stray(shard, update):
        if update.version == 2 and interrupting.once("stray"):
            shard.weights[0].add_(1e-9)

    if address() == -2:
        around(Shard, "_update", after=stray)
    return cases.train("momentum")


def test_a_junior_that_strays_is_dropped(tmp_path):
    flags = ["--strategy", SYNC, "--replicas", 2, "--checkpoint-every", "4steps"]
    run = launch(tmp_path, straying, 2, *flags).finished()
    (lost,) = run.events("server-lost")
    assert lost["server"] == 1 and "its weights differ from server 0's" in run.stderr
    cases.assert_matches_plain(run.results, "momentum")


def dying_writer():
    """The senior dies over the last checkpoint, once no pause can follow."""

    def writing(*arguments):
        interrupting.wait_for(Path("result-0.pt").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    if address() == -1:
        around(Writer, "_write", writing)
    return cases.train("momentum")


def test_the_loss_of_the_last_checkpoint_gets_a_remark(tmp_path):
    run = launch(tmp_path, dying_writer, 2, "--strategy", SYNC, "--replicas", 2).finished()
    assert run.events("server-lost") and not run.events("checkpoint")
    assert "the last checkpoint could not be written" in run.stderr
