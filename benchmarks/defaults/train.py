"""The script that is simulated. It knows nothing of the strategy, the codec or the workers."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

import paceline
from benchmarks import common
from benchmarks.defaults import tasks
from paceline.recipes.data.samples import Samples, already_batched
from paceline.recipes.training import warmup_then_decay


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


@torch.no_grad()
def score(model: nn.Module, samples: Samples) -> dict[str, float]:
    batches = [samples[rows] for rows in torch.arange(len(samples)).split(500)]
    logits, labels = torch.cat([model(x) for x, _ in batches]), samples.labels
    accuracy = (logits.argmax(-1) == labels).float().mean()
    return {"accuracy": 100 * float(accuracy), "loss": float(loss_of(logits, labels))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("optimizer", choices=("momentum", "adamw"))
    parser.add_argument("lr", type=float)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("batches", type=int)
    parser.add_argument("schedule", choices=("decay", "constant"))
    options = parser.parse_args()

    train_set, held_out = tasks.load(options.task)
    model = tasks.build_model(options.task)
    if options.optimizer == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9, foreach=True)
    decays = options.schedule == "decay"
    scheduler = warmup_then_decay(optimizer, options.batches) if decays else None
    order = RandomSampler(train_set, num_samples=options.batches * options.batch_size)
    loader = DataLoader(train_set, options.batch_size, sampler=order, collate_fn=already_batched)
    with paceline.join(model, optimizer, batch_scheduler=scheduler) as run:
        for x, y in run.batches(loader, check_data=False):
            loss = loss_of(model(x), y)
            loss.backward()
            run.step(loss)
    common.report(score(model, held_out))


if __name__ == "__main__":
    main()
