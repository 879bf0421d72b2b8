"""What paceline does about GPUs, as far as stand-ins for NCCL and for a device can show it.

Some tests also have a case on a real GPU.
"""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from exchange.gloo_as_nccl import Coalescing
from exchange.meshes import PROMPTLY
from live import cases, stand_in_gpu, test_cuda
from live.interrupting import die, wait_for
from live.launching import address, launch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.api import joining
from paceline.comm import nccl
from paceline.comm.communicator import Communicator

EVEN = ("--strategy", "sync:balance=false")
GPUS = [pytest.param(False, id="stand-in"), pytest.param(True, id="real", marks=pytest.mark.gpu)]


def pretend_to_have_gpus(form_group):
    site = joining._site
    joining._site = lambda *arguments: site(*arguments)._replace(gpu=f"gpu-{address()}")
    nccl.form_group = form_group


def pretend_to_have_nccl():
    """Returns the groups that will have been formed."""
    groups = []

    def form_group(store, position, size, device):
        groups.append(Coalescing(store, position, size))
        return groups[-1]

    pretend_to_have_gpus(form_group)
    return groups


def with_broken_nccl():
    def form_group(*arguments):
        raise RuntimeError("Duplicate GPU detected")

    pretend_to_have_gpus(form_group)
    return cases.train("momentum")


def test_the_run_says_why_nccl_cannot_start_and_goes_on_without_it(tmp_path):
    run = launch(tmp_path, with_broken_nccl, 2).finished()
    cases.assert_matches_plain(run.results, "momentum")
    first, second = [each["text"] for each in run.events("remark") if "GPUs" in each["text"]]
    assert first.endswith("through NCCL")
    assert "not NCCL" in second and "Duplicate GPU detected" in second


def blocked_while_the_peer_ends(how, links_fail):
    groups = pretend_to_have_nccl()
    if not links_fail:  # as those to a frozen machine do not. The launcher ends a frozen process
        Communicator.on_failure = lambda *arguments: None

    def at(place, run):
        if place != "forward" or run.steps != 2 or Path("aborted").exists():
            return
        if address() == 1:
            wait_for(Path("blocked").exists)
            os.kill(os.getpid(), getattr(signal, how))
        Path("blocked").touch()
        assert groups[0].aborted.wait(PROMPTLY)  # as `torch.cuda.synchronize()` would wait
        Path("aborted").touch()

    return cases.train("momentum", at)


@pytest.mark.parametrize(
    ("how", "links_fail"), [("SIGKILL", True), ("SIGKILL", False), ("SIGSTOP", False)]
)
def test_nccl_is_aborted_while_the_scripts_thread_waits_for_the_device(tmp_path, how, links_fail):
    flags = [*EVEN, "--compress", "bf16", *["--timeout", "4"] * (how == "SIGSTOP")]
    run = launch(tmp_path, blocked_while_the_peer_ends, 2, *flags, how=how, links_fail=links_fail)
    assert (tmp_path / "aborted").exists() and list(run.finished().results) == [0]


def wide(device):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3)]
    model, rows = nn.Sequential(*layers).double().to(device), torch.randn(96, 8).double()
    loader = DataLoader(TensorDataset(rows, rows[:, :3].argmax(1)), 12)
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader


def plain_weights():
    model, optimizer, loader = wide("cpu")
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


def take_a_gpu(real):
    """Returns it, and a list that will hold the NCCL groups."""
    if not real:
        return stand_in_gpu.install(), pretend_to_have_nccl()
    test_cuda.pretend_to_have_a_gpu_alone()
    groups, form = [], nccl.form_group
    nccl.form_group = lambda *arguments: groups.append(group := form(*arguments)) or group
    return "cuda", groups


def step(run, model, optimizer, batch, own):
    loss = run.backward(
        *(each.to(model[0].weight.device) for each in batch), loss_fn=F.cross_entropy
    )
    if own:
        optimizer.step()
        optimizer.zero_grad()
    else:
        run.step(loss)


def beside_a_cpu(real, own, victim):
    device, groups = take_a_gpu(real) if address() != 1 else ("cpu", [])
    model, optimizer, loader = wide(device)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            die(run, victim, step=4)
            step(run, model, optimizer, batch, own)
    weights = {name: each.cpu() for name, each in model.state_dict().items()}
    return {"weights": weights, "sizes": [group.size() for group in groups]}


@pytest.mark.parametrize("real", GPUS)
@pytest.mark.parametrize(
    ("own", "victim"),
    [(True, None), (False, None), (False, 0), (False, 1), (False, 2)],
    ids=["own", "run.step", "carrier-dies", "cpu-dies", "gpu-dies"],
)
def test_gpus_stay_on_nccl_beside_a_worker_on_the_cpu(tmp_path, real, own, victim):
    run = launch(tmp_path, beside_a_cpu, 3, *EVEN, real=real, own=own, victim=victim).finished()
    assert sorted(run.results) == [rank for rank in range(3) if rank != victim]
    for rank, result in run.results.items():
        torch.testing.assert_close(result["weights"], plain_weights(), rtol=1e-7, atol=1e-9)
        assert set(result["sizes"]) == (set() if rank == 1 else {2})
    said = [each["text"] for each in run.events("remark") if "GPUs" in each["text"]]
    assert "through NCCL, and reach worker 1 through host memory" in said[0]


def leaving_early(real, own, how):
    """Worker 0 leaves when worker 1 has gone on to the next batch, and has begun its sum."""
    device, groups = take_a_gpu(real)
    (model, optimizer, loader), sums = wide(device), []
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(2):
            for number, batch in enumerate(run.batches(loader)):
                model[0].weight.register_hook(lambda _, at=(epoch, number): Path(f"{at}").touch())
                step(run, model, optimizer, batch, own)
                if address() == 0 and number == 4:
                    wait_for(Path(f"{epoch, 5}").exists)
                    if how == "break":
                        break
                    run.stop()
            assert run.steps == 5 * (epoch + 1)
            if real:
                torch.cuda.synchronize()  # which would never end
            sums.append((0, 0) if real else (groups[-1].begun, groups[-1].ended))
    return sums


@pytest.mark.parametrize("real", GPUS)
@pytest.mark.parametrize("how", ["break", "stop"])
@pytest.mark.parametrize("own", [True, False], ids=["own", "run.step"])
def test_no_sum_is_in_flight_between_epochs(tmp_path, real, own, how):
    run = launch(tmp_path, leaving_early, 2, *EVEN, real=real, own=own, how=how).finished()
    assert run.results[0] == run.results[1] and len(run.results[0]) == 1 + (how == "break")
    assert all(begun == ended and (real or begun > 5) for begun, ended in run.results[0])


def test_a_loader_begins_under_another_default_device():
    model, rows = torch.nn.Linear(1, 1), torch.arange(6.0).view(6, 1)
    loader = torch.utils.data.DataLoader(rows, 4)
    with paceline.join(model, torch.optim.SGD(model.parameters())) as run, torch.device("meta"):
        assert torch.equal(torch.cat(list(run.batches(loader))), rows)
