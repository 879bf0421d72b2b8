"""`delayed` and `streaming-diloco` follow their rule, with any body that `sync` allows."""

import pytest
import torch
import torch.nn.functional as F
from background.training import (
    BATCHES,
    EPOCHS,
    ROWS,
    build,
    expected,
    one_model,
    samples_of,
    train,
)
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from own_loop import porting

import paceline

EXACT = "bits=32,balance=false"
RULES = {
    "delayed": (f"delayed:{EXACT}", {"steps": 1, "delay": 2}),
    "at once": (f"delayed:delay=0,{EXACT}", {"steps": 1, "delay": 0}),
    "served": (f"delayed:via=server,{EXACT}", {"steps": 1, "delay": 2}),
    "streaming": (
        f"streaming-diloco:steps=4,{EXACT}",
        {"steps": 4, "delay": 2, "momentum": 0.4, "outer_lr": 0.72 * 1.1, "mix": 0.5},
    ),
    "long delay": (
        f"streaming-diloco:steps=3,delay=5,outer_lr=0.7,outer_momentum=0.4,{EXACT}",
        {"steps": 3, "delay": 5, "momentum": 0.4, "outer_lr": 0.7},
    ),
}


@pytest.mark.parametrize(
    ("rule", "hosts", "options"),
    [
        ("delayed", "abc", {"adam": True}),
        ("delayed", "aa", {"form": "run", "stream": True}),
        ("at once", "ab", {}),
        ("served", "abc", {}),
        ("streaming", "aab", {"form": "run"}),
        ("long delay", "abc", {}),
    ],
)
def test_the_weights_are_those_of_the_rule(tmp_path, rule, hosts, options):
    strategy, settings = RULES[rule]
    run = launch(tmp_path, train, len(hosts), "--strategy", strategy, hosts=hosts, **options)
    result, adam = one_model(run), options.get("adam", False)
    wanted = expected(len(hosts), adam=adam, **settings)
    torch.testing.assert_close(result["model"], wanted, rtol=0, atol=1e-5)
    assert samples_of(run) == ROWS * BATCHES * EPOCHS
    for each in run.results.values():
        assert [*each["steps"], each["total"]] == list(range(BATCHES * EPOCHS + 1))


def test_a_step_after_one_batch_is_that_of_sync():
    """So the rule in plain torch is not only a copy of paceline's."""
    model, optimizer, _, loader = build()
    x, y, _ = next(iter(loader))
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    torch.testing.assert_close(expected(3, steps=4, delay=2, stop=1), model.state_dict())


def test_a_break_keeps_every_step_before_it(tmp_path):
    run = launch(tmp_path, train, 3, "--strategy", f"delayed:{EXACT}", stop=7)
    result = one_model(run)
    torch.testing.assert_close(result["model"], expected(3, 1, 2, stop=7), rtol=0, atol=1e-5)
    assert result["total"] == 7 and samples_of(run) == 7 * ROWS


def one_leaves():
    return train(stop=4 if address() == 1 else None, epochs=1)


def test_a_break_on_one_worker_ends_the_loop_for_all(tmp_path):
    run = launch(tmp_path, one_leaves, 3, "--strategy", "streaming-diloco")
    assert 4 < one_model(run)["total"] <= 4 + 2 * 2 + 1


def one_skips():
    return train(at=lambda run: "skip" if (address(), run.steps) == (1, 5) else None)


def test_a_continue_on_one_worker_drops_only_its_rows(tmp_path):
    run = launch(tmp_path, one_skips, 3, "--strategy", "delayed:balance=false")
    assert one_model(run)["total"] == BATCHES * EPOCHS
    assert samples_of(run) == ROWS * BATCHES * EPOCHS - ROWS // 3


def uneven():
    return train(adam=True, at=lambda run: report_seconds_a_row(run, 1, 4, 1), epochs=4)


@pytest.mark.parametrize("strategy", ["delayed", "streaming-diloco:bits=2"])
def test_a_few_bits_learn_and_shares_follow_speed(tmp_path, strategy):
    run = launch(tmp_path, uneven, 3, "--strategy", strategy, hosts="abc")
    assert one_model(run)["loss"] < 1.3 * train(adam=True, epochs=4)["loss"]
    rows = {rank: len(each["seen"]) for rank, each in run.results.items()}
    assert rows[1] < 0.8 * min(rows[0], rows[2])


def test_batch_norm_ends_alike(tmp_path):
    run = launch(tmp_path, train, 2, "--strategy", "delayed", hosts="ab", norm=True)
    assert one_model(run)["model"]["1.num_batches_tracked"] == BATCHES * EPOCHS


def unfreezing():
    model, optimizer, _, loader = build()
    model[0].requires_grad_(False)
    start, means = model[0].weight.clone(), []
    run = paceline.join(model, optimizer)
    for epoch in run.epochs(2):
        for x, y, _ in run.batches(loader):
            if run.steps == BATCHES + 3:
                model[0].requires_grad_(True)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            means.append(run.mean(x.mean()))
        assert torch.equal(model[0].weight, start) == (epoch == 0)
    return {"model": model.state_dict(), "means": means}


def test_frozen_weights_stay_until_the_script_wakes_them_and_means_are_of_whole_batches(tmp_path):
    result = one_model(launch(tmp_path, unfreezing, 3, "--strategy", "streaming-diloco"))
    assert result["means"] == pytest.approx([x.mean().item() for x, _, _ in build()[3]] * 2)


def evaluating():
    model, optimizer, _, loader = build()
    run, losses = paceline.join(model, optimizer), []
    for x, y, _ in run.batches(loader):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if run.steps % 5 == 4:
            losses += run.evaluate(
                loader, lambda b: {"l": F.cross_entropy(model(b[0]), b[1])}
            ).values()
    return losses


def test_all_workers_get_one_result_of_a_validation_in_mid_epoch(tmp_path):
    run = launch(tmp_path, evaluating, 2, "--strategy", "streaming-diloco").finished()
    assert run.results[0] == pytest.approx(evaluating(), rel=0.1)
    assert len(run.results[0]) > 1 and run.results[0][-1] == run.results[1][-1]


def ported(name):
    return porting.execute(name)


@pytest.mark.parametrize(
    "name", [n for n in porting.NAMES if n not in ("schedule_free", "guarded")]
)
def test_scripts_of_every_shape_run(tmp_path, name):
    """Of the other two, one has an optimizer that is refused, and one counts all workers' skips."""
    run = launch(tmp_path, ported, 2, "--strategy", "delayed:delay=1", hosts="ab", name=name)
    assert len(run.finished().results) == 2 and samples_of(run)


@pytest.mark.parametrize("form", ["own", "run"])
def test_auto_on_one_machine_is_sync(tmp_path, form):
    run = launch(tmp_path, train, 3, "--strategy", "auto", form=form, adam=True)
    torch.testing.assert_close(one_model(run)["model"], train(adam=True)["model"])
    assert run.stderr.count("auto has chosen --strategy sync, since") == 1


def with_obstacle(kind):
    model, optimizer, _, loader = build()
    run = paceline.join(model, optimizer, micro_batch=2 if kind == "micro_batch" else None)
    own = [(x + address(), y, rows) for x, y, rows in loader]
    for x, y, _ in run.batches(own if kind == "local" else loader, local=kind == "local"):
        (loss := F.cross_entropy(model(x), y)).backward()
        run.step(loss)
    return {"model": model.state_dict()}


@pytest.mark.parametrize("kind", ["micro_batch", "local"])
def test_what_cannot_be_done_is_refused_and_keeps_auto_exact(tmp_path, kind):
    for folder in (tmp_path / "pinned", tmp_path / "auto"):
        folder.mkdir()
    pinned = launch(tmp_path / "pinned", with_obstacle, 2, "--strategy", "delayed", kind=kind)
    assert pinned.status and f"delayed does not go with {kind}=" in pinned.stderr
    auto = launch(tmp_path / "auto", with_obstacle, 2, "--strategy", "auto", hosts="ab", kind=kind)
    one_model(auto)
    assert "auto stays with sync" in auto.stderr
