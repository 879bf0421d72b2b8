"""The coordinator's part of a checkpoint, which is the record in its manifest."""

from pathlib import Path

import msgspec

from paceline.coordinator.pauses import Cursor
from paceline.errors import Damaged
from paceline.recovery.checkpoint.manifest import open_checkpoint


def cursor_of(checkpoint: Path) -> Cursor:
    try:
        return msgspec.convert(open_checkpoint(checkpoint).record, Cursor, str_keys=True)
    except msgspec.ValidationError as error:
        raise Damaged(f"{checkpoint} does not say where its run stood: {error}") from None
