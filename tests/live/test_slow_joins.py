"""A joiner whose state takes a while. The others commit updates until it is in."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from live import cases
from live.interrupting import assert_ends_as_plain, die, said, wait_for
from live.launching import address, launch
from live.test_catchup import after, lines, note, sent
from live.test_joins import announce_join_request, changes

import paceline
from benchmarks import network
from paceline.comm.catchup import source
from paceline.comm.catchup.client import CatchupClient
from paceline.comm.gossip.worker import GossipExchange
from paceline.comm.shared import SharedExchange
from paceline.coordinator.pauses import Answer, Paused
from paceline.net.link import Link
from paceline.worker import placement

MODEL = 1_330_000  # bytes, about


def dense():
    """The state is three models, and there are 48 updates."""
    model = cases.mlp(400)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = cases.shuffled(cases.points(128), batch_size=8)
    return cases.Case(model, [optimizer], loader, options={"clip_norm": 0.5})


def catches_up(namespace):
    """Once worker 1 has enrolled, nothing but the catch-up source's pace keeps the run from
    ending."""

    def halfway(client, wants_more):
        if not wants_more and client._received > 1.5 * MODEL:
            wait_for(lambda: Path("owed").exists() and len(lines(Path(), "owed")) >= 2)

    def owed(course):
        return course._copied + course._appended - course._acknowledged

    def paused(link, message):
        if courses and isinstance(message, Paused):
            note("owed in the pause", owed(courses[-1]))

    def appended(course, record):
        courses.append(course)
        note("owed", owed(course))
        if course._acknowledged < course._copied:
            note("in transit")

    def at(place, run):
        die(run, 1, 1)
        if run.steps == 3:
            wait_for(Path("CatchupRequest").exists)

    if namespace and address() == 1:
        network.enter(namespace)
    cases.dense, source.LITTLE, courses = dense, 0, []
    after(Link, "send", paused)
    after(source.Course, "append", appended)
    after(CatchupClient, "_report", halfway)
    after(Link, "send", sent)
    return cases.train("dense", at)


@pytest.mark.parametrize(("rate", "codec"), [("200mbit", None), (None, "fp16")])
def test_the_run_slows_to_a_pace_at_which_a_joiner_catches_up(tmp_path, monkeypatch, rate, codec):
    flags, options = ("--max-restarts", 1, *("--compress", codec) * bool(codec)), {}
    flags += ("--strategy", "sync:balance=false")  # or so slow a joiner would be set aside
    with ExitStack() as stack:
        far = None
        if rate:
            if not network.possible():
                pytest.skip("needs root, network namespaces and iproute2")
            near, far = stack.enter_context(network.two_hosts(rate))
            options["environment"] = {"TEST_NAMESPACE": f"{near} {network.ADDRESSES[0]}"}
        run = launch(tmp_path, catches_up, 2, *flags, hosts="ab", namespace=far, **options)
    assert changes(run.finished()) == [("lost", 1), ("joined", 1)]
    assert lines(tmp_path, "briefings") == ["digest"] and "whole state" not in run.stderr
    assert len(lines(tmp_path, "in transit")) >= 2
    owed = [*map(int, lines(tmp_path, "owed"))]
    assert max(owed) < 4.6 * MODEL  # the state, half a model's lead, and one update
    assert int(lines(tmp_path, "owed in the pause")[0]) < 1.1 * MODEL
    if not codec:
        assert "the run slows down until worker 1 has caught up" in run.stderr
        monkeypatch.setattr(cases, "dense", dense, raising=False)
        assert_ends_as_plain(run.results, "dense")


def steps_in(fault):
    """Worker 0, which has made any shared memory, comes back with weights that are worthless."""
    case, life = cases.build("plain_sgd"), placement.current.life

    def slowly(follow):
        def follow_later(exchange, directions):
            note("following")
            wait_for(Path("further").exists)
            if fault and len(lines(Path(), "following")) <= fault:
                raise ConnectionResetError("no way through")
            follow(exchange, directions)

        return follow_later

    def answered(link, message):
        if isinstance(message, Answer):
            note("answers")

    for kind in (GossipExchange, SharedExchange):
        kind.follow = slowly(kind.follow)
    announce_join_request()
    after(Link, "send", sent)
    after(Link, "send", answered)
    for parameter in case.model.parameters() if life else ():
        parameter.data.fill_(torch.nan)
    since = None
    with paceline.join(case.model, case.optimizers) as run:
        for x, y in run.batches(case.loader, epochs=8):
            die(run, 0, 0)
            if life:
                note("pieces")
            elif not Path("answers").exists():
                wait_for(Path("knocked").exists)
            elif since is None:
                wait_for(Path("following").exists)
                since = run.steps
            elif run.steps >= since + 4 and not Path("further").exists():
                Path("knocked").unlink()
                Path("further").write_text(str(since))
                wait_for(Path("knocked" if fault else "pieces").exists)
            elif fault and not said("has joined") and len(lines(Path(), "answers")) == 2:
                wait_for(lambda: len(lines(Path(), "JoinRequest")) == 3 or said("has joined"))
            run.step(run.backward(x, y, loss_fn=torch.nn.functional.cross_entropy))
    return case.model.state_dict()


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [("gossip", 0), ("hogwild", 0), ("easgd:mode=lock-free,steps=2", 0), ("gossip", 2)],
)
def test_without_a_log_to_replay_a_joiner_takes_the_weights_as_they_are(tmp_path, strategy, fault):
    flags = ("--strategy", strategy, "--max-restarts", 1)
    run = launch(tmp_path, steps_in, 2, *flags, fault=fault).finished()
    assert changes(run) == [("lost", 0), ("joined", 0)] and not run.events("non-finite")
    (joined,), updates = run.events("joined"), run.events("update")
    before = [update["steps"] for update in updates if update["time"] < joined["time"]]
    assert before[-1] >= int((tmp_path / "further").read_text()) + 4
    if fault:
        assert lines(tmp_path, "briefings") == ["whole"] and "no way through" in run.stderr
    else:
        assert not (tmp_path / "briefings").exists()  # there was no pause
    assert lines(tmp_path, "pieces")
    assert [(e["samples"], e["dropped"]) for e in run.events("epoch")] == [(96, {})] * 8
    if strategy == "gossip":
        assert any("peer" in update for update in updates if update["time"] > joined["time"])
    torch.testing.assert_close(run.results[0], run.results[1], rtol=0, atol=0)
