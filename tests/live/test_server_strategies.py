"""The strategies with real processes, against their logs replayed in plain PyTorch."""

import json
import select

import pytest
import torch
from live import adaptive_rule, full_batch, replaying
from live.faults import Fault, fired
from live.launching import address, launch
from live.test_loop import learn, problem

import paceline
from paceline.worker.session import Session


def doomed(victim, how="kill"):
    """The victim fails in the middle of a piece. It is sure to get a first."""
    fault = Fault("backward", 1 if address() == victim else -1, how)
    return lambda place, run: fault.reached(place)


def train(name, victim):
    return replaying.train(name, doomed(victim))


@pytest.mark.parametrize(
    ("strategy", "name", "servers", "hosts", "victim"),
    [
        ("backup", "normed", 2, "aabb", 0),
        ("ssp:bound=1,look_ahead=true", "normed", 2, "aab", None),
        ("softsync:look_ahead=true", "scheduled", 1, "aabb", 2),
        ("async:max_staleness=1,look_ahead=true", "wide", 1, "abb", None),
        ("dc-asgd:adaptive=true", "sparse", 2, "aab", None),
        ("dc-asgd:strength=3", "wide", 1, "abb", 1),
        ("downpour:fetch=2,push=3", "normed", 2, "aab", None),
        ("downpour:fetch=3,push=2", "adagrad", 1, "aab", 1),
        ("downpour:fetch=2,push=2,look_ahead=true", "wide", 2, "ab", None),
        ("async:look_ahead=true", "frozen_later", 1, "aab", None),
    ],
)
def test_the_log_explains_the_weights(tmp_path, strategy, name, servers, hosts, victim):
    flags = ["--strategy", strategy, "--servers", servers]
    run = launch(tmp_path, train, len(hosts), *flags, hosts=hosts, name=name, victim=victim)
    assert fired(run.finished().folder) == ([] if victim is None else [victim])
    log = [*map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines())]
    replaying.assert_explained(name, log, list(run.results.values()), exact=False)


@pytest.mark.parametrize(("name", "hosts"), [("crowded", "ab" * 6), ("scheduled", "aab")])
def test_adaptive_follows_its_rule(tmp_path, name, hosts):
    flags = ["--strategy", "adaptive"]
    run = launch(tmp_path, train, len(hosts), *flags, hosts=hosts, name=name, victim=None)
    log = [*map(json.loads, (tmp_path / "run" / "events.jsonl").read_text().splitlines())]
    expected, _ = adaptive_rule.replay(name, log)
    assert len(run.finished().results) == len(hosts)
    for result in run.results.values():
        torch.testing.assert_close(result["model"], expected, **replaying.CLOSE)


def test_adaptive_learns_on_two_servers_through_a_death(tmp_path):
    flags = ["--strategy", "adaptive", "--servers", 2]
    run = launch(tmp_path, train, 3, *flags, hosts="aab", name="learnable", victim=1).finished()
    first, second = run.events("epoch")
    assert fired(run.folder) == [1] and first["samples"] == second["samples"] == 600
    assert second["metrics"]["loss"] < first["metrics"]["loss"]


def lbfgs(stream, victim):
    return full_batch.train(12, stream, doomed(victim, "raise" if stream else "kill"))


@pytest.mark.parametrize(
    ("servers", "hosts", "stream", "victim"), [(1, "aab", True, 2), (3, "aab", False, 0)]
)
def test_lbfgs_is_that_of_one_process(tmp_path, servers, hosts, stream, victim):
    """Of three servers, one holds nothing."""
    flags = ["--strategy", "lbfgs:history=3", "--servers", servers]
    run = launch(tmp_path, lbfgs, 3, *flags, hosts=hosts, stream=stream, victim=victim).finished()
    assert fired(tmp_path) == [victim]
    full_batch.assert_matches_plain(run.results.values(), run.events("evaluation"), 12, 3, False)


def breaking(ranks):
    model, optimizer, loader = problem(count=320)
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(3):
            before = model[0].bias.data.clone()
            for batch in run.batches(loader):
                if epoch and run.rank in ranks:
                    break
                learn(run, batch)
            left = model[0].bias.data.clone()
            if epoch == 2:
                model[0].bias.data.add_(100.0)  # before any call on the run
    return before, left, model[0].bias.data


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("hogwild", [1])]
    + [(name, [0, 1]) for name in ("lbfgs", "diloco", "easgd:mode=lock-free", "gossip")],
)
def test_an_edit_after_break_is_made_once_and_to_the_committed_model(tmp_path, strategy, ranks):
    results = launch(tmp_path, breaking, 2, "--strategy", strategy, ranks=ranks).finished().results
    for before, left, final in results.values():
        assert torch.equal(before, results[0][0])
        torch.testing.assert_close(final, results[0][1] + 100.0)
        assert (final < 150).all() and (strategy == "hogwild" or torch.equal(before, left))


def outrun():
    """The server has answered the end of the pass before the worker does anything else."""
    model, optimizer, loader = problem()
    end_pass = Session.end_pass

    def end_and_await_the_answer(session):
        end_pass(session)
        select.select([line.connection.fd for line in run._worker.exchange._lines.all], [], [])

    Session.end_pass = end_and_await_the_answer
    with paceline.join(model, optimizer) as run:
        for _ in run.batches(loader):
            break
        model[0].bias.data.fill_(7.0)
    return model[0].bias.data


def test_a_quick_server_does_not_overwrite_an_edit_after_break(tmp_path):
    run = launch(tmp_path, outrun, 1, "--strategy", "downpour").finished()
    assert (run.results[0] == 7.0).all()
