"""The largest magnitude in a tensor, which sets its scale."""

import numpy as np
from torch import Tensor

from paceline.codecs.kernels.jit import kernel, reads
from paceline.codecs.kernels.lanes import float_of


def peak(values: Tensor) -> float:
    return _peak(values.numpy().view(np.int32))


@kernel(reads("int32"))
def _peak(words: np.ndarray) -> float:
    most = np.int32(0)  # magnitudes are ordered as their bits are, and integers vectorise
    for i in range(len(words)):
        most = max(most, np.int32(words[i] & 0x7FFFFFFF))
    return float_of(most)
