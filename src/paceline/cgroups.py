"""Finds the folders of the cgroups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroups_of(controller: str, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """The version and the folder of the process's own, and of each above it. Raises `OSError`.

    A container may have its own cgroup at the top, so that the lower folders are missing.
    `root` is where /proc and /sys are.
    """
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            for level in (own := Path(path.lstrip("/")), *own.parents):
                yield version, root / "sys/fs/cgroup" / mount / level
