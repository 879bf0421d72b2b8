"""Training problems in float64, each with the plain PyTorch loop that is its oracle."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import paceline

EPOCHS = 3
DOUBLE = {"dtype": torch.float64}


def classification_loss(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


@dataclass
class Case:
    model: nn.Module
    optimizers: list
    loader: DataLoader
    loss: Callable = classification_loss
    between: Callable = lambda epoch, is_main: None
    weight: Callable | None = None
    options: dict = field(default_factory=dict)  # for join

    def outcome(self):
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "model": self.model.state_dict(),
            "state": [state["state"] for state in states],
            "lr": [group["lr"] for state in states for group in state["param_groups"]],
        }


def mlp(width=16):
    layers = [nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 3)).double()


def points(count=50):
    return TensorDataset(torch.randn(count, 8, **DOUBLE), torch.randint(3, (count,)))


def shuffled(dataset=None, **options):
    """By default the last batch has two samples, fewer than there may be workers."""
    return DataLoader(dataset or points(), **{"batch_size": 16, "shuffle": True} | options)


def decay_groups(model):
    weights = [p for p in model.parameters() if p.dim() > 1]
    biases = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": weights, "weight_decay": 0.05}, {"params": biases, "lr": 0.02}]


def momentum():
    """Two groups, a per-batch schedule that moves the momentum too, and clipping."""
    model, loader = mlp(), shuffled()
    optimizer = torch.optim.SGD(decay_groups(model), lr=0.1, momentum=0.9, dampening=0.1)
    schedule = lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=EPOCHS * len(loader) + 1)
    return Case(model, [optimizer], loader, options={"batch_scheduler": schedule, "clip_norm": 0.3})


def adamw():
    """Two groups, a per-epoch schedule, micro-batches, and a last batch of one sample."""
    model = mlp()
    optimizer = torch.optim.AdamW(decay_groups(model), lr=0.01, amsgrad=True)
    schedule = lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return Case(
        model,
        [optimizer],
        shuffled(points(49)),
        between=lambda epoch, is_main: schedule.step(),
        options={"micro_batch": 3, "keep": {"schedule": schedule}},
    )


def wide(clip_norm=None):
    """Megabytes, so that there are several buckets and chunks, and hooks."""
    layers = [nn.Linear(8, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 3)).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=0.01)
    return Case(model, [optimizer], shuffled(points(64)), options={"clip_norm": clip_norm})


def wide_sgd():
    model = mlp(600)
    return Case(model, [torch.optim.SGD(model.parameters(), 0.05)], shuffled(points(128)))


def wide_clipped():
    return wide(clip_norm=0.5)


def wide_scheduled():
    """AdamW with a per-batch schedule and clipping. The main worker edits between epochs."""
    model = mlp(600)
    optimizer = torch.optim.AdamW(decay_groups(model), lr=1e-3)
    model[4].bias.requires_grad_(False)

    def between(epoch, is_main):
        if is_main:
            model[0].weight.data.mul_(0.9)
            model[4].bias.requires_grad_(True)
            optimizer.param_groups[0]["weight_decay"] *= 2

    options = {"batch_scheduler": lr_scheduler.ExponentialLR(optimizer, 0.97), "clip_norm": 0.5}
    loader = shuffled(points(64), batch_size=8)
    return Case(model, [optimizer], loader, between=between, options=options)


class Branches(nn.Module):
    """Tied, frozen, never used, and used only for a few samples."""

    def __init__(self, width=400):
        super().__init__()
        self.first, self.frozen = nn.Linear(8, width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.rare, self.never = nn.Linear(width, width), nn.Linear(4, 4)
        self.head = nn.Linear(width, 3)
        self.down.weight = self.up.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        h = self.down(self.up(self.frozen(self.first(x)).tanh()).tanh())
        rare = x[:, 0] > 1.3
        if rare.any():
            h = h + rare[:, None] * self.rare(h)
        return self.head(h)


def branches():
    model = Branches().double()
    return Case(model, [torch.optim.AdamW(model.parameters(), lr=1e-3)], shuffled(batch_size=8))


def sentences():
    lengths = [0, 0, 0, *torch.randint(0, 7, (39,)).tolist()]
    return [{"tokens": torch.randint(1, 20, (n,)), "tags": torch.randint(3, (n,))} for n in lengths]


def padded(samples):
    tokens = torch.zeros(len(samples), 7, dtype=torch.long)
    tags = torch.full_like(tokens, -100)
    for row, sample in enumerate(samples):
        tokens[row, : len(sample["tokens"])] = sample["tokens"]
        tags[row, : len(sample["tags"])] = sample["tags"]
    return {"tokens": tokens, "tags": tags}


def tagging_loss(model, batch):
    return F.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["tags"].flatten())


def tokens(sparse=False, **loading):
    """Dict batches whose loss is a mean over tokens. Some pieces have none."""
    model = nn.Sequential(nn.Embedding(20, 6, sparse=sparse), nn.Linear(6, 3)).double()
    first = (torch.optim.SparseAdam if sparse else torch.optim.SGD)(model[0].parameters(), lr=0.1)
    return Case(
        model,
        [first, torch.optim.Adam(model[1].parameters(), lr=0.02)],
        shuffled(sentences(), batch_size=14, collate_fn=padded, **loading),
        tagging_loss,
        weight=lambda batch: (batch["tags"] >= 0).sum(),
        options={"micro_batch": 2},
    )


def sparse():
    return tokens(sparse=True)


def loader_processes():
    return tokens(num_workers=2, prefetch_factor=2)


class SignMomentum(torch.optim.Optimizer):
    """Keeps the very gradient tensor, rebinds `.data`, and counts in its group."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    mixed = p.grad + 0.5 * self.state[p].get("previous", 0)
                    p.data = p.data - group["lr"] / group["count"] ** 0.5 * mixed.tanh()
                    self.state[p]["previous"] = p.grad


def own_optimizer():
    """With a rate that only the main worker sets, and persistent loader processes."""
    model = mlp()
    optimizer = SignMomentum(model.parameters())

    def between(epoch, is_main):
        if is_main:
            optimizer.param_groups[0]["lr"] *= 1.5

    loader = shuffled(num_workers=1, persistent_workers=True)
    return Case(model, [optimizer], loader, between=between)


def edits():
    """The main worker edits weights and state, and unfreezes a bias. Lists index the data."""
    model, dataset = mlp(), points()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    model[2].bias.requires_grad_(False)

    def between(epoch, is_main):
        if is_main and epoch == 0:
            model[0].weight.data.mul_(0.5)
            optimizer.state[model[2].weight]["momentum_buffer"].zero_()
            model[2].bias.requires_grad_(True)
        if epoch == 1:
            model[4].bias.data.add_(1.0)  # on all workers, which must not add it once for each
            optimizer.state.clear()

    sampler = BatchSampler(RandomSampler(dataset), 12, drop_last=True)
    return Case(model, [optimizer], DataLoader(dataset, None, sampler=sampler), between=between)


def plain_sgd():
    """Twelve batches an epoch, and nothing that any strategy refuses."""
    model = mlp()
    return Case(
        model, [torch.optim.SGD(model.parameters(), 0.05)], shuffled(points(96), batch_size=8)
    )


def lars():
    model = mlp()
    optimizer = paceline.LARS(model.parameters(), lr=2.0, weight_decay=0.01, trust=0.02)
    return Case(model, [optimizer], shuffled(), options={"clip_norm": 0.5})


def build(name):
    torch.manual_seed(0)
    return globals()[name]()


def plain(name, epochs=EPOCHS):
    case = build(name)
    means = []
    for epoch in range(epochs):
        total = weights = 0.0
        for batch in case.loader:
            loss = case.loss(case.model, batch)
            loss.backward()
            if case.options.get("clip_norm"):
                nn.utils.clip_grad_norm_(case.model.parameters(), case.options["clip_norm"])
            for optimizer in case.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if "batch_scheduler" in case.options:
                case.options["batch_scheduler"].step()
            weight = float(case.weight(batch)) if case.weight else len(batch[0])
            total, weights = total + loss.item() * weight, weights + weight
        means.append(total / weights)
        case.between(epoch, True)
    return case.outcome() | {"means": means}


def train(name, at=lambda place, run: None, **options):
    """The same with paceline. `at` is called at named places, to inject faults."""
    case = build(name)
    means = []
    with paceline.join(case.model, case.optimizers, **case.options | options) as run:
        for epoch in run.epochs(EPOCHS):
            for batch in run.batches(case.loader, weight=case.weight):
                loss = case.loss(case.model, batch)
                at("forward", run)
                loss.backward()
                at("backward", run)
                run.step(loss)
            means.append(run.metrics["loss"])
            is_main = run.is_main
            at("between", run)
            case.between(epoch, is_main)
    return case.outcome() | {"means": means, "main": run.is_main}


def assert_matches_plain(results, name):
    expected = plain(name)
    assert sum(result.pop("main") for result in results.values()) == 1
    for result in results.values():
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-11)
