"""State that is carried by row gives one process's weights, or is refused in words."""

import signal
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from live.interrupting import checkpoints, cut_power, die
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from own_loop.scripts.common import points
from torch import nn
from torch.utils.data import DataLoader

import paceline

EVEN = ("--strategy", "sync:balance=false")
BY_ROW = "is carried by row from batch to batch"


class Stateful(nn.GRUCell):
    def __init__(self):
        super().__init__(8, 8, dtype=torch.float64)
        self.hidden = None

    def carry(self, x):
        output = self(x, self.hidden)
        self.hidden = output.detach()
        return output


def build(plain, rows, fault):
    torch.manual_seed(0)
    model, loader = Stateful(), DataLoader(points(rows), 24)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    if plain:
        return model, optimizer, loader, SimpleNamespace(epochs=range, batches=iter)
    run = paceline.join(model, optimizer)

    def interfere(module, arguments):
        if fault == "slow":
            report_seconds_a_row(run, 1, 4, 1)
        elif fault == "power":
            cut_power(run, 7)
        elif fault == "loss":
            die(run, 1, 6)
        elif fault == "notice":
            die(run, 0, 3, signal.SIGTERM)

    model.register_forward_pre_hook(interfere)
    return model, optimizer, loader, run


def train(plain=False, rows=120, fault=None, form="script", attribute=False, epochs=3):
    """Three workers have as many rows as the state has columns."""
    model, optimizer, loader, run = build(plain, rows, fault)
    h, age = None, None
    for _ in run.epochs(epochs):
        for x, y in run.batches(loader):
            if h is not None and len(h) != len(x):
                h, age = None, None
            output = model.carry(x) if attribute else model(x, h)
            age = y * 0 if age is None else age + y
            loss = F.cross_entropy(output / (1 + age[:, None] / 50), y)
            loss.backward()
            h = output.detach()
            if form == "run" and not plain:
                run.step(loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict(), *([h, age] if form == "script" and not attribute else [])


def assert_plain(run, function=train, **arguments):
    expected = function(plain=True, **arguments)
    for result in run.finished().results.values():
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)


def shares(run):
    spans = [[each["span"][1:] for each in u["contributions"]] for u in run.events("update")]
    return {str(each) for each in spans}


def test_the_rows_move_with_the_shares(tmp_path):
    run = launch(tmp_path, train, 3, hosts="aab", fault="slow", rows=24 * 30, epochs=1)
    assert_plain(run, rows=24 * 30, epochs=1)
    assert len(shares(run)) > 1


def in_one_line(plain=False):
    model, optimizer, loader, run = build(plain, 24 * 6, "slow")
    h = None
    for x, y in run.batches(loader):
        h = model(x, h if h is None else h.detach())
        F.cross_entropy(h, y).backward()
        optimizer.step()
    return model.state_dict()


def test_also_if_a_conditional_expression_assigns_the_state(tmp_path):
    run = launch(tmp_path, in_one_line, 2)
    assert_plain(run, in_one_line)
    assert len(shares(run)) > 1


def test_a_worker_that_is_told_to_leave_takes_no_rows_along(tmp_path):
    run = launch(tmp_path, train, 3, fault="notice", rows=24 * 30, epochs=1)
    assert_plain(run, rows=24 * 30, epochs=1)
    assert [event["worker"] for event in run.events("lost")] == [0] and not run.events("requeued")


@pytest.mark.parametrize("arguments", [{"form": "run"}, {"attribute": True}], ids=str)
def test_where_they_cannot_move_fixed_shares_work(tmp_path, arguments):
    assert_plain(launch(tmp_path, train, 3, *EVEN, fault="slow", **arguments), **arguments)


def test_and_shares_that_follow_speed_are_refused(tmp_path):
    run = launch(tmp_path, train, 3, fault="slow", epochs=20, form="run")
    run.failed_with(f"`h` {BY_ROW}", "sync:balance=false")


def test_state_in_an_attribute_is_named_although_the_second_batch_moves_its_rows(tmp_path):
    run = launch(tmp_path, train, 3, attribute=True)
    run.failed_with("The cause may be `model.hidden`", "sync:balance=false")


def test_a_strategy_that_deals_out_whole_batches_is_refused(tmp_path):
    flags = "--strategy", "sync:split=false"
    launch(tmp_path, train, 2, *flags, form="run").failed_with(f"`h` {BY_ROW}")


def interrupt(folder, **arguments):
    launch(folder, train, 3, *EVEN, "--checkpoint-every", "7steps", fault="power", **arguments)
    assert checkpoints(folder)[-1] == 7
    (folder / "resumed").touch()


def test_a_resume_on_other_workers_has_the_state(tmp_path):
    interrupt(tmp_path)
    assert_plain(launch(tmp_path, train, 2, "--resume"))


def test_so_has_a_finished_run_that_goes_on(tmp_path):
    launch(tmp_path, train, 2, epochs=2).finished()
    assert_plain(launch(tmp_path, train, 3, "--resume"))


def test_a_resume_without_it_is_refused(tmp_path):
    interrupt(tmp_path, form="run")
    launch(tmp_path, train, 3, *EVEN, "--resume", form="run").failed_with(BY_ROW, "resumed")


def test_a_lost_worker_is_refused_and_the_checkpoint_before_it_is_good(tmp_path):
    run = launch(tmp_path, train, 3, "--checkpoint-every", "5steps", fault="loss")
    run.failed_with(BY_ROW, "a worker was lost", "--resume")
    assert (tmp_path / "fired-1").exists()
    assert_plain(launch(tmp_path, train, 2, "--resume"))


def test_a_smaller_last_batch_is_refused(tmp_path):
    launch(tmp_path, train, 3, rows=24 * 3 + 12).failed_with(BY_ROW, "drop_last=True")


def temporary(plain=False, fault=None, mixes=True):
    """The bytecode cannot show that `other` is always assigned before it is read."""
    model, optimizer, loader, run = build(plain, 24 * 3 + 12, fault)
    center = torch.zeros(8, 8, dtype=torch.float64)
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            if mixes:
                other = x.flip(1)
            loss = F.cross_entropy(model(x) @ (1 + center), y)
            if mixes:
                loss = loss + F.cross_entropy(model(other), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            center = center / 2 + model.weight_hh[:8].detach()
    return model.state_dict()


def test_other_tensors_of_that_size_are_left_alone(tmp_path):
    assert_plain(launch(tmp_path, temporary, 3), temporary)


def sideways():
    model, optimizer, loader, run = build(False, 48, None)
    h = torch.zeros(8, 24, dtype=torch.float64)
    for x, y in run.batches(loader):
        F.cross_entropy(output := model(x, h.T), y).backward()
        h = output.detach().T
        optimizer.step()


def test_a_shape_error_says_what_the_cause_may_be(tmp_path):
    launch(tmp_path, sideways, 2).failed_with("The cause may be `h`", "start it as None")


def leaving(plain=False):
    """The shares would change for the small last batch, but one worker leaves before it."""
    model, optimizer, loader, run = build(plain, 24 * 3 + 12, None)
    h, step = None, 0
    for _ in run.epochs(2):
        for i, (x, y) in enumerate(run.batches(loader)):
            step += 1
            optimizer.zero_grad()
            (F.cross_entropy(output := model(x, h), y) / step).backward()
            optimizer.step()
            h = output.detach()
            if i == 2 and (plain or address() == 1):
                break
    return model.state_dict(), step


def test_a_worker_may_leave_the_loop_as_the_rows_are_to_move(tmp_path):
    assert_plain(launch(tmp_path, leaving, 3, *EVEN), leaving)


def kept():
    torch.manual_seed(0)
    model, loader, state = Stateful(), DataLoader(points(72), 24), {"h": None}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    run = paceline.join(model, optimizer, keep={"state": state})
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            F.cross_entropy(output := model(x, state["h"]), y).backward()
            optimizer.step()
            state["h"] = output.detach()


def test_state_in_keep_is_refused_since_all_would_get_the_main_workers(tmp_path):
    launch(tmp_path, kept, 2, *EVEN).failed_with("keep['state']['h']", "a plain variable")


def streamed(plain=False, fault=None, epochs=3):
    model, optimizer, loader, run = build(plain, 120, fault)
    for _ in run.epochs(epochs):
        h = torch.zeros(24, 8, dtype=torch.float64)
        for i, (x, y) in enumerate(run.batches(list(loader))):
            h = model(x, h.detach())
            optimizer.zero_grad()
            (F.cross_entropy(h, y) / (1 + i)).backward()
            optimizer.step()
    return model.state_dict()


def test_a_stream_has_its_state_and_its_index_after_each_kind_of_resume(tmp_path):
    launch(tmp_path, streamed, 2, "--checkpoint-every", "7steps", fault="power", epochs=2)
    assert checkpoints(tmp_path)[-1] == 7
    assert_plain(launch(tmp_path, streamed, 3, "--resume", epochs=2), streamed, epochs=2)
    assert_plain(launch(tmp_path, streamed, 3, "--resume"), streamed)
