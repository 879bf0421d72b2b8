"""A loss or a layer whose batch a split cuts into parts is exact or refused."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from live.launching import launch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.state import randomness, tree
from paceline.state.replica import Replica
from paceline.worker.cutting.weighing import Piece
from paceline.worker.split_check import SplitCheck
from paceline.worker.split_losses import WeighedTask
from paceline.worker.split_trial import Cuts

LENGTH, CLASSES = 6, 3
WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
ONE_GROUP, GROUPS = Cuts(True, False), Cuts(False, True)


def tokens(out, y, **options):
    return F.cross_entropy(out.transpose(1, 2), y, **options)


def masked(out, y):
    mask = (y >= 0).to(out.dtype)
    return (out.square().sum(2) * mask).sum() / mask.sum().clamp(min=1)


EXACT = {
    "mean": lambda out, y: out.square().mean(),
    "sum": lambda out, y: tokens(out, y, reduction="sum") / 50,
    "tokens": tokens,
    "class weights": lambda out, y: tokens(out, y, weight=WEIGHTS),
    "label smoothing": lambda out, y: tokens(out, y, label_smoothing=0.2),
    "masked mean": masked,
    "selection": lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]),
    "sum over rows": lambda out, y: tokens(out, y, reduction="sum") / len(y),
    "two heads": lambda out, y: tokens(out, y) + 0.3 * tokens(out.flip(2), y),
}


def dice(out, y):
    p, hot = out.softmax(2), F.one_hot(y.clamp(min=0), CLASSES)
    return 1 - 2 * (p * hot).sum() / (p.square().sum() + hot.sum())


def contrastive(out, y):
    scores = out[:, 0] @ out[:, 1].T
    return F.cross_entropy(scores, torch.arange(len(y)))


def noisy_contrastive(out, y):
    return contrastive(out + 0.1 * torch.randn_like(out), y)


def data(rows=30):
    """Some rows have no labels at all, and so have some micro-batches."""
    torch.manual_seed(0)
    y = torch.randint(CLASSES, (rows, LENGTH))
    y[torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (rows, 1))] = -100
    y[8:12] = -100
    return torch.randn(rows, LENGTH, 4, dtype=torch.float64), y


def chain(*middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, CLASSES)).double()


class OwnLoss(nn.Module):
    def __init__(self, loss_fn=tokens):
        super().__init__()
        self.layers, self.loss_fn = chain(), loss_fn

    def forward(self, x, labels):
        return {"loss": self.loss_fn(self.layers(x), labels)}


def own_loss(out, y):
    return out["loss"]


def training(parallel=None, own=False, **options):
    """An epoch with each loss. Without `parallel` it is plain PyTorch."""
    model, results = OwnLoss() if own else chain(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    loader = DataLoader(TensorDataset(*data()), batch_size=16)
    run = paceline.join(model, optimizer, parallel=parallel, **options) if parallel else None
    for name, loss_fn in {"own": own_loss}.items() if own else EXACT.items():
        losses = []
        for x, y in run.batches(loader) if run else loader:
            x = {"x": x, "labels": y} if own else x
            optimizer.zero_grad()
            for each in [loss_fn] * (2 if name == "tokens" else 1):
                if run:
                    loss = run.backward(x, y, loss_fn=each)
                else:
                    (loss := each(model(**x) if own else model(x), y)).backward()
            run.step(loss) if run else optimizer.step()
            losses.append((loss.item(), (y >= 0).sum().item()))
        results[name] = copy.deepcopy(model.state_dict())
        if name in ("own", "tokens"):
            mean = sum(loss * count for loss, count in losses if count) / sum(c for _, c in losses)
            results[f"{name} loss"] = run.metrics["loss"] if run else mean
    return results


@pytest.mark.parametrize(
    ("parallel", "processes", "options"),
    [
        ("pipeline:cut=even", 4, {}),
        ("tensor", 2, {"micro_batch": 7}),
        ("tensor", 4, {"own": True}),
        ("pipeline:cut=even,schedule=gpipe,recompute=true,on=0/1", 2, {"own": True}),
    ],
)
def test_losses_are_exact_with_no_argument(tmp_path, parallel, processes, options):
    run = launch(tmp_path, training, processes, parallel=parallel, **options).finished()
    assert run.results and "cannot check" not in run.stderr
    for result in run.results.values():
        torch.testing.assert_close(result, training(**options), rtol=1e-8, atol=1e-10)


def changing():
    """The loss becomes one that couples rows, first with leave to do so."""
    model, (x, y) = chain(), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with paceline.join(model, optimizer, parallel="pipeline:cut=even") as run:
        for loss_fn, per_worker in ((tokens, False), (dice, True), (contrastive, False)):
            for batch in run.batches([(x, y)], per_worker=per_worker):
                run.step(run.backward(*batch, loss_fn=loss_fn))
                print("stepped with", loss_fn.__name__)


def test_a_later_loss_is_refused_before_its_first_step(tmp_path):
    line = f"test_losses.py:{contrastive.__code__.co_firstlineno + 1}"
    run = launch(tmp_path, changing, 2).failed_with(line, "%", "micro_batches=1", "per_worker=True")
    assert "with dice" in run.stdout and "with contrastive" not in run.stdout


def examine(model, loss_fn=tokens, cuts=ONE_GROUP, dtype=torch.float64, weigh=None):
    x, y = data(8)
    x = {"x": x.to(dtype), "labels": y} if isinstance(model, OwnLoss) else x.to(dtype)
    check = SplitCheck(Replica(model.to(dtype), [{"params": list(model.parameters())}]))
    where = {"losses": check.losses, "piece": Piece(8, 8, 16), "line": "train.py:7", "step": 0}
    task = WeighedTask(model, x, y, loss_fn, y, weigh, **where)
    check.before(task, cuts, nullcontext)
    return check, task


@pytest.mark.parametrize(
    ("loss_fn", "phrase"),
    [
        (dice, r"affect each other at test_losses.py:\d+.* gradient .* by \d"),
        (contrastive, r"affect each other at test_losses.py:\d+ \(in mm\)"),
        (noisy_contrastive, r"affect each other at test_losses.py:\d+ \(in mm\)"),
        (lambda out, y: out.var(0).mean(), r"\(in var\)"),
        (lambda out, y: out.square().mean().sqrt(), r"\(in sqrt\)"),
        (lambda out, y: tokens(out, y) + out.square().mean(), r"denominators.* are \d.*% off"),
        (lambda out, y: (out.mean((1, 2)) * torch.ones(8)).mean(), "pass all .* in y"),
    ],
)
def test_a_loss_that_a_cut_changes_is_refused(loss_fn, phrase):
    with pytest.raises(paceline.UsageError, match=f"{phrase}.*per_worker=True"):
        examine(chain(nn.Dropout()), loss_fn)


@pytest.mark.parametrize(
    "loss_fn", [dice, lambda out, y: tokens(out, y) + out.square().mean(), EXACT["sum"]]
)
def test_so_is_one_inside_the_model(loss_fn):
    with pytest.raises(paceline.UsageError, match="per_worker=True"):
        examine(OwnLoss(loss_fn), own_loss)


def test_a_denominator_that_only_the_trial_can_see_is_refused():
    check, task = examine(OwnLoss(), own_loss)
    task.backward({"loss": torch.ones((), requires_grad=True)}, 0, 8)
    with pytest.raises(paceline.UsageError, match=r"hides its count.* weight="):
        check.after(task, ONE_GROUP, nullcontext)


def test_weight_overrides_the_denominators_but_not_the_check():
    def two(out, y):
        return tokens(out, y) + out.square().mean()

    examine(chain(), two, weigh=len)
    with pytest.raises(paceline.UsageError, match="affect each other"):
        examine(chain(), contrastive, weigh=len)


class Layer(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.hidden = effect, 0, None
        self.register_buffer("value", torch.zeros(8))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        result = self.effect(self, x)
        return x if result is None else result


def centring(self, x):
    return x - x.mean(0)


def counting_calls(self, x):
    self.count += 1


def counting_in_an_attribute(self, x):
    self.calls += 1


def counting_rows(self, x):
    self.count += len(x)


def queueing(self, x):
    self.value.copy_(torch.cat([self.value, x.detach()[:, 0, 0]])[-8:])


def running_mean(self, x):
    self.value.lerp_(x.detach().mean((0, 1)), 0.1)


def carrying(self, x):
    x = x if self.hidden is None else x + self.hidden
    self.hidden = x.detach()
    return x


def noting(self, x):
    self.hidden, self.calls = x.detach(), x.mean().item()


def sampling(self, x):
    return x + torch.randn_like(x) * random.random()


@pytest.mark.parametrize(
    ("effect", "in_turn", "side_by_side"),
    [
        (centring, r"each other at test_losses.py:\d+.* output", "each other"),
        (counting_calls, r"changes 1\.count at test_losses.py:\d+.* by 100%", None),
        (counting_in_an_attribute, r"changes 1\.calls", None),
        (counting_rows, None, r"changes 1\.count .* by 40%"),
        (queueing, None, r"changes 1\.value"),
        (running_mean, r"changes 1\.value", None),
        (carrying, "keeps something of a batch's rows", r"changes 1\.hidden"),
        (noting, None, None),
        (sampling, None, None),
    ],
)
def test_a_layer_is_refused_only_under_the_cut_that_changes_it(effect, in_turn, side_by_side):
    for cuts, phrase in ((ONE_GROUP, in_turn), (GROUPS, side_by_side)):
        with pytest.raises(paceline.UsageError, match=phrase) if phrase else nullcontext():
            examine(chain(Layer(effect)), cuts=cuts)


def test_a_write_that_no_trial_shows_is_refused():
    check, task = examine(chain(Layer(noting)))
    task.written = {1}
    with pytest.raises(paceline.UsageError, match=r"1\.count is written at some steps only"):
        check.after(task, ONE_GROUP, nullcontext)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_and_batch_norm_pass_and_the_check_leaves_no_trace(dtype):
    attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = chain(nn.BatchNorm1d(LENGTH), nn.Dropout(), attention, Layer(counting_rows))
    calls, seen, before = 0, [], tree.digest(model.to(dtype).state_dict())

    def loss_fn(out, y):
        nonlocal calls
        calls += 1
        seen.append(len(y))
        return F.l1_loss(out, torch.randn_like(out))

    data(8)
    stream = tree.digest(randomness.capture())
    examine(model, loss_fn, dtype=dtype)
    assert (calls, seen, tree.digest(randomness.capture())) == (0, [], stream)
    assert tree.digest(model.state_dict()) == before and model.training
    assert all(weight.grad is None for weight in model.parameters())
