"""Train the MNIST recipe's network on Fashion-MNIST's pictures of clothes."""

from pathlib import Path

from paceline.recipes.data.download import RemoteFile, download
from paceline.recipes.data.idx import read_idx_folder
from paceline.recipes.data.samples import Samples
from paceline.recipes.mnist import build_model
from paceline.recipes.training import Options, main

DEFAULTS = Options(epochs=8, batch_size=64, lr=0.025, momentum=0.5)

PIXEL_MEAN, PIXEL_STD = 72.9, 90.0
SOURCE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
FILES = (
    RemoteFile(
        f"{SOURCE}/train-images-idx3-ubyte.gz",
        26_421_880,
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    ),
    RemoteFile(
        f"{SOURCE}/train-labels-idx1-ubyte.gz",
        29_515,
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    ),
    RemoteFile(
        f"{SOURCE}/t10k-images-idx3-ubyte.gz",
        4_422_102,
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    ),
    RemoteFile(
        f"{SOURCE}/t10k-labels-idx1-ubyte.gz",
        5_148,
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
)


def load_data(folder: Path | None = None) -> tuple[Samples, Samples]:
    """Return the training and test sets from ``folder``, or else from the download cache."""
    splits = read_idx_folder(folder or download("fashion_mnist", FILES), subfolder="FashionMNIST")
    train_set, test_set = (Samples(*split, mean=PIXEL_MEAN, std=PIXEL_STD) for split in splits)
    return train_set, test_set


if __name__ == "__main__":
    main(__doc__, DEFAULTS, load_data, build_model)
