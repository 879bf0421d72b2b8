"""Train a small perceptron on generated clusters. Needs no files and no extra packages."""

import numpy as np
from torch import nn

from paceline.recipes.data.samples import Samples
from paceline.recipes.training import Options, main

DEFAULTS = Options(epochs=10, batch_size=64, lr=0.1, momentum=0.5)

SAMPLES, TRAIN_SAMPLES = 10_000, 8_000
FEATURES, CLASSES, CLUSTERS_PER_CLASS = 20, 10, 3
CENTRE_STD = 0.9
DATA_SEED = 0


def load_data() -> tuple[Samples, Samples]:
    """Return 8,000 training and 2,000 test samples: the same ones whatever the run's seed.

    A class is several Gaussian clusters of unit variance, so a linear model does badly. The
    clusters overlap, so no model is perfect.
    """
    # RandomState, unlike Generator, gives the same stream in every version of NumPy.
    random = np.random.RandomState(DATA_SEED)
    centres = random.normal(scale=CENTRE_STD, size=(CLASSES, CLUSTERS_PER_CLASS, FEATURES))
    labels = random.permutation(SAMPLES) % CLASSES
    clusters = random.randint(CLUSTERS_PER_CLASS, size=SAMPLES)
    noise = random.normal(size=(SAMPLES, FEATURES))
    inputs = (centres[labels, clusters] + noise).astype(np.float32)
    return (
        Samples(inputs[:TRAIN_SAMPLES], labels[:TRAIN_SAMPLES]),
        Samples(inputs[TRAIN_SAMPLES:], labels[TRAIN_SAMPLES:]),
    )


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURES, 128),
        nn.ReLU(),
        nn.Linear(128, CLASSES),
        nn.LogSoftmax(dim=1),
    )


if __name__ == "__main__":
    main(__doc__, DEFAULTS, load_data, build_model)
