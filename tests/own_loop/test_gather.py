"""Losses and layers that compare samples. The oracle is plain PyTorch in float64."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from live import faults
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import paceline

ROWS, BATCH = 35, 11  # the last batch has two rows, which go to one worker
EVEN = ("--strategy", "sync:balance=false")


def encoder(width=8, out=4):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, out))


class SimClr(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.net = encoder(width)

    def forward(self, gather, a, b, labels):
        z = F.normalize(torch.cat([gather(self.net(a)), gather(self.net(b))]), dim=1)
        logits = (z @ z.T / 0.5).fill_diagonal_(-1e9)
        return F.cross_entropy(logits, torch.arange(len(z)).roll(len(z) // 2))


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.texts, self.scale = encoder(), encoder(), nn.Parameter(torch.tensor(0.5))

    def forward(self, gather, a, b, labels):
        logits = self.scale.exp() * gather(self.images(a)) @ gather(self.texts(b)).T
        own = torch.arange(len(logits))
        return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)


class LocalAnchors(Clip):
    def forward(self, gather, a, b, labels):
        a, b = self.scale.exp() * self.images(a), self.texts(b)
        negatives = (a @ gather(b).T).logsumexp(1) + (b @ gather(a).T).logsumexp(1)
        return (negatives - 2 * (a * b).sum(1)).mean()


class Dice(SimClr):
    def forward(self, gather, a, b, labels):
        found, truth = gather(self.net(a).sigmoid()), gather(b[:, :4] > 0)
        return 1 - 2 * (found * truth).sum() / (found.sum() + truth.sum())


class Selected(SimClr):
    """A worker may select no row, and its zeros then need no gradient."""

    def forward(self, gather, a, b, labels):
        chosen = labels == 0
        z = gather(self.net(a[chosen]) if chosen.any() else torch.zeros(0, 4))
        return (z.sum(0) * self.net(b)).square().mean() + gather(labels).double().std()


class SometimesUsed(SimClr):
    """Only the workers that have a row with that label use what they have gathered."""

    def forward(self, gather, a, b, labels):
        z = self.net(a)
        others, unused = gather(z), gather(self.net(b))
        terms, chosen = z.square().sum(1), labels == 0
        if chosen.any():
            terms = terms + chosen * (z @ others.T).logsumexp(1)
        assert unused.requires_grad
        return terms.mean()


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = encoder(), encoder().requires_grad_(False)
        self.register_buffer("queue", torch.randn(24, 4))
        self.register_buffer("inputs", torch.randn(24, 6))
        self.register_buffer("at", torch.tensor(0))

    def forward(self, gather, a, b, labels):
        q, k = self.query(a), self.key(b)
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], 1)
        with torch.no_grad():
            keys = gather(k)
            places = (self.at + torch.arange(len(keys))) % 24
            self.queue[places], self.inputs[places] = keys, gather(a)
            self.at += len(keys)
        return F.cross_entropy(logits, torch.zeros_like(labels))


class Large(SimClr):
    def forward(self, gather, a, b, labels):
        z = self.net(a)
        wide = gather(z.repeat(1, 12_000) * torch.linspace(0, 1, 48_000))  # 4 MB
        return (z * wide.tanh().mean(0).view(-1, 4).mean(0)).mean()


class Normed(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first = nn.BatchNorm1d(6, affine=False)
        self.block = nn.Sequential(
            nn.Linear(6, width, bias=False),
            nn.BatchNorm1d(width, momentum=None),
            nn.ReLU(inplace=True),
            nn.Linear(width, 12),
            nn.Unflatten(1, (2, 2, 3)),
            nn.BatchNorm2d(2),
            nn.Flatten(),
        )
        self.head = nn.Sequential(nn.BatchNorm1d(12, track_running_stats=False), nn.Linear(12, 3))

    def features(self, x):
        return self.block(x)

    def forward(self, gather, a, b, labels):
        return F.cross_entropy(self.head(self.features(self.first(a))), labels)


class Checkpointed(Normed):
    def features(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class Reentrant(Normed):
    def features(self, x):
        return checkpoint(self.block, x.requires_grad_(), use_reentrant=True)


class Penalised(SimClr):
    """The gradient of a loss that all workers have whole, with respect to each one's rows."""

    def forward(self, gather, a, b, labels):
        a.requires_grad_()
        z = gather(self.net(a))
        (slope,) = torch.autograd.grad((z @ z.T).logsumexp(1).mean(), a, create_graph=True)
        return (slope * len(a) / len(z)).square().sum(1).mean()


class NormedPenalty(Normed):
    """The gradient of a sum over each worker's own rows, through batch norm."""

    def __init__(self):
        super().__init__()
        self.block[1].eps = self.block[5].eps = 0.5  # or two rows would have a huge gradient

    def forward(self, gather, a, b, labels):
        a = a.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.block(a).tanh().sum(), a, create_graph=True)
        return slope.square().mean()


CASES = [SimClr, Clip, LocalAnchors, Dice, Selected, SometimesUsed, MoCo, Large, Penalised]
CASES += [Normed, Checkpointed, Reentrant, NormedPenalty]
NAMES = [case.__name__ for case in CASES]


def build(names, width=None):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(ROWS, 6), torch.randn(ROWS, 6), torch.randint(3, [ROWS]))
    sized = {"SimClr": [width], "Normed": [width]} if width else {}
    model = nn.ModuleDict({name: globals()[name](*sized.get(name, [])) for name in names})
    stepped = [each for each in model.parameters() if each.requires_grad]
    return model, torch.optim.SGD(stepped, 0.003, momentum=0.9), DataLoader(data, BATCH)


@pytest.fixture(autouse=True)
def default_dtype():
    before = torch.get_default_dtype()
    yield
    torch.set_default_dtype(before)


def plain(names, width=None, skipped=(), every=1):
    model, optimizer, loader = build(names, width)
    batches = [batch for number, batch in enumerate([*loader, *loader]) if number not in skipped]
    for number, batch in enumerate(batches, 1):
        sum(case(lambda rows: rows, *batch) for case in model.values()).backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def train(names, width=None, fault=None, skipped=(), every=1):
    mine = faults.Fault(*fault[1:], "kill") if fault and fault[0] == address() else None
    model, optimizer, loader = build(names, width)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    run, count = paceline.join(model, optimizer), 0
    for epoch in run.epochs(2):
        for number, batch in enumerate(run.batches(loader), 4 * epoch):
            mine and mine.reached("top")
            if run.rank == 1 and number in skipped:
                continue
            count += 1
            with run.no_sync() if count % every else nullcontext():
                loss = sum(case(run.gather, *batch) for case in model.values())
                mine and mine.reached("forward")
                loss.backward()
            mine and mine.reached("backward")
            if count % every == 0:
                optimizer.step()
                optimizer.zero_grad()
    assert count == 8 - len(skipped)
    return model.state_dict()


def train_with_run_step(names, width=None, fault=None, **options):
    mine = faults.Fault(*fault[1:], "kill") if fault and fault[0] == address() else None
    model, optimizer, loader = build(names, width)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    run = paceline.join(model, optimizer, **options)
    for batch in run.batches(loader, epochs=2):
        loss = sum(case(run.gather, *batch) for case in model.values())
        mine and mine.reached("forward")
        loss.backward()
        run.step(loss, rows=len(run.gather(batch[2])))
    assert run.steps == 8 and run.metrics["rows"] == pytest.approx((33 * 11 + 2 * 2) / ROWS)
    return model.state_dict()


def assert_exact(run, expected, atol=1e-10):
    first, *others = run.finished().results.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert list(first) == list(expected)
    torch.testing.assert_close(first, expected, rtol=0, atol=atol)
    if "MoCo.inputs" in first:
        assert torch.equal(first["MoCo.inputs"], expected["MoCo.inputs"])


@pytest.mark.parametrize("hosts", ["aa", "aab", "aaa", "ab", "abc"])
def test_gathered_losses_and_sync_batch_norm_are_those_of_one_process(tmp_path, hosts):
    """Between hosts, the wide layers' gradients leave while backward has collectives to come."""
    run = launch(tmp_path, train, len(hosts), hosts=hosts, names=NAMES, width=2000)
    assert_exact(run, plain(NAMES, 2000))
    shares = [[each["samples"] for each in e["contributions"]] for e in run.events("update")]
    assert len(set(shares[1])) > 1 and shares[3] == [2]


@pytest.mark.parametrize("hosts", ["aaa", "ab"])
def test_a_script_that_calls_run_step_may_gather_too(tmp_path, hosts):
    names = ["LocalAnchors", "MoCo", "Normed"]
    run = launch(tmp_path, train_with_run_step, len(hosts), hosts=hosts, names=names)
    assert_exact(run, plain(names))


@pytest.mark.parametrize(
    ("function", "hosts", "fault"),
    [
        (train, "aaa", (1, "forward", 2)),
        (train, "aa", (0, "top", 4)),
        (train, "aaa", (2, "backward", 2)),
        (train_with_run_step, "aaa", (0, "forward", 3)),
        (train, "abc", (1, "on the wire", 4)),
        *[(train, "aab", (2, "after the header", n)) for n in (40, 54, 68)],
        *[(train, "aaa", (0, "before the header", n)) for n in (43, 57, 71)],
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_a_batch_that_loses_a_worker_is_redone_whole(tmp_path, function, hosts, fault):
    names = ["SimClr", "MoCo", "Large", "Checkpointed", "Normed"]
    arguments = {"names": names, "width": 2000, "fault": fault}
    run = launch(tmp_path, function, len(hosts), hosts=hosts, **arguments)
    assert_exact(run, plain(names, 2000))
    assert faults.fired(tmp_path) == [fault[0]]
    assert [event["samples"] for event in run.events("epoch")] == [ROWS] * 2


def train_on_local_data(fault):
    mine = faults.Fault(*fault[1:], "kill") if fault[0] == address() else None
    model, optimizer, loader = build(["LocalAnchors"])
    run = paceline.join(model, optimizer)
    own = [[column[run.rank :: 3].clone() for column in batch] for batch in list(loader)[:3]]
    for a, b, labels in run.batches(own, local=True):
        loss = model["LocalAnchors"](run.gather, a.mul_(2), b, labels)
        mine and mine.reached("forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("lost_in", [2, 3])
def test_the_survivors_redo_their_local_batches(tmp_path, lost_in):
    model, optimizer, loader = build(["LocalAnchors"])
    for number, (a, b, _) in enumerate(list(loader)[:3], 1):
        rows = [row for row in range(BATCH) if number < lost_in or row % 3 != 1]
        model["LocalAnchors"](lambda rows: rows, 2 * a[rows], b[rows], None).backward()
        optimizer.step()
        optimizer.zero_grad()
    run = launch(tmp_path, train_on_local_data, 3, fault=(1, "forward", lost_in))
    assert_exact(run, model.state_dict())
    assert faults.fired(tmp_path) == [1]


def test_a_worker_may_continue_and_gradients_may_be_put_off(tmp_path):
    arguments = {"names": ["LocalAnchors", "SimClr"], "width": 4000, "skipped": [2, 5], "every": 2}
    assert_exact(launch(tmp_path, train, 2, hosts="ab", **arguments), plain(**arguments))


def test_a_codec_leaves_gathered_rows_alone(tmp_path):
    names = ["LocalAnchors", "MoCo", "Normed"]
    run = launch(tmp_path, train, 2, "--compress", "fp16", hosts="ab", names=names)
    assert_exact(run, plain(names), atol=1e-3)


def test_without_a_launcher_nothing_changes():
    names = ["SimClr", "Normed"]
    torch.testing.assert_close(train(names), plain(names), rtol=0, atol=0)


def misused(how):
    model, optimizer, loader = build(["SimClr"])
    run = paceline.join(model, optimizer)
    for a, _, _ in run.batches(loader):
        z = model["SimClr"].net(a)
        if how == "widths":
            run.gather(z[:, : 2 + run.rank])
        elif how == "only one" and run.is_main:
            run.gather(z)
        z.mean().backward()
        run.step(0.0)
        if how == "late":
            run.gather(z)


@pytest.mark.parametrize(
    ("how", "phrases"),
    [
        ("widths", ["float64 [rows, 2] at test_gather.py", "float64 [rows, 3]", "Pad other"]),
        ("only one", ["worker 0: ", "is in run.gather", "worker 1: ", "is in backward()"]),
        ("late", ["run.gather came after run.step"]),
    ],
)
def test_workers_that_gather_differently_are_told_where(tmp_path, how, phrases):
    launch(tmp_path, misused, 2, how=how).failed_with(*phrases)


def test_a_body_that_runs_on_pieces_is_refused(tmp_path):
    run = launch(tmp_path, train, 2, "--strategy", "sync:via=server", names=["Dice"])
    run.failed_with("run.gather needs all rows", "sync:via=server", "Use the default sync")


@pytest.mark.parametrize(("name", "user"), [("Dice", "run.gather"), ("Normed", "SyncBatchNorm")])
def test_micro_batches_are_refused(name, user):
    with pytest.raises(paceline.UsageError, match=f"{user} needs all rows.*micro_batch="):
        train_with_run_step([name], micro_batch=4)


@pytest.mark.parametrize("value", [torch.tensor(1.0), [torch.ones(2)], torch.ones(2).to_sparse()])
def test_only_a_dense_tensor_has_rows(value):
    model, optimizer, _ = build(["Dice"])
    with paceline.join(model, optimizer) as run, pytest.raises(paceline.UsageError, match="takes"):
        run.gather(value)


def compiled():
    """The model has been compiled before `join` too, with torch's own `forward`."""
    model, optimizer, loader = build(["Normed", "LocalAnchors"])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    cases = [torch.compile(case, backend="aot_eager", dynamic=True) for case in model.values()]
    before = copy.deepcopy(model.state_dict())
    cases[0](None, *next(iter(loader)))
    model.load_state_dict(before)
    run = paceline.join(model, optimizer)
    for batch in run.batches(loader, epochs=2):
        cases[0](None, *batch).backward()
        cases[1](run.gather, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_under_torch_compile(tmp_path):
    assert_exact(launch(tmp_path, compiled, 2), plain(["Normed", "LocalAnchors"]))


def scaled():
    """The third batch overflows."""
    model, optimizer, loader = build(["Normed"])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2)
    run, scales = paceline.join(model, optimizer, scaler=scaler), []
    for number, (a, b, labels) in enumerate(run.batches(loader, epochs=2)):
        loss = model["Normed"](None, a * (torch.inf if number == 2 else 1), b, labels)
        scaler.scale(loss).backward()
        scales.append(scaler.get_scale())
        run.step(loss)
    return model.state_dict(), scales


def test_run_step_drops_a_batch_that_overflows_and_lowers_the_scale(tmp_path):
    expected = plain(["Normed"], skipped=[2])
    for state, scales in launch(tmp_path, scaled, 2).finished().results.values():
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-10)
        assert scales == [1024, 1024, 2048, 1024, 1024, 2048, 2048, 4096]


def with_plain_batch_norm(form):
    """Only the first layer has the same input as in one process. The rows are sorted."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    x = torch.randn(150, 2, 3) + torch.arange(150.0)[:, None, None] % 50 / 10
    layers = [nn.BatchNorm1d(2), nn.BatchNorm1d(6, momentum=None)]
    model = nn.ModuleList(layers)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(x, 50)
    run, sizes = paceline.join(model, optimizer) if form else None, set()
    if run:
        report_seconds_a_row(run, 1, 3)
    for rows in run.batches(loader, epochs=12) if run else [*loader] * 12:
        sizes.add(len(rows))
        (model[0](rows).square().mean() + model[1](rows.flatten(1)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_buffers()), sizes


@pytest.mark.parametrize("flags", [(), ("--compress", "fp16")], ids=["plain", "coded"])
def test_plain_batch_norm_has_enough_rows_and_the_whole_batchs_statistics(tmp_path, flags):
    run = launch(tmp_path, with_plain_batch_norm, 2, *flags, form="script").finished()
    for buffers, _ in run.results.values():
        torch.testing.assert_close(buffers, with_plain_batch_norm(None)[0], rtol=0, atol=1e-10)
    assert 16 <= min(run.results[1][1]) < 20
