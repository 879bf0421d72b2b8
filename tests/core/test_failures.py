"""Bad gradients, exceptions, silence and losses: what goes on, what ends, and what is said."""

import pytest
from core.harness import run
from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.pauses import Halt, Paused
from paceline.coordinator.tally import OVERFLOW
from paceline.coordinator.training import STRIKES

ROUTES = pytest.mark.parametrize("strategy", ["sync", "sync:via=server", "async"])
SCALER = {
    "scale": 64.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 3,
    "_growth_tracker": 0,
}


@ROUTES
def test_a_worker_that_gives_only_non_finite_gradients_is_named(strategy):
    cluster = run(
        strategy=strategy, passes=20, exit_status=lambda worker, *_: worker == 2 and "nan"
    )
    assert f"worker 2 gave a non-finite gradient {STRIKES} times in a row" in cluster.failure
    assert len(cluster.recorded("non-finite")) == STRIKES - 1
    assert cluster.log and all(value > 0 for update in cluster.log for value in update.values())


def test_a_finite_gradient_clears_the_strikes():
    def exit_status(worker, piece, rng):
        return piece.span.batch % STRIKES and "nan"

    cluster = run(workers=1, lone=True, sizes=(4,) * 3 * STRIKES, passes=1, exit_status=exit_status)
    assert cluster.failure is None and len(cluster.log) == 3


def test_an_epoch_with_no_finite_gradient_fails_the_run():
    cluster = run(sizes=(16, 16), exit_status=lambda *_: "nan")
    assert cluster.failure.startswith("every batch of epoch 0 gave a non-finite gradient")


@ROUTES
def test_a_piece_that_raises_on_two_workers_fails_the_run(strategy):
    for seed in range(5):
        cluster = run(
            seed,
            strategy=strategy,
            exit_status=lambda w, piece, _: (0, 3, 0) in piece.samples and "raise",
        )
        first, second = cluster.died
        assert cluster.failure.startswith("samples 0 to ")
        assert cluster.failure.endswith(f"raised on workers {first} and {second}: ValueError: bad")


@ROUTES
@pytest.mark.parametrize("faulty", [0, 3])
def test_a_piece_that_raises_on_one_worker_is_redone(strategy, faulty):
    cluster = run(strategy=strategy, exit_status=lambda worker, *_: worker == faulty and "raise")
    assert cluster.died == {faulty: "raised"} and cluster.failure is None
    assert [event["samples"] for event in cluster.recorded("epoch")] == [101, 101]


def test_a_piece_that_raises_on_the_only_worker_fails_the_run():
    cluster = run(workers=1, lone=True, exit_status=lambda *_: "raise")
    assert cluster.failure == "samples 0 to 16 raised on worker 0: ValueError: bad"


@pytest.mark.parametrize(
    ("sender", "refusal", "name"),
    [(0, False, "worker 0"), (1, True, "worker 1"), (-1, False, "server 0")],
)
def test_exceptions_that_are_the_scripts_fault_fail_the_run(sender, refusal, name):
    script = Script().join()
    script.say(sender, m.Raised("KeyError: 1", refusal, None))
    assert script.failure == f"{name} raised KeyError: 1"


def test_an_exception_between_passes_costs_only_a_worker_that_is_not_main():
    script = Script().join()
    script.say(1, m.Raised("OSError: full", False, None))
    assert script.live == [0] and script.coordinator.outcome is None
    assert script.remarks == ["worker 1 is lost (raised OSError: full); 1 go on"]


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server", "sync:split=false"])
def test_an_overflow_skips_the_whole_step_and_halves_the_scale_once(strategy):
    def exit_status(worker, piece, rng):
        return piece.loss_scale > 32 and worker != 1 and "nan"

    cluster = run(
        strategy=strategy, sizes=(8,) * 32, passes=1, scaler=SCALER, exit_status=exit_status
    )
    scales = [grant.loss_scale for grant in cluster.workers[1].grants]
    assert scales[:8] == [64, 32, 32, 32] * 2
    [epoch] = cluster.recorded("epoch")
    assert (epoch["samples"], epoch["dropped"]) == (192, {OVERFLOW: 64})
    assert not cluster.recorded("non-finite")


def test_a_gradient_that_no_scale_mends_counts_as_non_finite():
    cluster = run(
        workers=1, lone=True, sizes=(4,) * 20, scaler=SCALER, exit_status=lambda *_: "nan"
    )
    scales = [grant.loss_scale for grant in cluster.workers[0].grants]
    assert scales == [64, 32, 16, 8, 4, 2] + [1] * STRIKES
    assert "non-finite" in cluster.failure


def test_the_scale_stays_within_float32():
    scale = LossScale(SCALER | {"scale": 2.0**126, "growth_interval": 1})
    for _ in range(3):
        scale.updated()
    assert scale.scale == 2.0**127


def test_a_lost_server_fails_the_run():
    script = Script().join().begin()
    script.kill(-1)
    assert script.failure == "server 0 was lost (killed), and its shard with it."


def test_losing_every_worker_fails_the_run():
    cluster = run(workers=2, deaths={0: ("computing", 1), 1: ("computing", 4)})
    assert cluster.failure == "no worker is left. The last, worker 1: killed"


def test_a_silent_worker_is_named_then_dropped_and_stays_out():
    script = Script().join().begin()
    script.wait(10, beating=[0, -1])
    assert script.remarks == ["waiting for worker 1, silent, to answer within 10 s (5 s so far)"]
    assert script.live == [0, 1]
    script.wait(1, beating=[0, -1])
    assert script.got(1, m.Dismiss) == [
        m.Dismiss("worker 1 was dropped from the run: silent for 10 s")
    ]
    script.say(-1, m.Contribution(1, 16, 16.0, 1.0, [0], {}))
    script.say(1, m.End(stop=True))
    assert script.coordinator.status().steps == 0 and not script.got(-1, m.Update)


def test_a_pause_of_the_coordinator_drops_nobody():
    script = Script().join().begin()
    script.wait(1, beating=[0, 1, -1])
    script.now += 60
    script.wait(3, beating=[])
    assert script.live == [0, 1] and script.coordinator.outcome is None


def answer(script, worker):
    script.say(-1, m.Contribution(worker, 16, 16.0, 1.0, [0], {}))


@pytest.mark.parametrize("strategy", ["diloco", "lbfgs", "downpour:push=50"])
def test_batches_between_two_updates_are_no_wait(strategy):
    script = Script(strategy).join().begin([16] * 100)
    for _ in range(12):
        answer(script, 0)
        answer(script, 1)
        script.wait(1, beating=[0, 1, -1])
    assert not script.got(-1, m.Update)
    assert not script.remarks and not script.coordinator.status().waiting
    script.wait(5, beating=[0, 1, -1])
    assert script.remarks == ["waiting for worker 0, worker 1 to finish a piece (5 s so far)"]


def test_a_round_that_a_signal_cuts_short_is_not_blamed_on_the_loop():
    script = Script("diloco").join().begin([16] * 2000)
    script.say(0, Halt("interrupted"))
    for worker in (0, 1):
        answer(script, worker)
        script.say(-1, m.Contribution(worker, 0, 0.0, 1.0, [], {}))  # its push
    for address in (0, 1, -1):
        script.say(address, Paused())
    assert script.failure == "interrupted" and script.got(-1, m.Update)
    assert not script.remarks


def test_every_long_wait_says_for_whom():
    script = Script("sync")

    def waiting(beating=(0, 1)):
        script.wait(40, beating)
        why = script.coordinator.status().waiting
        assert script.remarks[-1].startswith(f"waiting for {why} (")
        return why

    script.hello(0)
    assert waiting(beating=[0]) == "worker 1 to reach paceline.join"
    script.join()
    assert waiting() == "the main worker, 0, which is running the script's own code"
    arrival = m.Arrive("pass", {}, plan=m.Plan([16], 0, [1]))
    script.say(0, arrival)
    assert waiting() == "worker 1 to reach the next epoch"
    script.say(1, arrival)
    assert waiting() == "worker 0, worker 1 to take part in the exchange"
    script.form().hand_over(0)
    assert waiting() == "worker 1 to finish a piece"
    script.hand_over(1)
    for message in (m.End(stop=False), m.Arrive("exit", {})):
        for worker in (0, 1):
            script.say(worker, message)
    assert waiting() == "worker 0 to finish"
    assert script.live == [0, 1]


def test_the_status_follows_the_run():
    script = Script("sync", workers=3).join().begin([24] * 4).form()
    for worker in range(3):
        script.hand_over(worker)
    script.kill(2)
    script.say(0, m.Evaluated(1, {"accuracy": 0.5}))
    status = script.coordinator.status()
    assert (status.steps, status.fraction, status.k, status.waiting) == (1, 0.25, 3, None)
    assert status.evaluation == {"accuracy": 0.5}
    assert [(w.samples, w.main, w.lost) for w in status.workers] == [
        (8, True, None),
        (8, False, None),
        (8, False, "killed"),
    ]
