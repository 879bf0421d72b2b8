import gzip
import io
import shutil
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from paceline.errors import UsageError
from paceline.recipes import cifar10
from paceline.recipes.data.cifar import read_cifar10
from paceline.recipes.errors import DataError

ARCHIVE = "cifar-10-binary.tar.gz"
NAMES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
IMAGES = np.random.default_rng(0).integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
LABELS = np.random.default_rng(1).integers(10, size=30, dtype=np.uint8)
BINARY_SPLITS = [(IMAGES[:25], LABELS[:25]), (IMAGES[25:], LABELS[25:])]
FOLDER_SPLITS = [(IMAGES[:20], np.arange(20) // 2), (IMAGES[20:], np.arange(10))]


def batch_files():
    records = [bytes([y]) + x.tobytes() for x, y in zip(IMAGES, LABELS, strict=True)]
    return {name: b"".join(records[5 * i : 5 * i + 5]) for i, name in enumerate(NAMES)}


def write_batches(folder):
    folder.mkdir(exist_ok=True)
    for name, content in batch_files().items():
        (folder / name).write_bytes(content)


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in reversed(files.items()):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_images(folder):
    for split, (images, labels) in zip(("train", "test"), FOLDER_SPLITS, strict=True):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = folder / split / f"class{label}" / f"{index:02}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(path)


@pytest.mark.parametrize("subfolder", ["", "cifar-10-batches-bin"])
def test_unpacked_batches(tmp_path, subfolder):
    write_batches(tmp_path / subfolder)
    np.testing.assert_equal(read_cifar10(tmp_path), BINARY_SPLITS)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_archive_is_read_in_place_whatever_its_order(tmp_path, pack):
    (tmp_path / ARCHIVE).write_bytes(pack(tar(batch_files())))
    np.testing.assert_equal(read_cifar10(tmp_path), BINARY_SPLITS)
    np.testing.assert_equal(read_cifar10(tmp_path / ARCHIVE), BINARY_SPLITS)
    assert [path.name for path in tmp_path.iterdir()] == [ARCHIVE]


def test_the_recipe_normalises_what_it_reads(tmp_path):
    write_batches(tmp_path)
    for samples, (images, labels) in zip(cifar10.load_data(tmp_path), BINARY_SPLITS, strict=True):
        x, y = samples[:]
        np.testing.assert_allclose(x * cifar10.PIXEL_STD + cifar10.PIXEL_MEAN, images, atol=1e-3)
        np.testing.assert_array_equal(y, labels)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:-3073], "4 images, not 5"),
        (lambda content: b"\x0a" + content[1:], "label 10"),
    ],
)
def test_a_damaged_batch_is_named(tmp_path, damage, message):
    write_batches(tmp_path)
    path = tmp_path / "data_batch_3.bin"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"data_batch_3.bin .*{message}"):
        read_cifar10(tmp_path)


def test_a_missing_batch_is_named(tmp_path):
    write_batches(tmp_path)
    (tmp_path / "data_batch_1.bin").unlink()
    with pytest.raises(DataError, match=r"found no data_batch_1\.bin"):
        read_cifar10(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: gzip.compress(content)[:20_000], "truncated or corrupt"),
        (lambda content: content[:20_000], "truncated or corrupt"),
        (lambda content: gzip.compress(content)[:-8] + bytes(8), "CRC"),
        (lambda content: b"<!DOCTYPE html>", "truncated or corrupt"),
        (lambda content: tar({"data_batch_1": b"pickled"}), "holds no data_batch_1.bin"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, damage, message):
    (tmp_path / ARCHIVE).write_bytes(damage(tar(batch_files())))
    with pytest.raises(DataError, match=f"{ARCHIVE} .*{message}"):
        read_cifar10(tmp_path)


def test_the_pickled_version_is_refused(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    with pytest.raises(DataError, match=f"Python version.*use {ARCHIVE}"):
        read_cifar10(tmp_path)


@pytest.mark.parametrize("subfolder", ["", "cifar10"])
def test_class_folders_are_read_in_name_order_without_clutter(tmp_path, subfolder):
    write_images(tmp_path / subfolder)
    train = tmp_path / subfolder / "train"
    (train / ".ipynb_checkpoints").mkdir()
    for name in (".DS_Store", "labels.csv", "class0/._00.png", "class0/Thumbs.db"):
        (train / name).write_bytes(b"clutter")
    np.testing.assert_equal(read_cifar10(tmp_path), FOLDER_SPLITS)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "rgb"),
    [
        ("a.jpg", "RGB", (200, 100, 50), (200, 100, 50)),
        ("a.JPEG", "L", 77, (77, 77, 77)),
        ("a.PNG", "RGBA", (200, 100, 50, 255), (200, 100, 50)),
    ],
)
def test_other_encodings_become_rgb(tmp_path, name, mode, colour, rgb):
    write_images(tmp_path)
    Image.new(mode, (32, 32), colour).save(tmp_path / "test" / "class9" / name)
    _, (images, labels) = read_cifar10(tmp_path)
    assert labels.tolist() == [*range(10), 9]
    np.testing.assert_allclose(images[-1].mean(axis=(1, 2)), rgb, atol=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "23.png cannot be read"),
        (lambda path: path.write_bytes(b""), "23.png cannot be read"),
        (lambda path: Image.new("RGB", (64, 32)).save(path), "23.png has 64x32 pixels"),
        (lambda path: path.unlink(), "no JPEG or PNG images in .*class3"),
        (lambda path: shutil.rmtree(path.parent), "test/class3 is missing"),
        (lambda path: shutil.rmtree(path.parent.parent), "no test folder"),
    ],
)
def test_damage_in_class_folders_is_named(tmp_path, damage, message):
    write_images(tmp_path)
    folder = tmp_path / "test" / "class3"
    damage((folder / "03.png").rename(folder / "23.png"))
    with pytest.raises(DataError, match=message):
        read_cifar10(tmp_path)


def test_there_must_be_ten_classes(tmp_path):
    write_images(tmp_path)
    for split in ("train", "test"):
        shutil.rmtree(tmp_path / split / "class3")
    with pytest.raises(DataError, match="9 class folders, not 10"):
        read_cifar10(tmp_path)


def test_images_without_pillow_give_the_install_line(tmp_path, monkeypatch):
    write_images(tmp_path)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UsageError, match="pip install 'pillow>="):
        read_cifar10(tmp_path)
