"""What a body may do when the script steps by itself, and what is refused."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from own_loop.scripts.common import mlp, points
from torch import nn
from torch.utils.data import DataLoader

import paceline

EVEN = ("--strategy", "sync:balance=false")


def build(model=None, rows=49):
    torch.manual_seed(0)
    model = model() if model else mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
    return model, optimizer, DataLoader(points(rows), 12, shuffle=True)


def same_on_all(run):
    first, *others = run.finished().results.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def logging(plain=False):
    model, optimizer, loader = build()
    run, seen = None if plain else paceline.join(model, optimizer), []
    mean, total = (lambda value: value,) * 2 if plain else (run.mean, run.sum)
    for x, y in loader if plain else run.batches(loader):
        loss = F.cross_entropy(logits := model(x), y)
        seen.append([mean(loss.item()), total(len(x)), total((logits.argmax(1) == y).sum())])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen[-1] += [mean(logits.detach().mean(0)), model[0].weight.grad.clone()]
    losses = sum(each[0] * each[1] for each in seen) / 49
    return seen, losses if plain else run.metrics["loss"]


def test_means_sums_and_gradients_are_the_whole_batchs(tmp_path):
    assert_close(same_on_all(launch(tmp_path, logging, 3)), logging(plain=True))
    assert_close(logging(), logging(plain=True))


def masked(form, rows):
    """The loop's code does not show its form, and the loss is a mean over some rows."""
    model, optimizer, loader = build(rows=rows)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def own_step(loss):
        nn.utils.clip_grad_norm_(model.parameters(), 0.3) if form == "plain" else None
        optimizer.step()
        optimizer.zero_grad()
        schedule.step() if form == "plain" else None

    if form == "plain":
        epochs, batches, step = range(2), lambda: loader, own_step
    else:
        run = paceline.join(model, optimizer, clip_norm=0.3, batch_scheduler=schedule)
        epochs, step = run.epochs(2), own_step if form == "script" else run.step

        def batches():
            return run.batches(loader, weight=lambda batch: (batch[1] != 0).sum())

    for _ in epochs:
        for x, y in batches():
            loss = F.cross_entropy(model(x), y, ignore_index=0)
            loss.backward()
            step(loss)
    return model.state_dict()


@pytest.mark.parametrize(("form", "rows"), [("script", 49), ("run", 48)])
def test_weight_and_the_arguments_of_join_hold_from_the_first_batch(tmp_path, form, rows):
    """With 49 rows some batch has no weight at all, and `run.step` would leave that one out."""
    result = same_on_all(launch(tmp_path, masked, 3, form=form, rows=rows))
    assert_close(result, masked("plain", rows))


def normed():
    return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()


def with_buffers(form):
    (model, optimizer, _), loader = build(normed), DataLoader(points(48), 12)
    run = paceline.join(model, optimizer, micro_batch=99 if form == "run" else None)
    for x, y in run.batches(loader, epochs=2):
        (loss := F.cross_entropy(model(x), y)).backward()
        run.step(loss) if form == "run" else (optimizer.step(), optimizer.zero_grad())
    return model.state_dict()


@pytest.mark.parametrize("codec", ["none", "top-k:ratio=0.3", "powersgd:rank=1", "bf16"])
def test_buffers_and_codecs_give_what_they_give_under_run_step(tmp_path, codec):
    results = []
    for form in ("script", "run"):
        (folder := tmp_path / form).mkdir()
        flags = (*EVEN, "--compress", codec)
        results.append(same_on_all(launch(folder, with_buffers, 3, *flags, form=form)))
        del results[-1]["1.running_var"]  # under run.step it lacks the spread between the workers
    assert_close(*results)


def leaving(who, how, plain=False):
    model, optimizer, loader = build()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = None if plain else paceline.join(model, optimizer)
    for _ in range(2) if plain else run.epochs(2):
        for number, (x, y) in enumerate(loader if plain else run.batches(loader)):
            leaves = number == 2 and (plain or who in (None, address()))
            if leaves and how == "break early":
                break
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            if leaves and how == "break":
                break
            if leaves and plain:
                return model.state_dict(), schedule.last_epoch
            if leaves:
                run.stop()
    return model.state_dict(), schedule.last_epoch


@pytest.mark.parametrize(
    ("who", "how"), [(None, "break"), (0, "break"), (1, "break early"), (2, "stop")]
)
def test_one_worker_can_end_the_loop_for_all(tmp_path, who, how):
    result = same_on_all(launch(tmp_path, leaving, 3, who=who, how=how))
    assert_close(result, leaving(who, how, plain=True))


def own_data(plain=False):
    model, optimizer, _ = build()
    data = [list(DataLoader(points(rows), 5)) for rows in (18, 7, 10)]
    if plain:
        rounds = [[own[n] for own in data if n < len(own)] for n in range(4)]
        batches = [map(torch.cat, zip(*parts, strict=True)) for parts in rounds]
    else:
        run = paceline.join(model, optimizer)
        batches = run.batches(data[run.rank], local=True)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict(), 4 if plain else run.steps


def test_workers_with_local_data_step_until_the_longest_has_ended(tmp_path):
    assert_close(same_on_all(launch(tmp_path, own_data, 3)), own_data(plain=True))


def astray(how):
    model, optimizer, loader = build()
    other = torch.optim.SGD(copy.deepcopy(model).parameters(), 0.1)
    run = paceline.join(model, optimizer)
    for x, y in run.batches(loader, epochs=2):
        odd = run.steps == 2 and run.rank == 1
        loss = F.cross_entropy(model(x), y)
        loss.backward(retain_graph=True)
        if odd and how == "skips a step":
            continue
        if odd and how == "another backward":
            loss.backward()
        if odd and how == "logs alone":
            run.mean(loss)
        if odd and how == "own rate":
            optimizer.param_groups[0]["lr"] = 0.125
        optimizer.step()
        if how == "another optimizer":
            other.step()
        if how == "both forms":
            run.step(loss)


def line_of(text):
    lines = open(__file__).read().splitlines()  # noqa: SIM115
    start = lines.index("def astray(how):")
    return (
        f"test_body.py:{next(n for n, line in enumerate(lines, 1) if n > start and text in line)}"
    )


@pytest.mark.parametrize(
    ("how", "phrases"),
    [
        (
            "skips a step",
            ["worker 1: stepped no", f"workers 0, 2: stepped at {line_of('r.step()')}"],
        ),
        ("another backward", [f"is in backward() at {line_of('loss.backward()')}", "later batch"]),
        ("logs alone", [f"run.sum at {line_of('run.mean')}"]),
        ("own rate", ["with lr 0.125", "with lr 0.2"]),
        ("another optimizer", ["an optimizer that join was not given"]),
        ("both forms", ["calls run.step, and also steps"]),
    ],
)
def test_what_cannot_be_reconciled_is_an_error_with_each_workers_line(tmp_path, how, phrases):
    launch(tmp_path, astray, 3, how=how).failed_with(*phrases)


def exiting():
    def main():
        model, optimizer, loader = build()
        run = paceline.join(model, optimizer)
        for number, (x, y) in enumerate(run.batches(loader, epochs=9)):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if number == 6:
                break

    sys.exit(main())


def test_an_exit_after_a_break_is_the_end_of_a_run_without_a_block(tmp_path):
    run = launch(tmp_path, exiting, 2).finished()
    assert not run.events("lost") and run.events("end")[0]["steps"] == 7
    assert (tmp_path / "run" / "model.safetensors").exists()


def clipped_in_two(plain=False):
    model, _, loader = build()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.5) for layer in model[::2]]
    run = None if plain else paceline.join(model, optimizers, clip_norm=0.1)
    for x, y in loader if plain else run.batches(loader):
        F.cross_entropy(model(x), y).backward()
        if plain:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def test_clip_norm_holds_for_the_gradients_of_all_optimizers_together(tmp_path):
    assert_close(same_on_all(launch(tmp_path, clipped_in_two, 2)), clipped_in_two(plain=True))
    assert_close(clipped_in_two(), clipped_in_two(plain=True))
