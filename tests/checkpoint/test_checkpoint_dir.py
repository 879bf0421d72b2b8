import errno
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.recovery.checkpoint.manifest import open_checkpoint

from .sealing import add, fill, rewrite


@pytest.fixture
def checkpoint_dir(tmp_path):
    checkpoint_dir = CheckpointDir(tmp_path / "checkpoints")
    checkpoint_dir.prepare()
    return checkpoint_dir


def names(checkpoint_dir):
    return sorted(os.listdir(checkpoint_dir.path))


def test_an_empty_or_missing_checkpoint_dir_has_nothing(checkpoint_dir, tmp_path):
    fill(checkpoint_dir, "unfinished", 1)
    assert checkpoint_dir.newest(pytest.fail) is None
    assert CheckpointDir(tmp_path / "missing").newest(pytest.fail) is None
    checkpoint_dir.discard("unfinished")
    checkpoint_dir.discard("unfinished")
    assert names(checkpoint_dir) == []


def test_a_sealed_checkpoint_holds_what_was_listed(checkpoint_dir):
    sums = fill(checkpoint_dir, "a-1", 7)
    (checkpoint_dir.draft("a-1") / "late.json").touch()
    record = {"file": "näme\udcff", "big": 2**80, "loss": math.nan}
    path = checkpoint_dir.seal("a-1", 7, sums, record)
    assert names(checkpoint_dir) == ["000001-step-7"]
    assert sorted(os.listdir(path)) == ["checkpoint.json", *sums]
    found = checkpoint_dir.newest(pytest.fail)
    assert found == open_checkpoint(path)
    assert (found.path, found.steps, found.sections) == (path, 7, ["model"])
    assert found.record == record | {"loss": None}
    manifest = json.loads((path / "checkpoint.json").read_bytes(), parse_constant=pytest.fail)
    assert manifest["files"]["model.json"] == {"size": 3, "checksum": sums["model.json"]}
    rest = subprocess.check_output("tail -n +3 checkpoint.json | sha256sum", shell=True, cwd=path)
    assert manifest["checksum"] == f"sha256:{rest.split()[0].decode()}"


def test_age_and_not_steps_decides_what_is_newest_and_what_is_kept(checkpoint_dir):
    for steps in (5, 900, 900, 20, 10):
        add(checkpoint_dir, steps)
    assert names(checkpoint_dir) == ["000003-step-900", "000004-step-20", "000005-step-10"]
    assert checkpoint_dir.newest(pytest.fail).steps == 10


def test_what_others_have_put_there_is_left_alone(checkpoint_dir, tmp_path):
    annotated, linked, newer = (add(checkpoint_dir, steps) for steps in range(3))
    (annotated / "notes.json").touch()
    linked.rename(tmp_path / "archive")
    linked.symlink_to(tmp_path / "archive")
    rewrite(newer, format=3)
    shutil.copytree(annotated, checkpoint_dir.path / "best")
    (checkpoint_dir.path / ".draft of a paper").mkdir()
    (checkpoint_dir.path / "000000-step-0").touch()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for steps in range(5):
        checkpoint_dir.prepare()
        add(checkpoint_dir, steps)
    assert {path: path.is_file() and path.read_bytes() for path in before} == before
    assert all(path.exists() for path in before)


def variants(data):
    yield from (data[:cut] for cut in range(len(data)))
    yield from (data + tail for tail in (b"\0", b"\n", data))
    yield bytes(len(data))
    for at, byte in enumerate(data):
        yield data[:at] + bytes([byte ^ 1 << at % 8]) + data[at + 1 :]
        yield data[:at] + data[at + 1 :]
        yield data[:at] + b" " + data[at:]


@pytest.mark.parametrize("name", ["checkpoint.json", "model.json", "model.safetensors"])
def test_any_damage_falls_back_with_a_warning(checkpoint_dir, name):
    older, path = add(checkpoint_dir, 1), add(checkpoint_dir, 2) / name
    whole = path.read_bytes()

    def check():
        warnings = []
        assert checkpoint_dir.newest(warnings.append).path == older
        assert len(warnings) == 1 and "000002-step-2 is damaged" in warnings[0]
        assert name in warnings[0]

    for data in variants(whole):
        path.unlink()  # some file systems flush a file that is overwritten
        path.write_bytes(data)
        if not any(b'"format": %d,' % number in data for number in range(3, 10)):
            check()
    (checkpoint_dir.path / "outside").write_bytes(whole)
    for make in (lambda _: None, os.mkfifo, lambda path: path.symlink_to("../outside"), os.mkdir):
        path.unlink(missing_ok=True)
        make(path)
        check()
    assert path.parent.exists()


def test_opening_reads_no_section(checkpoint_dir):
    path = add(checkpoint_dir, 1)
    (path / "model.safetensors").unlink()
    assert open_checkpoint(path).steps == 1


def test_a_manifest_past_the_limit_is_not_read(checkpoint_dir):
    path = add(checkpoint_dir, 1)
    os.truncate(path / "checkpoint.json", 1 << 40)
    with pytest.raises(Damaged, match="limit"):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["../a.json", "/a.json", "a/b.json", "..", "", "a\0.json"])
def test_a_manifest_cannot_name_a_file_elsewhere(checkpoint_dir, name):
    path = add(checkpoint_dir, 1)
    rewrite(path, files={name: {"size": 0, "checksum": ""}})
    with pytest.raises(Damaged, match="not the file of a section"):
        open_checkpoint(path)


def test_a_run_never_starts_afresh_because_all_are_damaged(checkpoint_dir):
    for steps in (1, 2):
        (add(checkpoint_dir, steps) / "model.json").write_text("[0]")
    warnings = []
    with pytest.raises(UsageError, match=r"Every checkpoint in .*checkpoints is damaged"):
        checkpoint_dir.newest(warnings.append)
    assert len(warnings) == len(names(checkpoint_dir)) == 2


def test_a_newer_format_is_refused_by_name_however_it_is_laid_out(checkpoint_dir):
    add(checkpoint_dir, 1)
    (add(checkpoint_dir, 2) / "checkpoint.json").write_text('{"format": 3}')
    with pytest.raises(UsageError, match=r"000002-step-2 has format 3, .* up to format 2"):
        checkpoint_dir.newest(pytest.fail)


def test_a_damaged_checkpoint_takes_no_good_ones_place(checkpoint_dir):
    paths = [add(checkpoint_dir, steps) for steps in (1, 2, 3)]
    (paths[2] / "model.json").write_text("[0]")
    assert checkpoint_dir.newest(lambda _: None).steps == 2
    add(checkpoint_dir, 4)
    assert names(checkpoint_dir) == ["000001-step-1", "000002-step-2", "000004-step-4"]
    (paths[1] / "model.json").unlink()  # this shows without a checksum
    add(checkpoint_dir, 5)
    assert paths[0].exists()
    for steps in (6, 7):
        add(checkpoint_dir, steps)
    assert names(checkpoint_dir) == ["000005-step-5", "000006-step-6", "000007-step-7"]


def test_a_full_disk_keeps_the_earlier_checkpoints(disk):
    folder, full = disk
    checkpoint_dir = CheckpointDir(folder / "checkpoints", keep=1)
    checkpoint_dir.prepare()
    first, sums = add(checkpoint_dir, 1), fill(checkpoint_dir, "t", 2)
    with full(0), pytest.raises(OSError) as caught:
        checkpoint_dir.seal("t", 2, sums, {})
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)
    assert names(checkpoint_dir) == [first.name]
    assert checkpoint_dir.newest(pytest.fail).path == first
    assert add(checkpoint_dir, 3) == checkpoint_dir.newest(pytest.fail).path


def test_everything_is_on_the_disk_before_it_is_named_or_replaces_another(tmp_path, monkeypatch):
    checkpoint_dir, calls = CheckpointDir(tmp_path, keep=1), []
    add(checkpoint_dir, 1)
    rename = os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(os, "rename", lambda old, new: (calls.append(new), rename(old, new)))
    add(checkpoint_dir, 2)
    order = ["checkpoint.json", ".draft-t", "000002-step-2", tmp_path.name]
    assert [Path(call).name for call in calls] == [*order, ".removed-000001-step-1"]


DYING = """
import os, signal, sys
from pathlib import Path
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from sealing import add, fill

assert "torch" not in sys.modules
for fatal in range(10**6):
    checkpoint_dir = CheckpointDir(Path(sys.argv[1], str(fatal)), keep=1)
    checkpoint_dir.prepare()
    add(checkpoint_dir, 1)
    sums = fill(checkpoint_dir, "t", 2)
    (checkpoint_dir.draft("t") / "late.json").touch()
    if (pid := os.fork()) == 0:
        calls = iter(range(10**6))
        def watch(frame, event, function):
            if event == "c_call" and (
                function.__module__ == "posix" or function.__name__ in ("open", "write")
            ) and function.__name__ != "fspath" and next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(watch)
        checkpoint_dir.seal("t", 2, sums, {"at": 2})
        sys.setprofile(None)
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_a_death_before_any_system_call_of_sealing_leaves_a_whole_checkpoint(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{DYING}"
    *deaths, last = map(
        int, subprocess.check_output([sys.executable, "-c", script, tmp_path]).split()
    )
    assert last == 0 and set(deaths) == {-signal.SIGKILL} and len(deaths) > 20
    states = []
    for fatal in range(len(deaths) + 1):
        checkpoint_dir = CheckpointDir(tmp_path / str(fatal), keep=1)
        states.append(names(checkpoint_dir))
        found = checkpoint_dir.newest(pytest.fail)
        assert found.record == {"at": found.steps}
        checkpoint_dir.prepare()
        for name in names(checkpoint_dir):
            open_checkpoint(checkpoint_dir.path / name).verify()
        assert [add(checkpoint_dir, 3).name] == names(checkpoint_dir)
    assert [state for state, _ in itertools.groupby(states)] == [
        [".draft-t", "000001-step-1"],
        ["000001-step-1", "000002-step-2"],
        [".removed-000001-step-1", "000002-step-2"],
        ["000002-step-2"],
    ]
