"""Lightning modules with automatic and with manual optimisation."""

import importlib

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def modules(L):
    class Classifier(L.LightningModule):
        couples = False

        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
            self.accuracies = nn.ModuleList(
                torchmetrics.Accuracy("multiclass", num_classes=3) for _ in range(2)
            )

        def step(self, batch, name, accuracy):
            logits = self.net(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            if self.couples:
                loss = loss + logits.var(0).sum()
            accuracy(logits, batch[1])
            self.log(f"{name}_loss", loss, on_epoch=True)
            self.log(f"{name}_accuracy", accuracy, on_step=False, on_epoch=True)
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train", self.accuracies[0])

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val", self.accuracies[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
            by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
            return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

    class Gan(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.net, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

        def training_step(self, batch):
            real, (for_net, for_critic) = batch[0], self.optimizers()
            fake = self.net(real.sin())
            loss = (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(real))).mean()
            for_critic.zero_grad()
            self.manual_backward(loss)
            for_critic.step()
            for_net.zero_grad()
            self.manual_backward(F.softplus(-self.critic(fake)).mean())
            self.clip_gradients(for_net, 0.1, "norm")
            for_net.step()
            self.log("train_loss", loss)

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters(), 0.02) for each in (self.net, self.critic)]

    return Classifier, Gan


def main(package="lightning.pytorch", manual=False, stream=False, couples=False, **options):
    L = importlib.import_module(package)
    L.seed_everything(0, verbose=False)
    x = torch.randn(100, 4, dtype=torch.float64)
    rows = list(TensorDataset(x, x[:, :3].argmax(1)))
    size, path = options.pop("batch_size", 12), options.pop("ckpt_path", None)
    loader = DataLoader(Rows(rows[:80]) if stream else rows[:80], size, shuffle=not stream)
    module = modules(L)[manual]().double()
    module.couples = couples
    usual = {"max_epochs": 3, "log_every_n_steps": 2, "precision": "64-true", "accelerator": "cpu"}
    if not manual:
        usual |= {
            "gradient_clip_val": 0.3,
            "callbacks": L.callbacks.ModelCheckpoint(monitor="val_loss"),
        }
    trainer = L.Trainer(logger=L.loggers.CSVLogger("logs"), **usual | options)
    trainer.fit(module, loader, None if manual else DataLoader(rows[80:], 3), ckpt_path=path)
    return {
        "weights": module.state_dict(),
        "steps": trainer.global_step,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
    }
