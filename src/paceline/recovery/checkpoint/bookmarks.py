"""The coordinator's part of a checkpoint, which is the record in its manifest."""

from pathlib import Path

import msgspec

from paceline.coordinator.pauses import Bookmark
from paceline.errors import Damaged
from paceline.recovery.checkpoint.manifest import open_checkpoint


def bookmark_of(checkpoint: Path) -> Bookmark:
    try:
        return msgspec.convert(open_checkpoint(checkpoint).record, Bookmark, str_keys=True)
    except msgspec.ValidationError as error:
        raise Damaged(f"{checkpoint} does not say where its run stood: {error}") from None
