"""A script that steps its own optimizers, under the other strategies and in the simulator."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from live.interrupting import checkpoints, cut_power, die
from live.launching import TESTS, launch
from own_loop import porting
from own_loop.scripts.common import mlp, points
from sim.simulating import CHANGING, ERRATIC, UNEVEN, cluster, machines, simulate
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import paceline
from paceline.sim.planner import choosing
from paceline.worker.job import Job

WHOLE = ["async", "ssp", "softsync", "dc-asgd", "adaptive", "smooth-switch", "backup", "hogwild"]
WHOLE += ["downpour:push=2,fetch=3", "local-sgd:steps=2", "diloco:steps=2,via=allreduce", "gossip"]
WHOLE += ["easgd:steps=2", "sync:split=false"]
THREE = machines(3)
BRIEF = cluster(ERRATIC | {"die": 2.5}, ERRATIC, {"die": 5.2}, {}, ERRATIC | {"join": 3.0})


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def train(form, clip=None, scaled=False, fused=False, normed=False, cut_at=None, **options):
    """`form` is "plain", "script" or "run". There are two optimizers, and the schedule of the first
    depends on its own last rate. `clip` is "body" or "join"."""
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(97), 12, shuffle=True)
    if normed:
        model.insert(2, nn.BatchNorm1d(16).double())
        loader = DataLoader(points(96), 12, shuffle=True)
    first = torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.5)
    last = torch.optim.Adam(model[1:].parameters(), 0.01, fused=fused)
    schedule, by_epoch = lr_scheduler.ExponentialLR(first, 0.93), lr_scheduler.StepLR(last, 1, 0.5)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=5, enabled=scaled)
    options |= {"batch_scheduler": schedule} if form == "run" else {}
    options |= {"clip_norm": 0.3} if clip == "join" else {}
    run = None if form == "plain" else paceline.join(model, [first, last], **options)
    losses, push = [], run and run.step
    for _ in run.epochs(3) if run else range(3):
        if form == "run":
            for x, y in announced(run, loader):
                (loss := F.cross_entropy(model(x), y)).backward()
                if clip == "body":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                push(loss)
        for x, y in () if form == "run" else run.batches(loader) if run else loader:
            if cut_at:
                cut_power(run, cut_at)
            first.zero_grad(set_to_none=False)
            scaler.scale(
                run.backward(x, y, loss_fn=F.cross_entropy)
            ) if "parallel" in options else (scaler.scale(F.cross_entropy(model(x), y)).backward())
            if clip == "body" or (clip and not run):
                scaler.unscale_(first), scaler.unscale_(last)
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(last)
            last.zero_grad()
            scaler.step(first)
            scaler.update()
            schedule.step()
        by_epoch.step()
        losses.append(run and run.metrics["loss"])
    return {"model": model.state_dict(), "schedule": schedule.last_epoch, "losses": losses}


def announced(run, loader):
    """This code shows that the script calls `run.step`."""
    assert run.step
    return run.batches(loader)


def both_forms(tmp_path, workers, strategy, compress=None, **options):
    return [
        simulate(tmp_path, partial(train, form, **options), workers, strategy, compress=compress)
        for form in ("script", "run")
    ]


@pytest.mark.parametrize("strategy", WHOLE)
def test_a_step_is_what_run_step_is_through_deaths_and_joins(tmp_path, strategy):
    script, run = both_forms(tmp_path, BRIEF, strategy, clip="body", normed=True)
    same_bits(script.finished().result, run.finished().result)
    assert script.result["schedule"] >= 24 and script.seconds == run.seconds
    assert len(script.events("lost")) == 2


@pytest.mark.parametrize(
    ("strategy", "codec", "clip"),
    [
        ("sync:via=server", None, "join"),
        ("lbfgs", None, None),
        ("sync", "top-k:ratio=0.3", "join"),
        ("async", "fp16", "body"),
    ],
)
def test_so_it_is_on_pieces_and_with_a_codec(tmp_path, strategy, codec, clip):
    script, run = both_forms(tmp_path, UNEVEN, strategy, codec, clip=clip)
    same_bits(script.finished().result, run.finished().result)


@pytest.mark.parametrize(("fused", "clip"), [(False, "body"), (True, None)])
def test_the_scripts_scaler_is_undone_before_the_push(tmp_path, fused, clip):
    scaled = partial(train, "script", clip, scaled=True, fused=fused)
    expected = simulate(tmp_path, partial(train, "run", clip, fused=fused), UNEVEN, "async")
    same_bits(simulate(tmp_path, scaled, UNEVEN, "async").finished().result, expected.result)


@pytest.mark.parametrize("strategy", ["async", "local-sgd:steps=3", "downpour", "gossip"])
def test_without_a_launcher_it_is_the_plain_loop(strategy):
    result = train("script", "body", strategy=strategy)
    assert_close(result["model"], train("plain", "body")["model"])


def assert_plain(results, clip=None):
    expected = train("plain", clip)
    assert results
    for result in results:
        assert_close(result["model"], expected["model"])
        assert result["schedule"] == expected["schedule"]


def test_simulated_pieces_give_the_plain_weights(tmp_path):
    run = simulate(tmp_path, partial(train, "script", "join"), CHANGING, "sync:via=server")
    assert_plain([run.finished().result], "join")


@pytest.mark.parametrize(
    ("workers", "flags", "options"),
    [
        (3, ["--strategy", "sync:via=server", "--servers", "2"], {"clip": "join"}),
        (2, [], {"clip": "join", "parallel": "pipeline:stages=2"}),
        (1, ["--strategy", "async"], {"clip": "body"}),
    ],
)
def test_live_servers_and_splits_follow_the_bodys_scheduler(tmp_path, workers, flags, options):
    run = launch(tmp_path, train, workers, *flags, form="script", **options)
    assert_plain(run.finished().results.values(), options["clip"])


def test_live_whole_batches_by_allreduce(tmp_path):
    flags, results = ("--strategy", "sync:split=false"), []
    for form in ("script", "run"):
        (folder := tmp_path / form).mkdir()
        results.append(launch(folder, train, 2, *flags, form=form, clip="body").finished().results)
    assert_close(*results)


def test_the_schedule_goes_on_after_a_resume(tmp_path):
    flags, options = ("--strategy", "sync:via=server"), {"form": "script", "cut_at": 13}
    launch(tmp_path, train, 2, *flags, "--checkpoint-every", "13steps", **options)
    assert (tmp_path / "fired-power").exists() and checkpoints(tmp_path)[-1] in (13, 14)
    (tmp_path / "resumed").touch()
    run = launch(tmp_path, train, 1, *flags, "--resume", **options)
    assert_plain(run.finished().results.values())


def descend(victim=None, cut_at=None):
    """Every gradient is 1, so the weight is the sum of the rates, in whatever order they come."""
    model = nn.Embedding(1, 1, sparse=True, _weight=torch.zeros(1, 1, dtype=torch.float64))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = paceline.join(model, optimizer)
    for _ in run.epochs(3):
        for rows in run.batches(DataLoader([0] * 72, 6)):
            die(run, victim, 3) if cut_at is None else cut_power(run, cut_at)
            optimizer.zero_grad()
            model(rows).mean().backward()
            optimizer.step()
            schedule.step()
    return -model.weight.item(), schedule.last_epoch


def assert_all_rates_once(run, workers):
    assert len(run.finished().results) == workers
    for total, steps in run.results.values():
        assert (total, steps) == (pytest.approx(sum(0.9**n for n in range(36)), abs=1e-12), 36)


@pytest.mark.parametrize("strategy", ["async", "sync"])
def test_servers_use_each_rate_once_through_a_death_and_a_join(tmp_path, strategy):
    """The sparse gradient takes `sync` through a server."""
    flags = ("--strategy", strategy, "--max-restarts", 1, "--min-workers", 2)
    run = launch(tmp_path, descend, 2, *flags, victim=1)
    assert_all_rates_once(run, 2)
    assert (tmp_path / "fired-1").exists() and len(run.events("joined")) == 1


def test_and_across_a_resume_under_another_strategy(tmp_path):
    launch(tmp_path, descend, 2, "--strategy", "sync", "--checkpoint-every", "15steps", cut_at=15)
    assert (tmp_path / "fired-power").exists()
    (tmp_path / "resumed").touch()
    run = launch(tmp_path, descend, 3, "--strategy", "async:lr_scale=1", "--resume", cut_at=15)
    assert_all_rates_once(run, 3)


def split(how, plain=False):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(48), 12)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = None if plain else paceline.join(model, optimizer, parallel="pipeline:stages=2")
    for number, (x, y) in enumerate(loader if plain else run.batches(loader)):
        optimizer.param_groups[0]["lr"] = 0.5 / (1 + number)
        if plain:
            F.cross_entropy(model(x), y).backward()
        else:
            run.backward(x, y, loss_fn=F.cross_entropy)
        if how == "accumulates" and number % 2 == 0:
            optimizer.param_groups[0]["lr"] = 0.1
            continue
        if how == "clips":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_a_lone_group_takes_a_rate_that_is_set_by_hand(tmp_path):
    assert_close(launch(tmp_path, split, 2, how="").finished().results[0], split("", plain=True))


@pytest.mark.parametrize(("how", "fix"), [("clips", "clip_norm="), ("accumulates", "micro_batch=")])
def test_a_split_refuses_what_needs_the_gradient(tmp_path, how, fix):
    launch(tmp_path, split, 2, how=how).failed_with(fix)


def with_momentum(form):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(97), 12)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = paceline.join(model, optimizer, batch_scheduler=schedule if form == "run" else None)
    for x, y in run.batches(loader, epochs=2):
        loss = run.backward(x, y, loss_fn=F.cross_entropy)
        if form == "run":
            run.step(loss)
        else:
            optimizer.step(), optimizer.zero_grad(), schedule.step()
    return model.state_dict()


def test_dgc_steps_as_it_does_under_run_step(tmp_path):
    flags, results = ("--strategy", "sync:balance=false", "--compress", "dgc"), []
    for form in ("script", "run"):
        (folder := tmp_path / form).mkdir()
        results.append(launch(folder, with_momentum, 2, *flags, form=form).finished().results)
    assert_close(*results)


def test_the_planner_measures_a_script_with_dependent_steps(tmp_path, monkeypatch):
    script = tmp_path / "gan.py"
    script.write_text(f"import paceline\n{porting.source('clamped_gan', ported=True)}")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")
    profile = choosing.measure(Job(program=str(script), arguments=[], workers=3, seed=0), THREE, [])
    assert [part for part, _ in profile.curve] == [3 / 24, 8 / 24, 16 / 24, 1]
    sync = next(option for option in profile.options if str(option.choice) == "sync")
    parameters = [*mlp(4, 4).parameters(), *mlp(4, 1).parameters()]
    assert sync.travel.size == sum(each.nbytes for each in parameters)


def misstep(how):
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(96), 12)
    optimizer, teacher = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model)
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scales")
    run = paceline.join(model, optimizer, keep={"teacher": teacher})
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in run.epochs(2):
        for number, (x, y) in enumerate(run.batches(loader)):
            scaler.scale(loss := F.cross_entropy(model(x), y)).backward()
            if how == "accumulates" and number % 2 == 0:
                continue
            if how == "clips":
                nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            if how == "reads" and model[0].weight.grad.norm() > 1e3:
                continue
            if how == "assigns":
                model[0].bias.grad = torch.ones_like(model[0].bias)
            if how == "means":
                run.mean(loss)
            if how == "sets the rate":
                optimizer.param_groups[0]["lr"] = 0.1 / (2 + number)
            if how == "steps after the loop":
                continue
            scaler.step(optimizer)
            scaler.update()
            if how == "steps twice":
                optimizer.step()
            if how != "schedules at times" or number % 3 == 0:
                schedule.step(*[number] * (how == "schedules by hand"))
            if how == "reads afterwards":
                model[0].weight.grad.norm()
            if how != "never clears":
                optimizer.zero_grad()
            if how == "clamps":
                model[0].weight.data.clamp_(-0.01, 0.01)
            if how == "teaches" or (how == "teaches on main" and run.every(1)):
                teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
        if how == "steps after the loop":
            optimizer.step()
        if how == "schedules twice":
            schedule.step()


ANYWHERE = {
    "accumulates": "micro_batch=",
    "steps after the loop": "Step in the loop's body",
    "never clears": "Call zero_grad()",
    "sets the rate": "LambdaLR",
    "steps twice": "as a GAN does",
    "schedules at times": "0 times for one batch",
    "schedules by hand": "an argument",
    "schedules twice": "Remove the call outside",
    "clamps": "register_step_post_hook",
    "teaches": "run.every(1)",
}
ON_PIECES = dict.fromkeys(["clips", "reads", "assigns", "reads afterwards"], "clip_norm=")
ON_PIECES |= {"scales": "scaler=", "means": "run.metrics"}


@pytest.mark.parametrize("strategy", ["async", "local-sgd", "sync:via=server"])
@pytest.mark.parametrize("how", ANYWHERE)
def test_what_a_strategy_cannot_honour_is_refused(tmp_path, strategy, how):
    run = simulate(tmp_path, partial(misstep, how), THREE, strategy)
    run.failed_with(ANYWHERE[how]).failed_with(f"nder {strategy} ")


@pytest.mark.parametrize("how", ON_PIECES)
def test_what_needs_the_whole_batch_is_refused_only_on_pieces(tmp_path, how):
    simulate(tmp_path, partial(misstep, how), THREE, "async").finished()
    run = simulate(tmp_path, partial(misstep, how), THREE, "sync:via=server")
    run.failed_with(ON_PIECES[how]).failed_with("sync:via=server")


def test_lbfgs_and_a_simulated_codec_refuse_clipping(tmp_path):
    clips = partial(misstep, "clips")
    simulate(tmp_path, clips, THREE, "lbfgs").failed_with("lbfgs needs the true gradient")
    simulate(tmp_path, clips, THREE, compress="bf16").failed_with("under sync with bf16")


def test_an_average_under_run_every_is_allowed(tmp_path):
    simulate(tmp_path, partial(misstep, "teaches on main"), THREE, "async").finished()


@pytest.mark.parametrize("name", ["clamped_gan", "assigned"])
def test_dependent_steps_are_refused(tmp_path, name):
    simulate(tmp_path, partial(porting.execute, name), THREE, "async").failed_with("as a GAN does")


def test_a_server_refuses_a_scheduler_that_is_made_after_join(tmp_path):
    run = launch(tmp_path, misstep, 1, "--strategy", "async", how="nothing")
    run.failed_with("ExponentialLR", "make the scheduler before")


def guarded(plain=False):
    torch.manual_seed(0)
    model, data = mlp(), points(48)
    data.tensors[0][[1, 30], 0] = math.nan
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 12)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for x, y in loader if plain else paceline.join(model, optimizer).batches(loader):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        if loss.isfinite():
            optimizer.step()
            schedule.step()
    return model.state_dict()


def test_a_piece_that_is_skipped_drops_its_batch(tmp_path):
    run = simulate(tmp_path, guarded, THREE, "sync:via=server").finished()
    assert_close(run.result, guarded(plain=True))
    assert len(run.events("update")) == 2


def streamed(plain=False):
    """The last batch has fewer rows than there are workers."""
    torch.manual_seed(0)
    model, batches = mlp(), list(DataLoader(points(37), 12))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches if plain else paceline.join(model, optimizer).batches(iter(batches)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_a_simulated_stream(tmp_path, strategy):
    run = simulate(tmp_path, streamed, cluster({}, {"die": 0.5}, {}), strategy).finished()
    assert_close(run.result, streamed(plain=True))
    assert sum(each["samples"] for each in run.contributions()) == 37


def leaving(plain=False):
    """The loop is left before the first push has learnt of all the schedulers."""
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(48), 12)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    by_epoch = lr_scheduler.StepLR(optimizer, 1)
    run = None if plain else paceline.join(model, optimizer)
    for _ in range(2) if plain else run.epochs(2):
        for x, y in loader if plain else run.batches(loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            break
        by_epoch.step()
    return model.state_dict(), 2 if plain else run.steps


@pytest.mark.parametrize(("strategy", "workers"), [("async", 1), ("sync", 3)])
def test_a_step_before_a_break_counts(tmp_path, strategy, workers):
    run = simulate(tmp_path, leaving, machines(workers), strategy)
    same_bits(run.finished().result, leaving(plain=True))


@pytest.mark.parametrize("name", porting.NAMES)
def test_simulated_sync_gives_the_plain_bits_through_deaths_and_joins(tmp_path, name):
    run = simulate(tmp_path, partial(porting.execute, name), CHANGING).finished()
    same_bits(run.result, porting.execute(name, ported=False))
    assert len(run.events("lost")) == 2
    assert {each["worker"] for each in run.contributions()} == set(range(5))


@pytest.mark.parametrize("workers", [CHANGING, cluster({}, {"speed": 0.25})])
def test_simulated_sync_has_the_times_and_bytes_of_run_step(tmp_path, workers):
    script, run = (each.finished() for each in both_forms(tmp_path, workers, "sync"))
    assert_close(script.result, run.result)
    keys = ["worker", "span", "samples", "granted", "arrived", "sent"]
    for ours, theirs in zip(script.contributions(), run.contributions(), strict=True):
        assert [ours[key] for key in keys] == [theirs[key] for key in keys]


def hidden_run_step():
    torch.manual_seed(0)
    model, loader, rows = mlp(), DataLoader(points(48), 12), []
    run = paceline.join(model, torch.optim.SGD(model.parameters(), 0.1))
    push = partial(type(run).step, run)
    for x, y in run.batches(loader):
        rows.append(len(x))
        push(run.backward(x, y, loss_fn=F.cross_entropy))
    return model.state_dict(), rows


def test_a_run_step_that_the_code_does_not_show_has_one_whole_batch(tmp_path):
    weights, rows = simulate(tmp_path, hidden_run_step, cluster({"die": 0.1}, {}, {})).result
    assert_close(weights, hidden_run_step()[0])
    assert rows == [12] + [6] * 6
