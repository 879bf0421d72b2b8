"""The head's half of `api.home`: folders that scripts have written on other machines.

It writes only below the run's folder and the launcher's working directory, and follows no link
there. It replaces no file but those that it has written itself and that nobody has changed since.
If any other is in the way, the whole folder goes to another place.
"""

import itertools
import json
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from paceline.net.head_server_messages import Deliver, Listing, Stamp
from paceline.report.view import counted

WRITTEN = ".delivered.json"  # in the run's folder, so that a resumed run knows its own files

_MOST_PLACES = 1000


class _Place(NamedTuple):
    """A path that is reached from `root` through plain folders."""

    root: Path
    path: PurePath

    def below(self, name: str) -> "_Place":
        return _Place(self.root, self.path / name)

    def __str__(self) -> str:
        return str(self.root.resolve() / self.path)

    @contextmanager
    def parent(self, make: bool = False) -> Iterator[int]:
        """A descriptor of the folder that holds it. Raises `OSError` at a link."""
        fd = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in self.path.parts[:-1]:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = inner
            yield fd
        finally:
            os.close(fd)

    def stamp(self) -> Stamp | None:
        """None if nothing is there. Raises `OSError` for anything but a plain file."""
        try:
            with self.parent() as fd:
                status = os.stat(self.path.name, dir_fd=fd, follow_symlinks=False)
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{self} is no plain file")
        return Stamp(status.st_size, status.st_mtime_ns)

    def remove(self) -> None:
        with suppress(OSError), self.parent() as fd:
            os.unlink(self.path.name, dir_fd=fd)


@dataclass
class _Delivery:
    listing: Listing
    place: _Place
    awaited: set[str]
    remark: str


class Deliveries:
    """Raises `OSError`, or `ValueError` for a request that makes no sense."""

    def __init__(self, out: Path | None, tell: Callable[[str], None]) -> None:
        self._out = out
        self._tell = tell
        self._lock = threading.Lock()
        self._open: dict[int, _Delivery] = {}  # by sender
        self._earlier: dict[tuple[int, _Place], set[str]] = {}  # what each has last listed there
        self._partial: set[_Place] = set()
        self._written: dict[str, Stamp] = {}
        if out:
            with suppress(OSError, msgspec.DecodeError):
                text = (out / WRITTEN).read_bytes()
                self._written = msgspec.json.decode(text, type=dict[str, Stamp])

    def begin(self, listing: Listing) -> list[str]:
        """The names of the files that are to be sent."""
        if not all(map(_is_inside, listing.files)):
            raise ValueError("a file's name leads out of its folder")
        with self._lock:
            if self._is_here(listing):
                return []
            cause = "" if self._own_place(listing) else ", as it is outside the working directory"
            for place in itertools.islice(self._places(listing), _MOST_PLACES):
                try:
                    wanted = [n for n, s in listing.files.items() if self._wants(place.below(n), s)]
                except OSError as error:
                    what = error if error.errno is None else f"{place} has a link or is in the way"
                    cause = cause or f", as {what}"
                    continue
                remark = f"{counted(len(wanted), 'file')} that the script saved in "
                remark += f"{listing.folder} on {listing.machine} went to {place}{cause}"
                self._open[listing.number] = _Delivery(listing, place, set(wanted), remark)
                if not wanted:
                    self._finish(listing.number)
                return wanted
        raise OSError(f"there is no place for it{cause}")

    def write(self, part: Deliver) -> None:
        delivery = self._open.get(part.number)
        if not (delivery and part.name in delivery.awaited):
            raise ValueError("that file was not asked for")
        target, stamp = delivery.place.below(part.name), delivery.listing.files[part.name]
        partial = _Place(target.root, target.path.with_name(f".paceline-{part.number}.part"))
        if not part.offset:
            partial.remove()
            self._partial.add(partial)
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if part.offset else os.O_CREAT | os.O_EXCL)
        with partial.parent(make=True) as fd:
            with open(os.open(partial.path.name, flags, 0o666, dir_fd=fd), "wb") as file:
                file.seek(part.offset)
                if file.write(part.data):
                    return
                if part.offset < stamp.size:  # a log may well have grown
                    raise OSError(f"{part.name} has changed while it was being sent")
                os.utime(file.fileno(), ns=(stamp.modified, stamp.modified))
                os.fsync(file.fileno())
            with self._lock:
                self._wants(target, stamp)  # the user may have written one meanwhile
                os.replace(partial.path.name, target.path.name, src_dir_fd=fd, dst_dir_fd=fd)
                self._partial.discard(partial)
                self._written[str(target)] = target.stamp() or stamp
                delivery.awaited.remove(part.name)
                if not delivery.awaited:
                    self._tell(delivery.remark)
                    self._finish(part.number)

    def close(self) -> None:
        for partial in self._partial:
            partial.remove()
        if self._open:
            self._record()

    def _is_here(self, listing: Listing) -> bool:
        """As on this machine or a shared file system. One file shows that, if it was not sent."""
        for name, stamp in listing.files.items():
            with suppress(OSError):
                status = os.stat(path := os.path.realpath(Path(listing.folder, name)))
                if (status.st_size, status.st_mtime_ns) == stamp and path not in self._written:
                    return True
        return False

    def _own_place(self, listing: Listing) -> _Place | None:
        """Where the script would have written on this machine, if that is allowed."""
        folder = Path(os.path.normpath(Path.cwd() / listing.folder))
        for root in filter(None, (self._out, Path())):
            if folder.is_relative_to(root.resolve()):
                return _Place(root, folder.relative_to(root.resolve()))
        return None

    def _places(self, listing: Listing) -> Iterator[_Place]:
        if own := self._own_place(listing):
            yield own
        name = PurePath(os.path.normpath(listing.folder)).name.strip(".") or "output"
        spare = _Place(self._out, PurePath("files")) if self._out else _Place(Path(), PurePath())
        yield spare.below(name)
        yield from (spare.below(f"{name}-{number}") for number in itertools.count(2))

    def _wants(self, file: _Place, stamp: Stamp) -> bool:
        """Raises `OSError` if something else has that name."""
        if (present := file.stamp()) in (None, stamp):
            return present is None
        if self._written.get(str(file)) != present:
            raise OSError(f"{file} is in the way")
        return True

    def _finish(self, sender: int) -> None:
        """What the script has deleted since, such as an old checkpoint, is deleted here too."""
        delivery = self._open.pop(sender)
        key, names = (sender, delivery.place), set(delivery.listing.files)
        for name in self._earlier.get(key, names) - names:
            file = delivery.place.below(name)
            with suppress(OSError):
                if (stamp := self._written.pop(str(file), None)) and stamp == file.stamp():
                    file.remove()
                    for folder in map(delivery.place.below, map(str, PurePath(name).parents[:-1])):
                        with folder.parent() as fd:
                            os.rmdir(folder.path.name, dir_fd=fd)
        self._earlier[key] = names
        self._record()

    def _record(self) -> None:
        if self._out and self._written:
            with suppress(OSError):  # a later launch would only choose another place
                (self._out / WRITTEN).write_text(json.dumps(self._written))


def _is_inside(name: str) -> bool:
    return all(part not in ("", ".", "..") for part in name.split("/"))
