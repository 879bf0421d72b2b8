"""Where paceline keeps what it can make again."""

import os
from pathlib import Path

from paceline.errors import UsageError


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not root.is_absolute():  # XDG treats an empty or relative value as unset.
        try:
            root = Path.home() / ".cache"
        except RuntimeError:
            raise UsageError(
                "this user has no home folder to hold paceline's cache. Set XDG_CACHE_HOME to the "
                "absolute path of a writable folder."
            ) from None
    return root / "paceline" / name
