"""Whenever a worker goes, the others end with the weights of an undisturbed run."""

import pytest
import torch
from live import cases, faults
from live.launching import address, launch
from safetensors.torch import load_file

import paceline

SERVER = "sync:via=server"

# strategy, servers, hosts, case, faults
DEATHS = [
    (SERVER, 1, "aaa", "momentum", [(1, "forward", 3)]),
    (SERVER, 2, "abb", "wide", [(1, "backward", 6), (0, "staged", 14)]),
    (SERVER, 3, "aaaa", "adamw", [(2, "pushed", 4), (0, "between", 1)]),
    (SERVER, 1, "aab", "loader_processes", [(0, "backward", 5)]),
    ("sync", 1, "aaaa", "adamw", [(0, "backward", 4), (2, "handed over", 6), (1, "between", 2)]),
    ("sync", 1, "aaa", "wide", [(0, "in a chunk", 5), (2, "in a chunk", 30)]),
    ("sync", 1, "aaa", "wide", [(0, "before the update", 1), (1, "after the update", 8)]),
    # With three workers and Adam, a chunk is looked up eight times; the last two to share it.
    *[("sync", 1, "aaa", "wide", [(1, "between chunks", 56 + n)]) for n in (1, 7, 8)],
    ("sync", 1, "aaa", "wide_clipped", [(1, "in the norm", 1), (2, "before the update", 4)]),
    ("sync", 1, "aaaa", "momentum", [(0, "forming", 2), (1, "offering", 3), (3, "forward", 8)]),
    ("sync", 1, "aaa", "own_optimizer", [(0, "summing", 3), (2, "handed over", 6)]),
    ("sync", 1, "abc", "wide", [(1, "on the wire", 9), (0, "off the wire", 11)]),
    ("sync", 1, "abc", "branches", [(2, "backward", 4), (0, "forming", 2)]),
    ("sync", 1, "aabb", "wide_clipped", [(2, "on the wire", 6), (1, "in a chunk", 40)]),
    ("sync", 1, "aabb", "wide", [(1, "summing", 3), (0, "handed over", 7)]),
    ("sync", 1, "aa", "momentum", [(0, "saving", 1)]),
]

FREEZES = [
    (SERVER, 2, "aab", "wide", [(0, "backward", 3)]),
    ("sync", 1, "aaa", "wide", [(1, "in a chunk", 6)]),
    ("sync", 1, "aa", "wide_clipped", [(0, "before the update", 2)]),
    ("sync", 1, "abc", "wide", [(1, "on the wire", 10)]),
]


def assert_undisturbed(tmp_path, strategy, servers, hosts, name, planned, how):
    flags = ["--strategy", f"{strategy}{',' if ':' in strategy else ':'}balance=false"]
    flags += ["--servers", servers, "--timeout", 3 if how == "freeze" else 30]
    arguments = {"name": name, "faults": planned, "how": how}
    # Abandoned connections must not disturb the interpreter's exit.
    arguments["cold"] = hosts == "abc"
    run = launch(tmp_path, faults.train, len(hosts), *flags, hosts=hosts, **arguments).finished()
    victims = sorted(rank for rank, _, _ in planned)
    assert faults.fired(tmp_path) == victims
    assert sorted(event["worker"] for event in run.events("lost")) == victims
    assert sorted([*run.results, *victims]) == list(range(len(hosts)))
    assert not any(event["dropped"] for event in run.events("epoch"))
    cases.assert_matches_plain(run.results, name)
    saved = load_file(tmp_path / "run" / "model.safetensors")
    torch.testing.assert_close(saved, dict(cases.plain(name)["model"]), rtol=1e-9, atol=1e-11)
    return run


@pytest.mark.parametrize("row", DEATHS, ids=str)
def test_killed(tmp_path, row):
    assert_undisturbed(tmp_path, *row, "kill")


@pytest.mark.parametrize("row", FREEZES, ids=str)
def test_frozen_and_woken(tmp_path, row):
    run = assert_undisturbed(tmp_path, *row, "freeze")
    assert "silent for 3 s" in run.events("lost")[0]["reason"]


def test_a_piece_that_raises_on_one_worker_costs_that_worker(tmp_path):
    run = assert_undisturbed(tmp_path, "sync", 1, "aaa", "momentum", [(0, "forward", 2)], "raise")
    assert "this machine's disk has failed" in run.stderr


@pytest.mark.parametrize("strategy", ["async", "smooth-switch:step=3"])
def test_relaxed_strategies_count_each_sample_once_despite_a_death(tmp_path, strategy):
    arguments = {"name": "branches", "faults": [(1, "backward", 1)]}
    run = launch(tmp_path, faults.train, 3, "--strategy", strategy, **arguments).finished()
    assert faults.fired(tmp_path) == [1]
    spans = [c["span"] for update in run.events("update") for c in update["contributions"]]
    assert sorted(batch for batch, _, _ in spans) == sorted([*range(7)] * cases.EPOCHS)
    assert [event["samples"] for event in run.events("epoch")] == [50] * cases.EPOCHS
    torch.testing.assert_close(run.results[0]["model"], run.results[2]["model"], rtol=0, atol=0)


def test_the_last_death_fails_the_run(tmp_path):
    planned = [(0, "forward", 2), (1, "forward", 5)]
    run = launch(tmp_path, faults.train, 2, name="momentum", faults=planned)
    run.failed_with("no worker is left")
    assert not (tmp_path / "run" / "model.safetensors").exists()


def bad_sample():
    case = cases.build("momentum")
    dataset = case.loader.dataset

    class Damaged(torch.utils.data.Dataset):
        def __len__(self):
            return len(dataset)

        def __getitem__(self, index):
            if index == 37:
                raise ValueError("cannot decode")
            return dataset[index]

    with paceline.join(case.model, case.optimizers) as run:
        for batch in run.batches(torch.utils.data.DataLoader(Damaged(), batch_size=12)):
            run.step(run.backward(*batch, loss_fn=torch.nn.functional.cross_entropy))


def test_a_piece_that_raises_on_two_workers_fails_the_run_and_names_its_samples(tmp_path):
    run = launch(tmp_path, bad_sample, 4, "--strategy", "sync:balance=false")
    run.failed_with("samples [36, 37, 38]", "raised on workers", "cannot decode")


def poisoned(name, rank, times):
    left = [times]

    def at(place, run):
        if place == "backward" and address() == rank and run.steps >= 2 and left[0]:
            left[0] -= 1
            model = run._worker.context.replica.model
            model[2].weight.grad[0, 0] = float("nan" if left[0] % 2 else "inf")

    return cases.train(name, at)


@pytest.mark.parametrize(
    ("strategy", "hosts"), [(SERVER, "abb"), ("sync", "aaa"), ("sync", "abc")], ids=str
)
def test_a_non_finite_gradient_is_redone_by_another_worker(tmp_path, strategy, hosts):
    arguments = {"name": "wide", "rank": 1, "times": 2}
    run = launch(tmp_path, poisoned, 3, "--strategy", strategy, hosts=hosts, **arguments).finished()
    assert [event["worker"] for event in run.events("non-finite")] == [1, 1]
    assert "worker 1 gave a non-finite gradient" in run.stderr
    cases.assert_matches_plain(run.results, "wide")


def test_non_finite_gradients_that_persist_stop_the_run(tmp_path):
    run = launch(tmp_path, poisoned, 2, name="wide", rank=1, times=100)
    run.failed_with("worker 1", "non-finite gradient 8 times in a row")
