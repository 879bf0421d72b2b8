"""All workers hold the same model, or the run says which tensor differs."""

import math
import re

import pytest
import torch
from live import cases
from live.interrupting import cut_power, die, said
from live.launching import address, launch
from live.test_loop import CLOSE, learn, sgd_step
from live.test_resume import interrupt, resume
from torch import nn

import paceline

EPOCHS = 3
EVEN = ("--strategy", "sync:balance=false")


def problem(count=48):
    torch.manual_seed(0)
    model = cases.mlp()
    loader = cases.shuffled(cases.points(count), batch_size=8)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), loader


def add_noise(optimizer):
    def hook(*_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)

    optimizer.register_step_post_hook(hook)


def noisy(after=0, joiner=False):
    model, optimizer, loader = problem()
    add_noise(optimizer)
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(10**6 if joiner else EPOCHS):
            for batch in run.batches(loader):
                torch.rand(1 + run.rank)  # as dropout would
                if after:
                    cut_power(run, after)
                if joiner:
                    die(run, 1, 2)
                learn(run, batch)
            if joiner and run.is_main and said("has joined"):
                run.stop()
    return {"model": model.state_dict(), "steps": run.steps}


def assert_noisy_as_plain(run):
    steps = run.finished().events("end")[-1]["steps"]
    model, optimizer, loader = problem()
    add_noise(optimizer)
    for batch in (batch for _ in range(steps // len(loader)) for batch in loader):
        sgd_step(model, optimizer, batch)
    assert len(run.results) > 1
    for result in run.results.values():
        torch.testing.assert_close(result, {"model": model.state_dict(), "steps": steps}, **CLOSE)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_a_step_that_draws_random_numbers_draws_those_of_one_process(tmp_path, hosts):
    assert_noisy_as_plain(launch(tmp_path, noisy, 3, hosts=hosts))


def test_so_it_does_after_a_resume(tmp_path):
    interrupt(tmp_path, noisy, 2, after=8)
    assert_noisy_as_plain(resume(tmp_path, noisy, 3))


def test_so_it_does_in_a_joiner(tmp_path):
    run = launch(tmp_path, noisy, 2, "--max-restarts", 1, joiner=True)
    assert (tmp_path / "fired-1").exists() and run.events("joined")
    assert_noisy_as_plain(run)


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (2, ("--compress", "top-k:ratio=0.5")),
        (2, ("--strategy", "sync:via=server", "--replicas", 2, "--checkpoint-every", "2steps")),
        (4, ("--parallel", "pipeline:stages=2,cut=even")),
    ],
    ids=str,
)
def test_under_a_codec_replicas_or_a_split_all_get_the_same_noise(tmp_path, processes, flags):
    run = launch(tmp_path, noisy, processes, *flags).finished()
    first, second = run.results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not run.events("server-lost")


def drifting(by, streamed=False, unlike=False, where=(None,), times=math.inf):
    """After so many steps, worker 1 scales the elements `where` of one tensor by 1 + `by`."""
    model, optimizer, loader = problem(count=160)
    if address() == 1 and unlike:
        torch.set_num_threads(2)

    def hook(*_):
        if address() == 1 and run.steps < times:
            model[2].weight.data.view(-1)[slice(*where)].mul_(1 + by)

    optimizer.register_step_post_hook(hook)
    snapshots = []
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(1 if streamed else EPOCHS):
            for number, batch in enumerate(run.batches(loader, epochs=EPOCHS if streamed else 1)):
                if number == 0 or streamed:
                    snapshots.append(model[2].weight.detach().clone())
                learn(run, batch)
    return {"model": model.state_dict(), "snapshots": snapshots}


def test_rounding_drift_is_gone_at_the_start_of_each_epoch_and_at_the_end(tmp_path):
    first, second = launch(tmp_path, drifting, 2, *EVEN, by=1e-7).finished().results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model, optimizer, loader = problem(count=160)
    for batch in (batch for _ in range(EPOCHS) for batch in loader):
        sgd_step(model, optimizer, batch)
    torch.testing.assert_close(first["model"], model.state_dict(), rtol=0, atol=1e-5)
    assert not torch.allclose(first["model"]["2.weight"], model[2].weight, **CLOSE)  # it did drift


def test_in_a_long_pass_an_unlike_processor_is_brought_back_on_the_way(tmp_path):
    options = {"by": 3e-4, "times": 1, "streamed": True, "unlike": True}
    run = launch(tmp_path, drifting, 2, *EVEN, **options).finished()
    first, second = run.results.values()
    pairs = zip(first["snapshots"], second["snapshots"], strict=True)
    equal = [torch.equal(*pair) for pair in pairs]
    back = equal.index(True, 1)  # the coordinator hears of it within the window in hand
    assert 1 < back < 16 and equal == [True] + [False] * (back - 1) + [True] * (len(equal) - back)
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"by": 3e-4}, range(2, 16)),
        ({"by": 0.02, "unlike": True}, range(2, 16)),
        ({"by": 0.02, "where": [1, 2]}, [20]),  # which no sample of the tensor shows
    ],
    ids=str,
)
def test_a_larger_difference_is_an_error_that_names_the_tensor(tmp_path, options, steps):
    run = launch(tmp_path, drifting, 2, *EVEN, **options)
    run.failed_with("2.weight differs from the main worker's", "hooks")
    assert int(re.findall(r"after (\d+) steps", run.stderr)[-1]) in steps
    assert not (tmp_path / "run" / "model.safetensors").exists()


def muon():
    """It works in bfloat16, and the two workers use different instructions for that."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.Tanh(), nn.Linear(64, 8, bias=False))
    x = torch.randn(1024, 32)
    loader = cases.shuffled(torch.utils.data.TensorDataset(x, x[:, :8].argmax(1)), batch_size=32)
    torch.backends.mkldnn.enabled = address() == 0
    torch.set_num_threads(1 + address())
    with paceline.join(model, torch.optim.Muon(model.parameters(), lr=0.02)) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(loader):
                learn(run, batch)
    return model.state_dict()


def test_muon_on_unlike_processors_ends_with_one_model(tmp_path):
    first, second = launch(tmp_path, muon, 2, hosts="ab").finished().results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def following():
    model, optimizer, loader = problem()
    model.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
    optimizer.register_step_post_hook(
        lambda *_: model.teacher.data.lerp_(model[4].bias.float(), 0.1)
    )
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            learn(run, batch)


def test_a_hook_whose_work_would_stay_on_the_server_is_refused(tmp_path):
    run = launch(tmp_path, following, 2, "--strategy", "sync:via=server")
    run.failed_with("has changed teacher", "never reach the workers")


class Doubling(nn.Module):
    """Its `train` does more than set the flag, as that of a mergeable adapter does."""

    factor = 2.0

    def train(self, mode=True):
        self.factor = 2.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return x * self.factor + self.training


def leaking_problem():
    model, optimizer, loader = problem()
    return nn.Sequential(Doubling(), model), optimizer, loader


def leaking(after=0):
    model, optimizer, loader = leaking_problem()
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(EPOCHS):
            for batch in run.batches(loader):
                if after:
                    cut_power(run, after)
                learn(run, batch)
            if run.is_main:
                model.train(epoch == 1)
    return model.state_dict(), model.training


@pytest.mark.parametrize("resumed", [False, True])
def test_train_and_eval_mode_follow_the_main_worker(tmp_path, resumed):
    if resumed:
        interrupt(tmp_path, leaking, 2, after=8)
    run = resume(tmp_path, leaking, 3).finished()
    model, optimizer, loader = leaking_problem()
    for epoch in range(EPOCHS):
        for batch in loader:
            sgd_step(model, optimizer, batch)
        model.train(epoch == 1)
    assert len(run.results) == 3
    for result in run.results.values():
        torch.testing.assert_close(result, (model.state_dict(), False), **CLOSE)
