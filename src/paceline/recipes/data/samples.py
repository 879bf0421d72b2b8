"""A labelled data set in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Batch = tuple[Tensor, Tensor]
Arrays = tuple[np.ndarray, np.ndarray]
"""Inputs and their labels, as the readers return them."""


class Samples(Dataset[Batch]):
    """Inputs and class labels, served as ``((input - mean) / std, label)``.

    Every process of a run holds the whole set, so inputs keep their stored type (a byte a pixel)
    and become floats one batch at a time.
    """

    def __init__(
        self, inputs: np.ndarray, labels: np.ndarray, *, mean: float = 0.0, std: float = 1.0
    ) -> None:
        self.inputs = torch.tensor(inputs)
        self.labels = torch.tensor(labels, dtype=torch.int64)
        self.mean = mean
        self.std = std

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | Tensor) -> Batch:
        return (self.inputs[index].float() - self.mean) / self.std, self.labels[index]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """Return a finished batch: a loader needs ``collate_fn=already_batched``."""
        return self[torch.as_tensor(indices, dtype=torch.int64)]

    def loader(self, batch_size: int) -> DataLoader[Batch]:
        """Return a shuffling loader that fetches each batch with one indexing operation."""
        return DataLoader(self, batch_size, shuffle=True, collate_fn=already_batched)


def already_batched(batch: Any) -> Batch:
    """The ``collate_fn`` for any loader over ``Samples``."""
    return batch
