"""Reads a copy of CIFAR-10, in whichever layout it has.

The binary version is six equally long files of records, loose or in a tar archive. A record is a
label byte and then the red, green and blue planes of a 32x32 image. The other layout is images
sorted into ``{train,test}/<class>/`` folders.
"""

import math
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from paceline.extras import require
from paceline.recipes.data.files import damaged, missing, open_data, require_folder
from paceline.recipes.data.samples import Arrays
from paceline.recipes.errors import DataError

ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-binary.tar")
PICKLED = ("cifar-10-python.tar.gz", "cifar-10-batches-py", "data_batch_1")

TRAIN_FILES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
TEST_FILE = "test_batch.bin"
FILES = (*TRAIN_FILES, TEST_FILE)
IMAGE_SHAPE = (3, 32, 32)
RECORD_BYTES = 1 + math.prod(IMAGE_SHAPE)
CLASSES = 10

SUFFIXES = (".jpg", ".jpeg", ".png")


def read_cifar10(path: Path) -> tuple[Arrays, Arrays]:
    """Read the training and test sets; images have the shape (n, 3, 32, 32)."""
    if path.is_file():
        return _read_batch_archive(path)
    require_folder(path)
    for folder in (path, path / "cifar-10-batches-bin"):
        if any((folder / name).exists() for name in FILES):
            return _read_batch_folder(folder)
    for name in ARCHIVES:
        if (path / name).is_file():
            return _read_batch_archive(path / name)
    for folder in (path, path / "cifar10"):
        if (folder / "train").is_dir():
            return _read_image_folders(folder, classes=CLASSES, side=32)
    if any((path / name).exists() for name in PICKLED):
        raise DataError(
            f"{path} holds CIFAR-10's Python version, whose pickles can run code when loaded; "
            f"use {ARCHIVES[0]}, or omit --data to download it"
        )
    raise missing(f"{ARCHIVES[0]}, data_batch_1.bin or train/<class>/ images", path)


def _read_batch_folder(folder: Path) -> tuple[Arrays, Arrays]:
    """Read the training and test sets from the unpacked files."""
    contents = {}
    for name in FILES:
        if not (folder / name).is_file():
            raise missing(name, folder)
        with open_data(folder / name) as file:
            contents[name] = file.read()
    return _parse(contents, folder)


def _read_batch_archive(path: Path) -> tuple[Arrays, Arrays]:
    """Read the training and test sets from the archive, writing nothing to disk."""
    contents = {}
    with open_data(path) as file, tarfile.open(fileobj=file, mode="r|*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in FILES and member.isfile() and (stream := archive.extractfile(member)):
                contents[name] = stream.read()
        # gzip verifies its checksum at the end of the stream, which tar stops short of.
        file.read()
    for name in FILES:
        if name not in contents:
            raise DataError(
                f"{path} holds no {name}; use CIFAR-10's binary version, cifar-10-binary.tar.gz "
                "(unpack an archive of images first), or omit --data to download it"
            )
    return _parse(contents, path)


def _parse(contents: dict[str, bytes], source: Path) -> tuple[Arrays, Arrays]:
    records = {name: _records(content, source / name) for name, content in contents.items()}
    # The files have no header, so only the others can show that one was cut between two records.
    longest = max(map(len, records.values()))
    for name, rows in records.items():
        if len(rows) < longest:
            raise damaged(
                source / name, f"is truncated: it holds {len(rows):,} images, not {longest:,}"
            )
    train, test = np.concatenate([records[name] for name in TRAIN_FILES]), records[TEST_FILE]
    return _images_and_labels(train), _images_and_labels(test)


def _records(content: bytes, path: Path) -> np.ndarray:
    if not content or len(content) % RECORD_BYTES:
        raise damaged(
            path,
            f"is truncated or corrupt: it holds {len(content):,} bytes, "
            f"and an image takes {RECORD_BYTES:,}",
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, RECORD_BYTES)
    if (label := records[:, 0].max()) >= CLASSES:
        raise damaged(path, f"holds the label {label}, outside 0 to {CLASSES - 1}")
    return records


def _images_and_labels(records: np.ndarray) -> Arrays:
    return records[:, 1:].reshape(-1, *IMAGE_SHAPE), records[:, 0]


def _read_image_folders(folder: Path, *, classes: int, side: int) -> tuple[Arrays, Arrays]:
    """Read the training and test sets; images are RGB, with the shape (n, 3, side, side).

    Classes are numbered, and images ordered, by name, so that an index means the same sample on
    every machine. Hidden entries and files of other types are skipped.
    """
    train, test = folder / "train", folder / "test"
    train_names, test_names = _class_names(train), _class_names(test)
    names = sorted(train_names | test_names)
    for name in names:
        if name not in train_names & test_names:
            lacking = test if name in train_names else train
            raise DataError(f"{lacking / name} is missing; train and test need the same classes")
    if len(names) != classes:
        raise DataError(
            f"{train} holds {len(names)} class folders, not {classes}; "
            "put each class's images in a folder of its own"
        )
    return _read_split(train, names, side), _read_split(test, names, side)


def _class_names(split: Path) -> set[str]:
    if not split.is_dir():
        raise missing(f"{split.name} folder", split.parent)
    return {path.name for path in _visible(split) if path.is_dir()}


def _visible(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise DataError(
            f"cannot list {folder} ({error.strerror}); check its permissions"
        ) from error
    return sorted(paths, key=lambda path: path.name)


def _read_split(split: Path, names: list[str], side: int) -> Arrays:
    paths: list[Path] = []
    labels: list[int] = []
    for label, name in enumerate(names):
        found = [path for path in _visible(split / name) if path.suffix.lower() in SUFFIXES]
        if not found:
            raise missing("JPEG or PNG images", split / name)
        paths += found
        labels += [label] * len(found)
    images = np.empty((len(paths), 3, side, side), np.uint8)
    for index, path in enumerate(paths):
        images[index] = _read_image(path, side)
    return images, np.array(labels)


def _read_image(path: Path, side: int) -> np.ndarray:
    require("PIL", "a folder of images")
    from PIL import Image

    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            if image.size != (side, side):
                raise damaged(path, f"has {image.width}x{image.height} pixels, not {side}x{side}")
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise damaged(path, f"cannot be read as an image ({error})") from error
