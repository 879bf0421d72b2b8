"""Predictions against closed forms."""

import dataclasses
import re

import pytest
from msgspec.structs import replace
from planner.profiles import COMPUTE, SIZE, coded, machines, predict, profile, ring, served

from paceline.cluster.description import Cluster, Delay, Machine, NetworkLink
from paceline.coordinator.exchange_time import Traffic
from paceline.sim.planner import exchanges
from paceline.sim.planner.choosing import verdict
from paceline.sim.planner.forecast import Setting, rank
from paceline.sim.planner.profile import Choice, Option, Travel
from paceline.sim.planner.trial import entrants
from paceline.strategies import Async
from paceline.worker.job import Job

pytestmark = pytest.mark.usefixtures("free_messages")


def near(value, rel=0.01):
    return pytest.approx(value, rel=rel, abs=1e-5)


def test_an_allreduce_follows_an_equal_share_of_the_batch():
    found = predict(ring(), machines(4, seconds=0.2), step=0.01)
    assert found.step == near(COMPUTE / 4 + 0.2 * 1.5 + 0.01)
    assert (found.compute, found.wire, found.waiting) == (near(0.04), near(0.3), near(0))


def test_small_pieces_cost_what_they_were_measured_to():
    curve = [(0.25, 0.06), (1.0, COMPUTE)]
    assert predict(ring(), machines(4), curve=curve).step == near(0.06)
    assert predict(ring(), machines(2), curve=curve).step == near(0.08)
    assert predict(ring(), machines(4, compute=1.2), curve=curve).step == near(0.6)
    assert predict(served("async"), machines(4), curve=curve).step == near(COMPUTE / 4)


@pytest.mark.parametrize(("wire", "exposed"), [(0.02, 0.005), (0.2, 0.17)])
def test_backward_hides_the_gradients_that_it_makes_early(wire, exposed):
    """Three quarters of the bytes exist half-way through a piece of 60 ms."""
    cluster, leaving = machines(2, seconds=wire), [(0.5, 3 * SIZE // 4), (0.0, SIZE // 4)]
    assert predict(ring(), cluster, leaving=leaving).step == near(0.06 + exposed)
    assert predict(ring(), cluster, leaving=leaving, micro_batch=8).step == near(0.06 + wire)
    assert predict(ring("sync:overlap=false"), cluster, leaving=leaving).step == near(0.06 + wire)


def test_shares_follow_speed_unless_told_not_to():
    cluster = Cluster((Machine("fast"), Machine("slow", speed=1 / 3)))
    assert predict(ring(), cluster).step == near(COMPUTE * 3 / 4)
    equal = predict(ring("sync:balance=false"), cluster)
    assert (equal.step, equal.waiting) == (near(COMPUTE * 1.5), near(COMPUTE / 2))
    assert predict(served("ssp"), cluster).step == near(COMPUTE * 1.5, 0.02)
    assert predict(served("async"), cluster).step == near(COMPUTE * 3 / 4, 0.02)


def test_sync_waits_for_the_longest_delay_and_async_for_none():
    cluster = machines(2, delay=Delay.uniform(0.0, 0.3))
    assert predict(ring("sync:balance=false"), cluster).step == near(COMPUTE / 2 + 0.2, 0.05)
    assert predict(served("async"), cluster).step == near((COMPUTE + 0.15) / 2, 0.05)


def test_a_codec_trades_bytes_for_time():
    option = coded("top-k", Traffic(SIZE // 10, "gathered", SIZE), encode=0.02, combine=0.01)
    found = predict(option, machines(2, seconds=1.0))
    assert (found.step, found.wire, found.codec) == (near(0.06 + 0.1 + 0.03), near(0.1), near(0.03))


@pytest.mark.parametrize(("summing", "exposed"), [("gathered", 0.0), ("sliced", 0.01)])
def test_backward_hides_a_dense_codecs_payloads_but_not_the_sums_of_slices(summing, exposed):
    option = coded("fp16", Traffic(SIZE, summing, 4 * SIZE, drafted=True))
    early = profile([option], leaving=[(0.5, SIZE)])
    large = replace(early, basics=replace(early.basics, size=4 * SIZE, check=0.005))
    [found] = rank(Setting(large, machines(2, seconds=0.02)))
    assert found.step == near(0.06 + 2 * 0.005 + exposed)


def test_workers_of_a_host_share_the_step_and_a_link():
    apart = machines(4, seconds=0.2)
    pairs = Cluster(tuple(replace(w, host="ab"[r // 2]) for r, w in enumerate(apart.workers)))
    assert predict(ring(), pairs, step=0.02).step == near(COMPUTE / 4 + 0.2 + 0.01)
    # Each of a host's two workers sends its payload to the two of the other.
    option = coded("top-k", Traffic(SIZE // 10, "gathered", SIZE))
    assert predict(option, pairs).step == near(COMPUTE / 4 + 4 * 0.02)
    assert predict(ring(), machines(4, seconds=0.2, host="a")).step == near(COMPUTE / 4)


def far(count):
    """Any two hosts are 0.1 s apart, one way, and the first has the server."""
    workers = [Machine("", link=NetworkLink(latency=0.05), host=str(n)) for n in range(count)]
    return Cluster(tuple(workers), server_host="0")


THIN = coded("powersgd", Traffic(1000, "low-rank", SIZE))


@pytest.mark.parametrize(
    ("option", "workers", "spmd", "crossings"),
    [
        (ring(size=1000), 4, True, 1),  # inside the header
        (ring(), 2, True, 1),  # beside the header
        (ring(), 4, True, 2),  # and a confirmation
        (ring("sync:overlap=false"), 4, True, 3),  # the headers come first
        (ring("sync:algorithm=ring"), 4, False, 6 + 1),
        (THIN, 2, False, 2),
        (THIN, 4, True, 1 + 2 + 1),
        (served("sync:via=server,balance=false"), 4, True, 2),
    ],
)
def test_latency_is_paid_at_every_crossing(option, workers, spmd, crossings):
    found = predict(option, far(workers), spmd=spmd)
    assert found.step == near(COMPUTE / workers + 0.1 * crossings)


def test_inner_steps_do_not_wait_for_the_link():
    apart = replace(far(2), server=NetworkLink(latency=0.05), server_host=None)
    for via, crossings in (("server", 2), ("allreduce", 2 + 2 + 1)):
        option = (served if via == "server" else ring)(f"local-sgd:steps=10,via={via}")
        assert predict(option, apart).step == near((10 * COMPUTE + 0.1 * crossings) / 20)


def in_background(strategy, averaging=0.0):
    travel = Travel(SIZE, Traffic(SIZE), entries=SIZE // 4, averaging=averaging)
    return Option(Choice(strategy), "allreduce", travel)


@pytest.mark.parametrize(
    ("strategy", "cluster", "step"),
    [
        ("delayed:delay=7", far(4), COMPUTE / 4),
        ("delayed:delay=1", far(4), (COMPUTE / 4 + 0.2) / 2),
        ("delayed:bits=8", machines(4, seconds=1.0), 1.5 * 8.125 / 32),
        ("streaming-diloco:steps=4", machines(4, seconds=1.0), 1.5 * 4.125 / 32 / 4),
        ("auto", machines(4, seconds=1.0), COMPUTE / 4),
        ("auto", far(4), COMPUTE / 4),
    ],
)
def test_workers_that_average_in_the_background_wait_for_what_they_cannot_hide(
    strategy, cluster, step
):
    found = predict(in_background(strategy), cluster)
    assert (found.step, found.wire) == (near(step), pytest.approx(step - COMPUTE / 4, abs=2e-3))
    assert found.plan


def test_a_fragment_costs_its_part_of_the_arithmetic():
    found = predict(in_background("streaming-diloco:steps=4", averaging=0.04), machines(4))
    assert (found.step, found.codec) == (near(COMPUTE / 4 + 0.01), near(0.01))


def test_auto_on_a_fast_link_is_sync():
    cluster = machines(4, seconds=0.002)
    found = predict(in_background("auto"), cluster)
    assert (found.step, found.plan) == (predict(ring(), cluster).step, None)


def test_what_is_not_advisable_is_ranked_but_neither_advised_nor_tried(monkeypatch):
    setting = Setting(profile([ring(), served("async"), in_background("auto")]), far(16))
    ranked, job = rank(setting), Job(program="train.py", arguments=[], workers=16, seed=0)
    ranked.sort(key=lambda each: each.choice.strategy)
    ranked[0] = dataclasses.replace(ranked[0], step=1e-6)

    def advised():
        return re.findall(
            r"paceline run .* --strategy (\S+)", "\n".join(verdict(ranked, setting, job))
        )

    monkeypatch.setattr(Async, "_advisable", True)
    assert advised() == ["sync", "auto", "async"]
    monkeypatch.setattr(Async, "_advisable", False)
    assert advised() == [str(each.choice) for each in entrants(ranked)] == ["sync", "auto"]


def test_short_passes_pay_for_their_barriers():
    assert predict(ring(), far(2), batches=10).step == near(COMPUTE / 2 + 0.1 + 5 * 0.2 / 10)


def test_whatever_all_workers_share_is_a_limit(monkeypatch):
    link = predict(served("async"), machines(16, server=0.05))
    assert link.step == near(0.05) == link.shared["server's link"]
    server = predict(served("async", update=0.03), machines(16))
    assert server.step == near(0.03) == server.shared["server"]
    monkeypatch.setattr(exchanges, "MESSAGE", 0.001)
    coordinator = predict(served("async"), machines(64), servers=4)
    assert coordinator.step == near(3 * 4 * 0.001, 0.02)  # a report, an update and a release each


def test_a_worker_beside_the_server_needs_no_link():
    near_, far = machines(2, seconds=0.12).workers
    cluster = Cluster((replace(near_, host="a"), far), server_host="a")
    assert predict(served("async"), cluster).step == near(1 / (1 / 0.12 + 1 / 0.36))


def test_local_sgd_exchanges_once_a_round_and_once_more_at_the_end_of_a_pass():
    cluster, option = machines(2, seconds=1.0), served("local-sgd:steps=10")
    assert predict(option, cluster).step == near((10 * COMPUTE + 2) / 20)
    assert predict(option, cluster, batches=8).step == near((4 * COMPUTE + 3) / 8)


def test_local_sgd_by_allreduce_sums_and_takes_an_outer_step_once_a_round():
    option = ring("local-sgd:steps=10,via=allreduce")
    found = predict(option, machines(2, seconds=1.0), step=0.05)
    assert found.step == near((10 * (COMPUTE + 0.05) + 1 + 0.05) / 20)


def test_with_data_of_their_own_workers_take_whole_batches():
    found = predict(ring(), machines(2, seconds=0.2), batch=None, batches=None)
    assert found.step == near((COMPUTE + 0.2) / 2)


def test_shared_weights_are_offered_on_one_host_only():
    both = profile([ring(), Option(Choice("hogwild"), "shared", Travel(0, Traffic(0)))])
    assert len(rank(Setting(both, machines(2, host="a")))) == 2
    assert [str(each.choice) for each in rank(Setting(both, machines(2)))] == ["sync"]
