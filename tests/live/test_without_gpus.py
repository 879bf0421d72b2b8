"""What paceline does about GPUs, as far as stand-ins for NCCL and for a device can show it."""

import os
import signal
from pathlib import Path

import torch
from exchange.gloo_as_nccl import Coalescing
from exchange.meshes import PROMPTLY
from live import cases
from live.interrupting import wait_for
from live.launching import address, launch
from live.stand_in_gpu import on_host

import paceline
from paceline.api import joining
from paceline.comm import nccl


def pretend_to_have_gpus(form_group):
    site = joining._site
    joining._site = lambda *arguments: site(*arguments)._replace(gpu=f"gpu-{address()}")
    nccl.form_group = form_group


def pretend_to_have_nccl():
    """For a model on the stand-in GPU. Returns the groups that will have been formed."""
    groups = []

    def form_group(store, position, size, device):
        groups.append(group := Coalescing(store, position, size))
        group.allreduce = lambda flats: group.group.allreduce(list(map(on_host, flats)))
        return group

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


def blocked_while_the_peer_dies():
    groups = []

    def form_group(store, position, size, device):
        groups.append(Coalescing(torch.distributed.FileStore("store"), position, size))
        return groups[-1]

    def at(place, run):
        if place != "forward" or run.steps != 2 or Path("aborted").exists():
            return
        if address() == 1:
            wait_for(Path("blocked").exists)
            os.kill(os.getpid(), signal.SIGKILL)
        Path("blocked").touch()
        assert groups[0].aborted.wait(PROMPTLY)  # as `torch.cuda.synchronize()` would wait
        Path("aborted").touch()

    pretend_to_have_gpus(form_group)
    return cases.train("momentum", at)


def test_nccl_is_aborted_while_the_scripts_thread_waits_for_the_device(tmp_path):
    flags = ["--strategy", "sync:balance=false", "--compress", "bf16", "--max-restarts", "0"]
    run = launch(tmp_path, blocked_while_the_peer_dies, 2, *flags).finished()
    assert (tmp_path / "aborted").exists() and list(run.results) == [0]


def test_a_loader_begins_under_another_default_device():
    model, rows = torch.nn.Linear(1, 1), torch.arange(6.0).view(6, 1)
    loader = torch.utils.data.DataLoader(rows, 4)
    with paceline.join(model, torch.optim.SGD(model.parameters())) as run, torch.device("meta"):
        assert torch.equal(torch.cat(list(run.batches(loader))), rows)
