"""A script with `run.step` has its workers meet in the body, from the batch that needs it on. The
oracle is plain PyTorch in float64."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from cutting import table
from cutting.test_workers import assert_plain
from live.interrupting import checkpoints, cut_power, die
from live.launching import address, launch
from sim import simulating
from torch import nn
from torch.utils.data import DataLoader

import paceline

EPOCHS, LATE = 4, 5  # the number of the first batch in which the denominators differ


def build(stream):
    model, _, loader = table.build()
    optimizer = torch.optim.AdamW([*model.body.parameters(), *model.head.parameters()], 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, optimizer, schedule, list(loader) if stream else loader


def losses_of(model, batch, steps):
    """Labels are ignored only from some batch on. Adam's state lies in parts until then."""
    b = table.Batch(*batch)
    scores, second = model.steps(b), b.tokens[:, 2 if steps >= LATE else 0]
    return F.cross_entropy(scores[:, 0], b.y), F.cross_entropy(scores[:, 1], second)


def plain(stream=False, most=None):
    model, optimizer, schedule, source = build(stream)
    for steps, batch in enumerate(islice((b for _ in range(EPOCHS) for b in source), most)):
        sum(losses_of(model, batch, steps)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.state_dict()


def two_heads(fault=None, stream=False):
    model, optimizer, schedule, source = build(stream)
    run = paceline.join(model, optimizer, batch_scheduler=schedule, clip_norm=1)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(source):
            if fault == "power":
                cut_power(run, LATE + 2)
            elif isinstance(fault, int):
                die(run, 1, fault)
            first, second = losses_of(model, batch, before := run.steps)
            if fault == "between":
                first.backward(retain_graph=True)
                die(run, 1, LATE + 2)
                second.backward()
            else:
                (first + second).backward()
            run.step(first + second)
            if fault == "stop" and before == run.steps == LATE and address() == 1:
                run.stop()
    return model.state_dict()


def assert_each_sample_counted_once(run):
    epochs = [(event["samples"], event["dropped"]) for event in run.events("epoch")]
    assert epochs == [(table.ROWS, {})] * EPOCHS


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("hosts", ["aa", "ab", "aab"])
def test_denominators_that_begin_to_differ_in_mid_epoch(tmp_path, hosts, stream):
    run = launch(tmp_path, two_heads, len(hosts), hosts=hosts, stream=stream)
    assert_plain(run, plain(stream))
    assert_each_sample_counted_once(run)


@pytest.mark.parametrize("fault", [LATE, LATE + 2, "between"])
def test_a_death_still_leaves_the_weights_as_they_would_be(tmp_path, fault):
    run = launch(tmp_path, two_heads, 3, "--max-restarts", 1, "--min-workers", 3, fault=fault)
    assert_plain(run, plain())
    assert (tmp_path / "fired-1").exists() and len(run.results) == 3
    assert_each_sample_counted_once(run)


def test_a_worker_may_stop_the_run_as_the_batch_is_given_up(tmp_path):
    assert_plain(launch(tmp_path, two_heads, 3, fault="stop"), plain(most=LATE))


def test_a_checkpoint_may_be_due_at_that_batch(tmp_path):
    run = launch(tmp_path, two_heads, 2, "--checkpoint-every", "1steps")
    assert_plain(run, plain())
    assert_each_sample_counted_once(run)


def test_a_resumed_run_finds_out_again(tmp_path):
    launch(tmp_path, two_heads, 2, "--checkpoint-every", f"{LATE + 2}steps", fault="power")
    assert checkpoints(tmp_path)[-1] == LATE + 2
    (tmp_path / "resumed").touch()
    assert_plain(launch(tmp_path, two_heads, 3, "--resume"), plain())


def test_so_does_the_simulator(tmp_path):
    run = simulating.simulate(tmp_path, two_heads, simulating.CHANGING).finished()
    torch.testing.assert_close(run.result, plain(), rtol=0, atol=1e-10)
    assert_each_sample_counted_once(run)


def test_under_a_codec_too(tmp_path):
    run = launch(tmp_path, two_heads, 2, "--compress", "top-k:ratio=1").finished()
    for result in run.results.values():
        torch.testing.assert_close(result, plain(), rtol=0, atol=1e-5)


def test_through_servers_the_workers_cannot_meet(tmp_path):
    run = launch(tmp_path, two_heads, 2, "--strategy", "sync:via=server")
    run.failed_with("different denominators")


def one_leaves_out_its_piece():
    """Only the first time that it sees the batch."""
    model, optimizer, loader = table.build()
    run, seen = paceline.join(model, optimizer), False
    for batch in run.batches(loader, epochs=2):
        if address() == 1 and not seen:
            seen = True
            continue
        (loss := table.two_denominators(model, table.Batch(*batch))).backward()
        run.step(loss)
        assert "loss" in run.metrics
    return model.state_dict()


def test_rows_that_were_left_out_of_the_first_attempt_are_not_dropped(tmp_path):
    run = launch(tmp_path, one_leaves_out_its_piece, 2)
    assert_plain(run, table.train("two_denominators", "plain"))
    assert [(e["samples"], e["dropped"]) for e in run.events("epoch")] == [(table.ROWS, {})] * 2


class ActNorm(nn.Module):
    """It remembers in a buffer or in an attribute that its first batch has set it."""

    def __init__(self, flag):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.ones(6)), nn.Linear(6, 4)
        self.register_buffer("codes", torch.zeros(3, 6))
        self.register_buffer("batches", torch.tensor(0))
        self.flag, self.ready, self.rows = flag, False, None

    def forward(self, x):
        if not (self.ready if self.flag == "attribute" else self.batches):
            self.scale.data.copy_(1 / x.std(0))
            self.codes.copy_(x[:3])
            self.ready, self.rows = True, x.tolist()
        self.batches += 1
        return self.head(x * self.scale + self.codes.mean(0))


def build_act_norm(flag):
    loader, model = DataLoader(table.build()[2].dataset, table.BATCH), ActNorm(flag).double()
    return model, torch.optim.SGD(model.parameters(), 0.01), loader


def plain_after(rows):
    model, optimizer, loader = build_act_norm("attribute")
    model(rows)
    model.batches.zero_()
    for x, y, _, _ in [*loader, *loader]:
        F.cross_entropy(model(x[:, 0]), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def initialised(flag, uneven=False):
    """After the first batch, the workers need not make as many backward passes."""
    model, optimizer, loader = build_act_norm(flag)
    run = paceline.join(model, optimizer)
    for x, y, _, _ in run.batches(loader, epochs=2):
        parts = 2 if uneven and run.steps and address() == 1 else 1
        loss = F.cross_entropy(model(x[:, 0]), y)
        for _ in range(parts):
            (loss / parts).backward(retain_graph=True)
        run.step(loss)
    return model.state_dict(), torch.tensor(model.rows, dtype=torch.float64)


@pytest.mark.parametrize("flag", ["buffer", "attribute"])
def test_all_take_what_the_first_workers_rows_have_set(tmp_path, flag):
    run = launch(tmp_path, initialised, 2, flag=flag, uneven=True).finished()
    (first, rows), (second, _) = run.results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["batches"] == 6 and torch.equal(first["codes"], rows[:3])
    assert "was set from one worker's rows" in run.stderr
    if flag == "attribute":  # or each has set its own again, for the first gradient
        torch.testing.assert_close(first, plain_after(rows), rtol=0, atol=1e-10)


@pytest.mark.parametrize("flag", ["buffer", "attribute"])
def test_also_in_the_simulator(tmp_path, flag):
    run = simulating.simulate(tmp_path, lambda: initialised(flag), simulating.UNEVEN).finished()
    state, rows = run.result
    torch.testing.assert_close(state, plain_after(rows), rtol=0, atol=1e-10)


def with_state_by_row():
    model, optimizer, loader = table.build()
    run, state = paceline.join(model, optimizer), None
    for batch in run.batches(DataLoader(loader.dataset, table.BATCH, drop_last=True)):
        b = table.Batch(*batch)
        b.x = state = b.x if state is None else state / 2 + b.x
        (loss := table.two_denominators(model, b)).backward()
        run.step(loss)


def test_state_by_row_that_has_seen_the_first_attempt_is_refused(tmp_path):
    run = launch(tmp_path, with_state_by_row, 2, "--strategy", "sync:balance=false")
    run.failed_with("`state` is carried by row")


def accumulates():
    model, optimizer, loader = table.build()
    run = paceline.join(model, optimizer)
    for turn, batch in enumerate(run.batches(loader, epochs=10)):
        (loss := table.two_denominators(model, table.Batch(*batch))).backward()
        if turn % 3 == 0:
            run.step(loss)


def test_accumulation_by_leaving_out_run_step_is_still_refused(tmp_path):
    launch(tmp_path, accumulates, 2).failed_with("in many turns without run.step")
