"""What a script may do around `run.backward` when its model is split, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from live.launching import launch
from parallel import splitting
from parallel.splitting import Problem, check, mlp, points
from torch import nn
from torch.optim import lr_scheduler

import paceline
from paceline.parallel.absent import is_absent

PIPELINE, TENSOR = "pipeline:cut=even,micro_batches=3", "tensor"


class Scaled(nn.Module):
    """It reads a plain attribute, a buffer of each kind, and its mode."""

    def __init__(self):
        super().__init__()
        self.factor = 1.0
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(()), persistent=False)

    def forward(self, x):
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
            layer.factor += 0.25
            layer.shift.add_(0.1)
            layer.cache = layer.cache + 0.2
        model[1].bias.requires_grad_(True)
        model.train(epoch != 1)
        for layer in (model[1], model[-2]):
            layer.weight.mul_(0.9)
            if epoch == 1:
                optimizer.state[layer.weight]["exp_avg"].neg_()

    options = {"batch_scheduler": schedule, "micro_batch": 9}
    return Problem(model, points(), epochs=3, optimizer=optimizer, options=options, between=between)


@pytest.mark.parametrize(("parallel", "processes"), [(PIPELINE, 2), (PIPELINE, 4), (TENSOR, 4)])
def test_edits_between_epochs_reach_every_process(tmp_path, parallel, processes):
    run = check(tmp_path, edited, parallel, processes, "--checkpoint-every", "3steps")
    assert sorted(run.results) == list(range(0, processes, 2))


def looking(parallel):
    """Returns the model and the optimizer's state as the script has seen them in mid-epoch."""
    this, seen, absent = splitting.built("parallel.splitting:mlp"), {}, set()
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
    check(tmp_path, normalised, "pipeline:cut=even,micro_batches=1", 2)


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


def misusing(how, parallel):
    this = mlp()
    model = this.model

    def loss_fn(output, y):
        penalty = sum(p.square().sum() for p in model.parameters()) if how == "penalty" else 0
        return F.cross_entropy(output, y) + penalty

    with paceline.join(model, this.optimizer, parallel=parallel) as run:
        for x, y in run.batches(this.loader):
            if how == "plain":
                (loss := loss_fn(model(x), y)).backward()
            else:
                loss = run.backward(x, y[:3] if how == "rows" else y, loss_fn=loss_fn)
            if how == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            run.step(loss)
            if how == "save":
                model.state_dict()
            if how == "hook":
                model[0].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("plain", "must come from run.backward"),
        ("clip", "Clip with clip_norm="),
        ("penalty", "another process holds"),
        ("save", "under run.every"),
        ("hook", "a hook was added"),
        ("rows", "y has 3 rows"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, how, phrase):
    launch(tmp_path, misusing, 2, how=how, parallel=PIPELINE).failed_with(phrase)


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
