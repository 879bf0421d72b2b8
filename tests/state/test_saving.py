import os

import pytest
import torch

from paceline.recovery.checkpoint.result_files import install
from paceline.state.saving import save_model


def test_whoever_may_read_the_folders_other_files_may_read_the_model(tmp_path):
    earlier = os.umask(0o027)
    try:
        save_model(torch.nn.Linear(2, 2), tmp_path / "model.safetensors")
    finally:
        os.umask(earlier)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == 0o640


def test_a_type_that_the_format_lacks_is_a_failure_to_write(tmp_path):
    with pytest.raises(OSError, match=r"no type for torch\.complex128"):
        save_model(torch.nn.Linear(2, 2, dtype=torch.complex128), tmp_path / "model.safetensors")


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
