"""The ``main`` and the training loop that the recipes share."""

import inspect
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import paceline
from paceline.recipes.data.samples import Samples
from paceline.recipes.errors import exit_on_error
from paceline.recipes.options import Options, parse_options

WARMUP_FRACTION = 0.1
EVALUATION_BATCH = 256


def main(
    description: str | None,
    defaults: Options,
    load_data: Callable[..., tuple[Samples, Samples]],
    build_model: Callable[[], nn.Module],
    argv: Sequence[str] | None = None,
) -> None:
    """A recipe as a script. It has ``--data`` if ``load_data`` takes a path."""
    reads_files = bool(inspect.signature(load_data).parameters)
    options = parse_options(argv, defaults, description=description, reads_files=reads_files)
    with exit_on_error():
        train_set, test_set = load_data(options.data) if reads_files else load_data()
        train(build_model, train_set, test_set, options)


def train(
    build_model: Callable[[], nn.Module], train_set: Samples, test_set: Samples, options: Options
) -> None:
    """Train a classifier that returns log-probabilities, and print its test accuracy."""
    if options.seed is not None:
        torch.manual_seed(options.seed)
    model = build_model().to(options.device)
    loader = train_set.loader(options.batch_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=options.momentum)
    scheduler = warmup_then_decay(optimizer, batches=options.epochs * len(loader))

    with paceline.join(
        model,
        optimizer,
        batch_scheduler=scheduler,
        evaluate=lambda committed: evaluate(committed, test_set),
    ) as run:
        for epoch in run.epochs(options.epochs):
            for x, y in run.batches(loader):
                loss = F.nll_loss(model(x.to(options.device)), y.to(options.device))
                loss.backward()
                run.step(loss)
            if run.is_main:
                means = "".join(f"  {name} {value:.4f}" for name, value in run.metrics.items())
                print(f"epoch {epoch + 1}/{options.epochs}{means}", flush=True)

    if run.is_main:
        print(f"test accuracy: {evaluate(model.eval(), test_set)['accuracy']:.2%}", flush=True)


def warmup_then_decay(optimizer: torch.optim.Optimizer, batches: int) -> LambdaLR:
    """Raise the rate linearly to the optimizer's, then lower it linearly to zero at ``batches``.

    The warm-up carries stale or summed gradients through the first, steepest updates. The decay
    removes their noise, so that the relaxed strategies end close to ``sync``.
    """
    warmup = max(1, round(WARMUP_FRACTION * batches))

    def factor(done: int) -> float:
        if done < warmup:
            return (done + 1) / warmup
        return max(0, batches - done) / max(1, batches - warmup)

    return LambdaLR(optimizer, factor)


@torch.no_grad()
def evaluate(model: nn.Module, samples: Samples) -> dict[str, float]:
    """Return the fraction classified correctly and the mean loss. Draws no random numbers."""
    device = next(model.parameters()).device
    correct, loss = 0, 0.0
    for indices in torch.arange(len(samples)).split(EVALUATION_BATCH):
        x, y = (tensor.to(device) for tensor in samples[indices])
        log_probabilities = model(x)
        correct += int((log_probabilities.argmax(dim=1) == y).sum())
        loss += float(F.nll_loss(log_probabilities, y, reduction="sum"))
    return {"accuracy": correct / len(samples), "test_loss": loss / len(samples)}
