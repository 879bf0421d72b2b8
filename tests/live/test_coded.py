"""`sync` through a codec over allreduce, against plain PyTorch that follows the run's log."""

import dataclasses
import json
import math
from collections import defaultdict

import pytest
import torch
from codec_levels import nearest_levels
from exchange.gloo_as_nccl import Coalescing
from live import cases
from live.launching import address, launch
from sim.simulating import machines, simulate
from torch import nn

import paceline
from paceline.api import joining
from paceline.codecs.collective import PowerSGD
from paceline.comm import nccl
from paceline.comm.communicator import Communicator
from paceline.optim.low_rank import LowRank, wire_bytes

EVEN = ("--strategy", "sync:balance=false")


def sgd(weight_decay=0.0):
    model = cases.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=weight_decay)
    return cases.Case(model, [optimizer], cases.shuffled())


def decaying():
    return sgd(weight_decay=0.05)


def small_batches():
    return dataclasses.replace(sgd(), loader=cases.shuffled(cases.points(65), batch_size=5))


def normed():
    """Buffers of both kinds, and a convolution whose weights are not contiguous."""
    layers = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.BatchNorm2d(8), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3))
    model = model.double().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return cases.Case(model, [optimizer], cases.shuffled(cases.points(42), batch_size=14))


def branches():
    model = cases.Branches(width=12).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return cases.Case(model, [optimizer], cases.shuffled(batch_size=8))


def build(name):
    if name not in globals():
        return cases.build(name)
    torch.manual_seed(0)
    return globals()[name]()


def train(name, at=lambda place, run: None):
    case = build(name)
    with paceline.join(case.model, case.optimizers, **case.options) as run:
        for _ in run.epochs(2):
            for batch in run.batches(case.loader):
                loss = case.loss(case.model, batch)
                at("forward", run)
                loss.backward()
                at("backward", run)
                run.step(loss)
    return case.model.state_dict()


class Dense:
    """From the leases of a round, each a worker, a share and a gradient, to the mean gradient."""

    def __init__(self):
        self.errors = defaultdict(dict)  # by worker, then by tensor
        self.workers = 0

    def mean(self, index, leases):
        return sum(self.sent(worker, index, share * g) for worker, share, g in leases)

    def sent(self, worker, index, gradient):
        return gradient


class TopK(Dense):
    def __init__(self, ratio):
        super().__init__()
        self.ratio = ratio

    def sent(self, worker, index, gradient):
        total = gradient + self.errors[worker].get(index, 0)
        k = math.ceil(self.ratio * total.numel())
        least = total.abs().flatten().topk(k).values[-1]
        sent = (total * (total.abs() >= least)).float().double()
        self.errors[worker][index] = total - sent
        return sent


class BF16(Dense):
    """Three workers or more round their sum again."""

    def mean(self, index, leases):
        mean = sum(share * self.sent(worker, index, g) for worker, share, g in leases)
        return self.sent(None, index, mean) if self.workers > 2 else mean

    def sent(self, worker, index, gradient):
        return gradient.float().bfloat16().double()


class Quantized(Dense):
    """With 4 bits, for tensors of one stretch. Whoever owns it feeds back the error of the sum."""

    def mean(self, index, leases):
        mean = super().mean(index, leases)
        return self.sent("owner", index, mean) if self.workers > 2 else mean

    def sent(self, worker, index, gradient):
        total = gradient + self.errors[worker].get(index, 0)
        sent = nearest_levels(total.float().flatten(), 4).double().view_as(total)
        self.errors[worker][index] = total - sent
        return sent


class Power(Dense):
    """As in the paper, with Gram-Schmidt. If `pooled`, as one worker that has the whole batch."""

    def __init__(self, rank, pooled=False):
        super().__init__()
        self.rank, self.pooled, self.q = rank, pooled, {}

    def mean(self, index, leases):
        shape = leases[0][2].shape
        rows, columns = shape[0], shape[1:].numel()
        if self.rank * (rows + columns) >= rows * columns:
            return super().mean(index, leases)
        if index not in self.q:
            generator = torch.Generator().manual_seed(index)
            self.q[index] = torch.randn(self.rank, columns, generator=generator, **cases.DOUBLE).T
        m = {worker: errors[index] for worker, errors in self.errors.items() if index in errors}
        for worker, share, gradient in leases:
            worker = None if self.pooled else worker
            m[worker] = m.get(worker, 0) + share * gradient.reshape(rows, columns)
        p = sum(m.values()) @ self.q[index]
        for column in range(self.rank):
            p[:, column] -= p[:, :column] @ (p[:, :column].T @ p[:, column])
            length = p[:, column].norm()
            p[:, column] *= 1 / length if length > 1e-13 else 0  # the matrix has a lower rank
        q = sum(m.values()).T @ p
        self.q[index] = torch.where(q.any(0), q / q.norm(dim=0), self.q[index])
        for worker, own in m.items():
            self.errors[worker][index] = own - p @ p.T @ own
        return (p @ q.T).reshape(shape)


def log_of(run):
    lines = (run.folder / "run" / "events.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def replay(name, log, scheme):
    case = build(name)
    model, parameters = case.model, list(case.model.parameters())
    for event in log:
        if event["event"] == "start":
            scheme.workers = event["workers"]
        if event["event"] == "pass":
            batches = list(case.loader)
        if event["event"] == "lost":
            scheme.errors.pop(event["worker"], None)
            scheme.workers -= 1
        if event["event"] != "update":
            continue
        total = sum(lease["weight"] for lease in event["contributions"])
        leases, before = defaultdict(list), [buffer.clone() for buffer in model.buffers()]
        after = [torch.zeros_like(buffer) for buffer in before]
        for lease in event["contributions"]:
            (number, start, stop), share = lease["span"], lease["weight"] / total
            case.loss(model, [part[start:stop] for part in batches[number]]).backward()
            for index, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    leases[index].append((lease["worker"], share, parameter.grad))
                parameter.grad = None
            for buffer, old, new in zip(model.buffers(), before, after, strict=True):
                new.copy_(new + share * buffer if buffer.is_floating_point() else buffer)
                buffer.copy_(old)
        for buffer, new in zip(model.buffers(), after, strict=True):
            buffer.copy_(new)
        for index, terms in leases.items():
            parameters[index].grad = scheme.mean(index, terms)
        if clip_norm := case.options.get("clip_norm"):
            nn.utils.clip_grad_norm_(parameters, clip_norm)
        for optimizer in case.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if "batch_scheduler" in case.options:
            case.options["batch_scheduler"].step()
    return model.state_dict()


def assert_explained(run, name, scheme, tolerance=1e-9):
    """All workers have the same bits, and the scheme leads to them."""
    first, *others = run.results.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    expected = replay(name, log_of(run), scheme)
    torch.testing.assert_close(first, expected, rtol=tolerance, atol=tolerance)


def coded(folder, codec, workers, name, *flags, function=train, **arguments):
    flags = ("--compress", codec, *EVEN, *flags)
    return launch(folder, function, workers, *flags, name=name, **arguments).finished()


def test_top_k_that_keeps_everything_equals_dense(tmp_path):
    run = coded(tmp_path, "top-k:ratio=1", 3, "branches")
    assert_explained(run, "branches", Dense(), 1e-6)  # values travel as float32


@pytest.mark.parametrize("name", ["normed", "thin"])
def test_top_k_feeds_its_errors_back(tmp_path, name):
    assert_explained(coded(tmp_path, "top-k:ratio=0.125", 2, name), name, TopK(0.125))


def test_payloads_that_outgrow_a_plain_allreduce_are_summed_and_the_run_says_so(tmp_path):
    run = coded(tmp_path, "top-k:ratio=0.75", 5, "small_batches")
    assert_explained(run, "small_batches", TopK(0.75))
    assert f"5 workers, strategy {EVEN[1]}, codec top-k:ratio=0.75\n" in run.stderr
    assert run.stderr.count("would be faster without it") == 1
    dense = 8 * sum(parameter.numel() for parameter in sgd().model.parameters())
    for lease in run.events("update")[0]["contributions"]:
        assert lease["sent"] == 4 * dense  # so few go straight to each of the others


@pytest.mark.parametrize(("name", "workers"), [("normed", 3), ("branches", 4), ("sgd", 2)])
def test_a_dense_codec_rounds_each_share_and_beyond_two_workers_their_sum(tmp_path, name, workers):
    assert_explained(coded(tmp_path, "bf16", workers, name), name, BF16())


@pytest.mark.parametrize(("name", "workers"), [("branches", 4), ("normed", 2)])
def test_quantize_feeds_back_the_errors_of_each_share_and_of_their_sum(tmp_path, name, workers):
    assert_explained(coded(tmp_path, "quantize", workers, name), name, Quantized())


def broad():
    model = cases.mlp(300)
    return cases.Case(model, [torch.optim.SGD(model.parameters(), 0.1)], cases.shuffled())


@pytest.mark.parametrize(
    ("codec", "width"), [("fp16", 2), ("fixed:rounding=nearest", 1), ("quantize:bits=8", 1.02)]
)
def test_a_dense_codec_sends_less_than_two_payloads_as_simulated(tmp_path, codec, width):
    run = coded(tmp_path, codec, 5, "broad")
    simulated = simulate(tmp_path, lambda: train("broad"), machines(5), EVEN[1], compress=codec)
    torch.testing.assert_close(run.results[0], simulated.finished().result, rtol=0, atol=1e-12)
    payload = width * sum(parameter.numel() for parameter in broad().model.parameters())
    for each in (run, simulated):
        for lease in each.events("update")[0]["contributions"]:
            assert lease["sent"] == pytest.approx(2 * payload * 4 / 5, rel=0.03)


@pytest.mark.parametrize(("name", "weight_decay"), [("sgd", 0.0), ("decaying", 0.05)])
def test_dgc_applies_momentum_only_once(tmp_path, name, weight_decay):
    run = coded(tmp_path, "dgc:ratio=1,mask=true", 2, name)
    case = build(name)
    velocities = defaultdict(float)
    for batch in [batch for _ in range(2) for batch in case.loader]:
        case.loss(case.model, batch).backward()
        for index, p in enumerate(case.model.parameters()):
            # All is sent, so masking stops all momentum but the weight decay's.
            velocities[index] = 0.9 * velocities[index] + weight_decay * p.data
            p.data -= 0.1 * (p.grad + velocities[index])
            p.grad = None
    torch.testing.assert_close(run.results[0], run.results[1], rtol=0, atol=0)
    torch.testing.assert_close(run.results[0], case.model.state_dict(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "workers"), [("momentum", 3), ("normed", 3), ("branches", 2)])
def test_powersgd_on_unequal_shares_equals_one_worker(tmp_path, name, workers):
    run = coded(tmp_path, "powersgd:rank=2", workers, name)
    assert_explained(run, name, Power(2, pooled=True), 1e-7)


def thin():
    """Three classes, so no gradient has a rank above two."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 3)).double()
    return cases.Case(model, [cases.SignMomentum(model.parameters())], cases.shuffled())


def test_powersgd_is_exact_within_its_rank(tmp_path):
    run = coded(tmp_path, "powersgd:rank=4", 3, "thin", "--strategy", "sync:algorithm=butterfly")
    assert_explained(run, "thin", Dense())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_single_process_form_of_powersgd_follows_the_paper(dtype):
    torch.manual_seed(0)
    low_rank, paper = LowRank(PowerSGD(rank=2)), Power(2)
    shapes = [(9, 71), (9,), (6, 2, 2, 2), (2, 3)]
    for _ in range(5):
        gradients = {i: torch.randn(shape, **cases.DOUBLE) for i, shape in enumerate(shapes)}
        expected = {i: paper.mean(i, [(0, 1.0, g)]) for i, g in gradients.items()}
        gradients = {i: g.to(dtype) for i, g in gradients.items()}
        gradients[2] = gradients[2].contiguous(memory_format=torch.channels_last)
        low_rank.compress(gradients)
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-4, check_dtype=False)
    assert wire_bytes(PowerSGD(rank=2), shapes) == 4 * (2 * 80 + 9 + 2 * 14 + 6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e25])
def test_powersgd_recovers_from_zeros_at_any_scale_and_under_autocast(scale):
    torch.manual_seed(0)
    low_rank, zeros = LowRank(PowerSGD(rank=2)), torch.zeros(12, 10)
    low_rank.compress({0: zeros})
    assert not zeros.any()
    for _ in range(3):
        gradient = torch.randn(12, 2) @ torch.randn(2, 10) * scale
        gradient[:2] = 0
        sent = gradient.clone()
        with torch.autocast("cpu"):
            low_rank.compress({0: sent})
        torch.testing.assert_close(sent, gradient, rtol=0, atol=1e-3 * scale)


def train_as_if_on_gpus(name):
    """Gloo stands in for NCCL, and the mesh refuses to carry a payload."""
    groups, site = [], joining._site

    def form_group(store, position, size, device):
        groups.append(Coalescing(torch.distributed.FileStore("store"), position, size))
        return groups[-1]

    def send(self, *arguments, send=Communicator._send):
        assert not self.nccl
        return send(self, *arguments)

    nccl.form_group, Communicator._send = form_group, send
    joining._site = lambda *arguments: site(*arguments)._replace(gpu=f"gpu-{address()}")
    weights = train(name)
    assert len(groups) == 1
    return weights


@pytest.mark.parametrize(("codec", "scheme"), [("bf16", BF16()), ("powersgd:rank=1", Power(1))])
def test_a_codec_goes_through_nccl(tmp_path, codec, scheme):
    run = coded(tmp_path, codec, 3, "normed", function=train_as_if_on_gpus)
    assert_explained(run, "normed", scheme)
