import subprocess
import sys

import pytest
from report.folders import steady, write_run
from report.pages import having, report, table

from paceline.cli import main


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", steady())
    return tmp_path


def refusal(capsys, *arguments):
    assert main(["report", *arguments]) == 2
    return capsys.readouterr().err


def test_it_writes_report_html_without_importing_torch(here):
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "report", "run"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "paceline: wrote report.html: 1 run in 1 group\n"
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert sorted(path.name for path in here.iterdir()) == ["report.html", "run"]


def test_it_replaces_a_report_and_nothing_else(here, capsys):
    assert main(["report", "run", "-o", "new/a.html"]) == 0
    assert main(["report", "run", "-o", "new/a.html", "--target", "accuracy=0.123"]) == 0
    assert "0.123" in (here / "new/a.html").read_text()
    (here / "mine.html").write_text("<!doctype html>\n<p>mine")
    (here / "link.html").symlink_to("mine.html")
    for name in ("mine.html", "link.html", "run/events.jsonl"):
        before = (here / name).read_bytes()
        assert "is not a paceline report" in refusal(capsys, "run", "-o", name)
        assert (here / name).read_bytes() == before
    assert "is a folder" in refusal(capsys, "run", "-o", "new")
    assert "cannot be written" in refusal(capsys, "run", "-o", "mine.html/a/b.html")


def test_errors_name_their_cause_and_write_nothing(here, capsys):
    write_run(here / "future", [], format=2)
    assert "there is no folder absent" in refusal(capsys, "run", "absent")
    assert "future is in format 2" in refusal(capsys, "run", "future")
    assert "have 'accuracy', 'training loss'" in refusal(capsys, "run", "--target", "acc=1")
    assert not (here / "report.html").exists()


@pytest.mark.parametrize("target", ["0.9", "accuracy", "accuracy=high", "accuracy=nan", "=1"])
def test_a_malformed_target(here, capsys, target):
    with pytest.raises(SystemExit):
        main(["report", "run", "--target", target])
    assert "is not METRIC=VALUE" in capsys.readouterr().err


def test_a_real_run(tmp_path):
    flags = ["-n", "2", "--strategy", "async", "--out", str(tmp_path / "run")]
    recipe = ["-m", "paceline.recipes.synthetic", "--epochs", "1"]
    subprocess.run([sys.executable, "-m", "paceline", "run", *flags, *recipe], check=True)
    page = report(tmp_path)
    costs = table(page, "costs")["async live"]
    assert (costs["updates"], costs["samples"]) == ("125", "8,000")
    assert float(table(page, "results")["async live"]["accuracy final"]) > 0.5
    assert having(page, "timeline")
