"""A script's own `GradScaler` means under a codec what it means without one."""

import math

import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from own_loop.scripts.common import mlp, points
from torch import nn
from torch.utils.data import DataLoader

import paceline

CODECS = ["fp16", "fixed", "quantize", "1bit", "threshold:theta=0.01", "top-k", "powersgd:rank=1"]
CODECS += ["factors"]


def train(scale, overflows=()):
    """The scale doubles or halves at every step. Worker 1 overflows in those batches, and all
    workers do in the first of them."""
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(96), 12)
    model.insert(2, nn.BatchNorm1d(16).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", scale or 1.0, growth_interval=1, enabled=bool(scale))
    run, moved = paceline.join(model, optimizer), []
    for batch, (x, y) in enumerate(run.batches(loader)):
        before = model[0].weight.detach().clone()
        optimizer.zero_grad()
        hidden = model[0](x)
        if batch in overflows and (address() == 1 or batch == overflows[0]):
            hidden.register_hook(lambda g: g.index_fill(0, torch.tensor(0), math.inf))
        scaler.scale(F.cross_entropy(model[1:](hidden), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model[0].weight))
    return model.state_dict(), moved


def results(folder, codec, workers, **options):
    folder.mkdir()
    flags = ["--strategy", "sync:balance=false", "--compress", codec, "--seed", 1]
    return launch(folder, train, workers, *flags, **options).finished().results


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("codec", CODECS)
def test_an_overflow_is_skipped_and_leaves_no_trace(tmp_path, codec, workers):
    found = results(tmp_path / "run", codec, workers, scale=256.0, overflows=[0, 4])
    assert len(found) == workers
    for state, moved in found.values():
        assert moved == [batch not in (0, 4) for batch in range(8)]
        assert all(tensor.abs().max() < 10 for tensor in state.values())
        torch.testing.assert_close(state, found[0][0], rtol=0, atol=0)


@pytest.mark.parametrize("codec", CODECS)
def test_the_scale_changes_nothing(tmp_path, codec):
    scaled, plain = (results(tmp_path / str(s), codec, 3, scale=s)[0] for s in (256.0, None))
    torch.testing.assert_close(scaled[0], plain[0], rtol=0, atol=1e-12)
