"""The script that the recipes share: its command line, its ``main`` and its training loop."""

import argparse
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import paceline
from paceline.recipes.data.samples import Samples
from paceline.recipes.errors import exit_on_error
from paceline.state.devices import is_gpu

WARMUP_FRACTION = 0.1
EVALUATION_BATCH = 256


@dataclass(frozen=True)
class Options:
    """A recipe's settings, one field a flag. ``lr`` is the peak of the schedule."""

    epochs: int
    batch_size: int
    lr: float
    momentum: float
    seed: int | None = None
    device: str = "cpu"
    data: Path | None = None


def parse_options(
    argv: Sequence[str] | None, defaults: Options, *, description: str | None, reads_files: bool
) -> Options:
    """Read the flags, or exit with a usage message. ``--data`` exists only if ``reads_files``."""
    parser = argparse.ArgumentParser(description=description)
    count = _number(int, 1, math.inf, "a whole number, 1 or more")
    parser.add_argument(
        "--epochs",
        type=count,
        default=defaults.epochs,
        help="passes over the training set (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-size",
        type=count,
        default=defaults.batch_size,
        help="samples in a loader batch, however many workers there are (default: %(default)s)",
    )
    parser.add_argument(
        "--lr",
        type=_number(float, 0, math.inf, "a finite number, 0 or more"),
        default=defaults.lr,
        help="peak learning rate (default: %(default)s)",
    )
    parser.add_argument(
        "--momentum",
        type=_number(float, 0, 1, "a number from 0 to below 1"),
        default=defaults.momentum,
        help="SGD momentum (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=_number(int, 0, 2**64, "a whole number from 0 to below 2**64"),
        default=defaults.seed,
        help="seed for the weights and the order of samples (default: keep the launcher's)",
    )
    parser.add_argument(
        "--device",
        type=_device,
        default=_gpu_type() or "cpu",
        help="where to compute (default: the GPU if there is one, else cpu)",
    )
    if reads_files:
        parser.add_argument(
            "--data",
            type=lambda text: Path(text).expanduser(),
            metavar="DIR",
            help="folder that holds the data set (default: download it to the cache)",
        )
    return Options(**vars(parser.parse_args(argv)))


def _number(
    convert: Callable[[str], float], least: float, limit: float, expected: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = convert(text)
        except ValueError:
            value = math.nan
        if not least <= value < limit:
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return value

    return parse


def _gpu_type() -> str | None:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found and is_gpu(found) else None


def _device(text: str) -> str:
    try:
        device = torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}") from None
    if device.type == "cpu":
        return text
    if not is_gpu(device):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    visible = torch.accelerator.device_count() if device.type == _gpu_type() else 0
    if (device.index or 0) >= visible:
        raise argparse.ArgumentTypeError(
            f"{text} is not available: this process sees {visible} such devices; use --device cpu"
        )
    return text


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

    run = paceline.join(
        model,
        optimizer,
        batch_scheduler=scheduler,
        evaluate=lambda committed: evaluate(committed, test_set),
    )
    for epoch in run.epochs(options.epochs):
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            F.nll_loss(model(x.to(options.device)), y.to(options.device)).backward()
            optimizer.step()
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
