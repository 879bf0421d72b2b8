import errno
import os
import subprocess
import sys

import pytest

from paceline.net.shared import Segment, SharingError, attach, host_identity


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_SHM_DIR", str(tmp_path))
    return tmp_path


def python(code):
    code = f"from paceline.net.shared import *\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_second_process_shares_the_memory_and_no_file_has_a_name(folder):
    segment = Segment(8192)
    segment.reserve(0, 8192)
    segment.memory[:5] = b"hello"
    result = python(f"m = attach({segment.handle!r}); m[-5:] = m[:5]; print(host_identity())")
    assert result.stdout.strip() == host_identity(), result.stderr
    assert not list(folder.iterdir())
    segment.close()
    assert segment.memory[:] == b"hello" + bytes(8182) + b"hello"


def test_a_stale_handle_opens_nothing_else():
    first, second = Segment(64), Segment(64)
    with pytest.raises(SharingError, match="not the memory that was offered"):
        attach(first.handle._replace(fd=second.handle.fd))
    first.close()
    second.close()
    with pytest.raises(SharingError, match="cannot be opened"):
        attach(first.handle)


def test_a_missing_folder_is_named_with_the_fix(folder, monkeypatch):
    monkeypatch.setenv("PACELINE_SHM_DIR", str(folder / "missing"))
    with pytest.raises(SharingError, match=r"missing \(No such file.*PACELINE_SHM_DIR"):
        Segment(64)


def test_a_limit_on_file_sizes_is_an_error_and_not_a_signal(folder):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    result = python(f"{limit}; Segment(1 << 20)")
    assert result.returncode == 1
    assert f"SharingError: no shared memory can be made in {folder}" in result.stderr


def test_a_full_folder_is_named_with_the_fix(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    segment = Segment(4 << 20)
    segment.reserve(64, 64)
    with pytest.raises(SharingError, match=r"another 3 MiB.*--shm-size"):
        segment.reserve(1 << 20, 4 << 20)
    with pytest.raises(SharingError, match="another 1 MiB"):
        segment.reserve(0, 64)
    segment.close()


def test_the_host_can_be_overridden(monkeypatch):
    monkeypatch.setenv("PACELINE_HOST", "elsewhere")
    assert host_identity() == "elsewhere"
