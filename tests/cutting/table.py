"""Losses and layers from common practice, and what becomes of each when its batch is cut."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import paceline

ROWS, BATCH, STEPS, CLASSES = 44, 16, 5, 4
WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 7.0], dtype=torch.float64)


class Net(nn.Module):
    """From five steps of six features, scores for each step and for the whole row."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, CLASSES)
        self.scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("center", torch.zeros(CLASSES))
        self.register_buffer("queue", torch.randn(32, CLASSES))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("cache", torch.zeros(CLASSES), persistent=False)

    def steps(self, batch):
        return self.head(self.body(batch.x).tanh())

    def forward(self, batch):
        return self.steps(batch).mean(1)


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor
    tokens: torch.Tensor  # -100 after the row's length
    target: torch.Tensor

    @property
    def mask(self):
        return self.tokens >= 0


@dataclass
class Row:
    title: str
    loss: Callable
    meeting: str  # "exact", or words of the refusal
    in_pieces: str  # likewise, where the workers cannot meet in the body
    collate: Callable | None


TABLE = {}
COUPLED, DENOMINATORS, NO_MEAN = "affect each other", "different denominators", "no running mean"
PLACED = "according to its place"


def row(title, meeting="exact", in_pieces=None, collate=None):
    def add(loss):
        TABLE[loss.__name__] = Row(title, loss, meeting, in_pieces or meeting, collate)
        return loss

    return add


def to_the_longest(samples):
    """Few samples are long, so that the longest of a piece is seldom that of its batch."""
    x, y, tokens, target = zip(*samples, strict=True)
    lengths = [1 + int((each[1:, 5] > 0.8).sum()) for each in x]
    x, tokens = ([t[:n] for t, n in zip(each, lengths, strict=True)] for each in (x, tokens))
    padded = pad_sequence(x, True), pad_sequence(tokens, True, -100)
    return padded[0], torch.stack(y), padded[1], torch.stack(target)


def token_losses(model, b):
    return F.cross_entropy(model.steps(b).transpose(1, 2), b.tokens, reduction="none")


@row("cross-entropy, or any other mean over samples")
def mean(model, b):
    return F.cross_entropy(model(b), b.y)


@row("a sum of several means over samples")
def means(model, b):
    return F.mse_loss(model(b), b.target) + 0.3 * model.steps(b).abs().sum(2).mean()


@row('`reduction="sum"`, also times a constant')
def summed(model, b):
    return 0.05 * F.cross_entropy(model(b), b.y, reduction="sum")


@row("a VAE's summed reconstruction and KL terms")
def vae(model, b):
    mu, log_variance = model(b).chunk(2, 1)
    error = F.binary_cross_entropy(model(b).sigmoid(), b.target.sigmoid(), reduction="sum")
    return (error - 0.5 * torch.sum(1 + log_variance - mu**2 - log_variance.exp())) / 50


@row("a sum over `len(x)`")
def sum_over_rows(model, b):
    return (model(b) - b.target).square().sum() / len(b.x)


@row("a sum over the loader's batch size")
def sum_over_batch_size(model, b):
    return (model(b) - b.target).square().sum() / BATCH


@row("a sum over a constant that equals a worker's rows")
def sum_over_eight(model, b):
    return (model(b) - b.target).square().sum() / 8


@row("a mean times `len(x)`")
def mean_times_rows(model, b):
    return 0.05 * F.mse_loss(model(b), b.target) * len(b.x)


@row("`.mean(0).sum()` and `.sum(0).mean()`")
def axes(model, b):
    return model(b).square().mean(0).sum() + 0.1 * (model(b) - b.target).abs().sum(0).mean()


@row("a mean plus a sum")
def mean_and_sum(model, b):
    return F.mse_loss(model(b), b.target) + 0.01 * model(b).square().sum()


@row("a mean or a sum, plus a penalty on the weights")
def penalised(model, b):
    penalty = sum(each.square().sum() for each in model.parameters()) + model.body.weight.norm()
    return 0.05 * F.cross_entropy(model(b), b.y, reduction="sum") + 0.02 * penalty


@row("a mean over tokens or pixels with `ignore_index`")
def ignored(model, b):
    return F.cross_entropy(model.steps(b).flatten(0, 1), b.tokens.flatten())


@row("class weights")
def class_weights(model, b):
    return F.cross_entropy(model(b), b.y, weight=WEIGHTS) / 2


@row("label smoothing, with class weights and ignored labels")
def smoothed(model, b):
    scores = model.steps(b).transpose(1, 2)
    return F.cross_entropy(scores, b.tokens, weight=WEIGHTS, label_smoothing=0.1)


@row('soft labels, and `kl_div` with `"batchmean"`')
def distilled(model, b):
    soft = b.target.softmax(1)
    divergence = F.kl_div(model(b).log_softmax(1), soft, reduction="batchmean")
    return F.cross_entropy(model(b), soft) + divergence


@row("focal loss")
def focal(model, b):
    losses = F.cross_entropy(model(b), b.y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@row("CTC")
def ctc(model, b):
    scores = model.steps(b).log_softmax(2).transpose(0, 1)
    lengths = torch.full((len(b.x),), STEPS)
    return F.ctc_loss(scores, b.tokens[:, :2].clamp(min=1), lengths, b.mask[:, :2].sum(1))


@row("`(losses * mask).sum() / mask.sum()`")
def masked(model, b):
    return (token_losses(model, b) * b.mask).sum() / b.mask.sum()


@row("the same with `.item()`, an epsilon or a floor of 1")
def masked_rarely(model, b):
    mask = b.mask & (b.x[..., 0] > 1.5)
    return (token_losses(model, b) * mask).sum() / max(mask.sum().item(), 1)


@row("the same with a count that is taken in NumPy or from `.tolist()`")
def counted_in_numpy(model, b):
    return (token_losses(model, b) * b.mask).sum() / int(b.mask.numpy().sum())


@row("a model that does not mask the padding of its `collate_fn`", collate=to_the_longest)
def unmasked(model, b):
    return F.cross_entropy(model(b), b.y)


@row("`(losses * mask).mean()`, which counts that padding", collate=to_the_longest)
def mean_with_padding(model, b):
    return (token_losses(model, b) * b.mask).mean()


@row("targets that NumPy computes from each row, and numbers that are only logged")
def by_row_in_numpy(model, b):
    scores = model(b)
    logged = (scores.argmax(1) == b.y).sum().item(), scores.mean().item(), b.y.tolist()
    target = torch.from_numpy(np.sort(b.target.numpy(), 1) - b.target.numpy().mean(1)[:, None])
    return F.mse_loss(scores, target) * bool(logged)


@row("pseudo-labels above a fixed confidence")
def confident(model, b):
    scores = model.steps(b).flatten(0, 1)
    confidence, labels = scores.detach().softmax(1).max(1)
    return F.cross_entropy(scores[confidence > 0.28], labels[confidence > 0.28])


@row("`scores[torch.arange(len(x)), y]`")
def picked(model, b):
    return -model(b).log_softmax(1)[torch.arange(len(b.x)), b.y].mean()


@row("`losses[mask].mean()`")
def selected(model, b):
    return token_losses(model, b)[b.mask].mean()


@row("a loop that adds up a loss for each sample")
def by_sample(model, b):
    parts = zip(model.steps(b), b.tokens, strict=True)
    return sum(F.cross_entropy(scores, tokens) for scores, tokens in parts) / len(b.x)


@row("a learned weight on a loss")
def learned_weight(model, b):
    return torch.exp(-model.scale) * ignored(model, b) + model.scale


@row("a gradient penalty")
def gradient_penalty(model, b):
    b.x.requires_grad_()
    (slope,) = torch.autograd.grad(model(b).sum(), b.x, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


@row("`torch.dot`, or a squared norm")
def dot(model, b):
    error = (model(b) - b.target).flatten()
    return 0.02 * error.dot(error) + 0.01 * model(b).norm() ** 2


@row("two terms with different denominators", in_pieces=DENOMINATORS)
def two_denominators(model, b):
    return ignored(model, b) + class_weights(model, b) + F.mse_loss(model(b), b.target)


@row("a loop over time steps with `ignore_index`", in_pieces=DENOMINATORS)
def by_time_step(model, b):
    scores = model.steps(b)
    return sum(F.cross_entropy(scores[:, step], b.tokens[:, step]) for step in range(3)) / 3


@row("Dice over the batch", COUPLED)
def dice(model, b):
    p, t = model(b).softmax(1)[:, 1], b.y == 1
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


@row("Dice for each sample")
def dice_by_sample(model, b):
    p, t = model.steps(b).sigmoid()[..., 1], b.tokens == 1
    return 1 - ((2 * (p * t).sum(1) + 1) / (p.sum(1) + t.sum(1) + 1)).mean()


@row("a root of a mean, as RMSE is", COUPLED)
def rmse(model, b):
    return F.mse_loss(model(b), b.target).sqrt()


@row("a variance or covariance term, as in VICReg", COUPLED)
def variance(model, b):
    return mean(model, b) + F.relu(1 - model(b).std(0)).mean()


@row("in-batch negatives, as in SimCLR and CLIP", COUPLED)
def contrastive(model, b):
    return F.cross_entropy(model(b) @ b.target.T, torch.arange(len(b.x)))


@row("the hardest samples of a batch", COUPLED)
def hardest(model, b):
    return F.cross_entropy(model(b), b.y, reduction="none").topk(len(b.x) // 2).values.mean()


@row("advantages or inputs that are normalised over the batch", COUPLED)
def normalised(model, b):
    advantage = (b.target[:, 0] - b.target[:, 0].mean()) / b.target[:, 0].std()
    return (F.cross_entropy(model(b), b.y, reduction="none") * advantage).mean()


@row("the same through `.item()`", COUPLED)
def normalised_by_items(model, b):
    return F.mse_loss(
        model(b), (b.target - b.target.mean().item()) / (b.target.std().item() + 1e-8)
    )


@row("the same in NumPy", COUPLED)
def normalised_in_numpy(model, b):
    returns = np.tanh(b.target.numpy()).cumsum(1)[:, -1]
    advantage = torch.from_numpy((returns - returns.mean()) / (returns.std() + 1e-8))
    return (F.cross_entropy(model(b), b.y, reduction="none") * advantage).mean()


@row("a sum over a mean of the batch", COUPLED)
def relative(model, b):
    return (model(b) - b.target).abs().sum() / b.target.abs().mean() / 50


@row("a loss that is scaled by a statistic from NumPy", COUPLED)
def scaled_in_numpy(model, b):
    return F.mse_loss(model(b), b.target) / float(b.target.numpy().std())


@row("two losses that are balanced by their `.item()`s", COUPLED)
def balanced_by_items(model, b):
    first, second = mean(model, b), F.mse_loss(model(b), b.target)
    return first + 0.5 * first.item() / second.item() * second


@row("`pos_weight` or class weights from the batch's labels", COUPLED)
def weighted_by_labels(model, b):
    positive = b.x[..., 0] > 0.5
    count = sum(positive.flatten().tolist())
    weight = torch.tensor((positive.numel() - count) / count, dtype=b.x.dtype)
    scores = model.steps(b)[..., 0]
    return F.binary_cross_entropy_with_logits(scores, positive.to(b.x.dtype), pos_weight=weight)


@row("`losses[losses > losses.median()]`", COUPLED)
def above_the_median(model, b):
    losses = F.cross_entropy(model(b), b.y, reduction="none")
    return losses[losses > losses.median()].mean()


@row("other treatment for `x[: len(x) // 2]`", PLACED)
def first_half(model, b):
    scores, half = model(b), len(b.x) // 2
    return F.cross_entropy(torch.cat([2 * scores[:half], scores[half:]]), b.y)


@row("a weight by `torch.arange(len(x))`", PLACED)
def by_place(model, b):
    return (F.cross_entropy(model(b), b.y, reduction="none") * (torch.arange(len(b.x)) % 2)).mean()


@row("`x[0]` as a reference for all rows", COUPLED)
def anchored(model, b):
    return F.mse_loss(model(b) - model(b)[0], b.target)


@row("negatives from `x.roll(1, 0)`", COUPLED)
def rolled(model, b):
    return F.triplet_margin_loss(model(b), b.target, b.target.roll(1, 0))


@row("mixup in the loop's body", COUPLED)
def mixup(model, b):
    b.x = 0.7 * b.x + 0.3 * b.x.flip(0)
    return 0.7 * F.cross_entropy(model(b), b.y) + 0.3 * F.cross_entropy(model(b), b.y.flip(0))


@row("the balancing loss of a mixture of experts", COUPLED)
def balancing(model, b):
    routes = model(b).softmax(1)
    load = F.one_hot(routes.argmax(1), CLASSES).double().mean(0)
    return mean(model, b) + 0.1 * (load * routes.mean(0)).sum()


@row("a running mean in a buffer, as DINO's centre")
def running_mean(model, b):
    scores = model(b)
    loss = F.cross_entropy(scores - model.center, b.y)
    model.center = 0.9 * model.center + 0.1 * scores.detach().sum(0) / len(scores)
    return loss


@row("a buffer that counts batches")
def batch_counter(model, b):
    model.count += 1
    return F.cross_entropy(model(b) * (1 + 1 / model.count), b.y)


@row("a buffer that counts samples", "number of this worker's rows")
def sample_counter(model, b):
    model.count += len(b.x)
    return mean(model, b)


@row("a running sum in a buffer, as in a codebook", NO_MEAN)
def running_sum(model, b):
    scores = model(b)
    model.center.mul_(0.9).add_(scores.detach().softmax(1).sum(0), alpha=0.1)
    return F.cross_entropy(scores, b.y)


@row("a queue in a buffer, as in MoCo", NO_MEAN)
def queue(model, b):
    scores = model(b)
    loss = F.cross_entropy(scores @ model.queue.T, b.y)
    model.queue = torch.cat([scores.detach(), model.queue])[:32]
    return loss


@row("a statistic in a buffer with `persistent=False`", NO_MEAN)
def private_statistic(model, b):
    scores = model(b)
    loss = F.cross_entropy(scores - model.cache.clone(), b.y)
    model.cache.lerp_(scores.detach().mean(0), 0.5)
    return loss


def build(collate=None):
    torch.manual_seed(0)
    model, x = Net().double(), torch.randn(ROWS, STEPS, 6, dtype=torch.float64)
    tokens = x[..., :CLASSES].argmax(2)
    tokens[torch.arange(STEPS) >= torch.randint(1, STEPS + 1, (ROWS, 1))] = -100
    data = TensorDataset(x, x[:, 0, :CLASSES].argmax(1), tokens, x[:, 1, :CLASSES].clone())
    loader = DataLoader(data, BATCH, shuffle=True, collate_fn=collate)
    return model, torch.optim.SGD(model.parameters(), 0.2), loader


def train(loss, form, wrap=None, joining=None, **options):
    """`form` is "plain", "own loop" or "run.step". Returns the model's state."""
    loss, collate = (TABLE[loss].loss, TABLE[loss].collate) if loss in TABLE else (loss, None)
    loss = wrap(loss) if wrap else loss
    model, optimizer, loader = build(collate)
    if form == "run.step":
        with paceline.join(model, optimizer, **joining or {}) as run:
            for batch in run.batches(loader, epochs=2, **options):
                value = loss(model, Batch(*batch))
                value.backward()
                run.step(value)
        return model.state_dict()
    run = None if form == "plain" else paceline.join(model, optimizer, **joining or {})
    for _ in run.epochs(2) if run else range(2):
        for batch in run.batches(loader, **options) if run else loader:
            optimizer.zero_grad()
            loss(model, Batch(*batch)).backward()
            optimizer.step()
    return model.state_dict()
