import errno
import hashlib
import json
import os
import random
import re
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from state.trees import LEAVES, assert_same, random_tree

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint import files
from paceline.recovery.checkpoint.sections import freeze, read, write

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def stored(tree, folder):
    write(freeze(tree, "state"), folder, "section")
    return folder / "section.safetensors"


def test_every_leaf_comes_back_from_strict_json_and_aligned_tensors(tmp_path):
    data = stored(LEAVES, tmp_path).read_bytes()
    assert_same(LEAVES, read(tmp_path, "section"))
    json.loads((tmp_path / "section.json").read_bytes(), parse_constant=pytest.fail)
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    for key, tensor in load_file(tmp_path / "section.safetensors").items():
        assert (8 + length + header[key]["data_offsets"][0]) % tensor.itemsize == 0


def test_seeded_trees_come_back(tmp_path):
    for seed in range(40):
        tree = random_tree(random.Random(seed), seed % 5)
        stored(tree, tmp_path)
        assert_same(tree, read(tmp_path, "section"))


def test_a_state_dict_loads_with_safetensors_alone(tmp_path):
    def build():
        layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        model = torch.nn.Sequential(*layers, torch.nn.Conv2d(2, 3, 2).bfloat16())
        model[2].weight = model[0].weight
        model.register_buffer("phase", torch.randn(2, dtype=torch.complex64))
        return model.to(memory_format=torch.channels_last)

    model, twin = build(), build()
    twin.load_state_dict(load_file(stored(model.state_dict(), tmp_path)))
    assert_same(model.state_dict(), twin.state_dict())


def test_keys_are_paths_and_never_collide(tmp_path):
    one, two, three, four = torch.arange(4)
    tree = {"a/0/b": one, "a": [{"b": two}], "__metadata__": three, "\udcff": {7: four}}
    keys = {key: int(value) for key, value in load_file(stored(tree, tmp_path)).items()}
    assert keys == {"a/0/b": 0, "a/0/b#1": 1, "__metadata__#2": 2, "\\udcff/7": 3}
    assert_same(tree, read(tmp_path, "section"))


def test_neither_end_shares_memory(tmp_path):
    tensor, array = torch.zeros(5000), np.zeros(5)
    frozen = freeze([tensor, tensor, array], "state")
    tensor += 1
    array += 1
    write(frozen, tmp_path, "section")
    first, second, third = read(tmp_path, "section")
    assert str(tmp_path) not in open("/proc/self/maps").read()  # noqa: SIM115
    first += 2
    third += 3
    assert (first.sum(), second.sum(), third.sum()) == (10000, 0, 15)


def test_there_is_one_copy_and_writing_makes_none(tmp_path):
    tree = [torch.ones(1 << 20), np.ones((512, 1024)).T]
    tracemalloc.start()
    try:
        stored(tree, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 9 << 20


@pytest.mark.gpu
def test_tensors_of_a_gpu_come_back_on_the_cpu(tmp_path):
    grid = torch.randn(3, 4)
    stored([grid.cuda().T, grid.cuda().to_sparse()], tmp_path)
    tree = read(tmp_path, "section")
    assert_same([grid.T, grid.to_sparse()], tree)
    assert not any(tensor.is_cuda for tensor in tree)


def test_what_cannot_be_stored_is_named(monkeypatch):
    with pytest.raises(UsageError, match=re.escape("keep['ema'][1] is a function")):
        freeze({"ema": [0, stored]}, "keep")
    monkeypatch.setattr(files, "LARGEST_JSON", 100)
    with pytest.raises(UsageError, match="keep has too many separate values"):
        freeze(list(range(100)), "keep")


def test_whatever_is_shallow_enough_to_write_can_be_read(tmp_path):
    tree = 0
    for _ in range(100):
        tree = {"a": tree}
    stored(tree, tmp_path)
    assert read(tmp_path, "section") == tree
    with pytest.raises(UsageError, match="more than 100 deep"):
        freeze([tree], "keep")


def test_writing_gives_checksums_and_makes_only_the_last_folder(tmp_path):
    frozen = freeze({"w": torch.ones(2)}, "state")
    sums = write(frozen, tmp_path / "draft", "worker-0")
    assert sums == {
        path.name: "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (tmp_path / "draft").iterdir()
    }
    assert sorted(sums) == ["worker-0.json", "worker-0.safetensors"]
    with pytest.raises(FileNotFoundError):
        write(frozen, tmp_path / "gone" / "draft", "worker-0")
    for name in ("../up", "checkpoint", ""):
        with pytest.raises(ValueError, match="cannot be called"):
            write(frozen, tmp_path, name)


@pytest.mark.parametrize("room", [0, 1 << 16])
def test_a_full_disk_leaves_no_part_of_a_section(disk, room):
    folder, full = disk
    frozen = freeze(torch.ones(1 << 16), "state")
    with pytest.raises(OSError) as caught, full(room):
        write(frozen, folder / "draft", "model")
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)
    assert not os.listdir(folder / "draft")


@pytest.mark.parametrize("suffix", ["json", "safetensors"])
def test_a_file_that_is_cut_short_or_replaced_is_damaged(tmp_path, suffix):
    stored({"w": torch.ones(2)}, tmp_path)
    path = tmp_path / f"section.{suffix}"
    whole = path.read_bytes()
    for data in [*(whole[:cut] for cut in range(len(whole) - 1)), whole + b"x"]:
        path.write_bytes(data)
        with pytest.raises(Damaged, match="section"):
            read(tmp_path, "section")
    (tmp_path / "elsewhere").write_bytes(whole)
    for make in (lambda _: None, os.mkfifo, lambda path: path.symlink_to("elsewhere"), os.mkdir):
        path.unlink(missing_ok=True)
        make(path)
        with pytest.raises(Damaged, match=path.name):
            read(tmp_path, "section")


@pytest.mark.parametrize("keys", ["", "v", "vw"])
def test_the_tensors_must_be_those_of_the_skeleton(tmp_path, keys):
    save_file({key: torch.ones(2) for key in keys}, stored({"w": torch.ones(2)}, tmp_path))
    with pytest.raises(Damaged):
        read(tmp_path, "section")
