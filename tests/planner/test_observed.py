"""A cluster is read back from a log whose times are worked out here."""

import json
import random

import pytest
from planner.profiles import BATCH, COMPUTE, PAYLOAD, SIZE, profile, ring, served

from paceline.cluster.topology import Topology
from paceline.errors import UsageError
from paceline.report.records import read_run
from paceline.sim.planner.observed import Observed

pytestmark = pytest.mark.usefixtures("free_messages")
EVEN = "sync:balance=false"


def logged(folder, busy, wire=0.0, hosts=(0, 1), updates=400, links=(), **start):
    events = [{"event": "start", "time": 0, "strategy": EVEN, "hosts": hosts} | start]
    events += [{"event": "link", "time": 0} | link for link in links]
    now = 0.0
    for step in range(1, updates + 1):
        pieces = [{"worker": w, "samples": BATCH // 2, "busy": busy(w)} for w in range(2)]
        now += max(piece["busy"] for piece in pieces) + wire
        events.append({"event": "update", "time": now, "steps": step, "contributions": pieces})
    (folder / "settings.json").write_text('{"format": 1}')
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return Observed(read_run(folder))


def test_speeds_and_the_link(tmp_path):
    observed = logged(tmp_path, lambda worker: COMPUTE / 2 * (1 + 3 * worker), wire=0.5)
    workers = observed.fitted(profile([ring(EVEN)])).workers
    assert [worker.speed for worker in workers] == pytest.approx([1, 0.25])
    assert [worker.delay for worker in workers] == [None, None]
    assert workers[0].link.bandwidth == pytest.approx(SIZE / 0.5 / PAYLOAD, rel=0.02)
    assert not observed.remarks


def wire_of(observed, option):
    return Topology(observed.fitted(profile([option]))).wire((0, 1))


def test_links_that_the_run_has_measured_are_taken_as_they_are(tmp_path):
    links = [{"worker": 0, "bandwidth": 2e7}, {"worker": 1, "round_trip": 0.08, "bandwidth": None}]
    links += [{"worker": 1, "round_trip": 0.08, "bandwidth": rate} for rate in (9e6, 1e7, 5e7)]
    observed = logged(tmp_path, lambda worker: COMPUTE / 2, wire=0.5, links=links)
    assert wire_of(observed, ring(EVEN)) == pytest.approx((1e7 / PAYLOAD, 0.04))
    assert not observed.remarks


def test_latency_is_not_taken_for_a_lack_of_bandwidth(tmp_path):
    links = [{"worker": 1, "round_trip": 0.8}]
    observed = logged(tmp_path, lambda worker: COMPUTE / 2, wire=0.4 + 0.1, links=links)
    assert wire_of(observed, ring(EVEN)) == pytest.approx((SIZE / 0.1 / PAYLOAD, 0.4), rel=0.02)


def test_a_link_that_hardly_mattered_is_said_to_be_unknown(tmp_path):
    observed = logged(tmp_path, lambda worker: COMPUTE / 2)
    observed.fitted(profile([ring(EVEN)]))
    assert "may be much faster" in observed.remarks[0]


def test_servers_that_were_asked_for_are_those_that_sync_falls_back_on(tmp_path):
    observed = logged(tmp_path, lambda worker: COMPUTE / 2, wire=0.5, strategy="sync:via=server")
    workers = observed.fitted(profile([served("sync")])).workers
    assert workers[0].link.bandwidth == pytest.approx(2 * SIZE / 0.5 / PAYLOAD, rel=0.25)


def test_delays(tmp_path):
    draws = random.Random(0)

    def busy(worker):
        return COMPUTE / 2 + (draws.uniform(0.2, 0.4) if worker and draws.random() < 0.25 else 0)

    steady, late = logged(tmp_path, busy, hosts=(0, 0)).fitted(profile()).workers
    assert (steady.delay, steady.host, late.link.free) == (None, late.host, True)
    assert late.speed == pytest.approx(1)
    mean = sum(late.delay.draw(draws) for _ in range(5000)) / 5000
    assert mean == pytest.approx(0.25 * 0.3, rel=0.2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"updates": 2}, "too few timed updates"),
        ({"parallel": "pipeline"}, "ran with pipeline"),
        ({"strategy": "lbfgs:history=5"}, "ran with lbfgs:history=5, whose"),
        ({"strategy": "own:k=3"}, "ran with own:k=3, whose"),
        ({"codec": "own"}, r"ran with sync:balance=false\+own, whose"),
        ({"codec": "dgc"}, "this script does not allow"),
    ],
)
def test_runs_that_cannot_serve(tmp_path, changes, words):
    with pytest.raises(UsageError, match=words):
        logged(tmp_path, lambda worker: 0.1, **changes).fitted(profile([ring(EVEN)]))
