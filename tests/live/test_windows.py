"""Workers go on without the coordinator, and whatever breaks a window changes no result."""

import json
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from live import cases, local_models, test_coded
from live.faults import fired
from live.interrupting import wait_for
from live.launching import address, launch
from live.test_faults import assert_undisturbed
from live.test_interleavings import around
from live.test_server_strategies import train

import paceline
from paceline.comm.allreduce.generation import AllreduceGroup
from paceline.comm.communicator import Communicator
from paceline.comm.protocol import GroupProtocol
from paceline.comm.server.client import ServerExchange
from paceline.net.link import Link
from paceline.worker import placement

EVEN = "sync:balance=false"


def pretend_to_be_far():
    Link.round_trip = property(lambda link: 0.01)


def coordinator():
    port = placement.current.coordinator[1]
    for process in psutil.Process().parent().children():
        if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections()):
            return process


def without_the_coordinator():
    """It is stopped for the second to the fourth batch, which would otherwise never end."""
    pretend_to_be_far()

    def at(place, run):
        if (place, address()) == ("forward", 0) and run.steps == 1:
            coordinator().suspend()
        if (place, address()) == ("forward", 0) and run.steps == 4:
            Path("status").write_text(coordinator().status())
            coordinator().resume()

    return cases.train("plain_sgd", at)


@pytest.mark.parametrize("hosts", ["a", "aa", "bc", "bbc"])
def test_no_step_of_a_window_waits_for_the_coordinator(tmp_path, hosts):
    run = launch(tmp_path, without_the_coordinator, len(hosts), "--strategy", EVEN, hosts=hosts)
    cases.assert_matches_plain(run.finished().results, "plain_sgd")
    assert (tmp_path / "status").read_text() == psutil.STATUS_STOPPED


def dies_in_the_last_gather(name, codec, gathers, how):
    """Worker 1's message reaches worker 2, and never worker 0."""
    calls, send = [], Communicator._send

    def sending(self, member, *arguments):
        if self._scope[1] == 0 and member == 0:
            calls.append(member)
            if len(calls) == gathers:
                wait_for(Path(f"made-2-{2 if codec else 3}").exists)
                Path("fired-1").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGSTOP)
        return send(self, member, *arguments)

    def note(_, message):
        if getattr(message, "headers", None):
            Path(f"behind-{address()}").touch()

    def commit(_, window, *rest):
        Path(f"made-{address()}-{window.version + 1}").touch()

    def wake(place, run):
        if how == "freeze" and (address(), place, run.steps) == (0, "forward", 4):
            with suppress(ProcessLookupError):  # an earlier piece has woken it
                os.kill(int(Path("fired-1").read_text()), signal.SIGCONT)

    if address() == 1:
        Communicator._send = sending
    around(GroupProtocol, "_handle", note)
    around(GroupProtocol, "_commit", commit)
    return (test_coded if codec else cases).train(name, wake)


@pytest.mark.parametrize(
    ("name", "hosts", "how"),
    [
        ("momentum", "abc", "kill"),  # the gradient is in the header
        ("wide", "abc", "kill"),
        ("wide", "aba", "kill"),  # the one that is ahead shares its weights with the one behind
        ("wide", "aab", "freeze"),  # it wakes with the others' memory mapped
    ],
)
def test_a_survivor_makes_the_update_that_only_another_had_made(tmp_path, name, hosts, how):
    flags = ["--strategy", EVEN, "--timeout", 3 if how == "freeze" else 30]
    arguments = {"name": name, "codec": False, "gathers": 2, "how": how}
    run = launch(tmp_path, dies_in_the_last_gather, 3, *flags, hosts=hosts, **arguments).finished()
    assert fired(tmp_path) == [1] and [p.name for p in tmp_path.glob("behind-*")] == ["behind-0"]
    assert [len(update["contributions"]) for update in run.events("update")[:3]] == [3] * 3
    cases.assert_matches_plain(run.results, name)


def test_the_same_under_a_codec(tmp_path):
    arguments = {"codec": True, "gathers": 2, "how": "kill"}  # the one that confirms the sums
    flags = ["--compress", "powersgd:rank=2", "--strategy", EVEN]
    run = launch(tmp_path, dies_in_the_last_gather, 3, *flags, name="momentum", **arguments)
    test_coded.assert_explained(run.finished(), "momentum", test_coded.Power(2), 1e-7)
    assert fired(tmp_path) == [1] and (tmp_path / "behind-0").exists()


@pytest.mark.parametrize(
    ("hosts", "name", "planned"),
    [
        ("abc", "momentum", [(0, "after the header", 2), (2, "before the header", 4)]),
        ("aabb", "wide", [(0, "after the update", 3), (3, "before the header", 5)]),
        ("ab", "wide", [(0, "after the header", 3)]),
    ],
    ids=str,
)
def test_the_worker_that_reports_the_steps_may_die(tmp_path, hosts, name, planned):
    assert_undisturbed(tmp_path, "sync", 1, hosts, name, planned, "kill")


def dies_during_a_led_update(version):
    """Worker 0 waits for worker 1 in their common step, until it has heard of worker 2's loss."""

    def hold(_, update, *rest):
        if update.version == version and address() == 2:
            Path("fired-2").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if update.version == version and address() == 1:
            wait_for(Path("heard").exists)

    overhear = GroupProtocol.overhear

    def noting(protocol):
        if gone := overhear(protocol):
            Path("heard").touch()
        return gone

    GroupProtocol.overhear = noting
    around(AllreduceGroup, "apply", hold)
    return cases.train("wide")


@pytest.mark.parametrize("version", [1, 5], ids=["the first window", "a later one"])
def test_a_recall_does_not_overtake_its_window(tmp_path, version):
    run = launch(
        tmp_path, dies_during_a_led_update, 3, "--strategy", EVEN, hosts="aab", version=version
    )
    assert fired(tmp_path) == [2] and (tmp_path / "heard").exists()
    cases.assert_matches_plain(run.finished().results, "wide")


def left_early(how):
    """Gives, after each epoch, the sums that have been started and have not ended."""
    case, futures, in_flight = cases.build("wide"), [], []
    submit = Communicator.submit
    Communicator.submit = lambda *arguments: futures.append(submit(*arguments)) or futures[-1]
    with paceline.join(case.model, case.optimizers) as run:
        for epoch in run.epochs(2):
            for batch in run.batches(case.loader):
                run.step(run.backward(*batch, loss_fn=torch.nn.functional.cross_entropy))
                if (epoch, address(), run.steps) == (0, 0, 2):
                    if how == "break":
                        break
                    run.stop()
            assert run.metrics
            in_flight.append(sum(not future.done() for future in futures))
    return in_flight, len(futures)


@pytest.mark.parametrize("how", ["break", "stop"])
def test_no_collective_is_in_flight_between_epochs(tmp_path, how):
    run = launch(tmp_path, left_early, 3, hosts="bcd", how=how).finished()
    assert len(run.results) == 3
    for in_flight, started in run.results.values():
        assert in_flight and not any(in_flight) and started >= 3


def far_and_local(name, victim):
    pretend_to_be_far()
    ahead, granted_ahead = threading.Event(), ServerExchange._granted_ahead

    def noting(self):
        if grant := granted_ahead(self):
            ahead.set()
        return grant

    ServerExchange._granted_ahead = noting
    result = train(name, victim)
    Path(f"ahead-{address()}").write_text(str(ahead.is_set()))
    return result


@pytest.mark.parametrize(
    ("strategy", "name", "servers", "victim"),
    [
        ("local-sgd:steps=4", "learnable", 2, 0),
        ("diloco:steps=3,balance=false", "learnable", 1, None),
        ("easgd:steps=3", "learnable", 1, None),
    ],
)
def test_inner_steps_are_granted_ahead_and_the_log_explains_the_weights(
    tmp_path, strategy, name, servers, victim
):
    flags = ["--strategy", strategy, "--servers", servers]
    run = launch(
        tmp_path, far_and_local, 2, *flags, hosts="bc", name=name, victim=victim
    ).finished()
    assert fired(tmp_path) == ([] if victim is None else [victim])
    assert "True" in [path.read_text() for path in tmp_path.glob("ahead-*")]
    log = [*map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines())]
    local_models.assert_explained(name, log, list(run.results.values()), exact=False)


def inner_steps_without_the_coordinator():
    pretend_to_be_far()
    pieces = []

    def at(place, run):
        pieces.extend([place] * (place == "forward"))
        if place == "forward" and len(pieces) == 2:  # its first has shown how long one takes
            link = run._worker.session.channel
            wait_for(lambda: link.pump() or len(link.inbox) >= 2)
            coordinator().suspend()
        if place == "forward" and len(pieces) == 4:
            Path("status").write_text(coordinator().status())
            coordinator().resume()

    return cases.train("plain_sgd", at)


@pytest.mark.parametrize("strategy", ["local-sgd:steps=6", "gossip:steps=6"])
def test_no_inner_step_waits_for_the_coordinator(tmp_path, strategy):
    run = launch(
        tmp_path, inner_steps_without_the_coordinator, 1, "--strategy", strategy, hosts="b"
    )
    cases.assert_matches_plain(run.finished().results, "plain_sgd")
    assert (tmp_path / "status").read_text() == psutil.STATUS_STOPPED


def test_the_protocol_is_logged_on_request(tmp_path):
    environment = {"PACELINE_LOG": "debug"}
    run = launch(tmp_path, cases.train, 2, hosts="bc", environment=environment, name="momentum")
    assert "worker 0 paceline.net.link: to the coordinator: Stepped(" in run.finished().stderr
    other = "".join(path.read_text() for path in (tmp_path / "run" / "logs").glob("*1*"))
    assert "from the coordinator: Window(" in other and "linked to" in other
