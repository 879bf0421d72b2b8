"""The relaxed strategies in plain PyTorch, from their papers.

Only the order of events and the factor on the rate come from the log.
"""

import copy
from collections import Counter, defaultdict

import torch
from live import cases
from live.cases import Case
from torch import nn
from torch.optim import lr_scheduler

import paceline

EPOCHS = 2
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


def _loader():
    return cases.shuffled(cases.points(94), batch_size=7)  # 14 batches, the last of 3


def sgd():
    model = cases.mlp(6)
    return Case(model, [torch.optim.SGD(model.parameters(), lr=0.1)], _loader())


def crowded():
    """Batches enough for a dozen workers."""
    model = cases.mlp(6)
    loader = cases.shuffled(cases.points(600), batch_size=7)
    return Case(model, [torch.optim.SGD(model.parameters(), lr=0.4)], loader)


def learnable():
    """Its labels follow from its inputs, so the loss falls in whatever order batches arrive."""
    case = crowded()
    x, y = case.loader.dataset.tensors
    y.copy_(x[:, :3].argmax(1))
    return case


def scheduled():
    model = cases.mlp(6)
    optimizer = torch.optim.SGD(cases.decay_groups(model), lr=0.1, momentum=0.8)
    options = {"batch_scheduler": lr_scheduler.ExponentialLR(optimizer, 0.97), "clip_norm": 0.7}
    return Case(model, [optimizer], _loader(), options=options)


def normed(momentum=0.8):
    """Batch norm, and edits between epochs."""
    model = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=momentum)

    def between(epoch, is_main):
        if is_main and epoch == 0:
            model[0].weight.data.mul_(0.9)
            optimizer.param_groups[0]["lr"] *= 0.5

    return Case(model, [optimizer], _loader(), between=between)


def normed_without_momentum():
    return normed(0.0)


def adagrad():
    model = cases.mlp(6)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    return Case(model, [optimizer], _loader(), options={"micro_batch": 3, "clip_norm": 0.9})


def adamw():
    model = cases.mlp(6)
    optimizer = torch.optim.AdamW(cases.decay_groups(model), lr=0.02)
    options = {"batch_scheduler": lr_scheduler.ExponentialLR(optimizer, 0.97), "clip_norm": 0.7}
    return Case(model, [optimizer], _loader(), options=options)


def restarted():
    """The optimizer forgets its momentum between epochs."""
    model = cases.mlp(6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return Case(model, [optimizer], _loader(), between=lambda *_: optimizer.state.clear())


def frozen_later():
    model = cases.mlp(6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return Case(model, [optimizer], _loader(), between=lambda *_: model[0].requires_grad_(False))


def sparse():
    model = nn.Sequential(nn.Embedding(20, 6, sparse=True), nn.Linear(6, 3)).double()
    loader = cases.shuffled(cases.sentences(), batch_size=4, collate_fn=cases.padded)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    return Case(model, [optimizer], loader, cases.tagging_loss, weight=_tags)


def wide():
    """Megabytes, so that gradients and weights travel in buckets."""
    model = cases.mlp(560)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    return Case(model, [optimizer], cases.shuffled(cases.points(40), batch_size=7))


def _tags(batch):
    return int((batch["tags"] >= 0).sum())


def build(name):
    torch.manual_seed(0)
    return globals()[name]()


def floats(model):
    return {k: v.clone() for k, v in model.state_dict().items() if v.is_floating_point()}


def checksum(model):
    return sum(float(value.sin().sum()) for value in floats(model).values())


def train(name, at=lambda place, run: None, **options):
    """Returns the weights, and a checksum from wherever the script is promised committed ones."""
    case, seen = build(name), []
    options = case.options | {"evaluate": lambda model: {"sum": checksum(model)}} | options
    with paceline.join(case.model, case.optimizers, **options) as run:
        for epoch in run.epochs(EPOCHS):
            for batch in run.batches(case.loader, weight=case.weight):
                loss = case.loss(case.model, batch)
                loss.backward()
                at("backward", run)
                run.step(loss)
                if run.every(3):
                    seen.append((run.steps, checksum(case.model)))
            seen.append((run.steps, checksum(case.model)))
            case.between(epoch, run.is_main)
    return {"model": floats(case.model), "seen": seen}


class Replay:
    def __init__(self, name, log):
        (start,) = [event for event in log if event["event"] == "start"]
        self.case = case = build(name)
        self.strategy, self.options = start["strategy"].partition(":")[0], start["options"]
        self.live, self.lag, self.steps, self.scale = start["workers"], 0.0, 0, 1.0
        self.committed = [(0, checksum(case.model))]  # with the steps
        self.offered = [None]  # at each version, the model that workers fetch
        self.squares = defaultdict(float)
        self.states = defaultdict(lambda: defaultdict(dict))  # of hogwild's optimizers
        epochs = [list(case.loader) for _ in range(EPOCHS)]
        for event in log:
            match event["event"]:
                case "pass":
                    self.begin(event["epoch"], epochs[event["epoch"]])
                case "lost" | "joined" as change:
                    self.live += 1 if change == "joined" else -1
                case "discarded":
                    self.compute(event)
                    if event["sent"]:  # the last of a push, after which its worker fetches
                        del self.copies[event["worker"]]
                case "update":
                    for_sgd, for_others = event.get("lr_scale", (1, 1))
                    is_sgd = isinstance(case.optimizers[0], torch.optim.SGD)
                    self.scale = for_sgd if is_sgd else for_others
                    self.update(event["contributions"])
                case "epoch":
                    assert sorted(self.used) == list(range(len(self.batches)))
        case.between(EPOCHS - 1, True)

    def begin(self, epoch, batches):
        if epoch:
            self.case.between(epoch - 1, True)
            self.committed.append((self.steps, checksum(self.case.model)))
            if not self.case.optimizers[0].state:
                self.states.clear()
        self.batches, self.used, self.leases, self.copies = batches, [], Counter(), {}
        self.offered[-1] = self.predict()

    def predict(self):
        model, (optimizer,) = copy.deepcopy(self.case.model), self.case.optimizers
        twins = dict(zip(self.case.model.parameters(), model.parameters(), strict=True))
        for group in optimizer.param_groups if self.options.get("look_ahead") else ():
            m = group["momentum"]
            for p in group["params"]:
                if p.requires_grad and p in optimizer.state:
                    reach = self.scale * group["lr"] * m * (1 - m**self.lag) / (1 - m)
                    twins[p].data -= reach * optimizer.state[p]["momentum_buffer"]
        return model

    def compute(self, record, unpushed=False):
        """The worker's model after the batch, the weights that it read, and the mean gradient."""
        worker, fetched = record["worker"], self.offered[-1 - record["staleness"]]
        if self.leases[worker] % self.options.get("fetch", 1) == 0 or worker not in self.copies:
            own, self.copies[worker] = self.copies.get(worker), copy.deepcopy(fetched)
            if unpushed:
                for new, old in zip(self.copies[worker].buffers(), own.buffers(), strict=True):
                    new.copy_(old)
        self.leases[worker] += 1
        model = self.copies[worker]
        model.zero_grad()
        if record["weight"]:
            self.case.loss(model, self.batches[record["span"][0]]).backward()
        gradient = [p.grad if p.grad is None else p.grad.to_dense() for p in model.parameters()]
        gradient = [g if g is None else g.clone() for g in gradient]
        if self.strategy == "downpour":
            self.clip(model)
            torch.optim.SGD(
                model.parameters(), self.case.optimizers[0].param_groups[0]["lr"]
            ).step()
        return model, list(fetched.parameters()), gradient

    def clip(self, model):
        if limit := self.case.options.get("clip_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), limit)

    def compensated(self, key, gradient, moved):
        strength = self.options["strength"]
        if strength is None:
            strength = 2.0 if self.options["adaptive"] else 0.04
        if self.options["adaptive"]:
            self.squares[key] = 0.95 * self.squares[key] + 0.05 * gradient**2
            strength = strength / (self.squares[key] + 1e-7).sqrt()
        return gradient + strength * gradient * gradient * moved

    def update(self, records):
        model, (optimizer,) = self.case.model, self.case.optimizers
        total = sum(record["weight"] for record in records)
        buffers = []
        for number, record in enumerate(records):
            unpushed = number and self.strategy == "downpour"
            own, read, gradient = self.compute(record, unpushed)
            share = record["weight"] / (total or 1)
            buffers.append((share, [buffer.clone() for buffer in own.buffers()]))
            factor = share if self.strategy in ("backup", "softsync") else 1.0
            if self.options.get("damp"):
                factor /= max(1, record["staleness"])
            for p, old, g in zip(model.parameters(), read, gradient, strict=True):
                if g is not None:
                    if self.strategy == "dc-asgd":
                        g = self.compensated((record["worker"], p), g, p.data - old.data)
                    p.grad = factor * g + (0 if p.grad is None else p.grad)
            self.used.append(record["span"][0])
            self.lag += (record["staleness"] - self.lag) / self.live
        if self.strategy == "downpour":
            buffers = [(1.0, buffers[-1][1])]
        for index, buffer in enumerate(model.buffers()):
            buffer.copy_(sum(share * values[index] for share, values in buffers))
        if self.strategy == "hogwild":
            optimizer.state = self.states[records[0]["worker"]]
        self.clip(model)
        rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= self.scale
        optimizer.step()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        optimizer.zero_grad()
        for _ in records if "batch_scheduler" in self.case.options else ():
            self.case.options["batch_scheduler"].step()
        self.steps += len(records)
        self.committed.append((self.steps, checksum(model)))
        self.offered.append(self.predict())


def assert_explained(name, log, results, exact, kind=Replay):
    """A live worker that asks for the committed model may get a later one than its `steps` says."""
    replay = kind(name, log)
    seen = [(e["steps"], e["metrics"]["sum"]) for e in log if e["event"] == "evaluation"]
    assert seen and results
    for result in results:
        torch.testing.assert_close(result["model"], floats(replay.case.model), **CLOSE)
        seen += result["seen"]
    for steps, value in seen:
        sums = [s for at, s in replay.committed if at == steps or (at > steps and not exact)]
        assert min(abs(value - s) for s in sums) < 1e-8, f"not committed, at step {steps}"
