import os

import pytest
import torch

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
    assert not os.listdir(tmp_path)
