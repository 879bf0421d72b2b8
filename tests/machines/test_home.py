"""The result is where the user has started the run, wherever the main worker is."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

SAVES = """
from pathlib import Path

import torch
from safetensors.torch import save_file

import paceline
from paceline.api.home import bring_home

model = torch.nn.Linear(1100, 1000)  # a file of several chunks
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with paceline.join(model, optimizer) as run:
    for epoch in run.epochs(2):
        for x in run.batches(torch.utils.data.DataLoader(torch.randn(4, 1100), 4)):
            run.step(run.backward(x, x[:, :1000], loss_fn=torch.nn.functional.mse_loss))
        Path("out/last").mkdir(parents=True, exist_ok=True)
        Path("out/last/epoch").write_text("done " * (epoch + 1))
        bring_home(run, Path("out"))
save_file(model.state_dict(), "out/weights")
bring_home(run, Path("out"))
"""


def test_what_a_main_worker_elsewhere_saves_comes_home(world):
    files = {"train.py": SAVES}
    head = world.head("-n 0", files=files)
    agent = world.join("far", head, files=files)
    assert head.finish() == agent.finish() == 0, head.err
    assert (head.folder / "out/last/epoch").read_text() == "done done "
    weights = load_file(world.run / "model.safetensors")
    torch.testing.assert_close(load_file(head.folder / "out/weights"), weights, rtol=0, atol=0)
    assert head.err.count(f"1 file that the script saved in out on far went to {head.folder}") == 3


FITS = """
import lightning as L
import torch


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


module, trainer = Module(), L.Trainer(max_epochs=1, accelerator="cpu")
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 2), 4))
open("download", "w").close()
trainer.save_checkpoint("final.ckpt")
torch.save(module.state_dict(), "own.pt")
"""


def test_what_a_framework_saves_after_training_comes_home(world):
    pytest.importorskip("accelerate")  # of the same extra as Lightning
    head = world.head("-n 0", files={"train.py": FITS})
    agent = world.join("far", head, files={"train.py": FITS})
    assert head.finish() == agent.finish() == 0, head.err
    for name in ("final.ckpt", "own.pt", "lightning_logs/version_0/hparams.yaml"):
        assert (head.folder / name).read_bytes() == (agent.folder / name).read_bytes()
    assert not (head.folder / "download").exists()


def test_the_successor_is_on_the_head_though_another_has_served_longer(world):
    head = world.head("-n 2 --min-workers 2 --max-restarts 1 --strategy sync:balance=false")
    agent = world.join("far", head)
    head.says("worker 2 has joined")
    for rank, event in (1, "worker 1 has joined"), (0, "worker 0 is lost"):
        world.goes_on(head)
        os.kill(int(head.says(rf"worker {rank} is pid (\d+)")[1]), signal.SIGKILL)
        head.says(event)
    world.ends_as_plain(head, agent)
    assert head.out.endswith("the main worker is on head\n")
    assert [event["machine"] for event in world.events("joined")] == ["far", "head"]


def test_a_result_that_cannot_come_home_fails_the_run_and_is_located(world):
    world.run.mkdir()
    (world.run / "files").touch()
    head = world.head("-n 0", files={"train.py": SAVES, "out": "mine"})
    agent = world.join("far", head, files={"train.py": SAVES})
    assert head.finish() == agent.finish() == 1, head.err
    text = f"{agent.folder}/out could not be copied to the head, and is only on far"
    assert head.err.count(f"warning: {text}") == 2 and f"OSError: {text}" in head.err
    assert head.read("out") == "mine" and (world.run / "model.safetensors").exists()
