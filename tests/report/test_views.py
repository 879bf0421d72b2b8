import io
import re
import sys

import pytest
from rich.console import Console

from paceline.coordinator.status import Status, WorkerStatus
from paceline.report.progress import Progress, duration
from paceline.report.terminal import TerminalView, best_view
from paceline.report.view import View


def worker(rank, samples=0, busy=0.0, waited=0.0, benched=False, lost=None):
    return WorkerStatus(rank, samples, busy, waited, rank == 0, benched, lost)


def steady(t, **changes):
    """Ten epochs of 10 s, which began at 7 s. Workers do 300 and 100 samples a second."""
    fields = {
        "time": 7.0 + t,
        "strategy": "async",
        "workers": [worker(0, 300 * t, 0.75 * t, 0.25 * t), worker(1, 100 * t, t)],
        "epoch": t // 10,
        "last_epoch": 9,
        "fraction": t % 10 / 10,
        "steps": 10 * t,
        "k": 2,
        "staleness": 30 * t,
        "contributions": 20 * t,
        "metrics": {"loss": 0.5},
    }
    return Status(**fields | changes)


def starting(time=7.0):
    return Status(time, "async", [worker(0), worker(1)])


def progress_of(*statuses):
    progress = Progress()
    for status in statuses:
        progress.add(status)
    return progress


def test_a_steady_run():
    progress = progress_of(starting(1.0), starting(), *map(steady, range(26)))
    assert (progress.seconds, progress.fraction, progress.eta) == pytest.approx((25, 0.25, 75))
    rows = [(r.rank, r.state, r.share, r.rate, r.waiting) for r in progress.workers()]
    assert rows == [(0, "main", 0.75, 300, 0.25), (1, "", 0.25, 100, 0)]
    facts = "epoch 2 of 0..9, step 250, loss 0.5, 400 samples/s, K 2, staleness 1.5"
    assert ", ".join(progress.facts()) == facts


def test_rates_forget_the_distant_past():
    lost = worker(1, 1000, 10.0, lost="silent")
    later = [steady(t, workers=[steady(t).workers[0], lost], staleness=300) for t in range(11, 20)]
    progress = progress_of(*map(steady, range(11)), *later)
    rows = [(r.state, r.share, r.rate, r.waiting) for r in progress.workers()]
    assert rows == [("main", 1, 300, 0.25), ("lost: silent", 0, 0, None)]
    assert progress.staleness == 0


def test_rates_span_several_slow_steps():
    rows = [steady(t, steps=t // 20, workers=[worker(0, t // 20 * 100)]) for t in range(200)]
    assert progress_of(*rows).workers()[0].rate == pytest.approx(5, rel=0.25)


def test_the_eta_of_a_run_that_starts_part_way():
    rows = [steady(t, epoch=5 + t // 10) for t in range(1, 11)]
    assert progress_of(starting(), *rows).eta == pytest.approx(40)


def test_without_a_last_epoch_the_eta_is_this_epochs():
    progress = progress_of(*(steady(t, last_epoch=None) for t in range(35)))
    assert (progress.fraction, progress.eta) == pytest.approx((0.4, 6))


def test_nothing_is_made_up():
    assert progress_of(starting()).facts() == ["starting"]
    progress = progress_of(steady(1, last_epoch=None, fraction=None, k=None))
    assert (progress.fraction, progress.eta, progress.workers()[0].share) == (None, None, None)
    assert "None" not in str(progress.facts())
    assert progress_of(steady(1), steady(2, time=8.0)).workers()[0].rate == 0


def test_durations():
    assert list(map(duration, [0, 59.6, 3599, 90061])) == ["0:00", "1:00", "59:59", "25:01:01"]


def test_plain_lines(capsys):
    view = best_view()
    assert type(view) is View
    for t in range(16):
        view.update(steady(t))
    view.output("[red]from the script", is_error=False)
    view.finish(None, "runs/a")
    out, err = capsys.readouterr()
    rest = "loss 0.5, 400 samples/s, K 2, staleness 1.5, ETA {}, shares 75%/25%, waiting 25%/0%"
    assert out == "[red]from the script\n"
    assert err.splitlines() == [
        "paceline: 2 workers, strategy async",
        "paceline: 1%, epoch 0 of 0..9, step 10, " + rest.format("1:39"),
        "paceline: 11%, epoch 1 of 0..9, step 110, " + rest.format("1:29"),
        "paceline: finished in 0:15: 150 steps, 6,000 samples, loss 0.5",
        "paceline: the run is in runs/a",
    ]


def test_a_benched_worker_is_mentioned_once_and_a_failure_last(capsys):
    view = View()
    for t in range(3):
        view.update(steady(t, workers=[worker(0, t), worker(1, benched=True)]))
    view.finish("server 0 was lost", None)
    err = capsys.readouterr().err
    assert err.count("worker 1 is too slow") == 1
    assert "stopped after 0:02" in err
    assert err.endswith("paceline: error: server 0 was lost\n")


def test_output_survives_an_ascii_stream(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    View().output("é", is_error=False)
    assert stream.buffer.getvalue() == b"\\xe9\n"


def panels(statuses, width=80, height=24):
    """The panel's lines after the last update, and as redrawn below a line of output."""
    file = io.StringIO()
    console = Console(
        file=file, force_terminal=True, width=width, height=height, _environ={"TERM": "xterm"}
    )

    def last_frame():
        frame = file.getvalue().rpartition("\x1b[2K")[2]
        return [line.rstrip() for line in re.sub(r"\x1b\[[\d;?]*\w", "", frame).split("\n")]

    with TerminalView(console) as view:
        for status in statuses:
            view.update(status)
        updated = last_frame()
        view.output("[bold]printed", is_error=True)
        printed, *redrawn = last_frame()
    assert printed == "[bold]printed"
    return updated, redrawn


def test_the_panel_shows_the_run():
    lines, _ = panels(map(steady, range(26)))
    text = "\n".join(" ".join(line.split()) for line in lines)
    for part in [
        "25% 0:25 ETA 1:15",
        "epoch 2 of 0..9",
        "K 2",
        "0 75% 300 25% main",
        "1 25% 100 0%",
    ]:
        assert part in text


def test_names_are_not_markup():
    workers = [worker(0), worker(1, lost="[/oops] :smile:")]
    status = steady(1, metrics={"[red]x": 1.0}, workers=workers, waiting="[blue]y")
    text = "\n".join(panels([status])[0])
    for part in ["[red]x 1", "lost: [/oops] :smile:", "waiting for [blue]y"]:
        assert part in text


@pytest.mark.parametrize("width", [50, 80, 100])
def test_output_does_not_change_the_panel(width):
    scores = {"accuracy": 0.9861, "test_loss": 0.06931, "top_five": 0.9999}
    updated, redrawn = panels([steady(t, evaluation=scores) for t in range(3)], width)
    assert redrawn == updated
    assert max(map(len, updated)) <= width
    for fact in ["staleness 1.5", "test_loss 0.06931", "ETA 1:38"]:
        assert any(fact in line for line in updated)


@pytest.mark.parametrize("height", [15, 24, 60])
def test_a_hundred_workers_fit(height):
    def team(t):
        return [worker(r, t * (200 - r), lost="silent" if r == 40 else None) for r in range(100)]

    lines, _ = panels(
        [steady(t, workers=team(t), waiting="worker 9") for t in range(3)], 80, height
    )
    ranks = [int(line.split()[0]) for line in lines if re.match(r" +\d+ +\d+%", line)]
    assert len(lines) < height
    assert {0, 40, 99} <= set(ranks)
    assert lines[-2].strip() == f"and {100 - len(ranks)} more"
