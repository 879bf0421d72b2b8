"""Where tensors lie: shared memory, its fallback, and the staging that a GPU needs."""

import errno
import os

import psutil
import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.launching import address, launch
from live.test_loop import problem, sgd_step

import paceline
from paceline.comm.server import staging


def in_small_shared_memory():
    def full(fd, offset, length):
        if length > 4096:
            raise OSError(errno.ENOSPC, "No space left on device")

    if address() == 1:
        os.posix_fallocate = full
    return cases.train("wide")


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_too_little_shared_memory_means_tcp_and_a_remark(tmp_path, strategy):
    run = launch(tmp_path, in_small_shared_memory, 3, "--strategy", strategy).finished()
    assert "back to TCP: shared memory is too small" in run.stderr
    cases.assert_matches_plain(run.results, "wide")


def bytes_received():
    received = []

    def at(place, run):
        received.append(sum(s.connection.received for s in run._worker.exchange._lines.all))

    cases.train("wide", at, strategy="sync:via=server,balance=false")
    return received[-1]


def test_weights_use_the_socket_only_between_hosts(tmp_path):
    run = launch(tmp_path, bytes_received, 2, hosts="ab").finished()
    model = sum(p.nbytes for p in cases.build("wide").model.parameters())
    assert run.results[0] < model / 100
    assert run.results[1] == pytest.approx(12 * model, rel=0.01)


def staged(name):
    staging.on_device = lambda replica: True
    return cases.train(name)


@pytest.mark.parametrize("name", ["branches", "sparse"])
def test_staging_buffers_with_the_cpu_standing_in_for_a_device(tmp_path, name):
    flags = ["--strategy", "sync:via=server", "--servers", 2]
    run = launch(tmp_path, staged, 2, *flags, hosts="ab", name=name).finished()
    cases.assert_matches_plain(run.results, name)


def many_epochs():
    model, optimizer, loader = problem(count=32, width=200)
    process, counts = psutil.Process(), []
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(40):
            for batch in run.batches(loader):
                run.step(run.backward(*batch, loss_fn=F.cross_entropy))
            segments = [m for m in process.memory_maps(grouped=False) if "/dev/shm" in m.path]
            counts.append((process.num_fds(), process.num_threads(), len(segments)))
    return counts


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_groups_leave_no_descriptors_threads_or_segments_behind(tmp_path, hosts):
    run = launch(tmp_path, many_epochs, len(hosts), hosts=hosts).finished()
    for counts in map(torch.tensor, run.results.values()):
        assert (counts[-10:].amin(0) <= counts[:10].amax(0)).all(), counts


def holding_views():
    """As an average of the weights may: some from before the run, and some from inside it."""
    model, optimizer, loader = problem()
    views, moved = {"0.weight": model[0].weight.detach()}, []
    home = model[4].weight.data_ptr()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                views.setdefault("2.weight", model[2].weight.data)
                moved.append(model[4].weight.data_ptr() != home)
                run.step(run.backward(*batch, loss_fn=F.cross_entropy))
                for name, view in views.items():
                    assert torch.equal(view, model.get_parameter(name))
    return {
        "views": views,
        "moved": moved[0],
        "mirrored": sorted(run._worker.context.replica.mirrored),
    }


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_views_of_the_weights_follow_them(tmp_path, strategy):
    run = launch(tmp_path, holding_views, 2, "--strategy", strategy).finished()
    model, optimizer, loader = problem()
    for batch in (batch for _ in range(3) for batch in loader):
        sgd_step(model, optimizer, batch)
    assert len(run.results) == 2
    for result in run.results.values():
        assert result["moved"]
        assert result["mirrored"] == ([0, 2] if strategy == "sync" else [0])
        for name, view in result["views"].items():
            torch.testing.assert_close(view, model.get_parameter(name).data)
