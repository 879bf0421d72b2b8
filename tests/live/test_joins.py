"""Workers that join and leave a running job. `--min-workers` makes the run wait for them."""

import os
import signal
from pathlib import Path

import pytest
import torch
from live import cases
from live.interrupting import assert_ends_as_plain, checkpoints, die, once, said, wait_for
from live.launching import address, launch

import paceline
from paceline.coordinator.catchup import CatchupRequest
from paceline.coordinator.pauses import JoinRequest
from paceline.net.link import Link
from paceline.report.records import read_run
from paceline.strategies import STRATEGIES
from paceline.worker import placement
from paceline.worker.resume.recovery import Recovery

WAITING = ("--max-restarts", 1, "--min-workers", 3)


def one_dies(name, rank, step=5, how=signal.SIGKILL):
    pieces = []

    def at(place, run):
        if place == "forward":
            pieces.append(run.steps)
            die(run, rank, step, how)

    result = cases.train(name, at)
    Path(f"pieces-{address()}-{placement.current.life}").write_text(str(len(pieces)))
    return result


def changes(launched):
    return [(change.kind, change.worker) for change in read_run(launched.folder / "run").changes]


@pytest.mark.parametrize(
    ("name", "rank", "hosts", "strategy"),
    [
        ("momentum", 1, None, "sync"),
        ("adamw", 0, None, "sync"),
        ("wide_clipped", 0, "aab", "sync"),
        ("edits", 2, "abc", "sync"),
        ("own_optimizer", 1, None, "sync"),
        ("momentum", 1, "aab", "sync:via=server"),
        ("edits", 0, "bab", "sync:via=server"),
    ],
)
def test_a_restarted_worker_changes_nothing_under_sync(tmp_path, name, rank, hosts, strategy):
    flags = (*WAITING, "--strategy", strategy)
    launched = launch(tmp_path, one_dies, 3, *flags, hosts=hosts, name=name, rank=rank).finished()
    assert changes(launched) == [("lost", rank), ("joined", rank)]
    assert int((tmp_path / f"pieces-{rank}-1").read_text()) > 0
    assert len(launched.results) == 3
    assert_ends_as_plain(launched.results, name)


def dies_under_any():
    def at(place, run):
        if place == "forward":
            die(run, 1, 0)
            if address() != 1:  # or they might finish before it has had a piece
                wait_for(lambda: said("worker 1 is lost"))

    return cases.train("plain_sgd", at)


@pytest.mark.parametrize(
    "flags",
    [
        *[("--strategy", name) for name in STRATEGIES if name != "sync"],
        ("--strategy", "easgd:mode=lock-free"),
        *[("--compress", codec) for codec in ("dgc", "powersgd:rank=1", "factors")],
        ("--compress", "top-k", "--strategy", "sync:via=server"),
    ],
    ids=lambda flags: "+".join(flags[1::2]),
)
def test_a_worker_comes_back_under_every_strategy(tmp_path, flags):
    launched = launch(tmp_path, dies_under_any, 3, *WAITING, *flags).finished()
    assert changes(launched) == [("lost", 1), ("joined", 1)]
    assert [(e["samples"], e["dropped"]) for e in launched.events("epoch")] == [(96, {})] * 3
    # Under backup workers race, and the machine's load decides whose work is thrown away.
    raced = [event["worker"] for event in launched.events("discarded") if "backup" in flags]
    assert 1 in [*read_run(tmp_path / "run").committed.worker, *raced]
    first, *others = [result["model"] for result in launched.results.values()]
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def freezes(by_catchup):
    def at(place, run):
        if place != "forward":
            return
        if address() == 1 and not placement.current.life:
            Path("frozen").write_text(str(os.getpid()))
        die(run, 1, 2, signal.SIGSTOP)
        if address() == 0 and run.steps == 4 and once("wake"):  # a survivor has two pieces
            os.kill(int(Path("frozen").read_text()), signal.SIGCONT)
            wait_for(Path("called").exists)
        if address() == 0 and run.steps == 6:  # or it may miss this short epoch
            wait_for(Path("knocked").exists if by_catchup else lambda: said("has joined"))

    announce_join_request()
    return cases.train("momentum", at)


def announce_join_request():
    """Under allreduce a joiner has `called` first, and can knock only after a further update."""

    def telling(send):
        def send_and_tell(link, message):
            send(link, message)
            if isinstance(message, CatchupRequest | JoinRequest):
                Path("called").touch()
            if isinstance(message, JoinRequest):
                Path("knocked").touch()

        return send_and_tell

    Link.send = telling(Link.send)


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_a_frozen_worker_is_dropped_and_rejoins_when_it_wakes(tmp_path, strategy):
    flags = ("--strategy", strategy, "--timeout", 2, "--max-restarts", 1)
    launched = launch(tmp_path, freezes, 2, *flags, by_catchup=strategy == "sync").finished()
    assert changes(launched) == [("lost", 1), ("joined", 1)]
    assert "silent for 2 s" in launched.stderr
    assert_ends_as_plain(launched.results, "momentum")


def test_too_few_workers_end_the_run_with_a_checkpoint(tmp_path):
    launched = launch(tmp_path, one_dies, 3, "--min-workers", 3, name="momentum", rank=1)
    launched.failed_with("only 2 of the workers are left, and --min-workers is 3")
    assert checkpoints(tmp_path)[-1] == launched.events("update")[-1]["steps"] == 6


def announce_notice():
    give_notice = Recovery.give_notice
    Recovery.give_notice = lambda self: (give_notice(self), Path("notice").touch())


def notice_is_sent():
    announce_notice()

    def at(place, run):
        if place == "forward" and run.steps == 2:
            die(run, 0, 2, signal.SIGTERM)
            wait_for(Path("notice").exists)
        if place == "forward" and run.steps == 3:
            wait_for(lambda: said("worker 0 is lost"))

    return cases.train("adamw", at)


def test_a_worker_with_notice_leaves_after_a_checkpoint_and_stays_away(tmp_path):
    launched = launch(tmp_path, notice_is_sent, 2, "--max-restarts", 3).finished()
    assert checkpoints(tmp_path)[0] == 3
    assert changes(launched) == [("lost", 0)] and "started again" not in launched.stderr
    assert_ends_as_plain(launched.results, "adamw")


def comes_back_changed():
    def at(place, run):
        if place == "forward":
            die(run, 1, 2)
            if run.steps == 4:
                wait_for(lambda: said("could not join"))

    return cases.train("adamw" if placement.current.life else "momentum", at)


def test_a_joiner_that_differs_is_turned_away_and_the_run_goes_on(tmp_path):
    launched = launch(tmp_path, comes_back_changed, 2, "--max-restarts", 1).finished()
    assert "worker 1 could not join: the run and worker 1 differ in" in launched.stderr
    assert_ends_as_plain(launched.results, "momentum")


def dawdles(until):
    """The joiner has its invitation at step 2 or 3 of 12, and comes when the others are further."""
    case = cases.build("plain_sgd")
    announce_join_request()
    with paceline.join(case.model, case.optimizers, strategy="sync:via=server") as run:
        for _ in run.epochs(cases.EPOCHS):
            if placement.current.life and once("dawdling"):
                wait_for(Path("further").exists)
            for x, y in run.batches(case.loader):
                die(run, 1, 0)
                if address() == 0 and not Path("fired-dawdling").exists():
                    wait_for(Path("knocked").exists)
                    if run.steps >= 3:
                        wait_for(Path("fired-dawdling").exists)
                if address() == 0 and run.steps >= until and not Path("further").exists():
                    Path("knocked").unlink()
                    Path("further").touch()
                    wait_for(lambda: said("has joined") or Path("knocked").exists())
                run.step(run.backward(x, y, loss_fn=torch.nn.functional.cross_entropy))
    return case.model.state_dict()


@pytest.mark.parametrize("until", [7, 15], ids=["in time", "an epoch late"])
def test_with_servers_the_others_train_on_while_a_joiner_gets_ready(tmp_path, until):
    launched = launch(tmp_path, dawdles, 2, "--max-restarts", 1, until=until).finished()
    (joined,) = launched.events("joined")
    before = [update for update in launched.events("update") if update["time"] < joined["time"]]
    assert before[-1]["steps"] == until + (until > 12)  # a late one comes by a pause
    assert 1 in read_run(tmp_path / "run").committed.worker
    expected = cases.plain("plain_sgd")["model"]
    torch.testing.assert_close(launched.results, {0: expected, 1: expected}, rtol=1e-9, atol=1e-11)


def counts_on_main():
    announce_notice()
    case, state = cases.build("plain_sgd"), {"seen": 0}
    with paceline.join(case.model, case.optimizers, keep={"state": state}) as run:
        for x, y in run.batches(case.loader, epochs=2):
            if run.steps == 5:
                die(run, 0, 5, signal.SIGTERM)
                wait_for(Path("notice").exists)
            if run.steps == 6:
                wait_for(lambda: said("worker 0 is lost"))
            run.step(run.backward(x, y, loss_fn=torch.nn.functional.cross_entropy))
            state["seen"] += run.every(1)
    return state["seen"]


def test_a_main_worker_with_notice_hands_on_what_it_keeps(tmp_path):
    launched = launch(tmp_path, counts_on_main, 2).finished()
    # The call at the step of the pause may fall to the worker that leaves.
    assert launched.results in ({1: 23}, {1: 24})


def comes_back_stuck():
    if placement.current.life == 1:
        Recovery.begin_epoch = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
    return one_dies("momentum", 1)


def test_a_stuck_joiner_makes_room_for_one_that_the_run_needs(tmp_path):
    flags = ("--max-restarts", 2, "--min-workers", 2, "--timeout", 3)
    launched = launch(tmp_path, comes_back_stuck, 2, *flags).finished()
    assert [event["reason"] for event in launched.events("refused")] == ["silent for 3 s"]
    assert (tmp_path / "pieces-1-2").exists()
    assert_ends_as_plain(launched.results, "momentum")
