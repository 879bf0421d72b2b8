import json
import math

import numpy as np
import pytest
from report.folders import evaluation, event, piece, steady, update, write_run

from paceline.errors import UsageError
from paceline.report.records import Change, find_runs, read_run


def test_figures_of_a_run(tmp_path):
    run = read_run(write_run(tmp_path / "a", steady(period=2.0), seed=7, duration=8))
    assert (run.finished, run.failure, run.strategy) == (True, None, "sync")
    assert (run.seed, run.limit, run.duration, run.samples) == (7, 8, 6.0, 60)
    assert (run.samples_per_second, run.mean_staleness, run.bytes_moved) == (10, 0.5, 900)
    accuracy = run.evaluations["accuracy"]
    assert accuracy.time.tolist() == [0, 2, 4, 6]
    assert accuracy.samples.tolist() == [0, 20, 40, 60]
    assert accuracy.values.tolist() == [0.1, 0.5, 0.7, 0.9]
    assert run.training_loss.values == pytest.approx([1, 1 / 2, 1 / 3])
    assert run.committed.granted.tolist() == [0, 0, 2, 2, 4, 4]
    assert run.updates.k.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({}, "live"),
        ({"simulated": False, "cluster": None}, "live"),
        ({"cluster": {"workers": []}}, "paced"),
        ({"simulated": True, "cluster": {"workers": []}}, "simulated"),
    ],
)
def test_label(tmp_path, settings, label):
    assert read_run(write_run(tmp_path / "a", [], **settings)).label == label


def test_training_loss_is_weighted_and_skips_updates_without_one(tmp_path):
    events = [
        update(1, 1, piece(0, 0, 1, loss=1.0, samples=30), piece(1, 0, 1, loss=5.0)),
        update(2, 2, piece(0, 1, 2, sums={})),
        update(3, 3, piece(0, 2, 3, loss=None)),
    ]
    loss = read_run(write_run(tmp_path / "a", events)).training_loss
    np.testing.assert_equal(loss.values, [2.0, math.nan])
    assert loss.samples.tolist() == [40, 60]


def test_an_evaluation_has_the_samples_of_its_steps_however_late_it_arrives(tmp_path):
    events = [evaluation(-1, 0, a=0), *steady()[1::2], evaluation(3.5, 1, a=None, b=1)]
    curves = read_run(write_run(tmp_path / "a", events)).evaluations
    np.testing.assert_equal(tuple(curves["a"]), ([0, 3.5], [0, 20], [0, math.nan]))
    assert curves["b"].values.tolist() == [1]


def test_discarded_work_and_changes(tmp_path):
    events = [
        event("lost", 1, worker=1, reason="killed"),
        event("joined", 2, worker=2),
        event("discarded", 3, reason="too stale", **piece(2, 2, 3, staleness=9)),
    ]
    run = read_run(write_run(tmp_path / "a", events))
    assert run.changes == [Change(1, 1, "lost", "killed"), Change(2, 2, "joined")]
    assert (run.discarded.worker.tolist(), run.discarded.staleness.tolist()) == ([2], [9])
    assert (run.samples, run.bytes_moved, run.duration) == (0, 150, 0)
    assert math.isnan(run.mean_staleness) and math.isnan(run.samples_per_second)


def test_an_older_log_counts_from_its_start(tmp_path):
    old = {"worker": 0, "samples": 4, "weight": 4, "staleness": 0, "busy": 0.5, "sums": {}}
    log = write_run(tmp_path / "a", [update(1, 1, old)]) / "events.jsonl"
    log.write_text("".join(x for x in log.read_text().splitlines(True) if '"pass"' not in x))
    run = read_run(tmp_path / "a")
    assert run.duration == 3
    assert math.isnan(run.bytes_moved) and np.isnan(run.committed.granted).all()


def test_unknown_events_and_fields_are_ignored(tmp_path):
    events = [event("novel", 0, steps="many"), update(1, 1, piece(0, 0, 1, x=[])) | {"noise": 3}]
    assert read_run(write_run(tmp_path / "a", events)).samples == 10


def test_failed_and_unfinished_runs(tmp_path):
    failed = read_run(write_run(tmp_path / "a", steady(), end="no worker is left"))
    assert (failed.finished, failed.failure) == (False, "no worker is left")
    line = json.dumps(update(4, 4, piece(0, 3, 4)))
    for cut in range(1, len(line), 7):
        going = read_run(write_run(tmp_path / str(cut), steady(), end=None, tail=line[:cut]))
        assert (going.finished, going.failure, going.samples) == (False, None, 60)


@pytest.mark.parametrize("line", ["{oops\n", '{"event": "update", "time": "soon"}\n', "[]\n"])
def test_a_damaged_line_is_named(tmp_path, line):
    with pytest.raises(UsageError, match=r"events.jsonl is damaged at line 4"):
        read_run(write_run(tmp_path / "a", [], end=None, tail=line))


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"format 2.*Upgrade paceline"):
        read_run(write_run(tmp_path / "a", [], format=2))


def test_runs_are_found_at_any_depth_once_and_in_order(tmp_path):
    names = ["async/seed-2", "async/seed-10", "sync/deep/seed-0"]
    for name in [*names, ".partial/seed-1", "async/.seed-3"]:
        write_run(tmp_path / name, [])
    (tmp_path / "sync" / "loop").symlink_to(tmp_path)
    assert find_runs([tmp_path, tmp_path / names[0]]) == [tmp_path / name for name in names]


def test_paths_that_are_no_runs(tmp_path):
    (tmp_path / "settings.json").write_text("{}")
    for path, message in [
        (tmp_path / "absent", "there is no folder"),
        (tmp_path / "settings.json", "is a file"),
        (tmp_path, "holds no run"),
    ]:
        with pytest.raises(UsageError, match=message):
            find_runs([path])
    with pytest.raises(UsageError, match="is not a run"):
        read_run(tmp_path)
    (tmp_path / "events.jsonl").touch()
    with pytest.raises(UsageError, match="is not a paceline run"):
        read_run(tmp_path)
