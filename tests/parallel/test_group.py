"""What a script may do around `run.backward` when its model is split, and what is refused."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from parallel import splitting
from parallel.splitting import Problem, check, mlp, points
from torch import nn
from torch.optim import lr_scheduler

import paceline
from paceline.parallel.exchange.share import ParameterShare
from paceline.parallel.task import arguments
from paceline.state.absent import is_absent
from paceline.state.optimizers import Optimizers
from paceline.state.replica import Replica

PIPELINE, TENSOR = "pipeline:cut=even,micro_batches=3", "tensor"


class Scaled(nn.Module):
    """It reads attributes of several types, a buffer of each kind, and its mode."""

    def __init__(self):
        super().__init__()
        self.factor, self.gains = 1.0, [1.0]
        self.offset = torch.zeros((), dtype=torch.float64)
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(()), persistent=False)

    def forward(self, x):
        x = x * self.gains[0] + self.offset * x.tanh()
        return x * (self.factor if self.training else 0.5) + self.shift + self.cache


def edited():
    """Between epochs the script changes all that it can, of layers in either stage."""
    model = nn.Sequential(Scaled(), *mlp().model, Scaled()).double()
    model[1].bias.requires_grad_(False)
    groups = [{"params": model[:4].parameters()}, {"params": model[4:].parameters(), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-6)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)

    @torch.no_grad()
    def between(epoch):
        for layer in (model[0], model[-1]):
            layer.factor += np.float64(0.25) if epoch else 0.25
            layer.gains[0] *= 1.1
            layer.offset.add_(0.1)
            layer.shift.add_(0.1)
            layer.cache = layer.cache + 0.2
        model[1].bias.requires_grad_(True)
        model.train(epoch != 1)
        for layer in (model[1], model[-2]):
            layer.weight.mul_(0.9)
            if address() == 0 and epoch == 0:  # as `to(channels_last)` does
                layer.weight.data = layer.weight.data.t().contiguous().t()
            if epoch == 1:
                optimizer.state[layer.weight]["exp_avg"].neg_()

    options = {"batch_scheduler": schedule, "micro_batch": 9}
    return Problem(model, points(), epochs=3, optimizer=optimizer, options=options, between=between)


@pytest.mark.parametrize(("parallel", "processes"), [(PIPELINE, 4), (TENSOR, 4)])
def test_edits_between_epochs_reach_every_process(tmp_path, parallel, processes):
    run = check(tmp_path, edited, parallel, processes, "--checkpoint-every", "3steps")
    assert sorted(run.results) == list(range(0, processes, 2))


class Carrying(nn.Module):
    """It carries state of several types from batch to batch, and shrinks a weight."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.hidden, self.calls, self.means, self.total = None, 0, [], torch.zeros(())
        self.register_buffer("last", None, persistent=False)

    def forward(self, x):
        self.gain.data.mul_(0.99)
        x = self.gain * x + 0.1 * (self.calls + sum(self.means) + self.total)
        x = x if self.hidden is None else x + self.hidden
        x = x if self.last is None else x - self.last
        self.hidden, self.last = x.detach().mean(0), x.detach()[0]
        self.calls += 1
        self.means.append(x.mean().item())
        self.total += 0.5
        return x


def resetting(count):
    model = nn.Sequential(Carrying(), *mlp().model, Carrying()).double()

    def between(epoch):
        for layer in (model[0], model[-1]):
            layer.hidden, layer.last, layer.calls = None, None, 0
            layer.means.clear()
            layer.total.zero_()

    return Problem(model, points(count), epochs=3, between=between)


def resetting_each_epoch():
    return resetting(48)


def resetting_each_step():
    return resetting(16)


@pytest.mark.parametrize(
    ("build", "parallel"),
    [(resetting_each_epoch, "pipeline:cut=even,micro_batches=1"), (resetting_each_step, TENSOR)],
)
def test_the_script_resets_what_forward_has_written(tmp_path, build, parallel):
    check(tmp_path, build, parallel, 2)


def looking(parallel):
    """Returns the model and the optimizer's state as the script has seen them in mid-epoch."""
    this, seen, absent = splitting.built("parallel.splitting:mlp"), {}, set()
    taught = [this.model[0].weight, this.model[2].bias, this.model[6].bias]  # as a teacher's are
    stepped = [p for p in this.model.parameters() if not any(p is each for each in taught)]
    this.optimizer = torch.optim.AdamW(stepped, lr=0.01, eps=1e-6)
    with paceline.join(this.model, this.optimizer, parallel=parallel) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(this.loader):
                this.optimizer.zero_grad()
                if len(x) == 2:  # a piece that is given up
                    run.backward(x, y, loss_fn=F.cross_entropy)
                    continue
                run.backward(x.flip(1), y, loss_fn=lambda out, y: out.square().mean())
                loss = run.backward(x, y, loss_fn=F.cross_entropy)
                absent |= {name for name, p in this.model.named_parameters() if is_absent(p)}
                run.step(loss)
                if run.every(2):
                    states = [this.model.state_dict(), this.optimizer.state_dict()["state"]]
                    seen[run.steps] = paceline.state.tree.decode(paceline.state.tree.encode(states))
                    for parameter in taught:
                        parameter.data.mul_(0.9)
                taught[-1].data.add_(0.01)  # the lead holds it
                if run.steps >= 6:
                    break
    return {"seen": seen, "last": this.outcome({}), "absent": sorted(absent)}


@pytest.mark.parametrize("parallel", [PIPELINE, TENSOR])
def test_the_script_sees_the_plain_model_where_it_may_look(tmp_path, parallel):
    (result,) = launch(tmp_path, looking, 2, parallel=parallel).finished().results.values()
    alone = looking(parallel)
    assert result.pop("absent") and not alone.pop("absent") and len(alone["seen"]) >= 2
    torch.testing.assert_close(result, alone, rtol=1e-8, atol=1e-10)


def normalised():
    """With one micro-batch a piece, its statistics are the plain loop's."""
    model = nn.Sequential(nn.BatchNorm1d(8), *mlp().model, nn.BatchNorm1d(3, momentum=None))
    return Problem(model.double(), points())


def test_buffers_come_from_the_stage_that_writes_them(tmp_path):
    check(tmp_path, normalised, "pipeline:cut=even,micro_batches=1", 2, "--timeout", "1000h")


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(), 0.5)
        return x


def averaging():
    return Problem(nn.Sequential(Mean(), *mlp().model, Mean()).double(), points(52))


def test_groups_average_their_buffers(tmp_path):
    check(tmp_path, averaging, "pipeline:cut=even,micro_batches=1", 4)


def sparing(parallel):
    """Only one group has data, and its batches need the scaler, or are empty or not finite."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(8), *mlp().model).double()
    heat = nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizers = [
        torch.optim.Adagrad([*model[:3].parameters(), heat], lr=0.05, eps=1e-6),
        torch.optim.SGD(model[3:].parameters(), lr=0.1, momentum=0.9),
    ]
    batches = [(torch.randn(6, 8).double(), torch.randint(3, (6,))) for _ in range(5)]
    batches[1][1].fill_(-100)
    batches[2][0][0, 0] = torch.inf
    batches[3][1][:4] = -100
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def loss_fn(output, y):
        return F.cross_entropy(output * heat, y)

    def data(rank):
        return [] if rank else batches

    with paceline.join(model, optimizers, parallel=parallel, scaler=scaler, clip_norm=0.5) as run:
        for epoch in run.epochs(3):
            for x, y in run.batches(data, local=True, weight=lambda batch: (batch[1] >= 0).sum()):
                run.step(run.backward(x, y, loss_fn=loss_fn))
            if epoch == 0:
                saved = copy.deepcopy([each.state_dict() for each in (model, *optimizers)])
            if epoch == 1 and run.is_main:
                for each, state in zip((model, *optimizers), saved, strict=True):
                    each.load_state_dict(state)
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return [model.state_dict(), heat.detach(), states, scaler.get_scale()]


@pytest.mark.parametrize("parallel", ["pipeline:cut=even,micro_batches=1", TENSOR])
def test_a_group_that_never_computes_keeps_up(tmp_path, parallel):
    results = launch(tmp_path, sparing, 4, parallel=parallel).finished().results
    assert list(results) == [0, 2]
    for result in results.values():
        torch.testing.assert_close(result, sparing(None), rtol=1e-8, atol=1e-10)


def test_a_compiled_model_gets_its_keywords():
    x = {"input": torch.zeros(2, 3)}
    assert arguments(torch.compile(nn.Linear(3, 3), backend="eager"), x) == ((), x)


def peeking():
    """What a script may catch, and go on from."""
    this = mlp()
    model = this.model
    with paceline.join(model, this.optimizer, parallel=PIPELINE) as run:
        for x, y in run.batches(this.loader):
            loss = run.backward(x, y, loss_fn=F.cross_entropy)
            for layer in (model, model[-1]):
                with pytest.raises(paceline.UsageError, match="Clip with clip_norm="):
                    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
            with pytest.raises(paceline.UsageError, match="compute the whole loss"):
                model[-1].bias.sum().backward()
            run.step(loss)
            with pytest.raises(paceline.UsageError, match=r"under run\.every"):
                model.state_dict()
            model[-1].bias.register_hook(torch.neg)


def test_gradients_and_absent_weights_refuse_to_be_used(tmp_path):
    launch(tmp_path, peeking, 2).failed_with("a hook was added")


def misusing(how, parallel):
    this = mlp()
    model = this.model

    def loss_fn(output, y):
        penalty = sum(p.square().sum() for p in model.parameters()) if how == "penalty" else 0
        return F.cross_entropy(output, y) + penalty

    with paceline.join(model, this.optimizer, parallel=parallel) as run:
        for x, y in run.batches(this.loader):
            if how == "before":
                model[-1].bias.sum().backward()
            if how == "input":
                x = x + model[-1].bias.sum()
            if how == "plain":
                (loss := loss_fn(model(x), y)).backward()
            else:
                loss = run.backward(x, y[:3] if how == "rows" else y, loss_fn=loss_fn)
            run.step(loss)
            if how == "hook":
                model[0].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("plain", "must come from run.backward"),
        ("before", "must come from run.backward"),
        ("input", "Compute it inside forward"),
        ("penalty", "another process holds"),
        ("hook", "a hook was added"),
        ("rows", "y has 3 rows"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, how, phrase):
    parallel = TENSOR if how in ("before", "input") else PIPELINE
    launch(tmp_path, misusing, 2, how=how, parallel=parallel).failed_with(phrase)


@pytest.mark.parametrize(
    ("parallel", "processes", "flags", "phrase"),
    [
        (PIPELINE, 2, ["--strategy", "async"], "needs the strategy sync"),
        (TENSOR, 2, ["--compress", "fp16"], "Leave out the codec"),
        ("pipeline:schedule=pipedream", 2, [], "clip_norm="),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, parallel, processes, flags, phrase):
    run = splitting.launched(tmp_path, mlp, parallel, processes, *flags).failed_with("before")
    assert phrase in run.stderr


def test_a_put_off_update_has_the_rate_of_its_own_batch_if_that_is_a_tensor():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(1.0))
    optimizers = Optimizers(optimizer, None)
    share = ParameterShare(Replica(model, optimizers.groups), optimizers, {}, 0)
    settings = share.settings()
    optimizer.param_groups[0]["lr"].fill_(0.5)  # as a scheduler does
    share.step({"weight": torch.ones(1, 1)}, settings)
    assert (model.weight.item(), optimizer.param_groups[0]["lr"].item()) == (-1, 0.5)
