"""Train a small convolutional network on CIFAR-10's colour photographs."""

from pathlib import Path

from torch import nn

from paceline.recipes.data.cifar import read_cifar10
from paceline.recipes.data.download import RemoteFile, download
from paceline.recipes.data.samples import Samples
from paceline.recipes.training import Options, main

DEFAULTS = Options(epochs=10, batch_size=64, lr=0.03, momentum=0.5)

PIXEL_MEAN, PIXEL_STD = 120.7, 64.2
ARCHIVE = RemoteFile(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    170_052_171,
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)


def load_data(path: Path | None = None) -> tuple[Samples, Samples]:
    """Return the training and test sets from a folder or archive, or else the download cache."""
    splits = read_cifar10(path or download("cifar10", [ARCHIVE]) / ARCHIVE.name)
    train_set, test_set = (Samples(*split, mean=PIXEL_MEAN, std=PIXEL_STD) for split in splits)
    return train_set, test_set


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, kernel_size=5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
        nn.LogSoftmax(dim=1),
    )


if __name__ == "__main__":
    main(__doc__, DEFAULTS, load_data, build_model)
