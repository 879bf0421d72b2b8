import json
import os

import pytest
import torch
from safetensors.torch import load_file

from paceline.recovery.checkpoint.result_files import install
from paceline.state import saving
from paceline.state.saving import save_model, tensors_of


def save(model, folder, sharded=False):
    return list(save_model(tensors_of(model), folder, sharded))


def test_whoever_may_read_the_folders_other_files_may_read_the_model(tmp_path):
    earlier = os.umask(0o027)
    try:
        save(torch.nn.Linear(2, 2), tmp_path)
    finally:
        os.umask(earlier)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o640


def test_a_type_that_the_format_lacks_is_a_failure_to_write(tmp_path):
    with pytest.raises(OSError, match=r"no type for torch\.complex128"):
        save(torch.nn.Linear(2, 2, dtype=torch.complex128), tmp_path)


def test_a_file_of_the_result_replaces_only_an_earlier_result(tmp_path):
    def put(name, text):
        (tmp_path / "new").write_text(text)
        install(tmp_path / "new", tmp_path, name)

    put("config.json", "first")
    put("config.json", "resumed")
    assert (tmp_path / "config.json").read_text() == "resumed"
    (tmp_path / "config.json").write_text("edited")
    (tmp_path / "adapter_model.safetensors").write_text("the best")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "link").symlink_to("elsewhere")
    for name in "config.json", "adapter_model.safetensors", "link/config.json":
        with pytest.raises(FileExistsError):
            put(name, "final")
    for name in "../config.json", "settings.json":
        with pytest.raises(ValueError, match="not a file of the final model"):
            put(name, "final")
    assert (tmp_path / "config.json").read_text() == "edited"
    assert (tmp_path / "adapter_model.safetensors").read_text() == "the best"


def test_a_result_leaves_no_shard_of_an_earlier_one_and_none_hides_it(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    (mine := tmp_path / "model-00007-of-00009.safetensors").write_text("the user's")
    for size, count in (10**9, 1), (100, 4), (200, 2), (10**9, 1):
        monkeypatch.setattr(saving, "_SHARD", size)
        model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(4)])
        for path in save_model(tensors_of(model), scratch, sharded=True):
            install(path, tmp_path, path.name)
        found = {path.name: load_file(path) for path in set(tmp_path.glob("*ors")) - {mine}}
        tensors = {key: value for each in found.values() for key, value in each.items()}
        torch.testing.assert_close(tensors, dict(model.state_dict()), rtol=0, atol=0)
        index = tmp_path / "model.safetensors.index.json"
        assert len(found) == count and index.exists() == (count > 1) and mine.exists()
        if count > 1:
            places = {key: name for name, each in found.items() for key in each}
            listed = {"metadata": {"total_size": 320}, "weight_map": places}
            assert json.loads(index.read_text()) == listed
