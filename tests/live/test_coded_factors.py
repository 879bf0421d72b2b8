"""Sufficient factors give plain training, and save bytes wherever a script leaves that possible."""

import copy
import socket
import struct
from unittest import mock

import psutil
import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.launching import launch
from torch import nn
from torch.utils.data import TensorDataset

import paceline
from paceline.comm.coded.taps import Taps
from paceline.comm.group import GroupExchange
from paceline.state.replica import Replica

FRAMING = 64  # the most bytes of a frame's own
WIDTH = 96
MATRIX = WIDTH * WIDTH * 8  # bytes


class Tangled(nn.Module):
    """Over tokens, with a tied layer, one that is called twice, and one that is seldom used."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 3)
        self.up, self.down, self.twice, self.rare = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.down.weight = self.up.weight

    def forward(self, x):
        h = self.down(self.up(self.first(x).tanh()).relu_())
        h = self.twice(self.twice(h).tanh()).mean(1)
        if (rare := x[:, 0, 0] > 1).any():
            h = h + rare[:, None] * self.rare(h)
        return self.head(h)


def script(variant, joined=True):
    torch.manual_seed(0)
    model = Tangled().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = TensorDataset(torch.randn(29, 2, 8, **cases.DOUBLE), torch.randint(3, (29,)))
    loader = cases.shuffled(data, batch_size=7)
    scaler = torch.amp.GradScaler("cpu", enabled=variant == "scaled" and joined)

    def backward(x, y):
        loss = F.cross_entropy(model(x), y)
        if variant == "penalised":
            loss = loss + 1e-9 * model.twice.weight.square().sum()
        scaler.scale(loss).backward()
        if variant == "edited":
            model.twice.weight.grad.data[3, 5] = 0
        return loss

    if not joined:
        for batch in loader:
            backward(*batch)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()
    micro_batch = 2 if variant == "scaled" else None
    with paceline.join(model, optimizer, scaler=scaler, micro_batch=micro_batch) as run:
        for batch in run.batches(loader):
            run.step(backward(*batch))
            copy.deepcopy(model)
    assert not nn.modules.module._global_forward_hooks
    return model.state_dict()


@pytest.mark.parametrize(
    ("variant", "whole"), [("plain", 0), ("scaled", 0), ("penalised", 1), ("edited", 1)]
)
def test_factors_equal_plain_training(tmp_path, variant, whole):
    flags = ["--compress", "factors", "--strategy", "sync:balance=false"]
    run = launch(tmp_path, script, 2, *flags, variant=variant).finished()
    torch.testing.assert_close(run.results[0], run.results[1], rtol=0, atol=0)
    torch.testing.assert_close(run.results[0], script(variant, False), rtol=1e-9, atol=1e-10)
    sent = [lease["sent"] for update in run.events("update") for lease in update["contributions"]]
    assert {size // MATRIX for size in sent} == {whole}
    assert ("sends the whole gradient of twice.weight" in run.stderr) == bool(whole)


def found(rows, loss=lambda layer, x: layer(x).square().mean()):
    torch.manual_seed(0)
    layer = nn.Linear(300, 200)
    taps = Taps(Replica(layer, [{"params": list(layer.parameters())}]))
    taps.install()
    try:
        loss(layer, torch.randn(rows, 300)).backward()
        block = taps.factors(0, layer.weight.grad)
    finally:
        taps.remove()
    if block is not None:
        torch.testing.assert_close(block[:, :200].T @ block[:, 200:], layer.weight.grad)
    return block is not None


def test_the_cost_rule_counts_rows():
    assert [found(rows) for rows in (0, 1, 239, 240)] == [True, True, True, False]


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x).square().mean()


def used_directly(layer, x):
    return (layer(x) + 1e-3 * F.linear(x.flip(0), layer.weight)).square().mean()


def input_gradient_penalty(layer, x):
    out = layer(x.requires_grad_()).tanh().sum()
    return torch.autograd.grad(out, x, create_graph=True)[0].square().mean()


@pytest.mark.parametrize("loss", [under_autocast, used_directly, input_gradient_penalty])
def test_factors_that_do_not_explain_a_float32_gradient_are_not_used(loss):
    assert not found(16, loss)


def bytes_received_by_tcp():
    """By each of this process's sockets, as the kernel has counted them."""
    counts = {}
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, socket.SOCK_STREAM) as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        counts[connection.fd] = struct.unpack_from("Q", info, 128)[0]
    return counts


def metered():
    """No peer can send more than its header before this worker has ended its piece."""
    case, readings = cases.build("momentum"), []
    loader = cases.shuffled(cases.points(36), batch_size=9)
    spy = mock.patch.object(
        GroupExchange, "gather", autospec=True, side_effect=GroupExchange.gather
    )
    with spy as gather, paceline.join(case.model, case.optimizers) as run:
        coordinator = run._worker.session.channel._connection.fd
        for batch in run.batches(loader):
            counts = bytes_received_by_tcp()
            readings.append(sum(counts.values()) - counts[coordinator])
            run.step(run.backward(*batch, loss_fn=F.cross_entropy))
    return readings, max(len(call.args[1]) for call in gather.call_args_list)


def test_the_log_has_the_bytes_that_the_kernel_counts_but_for_headers(tmp_path):
    flags = ["--compress", "factors", "--strategy", "sync:balance=false"]
    run = launch(tmp_path, metered, 3, *flags).finished()
    leases = run.events("update")[2]["contributions"]
    assert sum(lease["sent"] for lease in leases) == sum(lease["received"] for lease in leases)
    # Each of two peers sends up to four frames between two readings: this round's header, payload
    # and confirmation, and the next round's header. The log counts only the payload's contents.
    header = max(run.results[worker][1] for worker in range(3))
    headers = 2 * (2 * header + 4 * FRAMING)
    for lease in leases:
        readings, _ = run.results[lease["worker"]]
        assert 0 < readings[3] - readings[2] - lease["received"] < headers < lease["received"] / 2
