import pytest
from report.folders import event, steady, write_run
from report.pages import bars, figure, having, report, text


def gpipe(stages, micro_batches, unit):
    """Forward takes one unit and backward two, as in the paper's figure."""
    turn = micro_batches + stages - 1
    rows = []
    for stage in range(stages):
        rows.append([])
        for micro in range(micro_batches):
            start, back = stage + micro, turn + 2 * (stages - 1 - stage + micro)
            rows[-1].append(["forward", stage, micro, start * unit, (start + 1) * unit])
            rows[-1].append(["backward", stage, micro, back * unit, (back + 2) * unit])
    return {"worker": 0, "seconds": 3 * turn * unit, "actions": rows}


def test_the_median_step_is_drawn_with_the_bubbles_of_the_closed_form(tmp_path):
    steps = [event("stages", 1, steps=n, **gpipe(3, 6, unit)) for n, unit in enumerate([9, 1, 2])]
    write_run(tmp_path / "a", [*steady(), *steps])
    chart = figure(report(tmp_path, lines=False), "sync: stages")
    assert "forward 25% backward 50% bubbles 25%" in text(chart)  # (3 - 1) / (6 + 3 - 1)
    assert "Step 3 on worker 0" in text(chart)
    assert [text(label) for label in having(chart, "row")] == [
        f"process {n}, stage {n}" for n in range(3)
    ]
    actions = {text(bar).partition(":")[0]: bar for bar in having(chart, "action")}
    assert len(actions) == 36
    bar = actions["backward, stage 1, micro-batch 2"]
    assert bars(chart, bar) == [("process 1, stage 1", 2 * 14, 2 * 16)]


def test_overlapping_bars_count_once_and_an_idle_process_is_all_bubble(tmp_path):
    busy = [["forward", 0, 0, -0.5, 2], ["forward", 2, 0, 1, 3], ["loss", 2, 0, 3, 4]]
    step = event("stages", 1, worker=1, steps=0, seconds=3.5, actions=[busy, []])
    write_run(tmp_path / "a", [*steady(), step])
    chart = figure(report(tmp_path, lines=False), "sync: stages")
    assert "bubbles 50%" in text(chart)
    assert "they take 0%, 100%" in text(chart)
    assert [text(label) for label in having(chart, "number")] == ["s0:0", "s2:0", "s2:0"]


@pytest.mark.parametrize(("seconds", "actions"), [(1, [[], []]), (0, [[["loss", 0, 0, 0, 0]]])])
def test_a_step_without_bars_has_no_figure(tmp_path, seconds, actions):
    step = event("stages", 1, worker=0, steps=0, seconds=seconds, actions=actions)
    write_run(tmp_path / "a", [*steady(), step])
    assert "sync: stages" not in text(report(tmp_path, lines=False))
