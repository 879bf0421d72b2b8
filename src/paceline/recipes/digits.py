"""Train a tiny convolutional network on the 8x8 handwritten digits that scikit-learn bundles."""

import numpy as np
from torch import nn

from paceline.extras import require
from paceline.recipes.data.samples import Samples
from paceline.recipes.training import Options, main

DEFAULTS = Options(epochs=20, batch_size=48, lr=0.05, momentum=0.5)

PIXEL_MEAN, PIXEL_STD = 4.9, 6.0
SPLIT_SEED = 0
TEST_SAMPLES = 360


def load_data() -> tuple[Samples, Samples]:
    """Return 1,437 training and 360 test images: the same split whatever the run's seed."""
    require("sklearn", "the digits recipe")
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.astype(np.uint8).reshape(-1, 1, 8, 8)
    # RandomState, unlike Generator, gives the same stream in every version of NumPy.
    order = np.random.RandomState(SPLIT_SEED).permutation(len(labels))
    train_set, test_set = (
        Samples(images[part], labels[part], mean=PIXEL_MEAN, std=PIXEL_STD)
        for part in (order[TEST_SAMPLES:], order[:TEST_SAMPLES])
    )
    return train_set, test_set


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
        nn.LogSoftmax(dim=1),
    )


if __name__ == "__main__":
    main(__doc__, DEFAULTS, load_data, build_model)
