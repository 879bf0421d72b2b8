"""A host's memory lasts from pass to pass, and the script's code in between cannot tell."""

import os
from contextlib import nullcontext

import pytest
import torch
from live.launching import launch
from live.test_interleavings import around
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.comm.allreduce.flat import FlatOptimizer
from paceline.comm.allreduce.host import Host


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.extra = nn.Linear(4, 3), nn.Linear(4, 3)
        self.uses_extra = True

    def forward(self, x):
        return self.trunk(x) + self.extra(x) if self.uses_extra else self.trunk(x)


def fork_a_reader(model):
    """Returns a function that tells whether the child still has the weights of this moment."""
    before, (read, write) = model.trunk.weight.tolist(), os.pipe()
    if not (child := os.fork()):
        os.read(read, 1)
        os._exit(model.trunk.weight.tolist() != before)
    return lambda: os.write(write, b"!") and os.waitpid(child, 0)[1] == 0


def train(launched, own_loop=False):
    torch.manual_seed(0)
    model = Branches().double()
    rows = TensorDataset(torch.randn(24, 4).double(), torch.randn(24, 3).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    made, exported, counts, kept = [], [], [], {}
    if launched:
        around(Host, "__init__", lambda *_: made.append(1))
        around(FlatOptimizer, "export", lambda *_: exported.append(1))
    with paceline.join(model, optimizer) if launched else nullcontext() as run:
        is_main = not run or run.is_main
        for epoch in run.epochs(11) if run else range(11):
            loader = DataLoader(rows, 8)
            for x, y in run.batches(loader) if run else loader:
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                if run and not own_loop:
                    run.step(loss)
                else:
                    optimizer.step()
                    optimizer.zero_grad()
            counts.append((len(made), len(exported)))
            if epoch == 2 and is_main:
                state = optimizer.state_dict()["state"]
                kept["momentum"] = state[0]["momentum_buffer"].clone()
            elif epoch == 3:
                optimizer.state.clear()
            elif epoch == 4:
                model.uses_extra = False
            elif epoch in (5, 6):
                optimizer.param_groups[0]["momentum"] = 0.0 if epoch == 5 else 0.5
            elif epoch == 7:
                kept["former"] = model.trunk.weight.data
                model.trunk.weight.data = kept["former"] * 0.5
            elif epoch == 8:
                unchanged = fork_a_reader(model)
    kept["unchanged"] = torch.tensor(unchanged())
    kept["last momentum"] = optimizer.state[model.trunk.bias]["momentum_buffer"]
    assert not launched or run._worker.context.replica.mirrored <= {0}
    return kept | dict(model.state_dict()), counts


@pytest.mark.parametrize(("own_loop", "hosts"), [(False, "aa"), (False, "aab"), (True, "aa")])
def test_edits_between_epochs_mean_what_they_do_in_one_process(tmp_path, own_loop, hosts):
    run = launch(tmp_path, train, len(hosts), hosts=hosts, launched=True, own_loop=own_loop)
    (got, counts), (wanted, _) = run.finished().results[0], train(False)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-12)
    assert counts[0][0] == counts[7][0]  # no memory was made again
    assert counts[0] == counts[2]  # and the optimizer's state has stayed where it is
