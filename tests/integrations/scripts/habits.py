"""What people add to a Lightning script, each as one option."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        x = torch.randn(60, 4, dtype=torch.float64)
        self.rows = list(TensorDataset(x, x[:, :3].argmax(1)))

    def train_dataloader(self):
        return DataLoader(self.rows[:41], 8, shuffle=True)  # the last batch has one row

    def val_dataloader(self):
        return DataLoader(self.rows[41:], 3)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr, self.losses = nn.Linear(4, 3), 0.1, []

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Scheduled(Classifier):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Counting(Classifier):
    """It never resets its metric, so that is over all epochs."""

    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        if self.training:
            self.total.update(batch[1])
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("rows", float(len(batch[1])), on_step=False, on_epoch=True, reduce_fx="sum")

    def on_train_epoch_end(self):
        self.log("labels", self.total.compute())


class Listing(Classifier):
    def validation_step(self, batch):
        self.note(self.training_step(batch))

    def note(self, loss):
        self.losses.append(loss.item())


def main(kind="Classifier", tunes=False, averages=False, **options):
    L.seed_everything(0, verbose=False)
    module, data = globals()[kind](), Data()
    usual = {"max_epochs": 3, "precision": "64-true", "accelerator": "cpu", "logger": False}
    trainer = L.Trainer(callbacks=[WeightAveraging()] * averages, **usual | options)
    if tunes:
        Tuner(trainer).lr_find(module, datamodule=data, num_training=20)
    trainer.fit(module, data)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"weights": module.state_dict(), "rest": [trainer.global_step, module.losses, metrics]}
