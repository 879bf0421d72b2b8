"""Images sorted into ``{train,test}/<class>/`` folders."""

from pathlib import Path

import numpy as np

from paceline.extras import require
from paceline.recipes.data.files import damaged, missing
from paceline.recipes.data.samples import Arrays
from paceline.recipes.errors import DataError

SUFFIXES = (".jpg", ".jpeg", ".png")


def read_image_folders(folder: Path, *, classes: int, side: int) -> tuple[Arrays, Arrays]:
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
