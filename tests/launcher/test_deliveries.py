"""Where the head puts a folder from another machine, and what it leaves alone."""

import os
from pathlib import Path

import pytest

from paceline.launcher.deliveries import Deliveries
from paceline.net.head_server_messages import Deliver, Listing, Stamp


class Head:
    def __init__(self, out):
        self.remarks = []
        self.deliveries = Deliveries(out, self.remarks.append)

    def begin(self, folder, files):
        """A file's time follows from its text."""
        stamps = {
            name: Stamp(len(text), sum(text.encode()) * 10**9) for name, text in files.items()
        }
        return self.deliveries.begin(Listing(0, "far", str(folder), stamps))

    def send(self, name, text):
        for offset, data in (0, text[:1]), (1, text[1:]), (len(text), ""):
            self.deliveries.write(Deliver(0, name, offset, data.encode()))

    def take(self, folder, files):
        for name in (wanted := self.begin(folder, files)):
            self.send(name, files[name])
        return wanted


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.fixture
def head(tmp_path, monkeypatch):
    for name in "home", "run", "elsewhere":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "home")
    yield (head := Head(tmp_path / "run"))
    head.deliveries.close()
    assert not list(tmp_path.rglob("*.part"))


def test_a_folder_is_mirrored_and_only_what_is_new_travels(head, tmp_path):
    assert head.take("out", first := {"step-1/w": "one", "log": "aa"}) == list(first)
    assert contents("out") == first
    assert head.remarks == [f"2 files that the script saved in out on far went to {Path.cwd()}/out"]
    assert head.take("out", first) == [] and len(head.remarks) == 1
    Path("out/notes").write_text("mine")
    assert head.take("out", second := {"step-2/w": "two", "log": "aa, bb"}) == list(second)
    assert contents("out") == second | {"notes": "mine"} and not Path("out/step-1").exists()

    resumed = Head(tmp_path / "run")
    assert resumed.take("out", second | {"log": "aa, bb, cc"}) == ["log"]
    assert Path("out/log").read_text() == "aa, bb, cc"


@pytest.mark.parametrize("edited", [False, True])
def test_a_users_file_sends_the_whole_folder_elsewhere(head, tmp_path, edited):
    if edited:
        head.take("out", {"config": "old"})
    Path("out").mkdir(exist_ok=True)
    Path("out/config").write_text("mine")
    head.take("out", files := {"config": "new", "weights": "www"})
    assert contents("out") == {"config": "mine"}
    assert contents(spare := tmp_path / "run/files/out") == files
    assert f"went to {spare}, as {Path.cwd()}/out/config is in the way" in head.remarks[-1]


def test_a_file_that_the_user_writes_or_edits_meanwhile_is_kept(head):
    head.take("out", {"old": "old"})
    Path("out/old").write_text("edited")
    head.begin("out", {"config": "new"})
    Path("out/config").write_text("mine")
    with pytest.raises(OSError, match="in the way"):
        head.send("config", "new")
    head.take("out", {"other": "other"})
    assert contents("out") == {"old": "edited", "config": "mine", "other": "other"}


@pytest.mark.parametrize("link", ["out", "out/inner", "out/inner/file"])
def test_no_link_is_followed(head, tmp_path, link):
    Path(link).parent.mkdir(parents=True, exist_ok=True)
    Path(link).symlink_to(tmp_path / "elsewhere" / ("file" if link.endswith("file") else ""))
    head.take("out", files := {"inner/file": "new"})
    assert not os.listdir(tmp_path / "elsewhere")
    assert contents(tmp_path / "run/files/out") == files


@pytest.mark.parametrize("absolute", [False, True])
def test_a_folder_outside_goes_to_the_runs_folder_or_the_working_directory(
    head, tmp_path, absolute
):
    folder = tmp_path / "elsewhere/out" if absolute else "../elsewhere/out"
    head.take(folder, files := {"file": "new"})
    assert contents(tmp_path / "run/files/out") == files
    Path("out").write_text("a file of the user's")
    Head(None).take(folder, files)
    assert contents("out-2") == files and not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("linked", [False, True])
def test_nothing_travels_on_a_shared_file_system(head, tmp_path, linked):
    Path("out").symlink_to(tmp_path / "elsewhere")
    (file := tmp_path / "elsewhere/file").write_text("new")
    stamps = {"growing": Stamp(1, 1), "file": Stamp(3, file.stat().st_mtime_ns)}
    folder = "out" if linked else str(file.parent)
    assert head.deliveries.begin(Listing(0, "far", folder, stamps)) == []
    assert not head.remarks and not os.listdir(tmp_path / "run")


@pytest.mark.parametrize("name", ["../file", "/file", "a/../../file", "", "."])
def test_a_name_that_leaves_its_folder_is_refused(head, name):
    with pytest.raises(ValueError, match="leads out"):
        head.begin("out", {name: "new"})
    with pytest.raises(ValueError, match="not asked for"):
        head.send(name, "new")


def test_a_file_may_grow_on_its_way_but_not_shrink(head):
    head.begin("out", {"log": "one", "file": "longer"})
    head.send("log", "one, two")
    with pytest.raises(OSError, match="has changed"):
        head.send("file", "cut")
    assert not Path("out/file").exists() and Path("out/log").read_text() == "one, two"
