"""Train a small convolutional network on MNIST's handwritten digits."""

from pathlib import Path

from torch import nn

from paceline.recipes.data.download import RemoteFile, download
from paceline.recipes.data.idx import read_idx_folder
from paceline.recipes.data.samples import Samples
from paceline.recipes.training import Options, main

# Momentum is low because stale gradients act as momentum of their own.
DEFAULTS = Options(epochs=6, batch_size=64, lr=0.025, momentum=0.5)

PIXEL_MEAN, PIXEL_STD = 33.3, 78.6
SOURCE = "https://storage.googleapis.com/cvdf-datasets/mnist"
FILES = (
    RemoteFile(
        f"{SOURCE}/train-images-idx3-ubyte.gz",
        9_912_422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    RemoteFile(
        f"{SOURCE}/train-labels-idx1-ubyte.gz",
        28_881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    RemoteFile(
        f"{SOURCE}/t10k-images-idx3-ubyte.gz",
        1_648_877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    RemoteFile(
        f"{SOURCE}/t10k-labels-idx1-ubyte.gz",
        4_542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)


def load_data(folder: Path | None = None) -> tuple[Samples, Samples]:
    """Return the training and test sets from ``folder``, or else from the download cache."""
    splits = read_idx_folder(folder or download("mnist", FILES), subfolder="MNIST")
    train_set, test_set = (Samples(*split, mean=PIXEL_MEAN, std=PIXEL_STD) for split in splits)
    return train_set, test_set


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=5, stride=2, padding=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
        nn.LogSoftmax(dim=1),
    )


if __name__ == "__main__":
    main(__doc__, DEFAULTS, load_data, build_model)
