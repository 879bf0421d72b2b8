"""A script that steps by itself, on a GPU, with checkpoints, joins, codecs and splits.

Each test also has a case on the CPU, so that the test itself is known to be right without a GPU.
"""

import pytest
import torch
import torch.nn.functional as F
from integrations import running
from live import cases
from live.interrupting import cut_power, die
from live.launching import address, launch

import paceline

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
EVEN = ("--strategy", "sync:balance=false")
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", id="as-a-control"), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def build(device):
    torch.manual_seed(0)
    model = cases.mlp().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), cases.shuffled()


def weights_of(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def plain(device):
    model, optimizer, scheduler, loader = build(device)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            scheduler.step()
    return weights_of(model)


def train(devices, fault=None):
    device = devices[address() % len(devices)]
    model, optimizer, scheduler, loader = build(device)
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(3):
            for x, y in run.batches(loader):
                if fault == "power":
                    cut_power(run, after=4)
                optimizer.zero_grad()
                run.backward(x.to(device), y.to(device), loss_fn=F.cross_entropy)
                optimizer.step()
                scheduler.step()
            if fault == "kill":  # between epochs, where a death moves no row to another batch
                die(run, rank=1, step=1)
    return weights_of(model)


def assert_ends_as_plain(run, device, workers):
    assert len(run.finished().results) == workers
    for weights in run.results.values():
        torch.testing.assert_close(weights, plain(device), **CLOSE)


@pytest.mark.parametrize("hosts", ["a", "aa", "ab"])
def test_the_scripts_own_steps(tmp_path, device, hosts):
    run = launch(tmp_path, train, len(hosts), *EVEN, hosts=hosts, devices=[device])
    assert_ends_as_plain(run, device, len(hosts))


def test_a_worker_on_the_cpu_beside_one_on_the_device(tmp_path, device):
    run = launch(tmp_path, train, 2, *EVEN, devices=[device, "cpu"])
    assert_ends_as_plain(run, device, 2)


def test_a_resume_on_more_workers(tmp_path, device):
    first = launch(
        tmp_path, train, 1, "--checkpoint-every", "4steps", devices=[device], fault="power"
    )
    assert first.status and (tmp_path / "fired-power").exists()
    run = launch(tmp_path, train, 2, "--resume", devices=[device])
    assert_ends_as_plain(run, device, 2)
    assert run.events("resumed")[0]["steps"] >= 4


def test_a_worker_is_killed_and_joins_again(tmp_path, device):
    flags = ["--max-restarts", 1, "--min-workers", 2]
    run = launch(tmp_path, train, 2, *EVEN, *flags, devices=[device], fault="kill")
    assert_ends_as_plain(run, device, 2)
    assert len(run.events("lost")) == len(run.events("joined")) == 1


@pytest.mark.parametrize("codec", ["fp16", "quantize:bits=8"])
def test_a_codec(tmp_path, device, codec):
    run = launch(tmp_path, train, 2, *EVEN, "--compress", codec, hosts="ab", devices=[device])
    start, exact, coded = (
        torch.cat([tensor.flatten() for tensor in weights.values()])
        for weights in (weights_of(build(device)[0]), plain(device), run.finished().results[0])
    )
    assert 0 < (coded - exact).norm() < 0.05 * (exact - start).norm()
    torch.testing.assert_close(run.results[0], run.results[1], rtol=0, atol=0)


@pytest.mark.parametrize("split", ["pipeline:stages=2", "tensor"])
def test_a_split(tmp_path, device, split):
    run = launch(tmp_path, train, 2, "--parallel", split, devices=[device])
    assert_ends_as_plain(run, device, 1)


def fine_tune(device):
    result = running.script("causal")(use_cpu=device == "cpu")
    return {name: tensor.cpu() for name, tensor in result["weights"].items()}


def test_the_trainer(tmp_path, device, monkeypatch):
    pytest.importorskip("accelerate")
    run = launch(tmp_path, fine_tune, 2, cold=True, device=device).finished()
    monkeypatch.chdir(tmp_path)
    running.assert_same(run.results[0], fine_tune(device))
