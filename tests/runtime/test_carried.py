"""What a script carries from epoch to epoch: `keep=`, and schedulers that it has not named."""

from collections import deque

import numpy as np
import torch
from torch import nn

import paceline
from paceline.worker.resume import kept


def test_what_the_script_holds_by_a_name_of_its_own_is_restored_too():
    def build(n):
        return {
            "centre": torch.full((3,), float(n)),
            "counts": np.full(2, n),
            "recent": deque(range(n), maxlen=5),
            "seen": set(range(n)),
            "layers": [torch.full((2,), float(n))],
        }

    state = build(0)
    held, layer = dict(state), state["layers"][0]
    kept.restore({"state": state}, {"state": build(2)})
    assert all(state[key] is held[key] for key in held) and state["layers"][0] is layer
    assert repr(held) == repr(build(2))


def test_no_other_memory_is_written():
    model, shared, array = nn.Linear(2, 2), torch.zeros(2), np.zeros(4)
    before = [parameter.clone() for parameter in model.parameters()]
    state = {"a": shared, "b": shared, "c": model.bias, "d": model.weight.data[0], "e": array[:2]}
    saved = {key: torch.full((2,), float(n)) for n, key in enumerate("abcd")} | {"e": np.ones(2)}
    kept.restore({"state": state}, {"state": saved})
    torch.testing.assert_close(state, saved)
    torch.testing.assert_close(list(model.parameters()), before)
    assert not array.any()


def test_a_tensor_from_a_checkpoint_goes_to_the_device_of_the_one_that_it_replaces():
    state = {"same": torch.zeros(2, device="meta"), "grown": [torch.zeros(0, device="meta")]}
    kept.restore({"state": state}, {"state": {"same": torch.ones(2), "grown": [torch.ones(2)]}})
    assert state["same"].is_meta and state["grown"][0].is_meta and len(state["grown"][0]) == 2


def test_a_scheduler_that_the_caller_of_launch_has_made_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3], 0.5)

    def train(epochs):
        with paceline.join(model, optimizer) as run:
            for _ in run.epochs(epochs):
                for x in run.batches(torch.utils.data.DataLoader(torch.ones(1, 2))):
                    (loss := model(x).mean()).backward()
                    run.step(loss)
                scheduler.step()
        return scheduler.last_epoch, optimizer.param_groups[0]["lr"]

    paceline.launch(lambda: train(2), workers=1, out=tmp_path / "run")
    resumed = paceline.launch(lambda: train(3), workers=1, out=tmp_path / "run", resume=True)
    assert tuple(resumed) == (3, 0.5)
