"""What the page says, against runs whose figures have closed forms."""

import os

import numpy as np
import pytest
from report.folders import evaluation, event, piece, steady, update, write_run
from report.pages import drawn, figure, having, report, table, text


@pytest.fixture
def contest(tmp_path):
    for seed, shift in enumerate((-0.02, 0.0, 0.02)):
        accuracies = [0.1, 0.5 + shift, 0.7 + shift, 0.9 + shift]
        common = {"seed": seed, "started": str(seed), "simulated": True}
        write_run(tmp_path / f"async/seed-{seed}", steady(accuracies), strategy="async", **common)
        write_run(tmp_path / f"sync/seed-{seed}", steady([0.1, 0.4, 0.6], period=2.0), **common)
    return tmp_path


def names(page):
    return [text(name) for name in having(having(page, "results")[0], "name")]


def test_the_summary(contest):
    page = report(contest, figures=False)
    assert table(page, "results") == {
        "async simulated": {
            "runs": "3",
            "accuracy final": "0.9000 ± 0.0497",  # 4.303 * 0.02 / sqrt(3)
            "accuracy mean over the run": "0.5500 ± 0.0373",  # over the 4 s of the longest run
            "training loss final": "0.3333",
            "time to accuracy ≥ 0.6": "2.00 s",
        },
        "sync simulated": {
            "runs": "3",
            "accuracy final": "0.6000",
            "accuracy mean over the run": "0.2500",
            "training loss final": "0.5000",
            "time to accuracy ≥ 0.6": "4.00 s",
        },
    }
    costs = table(page, "costs")["async simulated"]
    assert list(costs.values()) == ["3.00 s", "3", "60", "20.0", "0.500", "900 B", "0"]
    assert "the best value that every run reaches" in text(page)


def test_lines_and_bands_lie_where_the_axes_say(contest):
    page = report(contest)
    timed = figure(page, "accuracy against time")
    fast, slow = drawn(timed, "line")
    np.testing.assert_allclose(fast, [(0, 0.1), (1, 0.5), (2, 0.7), (3, 0.9)], atol=0.003)
    np.testing.assert_allclose(slow, [(0, 0.1), (2, 0.4), (4, 0.6)], atol=0.003)
    (band,) = drawn(timed, "band")
    assert {round(y, 2) for x, y in band if abs(x - 3) < 0.01} == {0.88, 0.92}
    for title, points in {
        "accuracy against samples": [(0, 0.1), (20, 0.4), (40, 0.6)],
        "training loss against time": [(2, 1), (4, 0.5)],
        "K against time": [(2, 2), (4, 2)],
        "Share of contributions that are at most this stale": [
            *((0, 0), (0, 50), (1, 50), (1, 100), (2, 100))
        ],
    }.items():
        np.testing.assert_allclose(drawn(figure(page, title), "line")[1], points, atol=0.04)


def test_every_figure_is_labelled(tmp_path):
    write_run(tmp_path / "a", steady())
    write_run(tmp_path / "b", steady(), cluster={"workers": []})
    write_run(tmp_path / "c", steady(), cluster={"workers": []}, simulated=True)
    page = report(tmp_path, lines=False)
    assert names(page) == ["sync, live", "sync, paced", "sync, simulated"]
    for found in page.iter("figure"):
        title, *labels = map(text, found.find("figcaption"))
        assert labels == ([title[6:]] if title in names(page) else ["live", "paced", "simulated"])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"simulated": False, "cluster": None, "duration": None, "strategy": None}, ["sync"]),
        ({"arguments": ["--seed", "1"]}, {"arguments": ["--seed=2"]}, ["sync"]),
        ({"batch_seconds": 0.11}, {"batch_seconds": 0.12}, ["sync"]),
        ({}, {"workers": 4}, ["sync, workers=2", "sync, workers=4"]),
        (
            {"arguments": ["--epochs", "2", "--lr", "0.1"]},
            {"arguments": ["--epochs", "2", "--lr", "0.3"]},
            ["sync, --lr 0.1", "sync, --lr 0.3"],
        ),
        ({"cluster": {"a": 1}}, {"cluster": {"a": 2}}, ["sync, cluster 1", "sync, cluster 2"]),
        ({"arguments": ["-a", "-b"]}, {"arguments": ["-b", "-a"]}, ["sync", "sync (2)"]),
    ],
)
def test_groups_are_named_by_what_sets_them_apart(tmp_path, first, second, expected):
    write_run(tmp_path / "a", steady(), **first)
    write_run(tmp_path / "b", steady(), seed=1, **second)
    assert names(report(tmp_path, figures=False)) == expected


def test_given_targets(contest):
    page = report(contest, "--target", "accuracy=0.9", "--target=loss=0.5", figures=False)
    rows = table(page, "results")
    assert [row["time to accuracy ≥ 0.9"] for row in rows.values()] == [
        "3.00 s not reached by 1 of 3",
        "not reached",
    ]
    assert [row["time to training loss ≤ 0.5"] for row in rows.values()] == ["2.00 s", "4.00 s"]


def test_the_default_target_is_not_set_by_a_run_that_learnt_nothing(tmp_path):
    for name, losses in {"a": [2, 1, 0.5], "b": [2, 1.2341, 1.5], "c": [2, 9e30, None]}.items():
        write_run(tmp_path / name, steady(losses, metric="test_loss"), strategy=name)
    page = report(tmp_path)
    rows = table(page, "results")
    times = [row["time to test_loss ≤ 1.24"] for row in rows.values()]
    assert times == ["1.00 s", "1.00 s", "not reached"]
    assert rows["c live"]["test_loss final"] == "not finite"
    remarks = text(figure(page, "test_loss against time"))
    assert "Values above 6.00 are drawn at that value" in remarks and "not finite: c." in remarks


def test_failed_and_unfinished_runs_are_shown_but_not_averaged_in(tmp_path):
    write_run(tmp_path / "a", steady())
    write_run(tmp_path / "b", steady([0.1, 0.2]), seed=1, end="no worker is left")
    write_run(tmp_path / "c", steady([0.1, 0.3]), seed=2, end=None, tail='{"event": "upd')
    page = report(tmp_path, figures=False)
    row = table(page, "results")["sync live"]
    assert (row["runs"], row["accuracy final"]) == ("3 1 failed, 1 unfinished", "0.9000")
    statuses = [row["status"] for row in table(page, "runs").values()]
    assert statuses == ["finished", "failed no worker is left", "unfinished"]


SPARSE = {
    "nothing": [],
    "one evaluation": [evaluation(-1, 0, accuracy=0.1)],
    "one update": [update(1, 1, piece(0, 0, 1))],
    "no time passes": [update(0, 1, piece(0, 0, 0))],
    "no loss": [update(1, 1, piece(0, 0, 1, sums={}))],
    "an older log": [update(1, 1, {"worker": 0, "samples": 1, "staleness": 0, "busy": 1})],
    "nulls": [
        evaluation(0, 0, accuracy=None),
        update(1, 1, piece(0, 0, 1, loss=None, staleness=None, sent=None)) | {"k": None},
    ],
    "only waste": [event("discarded", 1, reason="duplicate", **piece(0, 0, 1))],
    "only a death": [event("lost", -1, worker=0, reason="killed")],
    "extremes": steady([-1.7e308, 1e-320, 1.7e308]),
    "tiny": steady([1e-320, 2e-320], metric="loss"),
    "flat": steady([0.5, 0.5, 0.5 + 1e-15]),
    "decades": steady([1e9, 1, 1e-12], metric="perplexity"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("company", [False, True])
@pytest.mark.parametrize("events", SPARSE.values(), ids=SPARSE)
def test_sparse_and_odd_runs(tmp_path, events, company):
    write_run(tmp_path / "a", events, end=None, exchange="allreduce")
    if company:
        write_run(tmp_path / "b", events, end=None, seed=1)
        write_run(tmp_path / "c", steady(), strategy="async")
    assert len(table(report(tmp_path), "results")) == 1 + company


def test_names_stay_text(tmp_path):
    def name(of):
        html = "\"'><script>alert(1)</script></title></style><img src=x onerror=y>&amp;"
        return of + html + "{{ 7 }}中$^$"  # and a template's code, and a broken formula

    events = [*steady(metric=name("metric")), event("lost", 3, worker=1, reason=name("lost"))]
    folder = name("folder").replace("/", "")
    write_run(
        tmp_path / folder,
        events,
        end=name("end"),
        strategy=name("strategy"),
        script=name("script"),
        seed=name("seed"),
        cluster={"workers": [{"name": name("worker")}]},
        **{name("key"): name("value")},
    )
    write_run(tmp_path / os.fsdecode(b"\xff"), steady(), arguments=["<b>argument</b>"])
    page = report(tmp_path, "--target", f"{name('metric')}=0.5")
    shown = text(page)
    for of in ("metric", "lost", "end", "strategy", "script", "seed", "worker", "key", "value"):
        assert name(of) in shown
    assert folder in shown and "<b>argument</b>" in shown
    assert not {element.tag for element in page.iter()} & {"script", "img"}
    assert not [key for x in page.iter() for key in x.attrib if key in ("src", "onerror")]


def test_the_page_fetches_nothing(contest):
    page = report(contest)
    anchors = {f"#{section.get('id')}" for section in page.iter("section")}
    assert {x.get("href") for x in page.iter("a")} == anchors
    ids = {f"#{x.get('id')}" for x in page.iter()}
    assert {x.get("href") for x in page.iter() if "href" in x.attrib} <= ids
    source = (contest / "report.html").read_text()
    assert not [word for word in ("://", "url(", "@import", "src=", "<script") if word in source]


def test_without_matplotlib_it_has_its_tables_and_says_how_to_get_the_figures(contest, capsys):
    page = report(contest, figures=False)
    assert not list(page.iter("figure")) and len(table(page, "runs")) == 6
    assert "pip install 'matplotlib" in text(page) and "matplotlib" in capsys.readouterr().out


def test_a_long_run_makes_a_small_page(tmp_path):
    write_run(tmp_path / "a", steady(np.linspace(0, 1, 20_001).tolist(), period=0.01))
    assert table(report(tmp_path), "costs")["sync live"]["updates"] == "20,000"
    assert (tmp_path / "report.html").stat().st_size < 80_000


def test_of_many_groups_some_are_drawn_and_all_are_listed(tmp_path):
    for index in range(20):
        write_run(tmp_path / f"run-{index}", steady(), strategy=f"ssp:bound={index}")
    page = report(tmp_path)
    lines = having(figure(page, "accuracy against time"), "line")
    assert len({line.get("class").split(maxsplit=2)[2] for line in lines}) == len(lines) == 14
    assert len(table(page, "results")) == 20 and "the first 14 groups" in text(page)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_reading_in_several_processes_makes_the_same_page(contest, monkeypatch):
    alone = text(report(contest, lines=False))
    monkeypatch.setattr("paceline.report.page.groups._BYTES_PER_PROCESS", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    assert text(report(contest, lines=False)) == alone
