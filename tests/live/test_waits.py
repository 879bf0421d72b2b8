"""How often a steady step waits for a GPU, counted on a stand-in for one and on a real one.

A wait *drains* the GPU if it leaves that with nothing to do. One for the forward pass does not, if
the backward pass has been queued.
"""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from integrations import running
from live import stand_in_gpu
from live.launching import address, launch
from live.test_without_gpus import EVEN, pretend_to_have_nccl
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.worker import placement
from paceline.worker.cutting import check

ROWS, BATCHES, WIDTH = 32, 13, 112  # the gradient has too many bytes for a header
STEADY = range(8, 11)  # the first steps are checked in full, and every 16th compares the weights
OWN, RUN_STEP = "own", "run.step"


class Model(nn.Module):
    """Its loss does not depend on the batch norm, so plain PyTorch is the oracle for any shares."""

    def __init__(self):
        super().__init__()
        layers = [nn.Linear(8, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(3))]
        self.layers = nn.ModuleList([*layers, nn.Linear(WIDTH, 3)])
        self.norm = nn.BatchNorm1d(8, affine=False)
        self.register_buffer("constant", torch.ones(1 << 17))

    def forward(self, x):
        self.norm(x)
        for layer in self.layers:
            x = layer(x.tanh())
        return x


def masked_mean(logits, labels):
    mask = labels >= 0
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def build(device, spoilt):
    """Only the device knows what a loss is a mean over, and once that is nothing on worker 0."""
    torch.manual_seed(0)
    model, count = Model().double(), BATCHES * ROWS
    x, labels = torch.randn(count, 8, dtype=torch.float64), torch.randint(4, (count,))
    labels[labels == 3] = labels[6 * ROWS : 6 * ROWS + ROWS // 2] = -100
    if spoilt:
        x[7 * ROWS - 1], labels[7 * ROWS - 1] = torch.nan, 0
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1, 0.9, weight_decay=0.1)
    return model, optimizer, DataLoader(TensorDataset(x, labels), ROWS)


def backward(model, batch, masked, edits):
    x, labels = (each.to(model.constant.device, non_blocking=True) for each in batch)
    loss = (masked_mean if masked else F.cross_entropy)(model(x), labels)
    loss.backward()
    if edits:
        model.layers[-1].weight.grad.data.zero_()
    return loss


def outcome(model):
    return {name: each.detach().cpu() for name, each in model.named_parameters()}


def plain(spoilt=False, masked=False, edits=False):
    model, optimizer, loader = build("cpu", spoilt)
    for batch in loader:
        if backward(model, batch, masked, edits).isfinite():
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        optimizer.zero_grad()
    return outcome(model)


def check_only_the_first_steps():
    """The clock decides when the loss is checked again."""
    check._THRIFT = check._THRIFT_AFTER_CHANGE = 1e12


def loop(device, form, waits, spoilt=False, masked=False, edits=False):
    check_only_the_first_steps()
    (model, optimizer, loader), marks = build(device, spoilt), []
    with paceline.join(model, optimizer, clip_norm=0.5) as run:
        for batch in run.batches(loader):
            marks.append(len(waits))
            loss = backward(model, batch, masked, edits)
            if form == RUN_STEP:
                run.step(loss, twice=2 * loss)
            else:
                optimizer.step()
                optimizer.zero_grad()
    steps = [waits[marks[step] : marks[step + 1]] for step in STEADY]
    return {"weights": outcome(model), "steps": steps, "metrics": run.metrics}


def on_the_stand_in(form, nccl=False, keeps_up=False, solo=False, **options):
    device, results = stand_in_gpu.install() if address() >= 0 else "cpu", {}  # or it is a server
    stand_in_gpu.keeps_up = keeps_up
    if nccl:
        pretend_to_have_nccl()
    if solo:
        place, placement.current = placement.current, None
        results["solo"] = loop(device, form, stand_in_gpu.waits, **options)
        placement.current = place
    results["launched"] = loop(device, form, stand_in_gpu.waits, **options)
    for result in results.values():
        result["steps"] = [[each._asdict() for each in step] for step in result["steps"]]
    return results


def results_of(folder, hosts, *flags, oracle=True, **options):
    run = launch(folder, on_the_stand_in, len(hosts), *EVEN, *flags, hosts=hosts, **options)
    results = [each for worker in run.finished().results.values() for each in worker.values()]
    assert len(results) == len(hosts) + options.get("solo", 0)
    expected = plain(**{k: v for k, v in options.items() if k in ("spoilt", "masked", "edits")})
    for result in results if oracle else ():
        torch.testing.assert_close(result["weights"], expected, rtol=1e-9, atol=1e-11)
        if options["form"] == RUN_STEP and len(hosts) == 1:
            assert result["metrics"]["twice"] == pytest.approx(2 * result["metrics"]["loss"])
    return results


def assert_waits(results, draining, others):
    for step in [step for result in results for step in result["steps"]]:
        drains = [each["drains"] for each in step]
        assert (drains.count(True), drains.count(False)) == (draining, others), step


def test_alone_a_script_that_steps_by_itself_never_drains_the_gpu(tmp_path):
    """Under a launcher it reads the loss, once the backward pass has been queued."""
    solo, launched = results_of(tmp_path, "a", form=OWN, solo=True)
    assert_waits([solo], draining=0, others=0)
    assert_waits([launched], draining=0, others=1)
    assert solo["metrics"] == pytest.approx(launched["metrics"])


def test_alone_run_step_waits_only_to_learn_whether_the_gradient_is_finite(tmp_path):
    results = results_of(tmp_path, "a", form=RUN_STEP, solo=True, spoilt=True)
    assert_waits(results, draining=1, others=0)


@pytest.mark.parametrize("masked", [False, True], ids=["cross-entropy", "masked"])
@pytest.mark.parametrize("form", [OWN, RUN_STEP])
def test_on_nccl_a_step_waits_for_the_end_of_backward_and_for_the_sum(tmp_path, form, masked):
    """The first is for what goes in the header: the buffers, or whether the gradient is finite."""
    results = results_of(tmp_path, "aa", form=form, nccl=True, masked=masked)
    assert_waits(results, draining=2, others=1 + masked)


@pytest.mark.parametrize("keeps_up", [False, True], ids=["behind", "keeping-up"])
@pytest.mark.parametrize(
    ("form", "flags"),
    [
        pytest.param(OWN, (), id="own"),
        pytest.param(RUN_STEP, (), id="run.step"),
        pytest.param(RUN_STEP, ("--strategy", "sync:via=server,balance=false"), id="servers"),
    ],
)
def test_through_host_memory_backward_makes_no_blocking_copy(tmp_path, form, flags, keeps_up):
    results = results_of(tmp_path, "ab", *flags, form=form, keeps_up=keeps_up)
    for step in [step for result in results for step in result["steps"]]:
        assert not [each for each in step if each["in_backward"]]
        assert sum(each["drains"] for each in step) <= 4, step


@pytest.mark.parametrize("nccl", [False, True], ids=["links", "nccl"])
def test_a_gradient_that_has_left_may_be_edited_or_not_finite(tmp_path, nccl):
    results_of(tmp_path, "ab", form=RUN_STEP, nccl=nccl, edits=True, spoilt=True)


def beside_one_on_the_cpu():
    return loop(stand_in_gpu.install() if address() else "cpu", OWN, [])["weights"]


def test_a_gpu_and_a_cpu_may_be_the_two_workers_of_a_host(tmp_path):
    """Two on the CPU read each other's terms in place, and so both must know whether they are."""
    results = (
        launch(tmp_path, beside_one_on_the_cpu, 2, *EVEN, "--timeout", "20s").finished().results
    )
    torch.testing.assert_close(results, dict.fromkeys(range(2), plain()), rtol=1e-9, atol=1e-11)


def framework(name):
    device, marks = stand_in_gpu.install(), []
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    pretend_to_have_nccl()
    check_only_the_first_steps()
    register_optimizer_step_post_hook(lambda *_: marks.append(len(stand_in_gpu.waits)))
    main = running.script(name)
    if name == "causal":
        main(
            use_cpu=False,
            logging_steps=100,
            per_device_train_batch_size=3,
            eval_strategy="no",
            num_train_epochs=1,
            dataloader_pin_memory=False,
        )
    else:
        quiet = {"log_every_n_steps": 100, "callbacks": [], "enable_checkpointing": False}
        main(
            accelerator="auto",
            strategy=lightning_strategy(device),
            max_epochs=1,
            batch_size=6,
            limit_val_batches=0,
            **quiet,
        )
    return [each._asdict() for each in stand_in_gpu.waits[marks[9] : marks[10]]]


def lightning_strategy(device):
    from lightning.pytorch import accelerators, strategies

    class Accelerator(accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    return strategies.SingleDeviceStrategy(device, Accelerator())


@pytest.mark.parametrize(("workers", "draining"), [(1, 0), (2, 1)])
@pytest.mark.parametrize("name", ["causal", "lit"])
def test_a_framework_adds_only_the_wait_for_the_sum(tmp_path, name, workers, draining):
    pytest.importorskip("accelerate" if name == "causal" else "lightning")
    run = launch(tmp_path, framework, workers, *EVEN, cold=True, name=name)
    for step in run.finished().results.values():
        assert_waits([{"steps": [[each for each in step if each["ours"]]]}], draining, others=1)


def with_a_scaler():
    device, waits, marks = stand_in_gpu.install(), stand_in_gpu.waits, []
    (model, optimizer, loader), scaler = build(device, False), torch.amp.GradScaler("gpu")
    with paceline.join(model, optimizer, scaler=scaler, clip_norm=0.5) as run:
        for batch in run.batches(loader):
            marks.append(len(waits))
            x, labels = (each.to(device, non_blocking=True) for each in batch)
            run.step(run.backward(x, labels, loss_fn=F.cross_entropy))
    return outcome(model), [marks[step + 1] - marks[step] for step in STEADY]


def test_a_scaler_adds_no_wait_to_run_step(tmp_path):
    weights, counts = launch(tmp_path, with_a_scaler, 1).finished().results[0]
    torch.testing.assert_close(weights, plain(), rtol=1e-9, atol=1e-11)
    assert counts == [1] * len(STEADY)


def on_cuda(form):
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # which tells of all waits but those for an event
        result = loop("cuda", form, waits)
    torch.cuda.set_sync_debug_mode("default")
    return result | {"steps": [len(step) for step in result["steps"]]}


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "count"), [(OWN, 0), (RUN_STEP, 1)])
def test_a_real_gpu_is_drained_as_often_as_the_stand_in(tmp_path, monkeypatch, form, count):
    monkeypatch.setattr(check, "_THRIFT", check._THRIFT)
    monkeypatch.setattr(check, "_THRIFT_AFTER_CHANGE", check._THRIFT_AFTER_CHANGE)
    for result in on_cuda(form), launch(tmp_path, on_cuda, 1, form=form).finished().results[0]:
        torch.testing.assert_close(result["weights"], plain(), rtol=1e-7, atol=1e-9)
        assert result["steps"] == [count] * len(STEADY)
