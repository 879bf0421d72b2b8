"""Sends what a script writes to a scratch folder, and shows it the real files with those changes.

This is a copy-on-write overlay, made of Python's file functions and of the usual libraries that
open files in native code. Containers seldom allow a mounted one.
"""

import builtins
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from paceline import linux
from paceline.check.patching import Wrapper, wrap, wrap_everywhere

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_DOWNLOADERS = (
    "paceline.recipes.data",
    "torchvision.datasets",
    "torchaudio.datasets",
    "torch_geometric.data",
    "torch.hub",
    "sklearn.datasets",
    "datasets.load",
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
)
# By module: the function, the position and name of its path, and whether it replaces the file.
_NATIVE = {
    "torch": [("save", 1, "f", True), ("load", 0, "f", False)],
    "torch.jit": [("save", 1, "f", True), ("ScriptModule.save", 1, "f", True)],
    "safetensors": [("serialize_file", 1, "filename", True), ("safe_open", 0, "filename", False)],
    "tokenizers": [("Tokenizer.save", 1, "path", True), ("Tokenizer.from_file", 0, "path", False)],
    "cv2": [("imwrite", 0, "filename", True), ("imread", 0, "filename", False)],
}
_MOST_LINKS = 40


class Overlay:
    """Args:
    root: takes the changes. The processes of one run share it.
    scratch: a folder around that, in which the script may do as it likes.
    on_write: is given the real path of each file that is written.
    """

    def __init__(self, root: Path, scratch: Path, on_write: Callable[[str], None]) -> None:
        self._copies, self._removed = str(root / "files"), root / "removed"
        self._temporary = scratch / "tmp"
        for folder in (Path(self._copies), self._removed, self._temporary):
            folder.mkdir(parents=True, exist_ok=True)
        named = [os.environ.get(name) for name in (*_CACHE_VARIABLES, "PACELINE_SHM_DIR")]
        caches = [Path(each).expanduser().resolve() for each in ("~/.cache", *named) if each]
        caches = [each for each in caches if not Path.cwd().is_relative_to(each)]
        self._open_to_all = tuple(f"{each}/" for each in ("/dev", "/proc", scratch, *caches))
        self._on_write = on_write
        self._thread = threading.local()

    def install(self) -> None:
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._temporary)
        os.environ["WANDB_MODE"] = "disabled"
        unfollowed = partial(self._read, follow=False)
        paths: dict[Callable[..., Any], tuple[str, ...]] = {
            self._read: ("stat", "access", "chdir", "listxattr", "getxattr"),
            unfollowed: ("lstat", "readlink"),
            self._edit: ("chmod", "utime", "truncate", "setxattr"),
        }
        patches: list[tuple[object, str, Wrapper]] = [
            (os, name, partial(_moved, move, 0, "path")) for move in paths for name in paths[move]
        ]
        patches += [
            (builtins, "open", self._open),
            (os, "open", self._open_descriptor),
            (os, "mkdir", self._make_folder),
            (os, "symlink", partial(_moved, partial(self._create, follow=False), 1, "dst")),
            (os, "link", self._link),
            (os, "listdir", self._list),
            (os, "scandir", self._scan),
            *((os, name, self._rename) for name in ("rename", "replace")),
            *((os, name, self._remove) for name in ("remove", "unlink", "rmdir")),
            (shutil, "rmtree", self._remove),
        ]
        for module in list(sys.modules.values()):
            patches += self._native(module)
        wrap_everywhere((owner, name, self._outermost(each)) for owner, name, each in patches)
        wrap(SourceFileLoader, "exec_module", self._import)

    def _import(self, original: Any, loader: object, module: ModuleType) -> None:
        original(loader, module)
        for owner, name, wrapper in self._native(module):
            wrap(owner, name, self._outermost(wrapper))

    def _native(self, module: ModuleType) -> Iterator[tuple[object, str, Wrapper]]:
        name = vars(module).get("__name__") if type(module) is ModuleType else None
        for path, position, keyword, writes in _NATIVE.get(name or "", ()):
            kind, _, function = path.rpartition(".")
            if hasattr(owner := getattr(module, kind, module), function):
                move = self._create if writes else self._read
                yield owner, function, partial(_moved, move, position, keyword)
        if name == "sqlite3":
            yield module, "connect", partial(_moved, self._database, 0, "database")

    def _outermost(self, wrapper: Wrapper) -> Wrapper:
        """The overlay's own calls see the real files."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "inside", False):
                return original(*args, **kwargs)
            self._thread.inside = True
            try:
                return wrapper(original, *args, **kwargs)
            finally:
                self._thread.inside = False

        return call

    def _locate(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
        """The absolute path that is meant. None if the overlay leaves it alone."""
        if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
            return None
        if dir_fd is not None:
            text = os.path.join(os.readlink(linux.path_of(dir_fd)), text)
        text = os.path.abspath(text)
        for _ in range(_MOST_LINKS):
            text = text.removeprefix(self._copies) or "/"
            if f"{text}/".startswith(self._open_to_all) or "/__pycache__" in text:
                return None
            folder, name = os.path.split(text)
            link = self._shown(text := os.path.join(os.path.realpath(folder), name))
            if not (follow and os.path.islink(link)):
                break
            text = os.path.abspath(os.path.join(os.path.dirname(text), os.readlink(link)))
        return None if text.startswith(self._open_to_all) else text

    def _shown(self, real: str) -> str:
        """What stands for that path now. It need not exist."""
        copy = self._copies + real
        if os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(real)):
            return copy
        return copy if self._is_removed(real) else real

    def _is_removed(self, real: str) -> bool:
        removed = {*os.listdir(self._removed)}
        paths = (real, *Path(real).parents) if removed else ()
        return any(self._marker(str(each)).name in removed for each in paths)

    def _marker(self, real: str) -> Path:
        return self._removed / hashlib.sha256(os.fsencode(real)).hexdigest()

    def _read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        real = self._locate(path, dir_fd, follow)
        return path if real is None or (shown := self._shown(real)) == real else shown

    def _create(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """Where to write a file in place of that one."""
        if (real := self._locate(path, dir_fd, follow)) is None:
            return path
        target = self._target(real)
        if target != real and os.path.isdir(self._shown(real)):
            os.makedirs(target, exist_ok=True)
        elif target != real:
            self._on_write(real)
        return target

    def _edit(self, path: Any, dir_fd: int | None = None) -> Any:
        """Likewise, with what the file holds now."""
        real, target = self._locate(path, dir_fd), self._create(path, dir_fd)
        if real and target != real == self._shown(real) and os.path.isfile(real):
            self._copy_up(real)
        return target

    def _copy_up(self, real: str) -> None:
        """With all that is in it, and has not been changed or removed."""
        if not _is_folder(real):
            os.makedirs(os.path.dirname(self._copies + real), exist_ok=True)
            shutil.copy2(real, self._copies + real, follow_symlinks=False)
            return
        os.makedirs(self._copies + real, exist_ok=True)
        for name in os.listdir(real):
            if self._shown(inner := os.path.join(real, name)) == inner:
                self._copy_up(inner)

    def _target(self, real: str) -> str:
        folder = os.path.dirname(real)
        if not os.path.isdir(self._shown(folder)):
            raise _error(errno.ENOENT, real)
        target = real if _is_downloading() else self._copies + real
        os.makedirs(os.path.dirname(target), exist_ok=True)
        return target

    def _database(self, path: Any, dir_fd: None) -> Any:
        return path if str(path).startswith((":memory:", "file:")) else self._edit(path)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        move = self._create if "w" in mode else self._edit if {*mode} & {*"ax+"} else self._read
        if opener := kwargs.get("opener"):  # it chooses the file, and opens it with `os.open`
            self._thread.inside = False
        return original(file if opener else move(file), mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        move = self._edit if flags & (os.O_ACCMODE | os.O_CREAT) else self._read
        return original(move(path, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if real := self._locate(path, kwargs.get("dir_fd"), follow=False):
            if os.path.lexists(self._shown(real)):
                raise _error(errno.EEXIST, path)
            path = self._target(real)
        original(path, *args, **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """It is a copy, since a write through a hard link would change the real file."""
        if self._locate(src) is self._locate(dst) is None:
            original(src, dst, **kwargs)
        elif os.path.lexists(self._read(dst, kwargs.get("dst_dir_fd"))):
            raise _error(errno.EEXIST, dst)
        else:
            source = self._read(src, kwargs.get("src_dir_fd"))
            shutil.copy2(source, self._create(dst, kwargs.get("dst_dir_fd")))

    def _rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        old = self._locate(src, kwargs.get("src_dir_fd"), follow=False)
        new = self._locate(dst, kwargs.get("dst_dir_fd"), follow=False)
        if old == new or _is_downloading():
            original(src if old is None else self._shown(old), self._create(dst), **kwargs)
            return
        target = self._create(dst, kwargs.get("dst_dir_fd"), follow=False)
        if old and self._shown(old) == old and os.path.lexists(old):
            self._copy_up(old)
        if new and _is_folder(self._shown(new)) and self._list(os.listdir, new):
            raise _error(errno.ENOTEMPTY, dst)
        if new and os.path.isfile(self._shown(new)) and _is_folder(self._read(src, follow=False)):
            raise _error(errno.ENOTDIR, dst)
        original(self._copies + old if old else src, target, **kwargs)
        for real in filter(None, (old, new)):
            self._marker(real).touch()

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        real = self._locate(path, kwargs.get("dir_fd"), follow=False)
        if real is None or _is_downloading():
            original(path, *args, **kwargs)
            return
        if original.__name__ == "rmdir" and self._list(os.listdir, real):
            raise _error(errno.ENOTEMPTY, path)
        if _is_folder(shown := self._shown(real)):
            os.makedirs(self._copies + real, exist_ok=True)
        is_real_file = shown == real and os.path.lexists(real) and not _is_folder(real)
        if not (is_real_file and original.__name__ in ("remove", "unlink")):
            original(self._copies + real, *args, **kwargs)
        self._marker(real).touch()

    def _list(self, original: Any, path: Any = ".") -> list[Any]:
        with self._scan(os.scandir, path) as entries:
            return [entry.name for entry in entries]

    def _scan(self, original: Any, path: Any = ".") -> Any:
        real = self._locate(path := "." if path is None else path)
        if real is None:
            return original(path)
        with original(self._read(path)) as found:
            entries = {entry.name: entry for entry in found}
        if removed := {*os.listdir(self._removed)}:
            markers = {n: self._marker(os.path.join(real, os.fsdecode(n))).name for n in entries}
            entries = {n: each for n, each in entries.items() if markers[n] not in removed}
        if os.path.isdir(copy := self._copies + real):
            with original(os.fsencode(copy) if isinstance(path, bytes) else copy) as found:
                entries |= {entry.name: entry for entry in found}
        return _Entries(iter(entries.values()))


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *error: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


def _moved(move: Any, position: int, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the call with another path in that argument."""
    if position < len(args):
        args = (*args[:position], move(args[position], kwargs.get("dir_fd")), *args[position + 1 :])
    elif keyword in kwargs:
        kwargs[keyword] = move(kwargs[keyword], kwargs.get("dir_fd"))
    return original(*args, **kwargs)


def _is_folder(path: Any) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_downloading() -> bool:
    """A data set is worth keeping, and every trial needs it."""
    return any(
        str(frame.f_globals.get("__name__")).startswith(_DOWNLOADERS)
        or frame.f_code.co_name == "urlretrieve"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
