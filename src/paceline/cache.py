"""Where paceline keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not root.is_absolute():  # XDG treats an empty or relative value as unset.
        root = Path.home() / ".cache"
    return root / "paceline" / name
