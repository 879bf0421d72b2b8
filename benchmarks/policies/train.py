"""The script that is simulated: one task at a constant rate, with no pause between epochs."""

import argparse

import torch
import torch.nn.functional as F

import paceline
from benchmarks.policies import data
from paceline.recipes.training import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=data.TASKS)
    parser.add_argument("--optimizer", choices=("sgd", "momentum", "adamw"), default="sgd")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--batches", type=int, required=True, help="at least so many")
    options = parser.parse_args()

    train_set, test_set = data.load(options.task)
    model = data.build_model(options.task)
    if options.optimizer == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    else:
        momentum = 0.9 if options.optimizer == "momentum" else 0.0
        optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum, foreach=True)
    loader = train_set.loader(options.batch_size)
    with paceline.join(model, optimizer, evaluate=lambda m: evaluate(m, test_set)) as run:
        for x, y in run.batches(loader, epochs=options.batches // len(loader) + 1):
            loss = F.nll_loss(model(x), y)
            loss.backward()
            run.step(loss)


if __name__ == "__main__":
    main()
