"""Models on a GPU end as plain PyTorch does on that GPU. One is enough: the workers share it."""

import os
import re
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from live import cases, faults
from live.launching import address, launch
from live.test_loop import CLOSE, problem
from live.test_strategies import BATCH, replay
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.comm import nccl as backend
from paceline.comm.communicator import Communicator
from paceline.net.peer_state import LinkFailed
from paceline.state import devices

pytestmark = pytest.mark.gpu

SERVER = "sync:via=server"
NCCL = "nccl"

# strategy, servers, hosts. With NCCL for hosts, two workers each pretend to have their own GPU.
ALONE = ("sync", 1, "a")
IN_ONE_HOST = ("sync", 1, "aa")
OVER_LINKS = ("sync", 1, "aab")
OVER_NCCL = ("sync", 1, NCCL)
NEAR_SERVER = (SERVER, 1, "aa")
TWO_SHARDS = (SERVER, 2, "ab")  # worker 1 reaches them over TCP
SETTINGS = [ALONE, IN_ONE_HOST, OVER_LINKS, OVER_NCCL, NEAR_SERVER, TWO_SHARDS]


def pretend_to_have_a_gpu_alone():
    """NCCL refuses two ranks on one GPU of one machine. So it is told of several, on loopback."""
    os.environ.update(NCCL_HOSTID=f"host-{address()}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    real = torch.cuda.get_device_properties

    class Properties:
        uuid = f"gpu-{address()}"

        def __init__(self, device=None):
            self._real = real(device)

        def __getattr__(self, name):
            return getattr(self._real, name)

    torch.cuda.get_device_properties = Properties


def entry(target, nccl, arguments):
    groups, form = [], backend.form_group

    def noting_form(*args):
        groups.append(type(group := form(*args)).__name__)
        return group

    backend.form_group = noting_form
    if nccl:
        pretend_to_have_a_gpu_alone()
    result = globals()[target](**arguments)
    assert ("ProcessGroupNCCL" in groups) == nccl
    return result


def start(folder, function, setting, workers=2, cold=False, **arguments):
    strategy, servers, hosts = setting
    nccl, hosts = hosts == NCCL, "a" * workers if hosts == NCCL else hosts
    flags = ["--strategy", strategy, "--servers", servers]
    order = {"target": function.__name__, "nccl": nccl, "arguments": arguments}
    run = launch(folder, entry, len(hosts), *flags, hosts=hosts, cold=cold, **order)
    return run.finished()


def on_gpu(batch):
    if isinstance(batch, dict):
        return {key: value.cuda(non_blocking=True) for key, value in batch.items()}
    return [value.cuda(non_blocking=True) for value in batch]


def adam(**options):
    """The main worker edits the state between epochs, so that it travels in both directions."""
    model = cases.mlp().cuda()
    optimizer = torch.optim.AdamW(cases.decay_groups(model)[:1], **{"lr": 0.01} | options)
    optimizer.add_param_group({"params": [p for p in model.parameters() if p.dim() == 1]})
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    def between(epoch, is_main):
        schedule.step()
        if is_main and epoch == 0:
            optimizer.state[model[0].weight]["exp_avg"].zero_()

    loader = cases.shuffled(pin_memory=True)
    return cases.Case(model, [optimizer], loader, between=between, options={"clip_norm": 0.5})


class Recurrent(nn.Module):
    """cuDNN keeps an LSTM's weights, and their gradients, in one piece of memory."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 12, 2, batch_first=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 2))[0][:, -1])


def recurrent():
    model = Recurrent().double().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    return cases.Case(model, [optimizer], cases.shuffled(pin_memory=True, num_workers=1))


OWN_CASES = {
    "foreach": adam,
    "fused": lambda: adam(fused=True),
    "capturable": lambda: adam(capturable=True, lr=torch.tensor(0.01, device="cuda")),
    "recurrent": recurrent,
}


def build(name):
    torch.manual_seed(0)
    case = OWN_CASES[name]() if name in OWN_CASES else cases.build(name)
    case.model.cuda()
    return case


def snapshot(case):
    """With the devices, which `assert_close` compares too."""
    states = [optimizer.state_dict()["state"] for optimizer in case.optimizers]
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, states)


def plain_step(case, batch):
    case.loss(case.model, on_gpu(batch)).backward()
    if case.options.get("clip_norm"):
        nn.utils.clip_grad_norm_(case.model.parameters(), case.options["clip_norm"])
    for optimizer in case.optimizers:
        optimizer.step()
        optimizer.zero_grad()


def plain(name):
    case, states = build(name), []
    for epoch in range(cases.EPOCHS):
        for batch in case.loader:
            plain_step(case, batch)
            if "batch_scheduler" in case.options:
                case.options["batch_scheduler"].step()
        states.append(snapshot(case))
        case.between(epoch, True)
    return case.outcome() | {"states": states}


def train(name, planned=(), side_stream=False, how="kill"):
    case, states = build(name), []
    if planned:  # in the middle of backward, the script waits for sums that may never end
        case.model[0].weight.register_hook(lambda gradient: torch.cuda.synchronize())
    mine = [faults.Fault(place, n, how) for rank, place, n in planned if rank == address()]
    torch.cuda.synchronize()
    with (
        torch.cuda.stream(torch.cuda.Stream()) if side_stream else nullcontext(),
        paceline.join(case.model, case.optimizers, **case.options) as run,
    ):
        for epoch in run.epochs(cases.EPOCHS):
            for batch in run.batches(case.loader, weight=case.weight):
                loss = case.loss(case.model, on_gpu(batch))
                for fault in mine:
                    fault.reached("forward")
                if side_stream:  # the GPU falls far behind, so that a missing wait shows
                    torch.cuda._sleep(20_000_000)
                loss.backward()
                for fault in mine:
                    fault.reached("backward")
                run.step(loss)
            is_main = run.is_main
            states.append(snapshot(case))
            case.between(epoch, is_main)
    torch.cuda.synchronize()
    return case.outcome() | {"states": states}


def tolerance(name):
    """A capturable step corrects its bias in float32, which a server's step on the CPU does not."""
    return {"rtol": 1e-3, "atol": 1e-5} if name == "capturable" else {"rtol": 1e-7, "atol": 1e-9}


def assert_matches_plain(run, name):
    expected = plain(name)
    assert run.results
    for result in run.results.values():
        torch.testing.assert_close(result, expected, **tolerance(name))
    saved = load_file(run.folder / "run" / "model.safetensors", device="cuda")
    torch.testing.assert_close(saved, dict(expected["model"]), **tolerance(name))


@pytest.mark.parametrize("name", ["momentum", "branches", "sparse", "edits", "lars", *OWN_CASES])
def test_without_a_launcher(name):
    torch.testing.assert_close(train(name), plain(name), **tolerance(name))


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("name", ["wide_clipped", "branches", "capturable"])
def test_each_exchange(tmp_path, name, setting):
    run = start(tmp_path, train, setting, name=name)
    assert not [each for each in run.events("remark") if "NCCL" not in each["text"]]
    assert not run.events("lost")
    assert_matches_plain(run, name)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("momentum", ALONE),
        ("momentum", TWO_SHARDS),
        ("foreach", NEAR_SERVER),
        ("fused", OVER_NCCL),
        ("fused", TWO_SHARDS),
        ("recurrent", IN_ONE_HOST),
        ("recurrent", (SERVER, 1, "bb")),
        ("sparse", TWO_SHARDS),
        ("edits", IN_ONE_HOST),
        ("own_optimizer", ALONE),
        ("own_optimizer", OVER_NCCL),
        ("lars", OVER_LINKS),
        ("wide", ("sync:algorithm=ring", 1, "ab")),
        ("wide", ("sync:algorithm=ring", 1, NCCL)),
    ],
    ids=str,
)
def test_other_models_and_optimizers(tmp_path, name, setting):
    assert_matches_plain(start(tmp_path, train, setting, name=name), name)


@pytest.mark.parametrize("setting", [ALONE, OVER_LINKS, OVER_NCCL, TWO_SHARDS], ids=str)
def test_a_script_on_a_stream_of_its_own(tmp_path, setting):
    assert_matches_plain(start(tmp_path, train, setting, name="wide", side_stream=True), "wide")


@pytest.mark.parametrize(
    ("setting", "workers", "planned"),
    [
        (IN_ONE_HOST, 2, [(0, "backward", 6)]),
        (OVER_LINKS, 3, [(2, "on the wire", 9)]),
        (TWO_SHARDS, 2, [(0, "backward", 6)]),
        (OVER_NCCL, 2, [(1, "forward", 6)]),
        (OVER_NCCL, 3, [(0, "on the wire", 9)]),
    ],
    ids=str,
)
def test_a_worker_is_killed(tmp_path, setting, workers, planned):
    """Cold, so that what is left of a broken group meets the interpreter's exit."""
    setting = (f"{setting[0]}{',' if ':' in setting[0] else ':'}balance=false", *setting[1:])
    run = start(tmp_path, train, setting, workers, cold=True, name="wide", planned=planned)
    victims = [rank for rank, _, _ in planned]
    assert faults.fired(tmp_path) == [event["worker"] for event in run.events("lost")] == victims
    assert len(run.results) == workers - 1
    assert_matches_plain(run, "wide")


def blocked_by_a_frozen_peer():
    Communicator.on_failure = lambda *arguments: None  # as a frozen machine's links do not fail
    return train("wide", [(1, "forward", 6)], how="freeze")


def test_the_coordinators_verdict_frees_a_script_that_waits_for_the_gpu(tmp_path):
    flags = ["--strategy", "sync:balance=false", "--timeout", 10]
    order = {"target": "blocked_by_a_frozen_peer", "nccl": True, "arguments": {}}
    run = launch(tmp_path, entry, 2, *flags, cold=True, **order).finished()
    assert [event["worker"] for event in run.events("lost")] == [1]
    assert_matches_plain(run, "wide")


def with_locks_refused():
    """CUDA refuses to lock memory twice, as it may refuse for want of resources."""
    lock = devices.PageLocks.lock
    devices.PageLocks.lock = lambda *args: [lock(*args), lock(*args)]
    return train("momentum")


def test_memory_that_cannot_be_locked(tmp_path):
    assert_matches_plain(start(tmp_path, with_locks_refused, NEAR_SERVER), "momentum")


def relaxed():
    model, optimizer, loader = problem(count=200)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    with paceline.join(model.cuda(), optimizer, batch_scheduler=schedule, clip_norm=1.0) as run:
        for batch in run.batches(DataLoader(loader.dataset, BATCH), epochs=2):
            run.step(run.backward(*on_gpu(batch), loss_fn=F.cross_entropy))
    return model.cpu().state_dict()


@pytest.mark.parametrize("setting", [("async", 1, "aa"), ("async", 2, "ab")], ids=str)
def test_async_is_the_replay_of_its_log(tmp_path, setting):
    run = start(tmp_path, relaxed, setting)
    for weights in run.results.values():
        torch.testing.assert_close(weights, replay(run.events("update"), summed=False), **CLOSE)


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 1)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3))
    model.register_buffer("constant", torch.arange(5.0))
    model.to("cuda", torch.float64, memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(48, 2, 5, 5, **cases.DOUBLE), torch.randint(3, (48,)))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), DataLoader(data, 12)


def normalising():
    model, optimizer, loader = convolutional()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                run.step(run.backward(*on_gpu(batch), loss_fn=F.cross_entropy))
    return model.state_dict()


def normalised_in_pieces(count):
    """Each piece starts from the committed statistics, and theirs are averaged."""
    model, optimizer, loader = convolutional()
    for x, y in map(on_gpu, [*loader] * 2):
        pieces = []
        for part, labels in zip(x.chunk(count), y.chunk(count), strict=True):
            pieces.append({name: value.clone() for name, value in model.named_buffers()})
            output = torch.func.functional_call(model, pieces[-1], part)
            (F.cross_entropy(output, labels) / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, value in model.named_buffers():
            value.copy_(torch.stack([piece[name] for piece in pieces]).double().mean(0))
    return model.state_dict()


def test_batch_norm_without_a_launcher():
    torch.testing.assert_close(normalising(), normalised_in_pieces(1), **CLOSE)


@pytest.mark.parametrize("setting", [ALONE, IN_ONE_HOST, OVER_NCCL, TWO_SHARDS], ids=str)
def test_batch_norm(tmp_path, setting):
    setting = (f"{setting[0]}{',' if ':' in setting[0] else ':'}balance=false", *setting[1:])
    results = start(tmp_path, normalising, setting).results
    for result in results.values():
        torch.testing.assert_close(result, normalised_in_pieces(len(results)), **CLOSE)


def scaled_problem():
    model, _, loader = problem()
    optimizer = torch.optim.SGD(model.float().cuda().parameters(), lr=0.1, momentum=0.9)
    x, y = loader.dataset.tensors
    boost = torch.ones(len(x))
    boost[32] = 1e6  # one sample, and so one worker, overflows
    loader = DataLoader(TensorDataset(x.float(), y, boost), 16)
    return model, optimizer, loader, torch.amp.GradScaler("cuda", 1024.0, growth_interval=2)


def half_loss(model, x, y, boost):
    with torch.autocast("cuda", torch.float16):
        return (F.cross_entropy(model(x), y, reduction="none") * boost).mean()


def with_a_scaler():
    model, optimizer, loader, scaler = scaled_problem()
    with paceline.join(model, optimizer, scaler=scaler, clip_norm=0.5) as run:
        for batch in run.batches(loader):
            loss = half_loss(model, *on_gpu(batch))
            scaler.scale(loss).backward()
            run.step(loss)
    return {"model": model.state_dict(), "scale": scaler.get_scale(), "steps": run.steps}


@pytest.mark.parametrize("setting", [None, ALONE, IN_ONE_HOST, OVER_NCCL, TWO_SHARDS], ids=str)
def test_fp16_with_an_overflow(tmp_path, setting):
    results = start(tmp_path, with_a_scaler, setting).results if setting else {0: with_a_scaler()}
    model, optimizer, loader, scaler = scaled_problem()
    for batch in loader:
        scaler.scale(half_loss(model, *on_gpu(batch))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    for result in results.values():
        assert (result["scale"], result["steps"]) == (scaler.get_scale(), 4)
        torch.testing.assert_close(result["model"], model.state_dict(), rtol=0, atol=3e-4)
        torch.testing.assert_close(result["model"], results[0]["model"], rtol=0, atol=0)


def editing_weights():
    case = build("momentum")
    with paceline.join(case.model, case.optimizers) as run:
        for batch in run.batches(case.loader):
            loss = run.backward(*on_gpu(batch), loss_fn=F.cross_entropy)
            case.model[2].weight.data.mul_(0.5)
            run.step(loss)


def test_an_edit_of_the_weights_is_noticed(tmp_path):
    launch(tmp_path, editing_weights, 1).failed_with("changed the weights in the middle")


def waits_in_a_step(layers):
    blocks = [m for _ in range(layers) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
    model = nn.Sequential(*blocks).cuda()
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    with paceline.join(model, optimizer, clip_norm=0.1) as run:
        for x, y in map(on_gpu, run.batches(cases.shuffled(cases.points(64)))):
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                run.step(run.backward(x.float(), y, loss_fn=F.cross_entropy))
                torch.cuda.set_sync_debug_mode("default")
            counts.append(len(waits))
    return counts[2]


@pytest.mark.parametrize("setting", [None, ALONE, IN_ONE_HOST, OVER_NCCL, NEAR_SERVER], ids=str)
def test_a_step_does_not_wait_for_the_gpu_once_a_tensor(tmp_path, setting):
    if setting:
        waits = start(tmp_path, waits_in_a_step, setting, layers=20).results[0]
    else:
        waits = waits_in_a_step(20)
    assert 0 < waits < 20


def test_helpers_agree_with_their_plain_loops():
    these = [torch.rand(size, device="cuda") for size in (3, 0, 1 << 17, 5, 1 << 17, 1, 2)]
    these += [torch.tensor(n, device="cuda") for n in (1, 2)] + [torch.rand(2)]
    those = [tensor.clone() for tensor in these]
    for number in (3, 4, 8):
        those[number].view(-1)[-1] += 1
    those[6] = those[6][:1]
    expected = [not torch.equal(a, b) for a, b in zip(these, those, strict=True)]
    assert devices.differing(these, those) == expected
    halves = [torch.full((4,), 6e4, dtype=torch.float16, device="cuda"), these[1]]
    assert devices.total_norm(halves).item() == pytest.approx(12e4)


def test_an_nccl_group_of_one_sums_and_can_be_given_up(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    before, device = dict(os.environ), torch.device("cuda", 0)
    store = backend.Rendezvous(lambda key, value: store.deliver(key, value))
    group = backend.Nccl(store, lambda: backend.form_group(store, 0, 1, device), 60, device)
    group.connected.result()
    assert dict(os.environ) == before
    group.all_reduce(values := torch.arange(5.0, device="cuda"), None).result()
    assert values.tolist() == [0, 1, 2, 3, 4]
    assert [bytes(each) for each in group.all_to_all([memoryview(b"abc")])] == [b"abc"]
    group.abort()
    group.join()
    with pytest.raises(LinkFailed):
        group.all_reduce(values, None)


@pytest.mark.parametrize("flags", ["-n 2", "-n 2 --strategy async"])
def test_a_recipe(flags):
    recipe = "-m paceline.recipes.synthetic --seed 0 --epochs 3 --device cuda"
    command = [sys.executable, "-m", "paceline", "run", *flags.split(), *recipe.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"test accuracy: (\S+)%", done.stdout)[1]) > 40  # chance is 10
