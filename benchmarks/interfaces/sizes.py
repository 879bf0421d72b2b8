"""The sizes of the task. They are apart from its script, so that reading them imports no torch."""

from typing import NamedTuple

WORKERS, EPOCHS = 2, 3


class Size(NamedTuple):
    words: int
    width: int
    blocks: int
    batch: int  # of all workers together
    steps: int  # of an epoch


SIZES = {
    "tiny": Size(words=200, width=48, blocks=3, batch=32, steps=150),  # 0.1 MB
    "medium": Size(words=4000, width=512, blocks=8, batch=64, steps=12),  # 25 MB
    "large": Size(words=8000, width=2048, blocks=28, batch=8, steps=4),  # 1.0 GB
}
