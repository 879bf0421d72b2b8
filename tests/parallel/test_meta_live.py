"""Models that are built on the meta device and split, against the plain loop in float64."""

import copy
import os
import re
import signal
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live.launching import address, launch
from parallel.splitting import points
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.comm.communicator import Communicator
from paceline.errors import UsageError
from paceline.parallel.exchange import lane, sums
from paceline.parallel.exchange.borrowing import Lender
from paceline.parallel.exchange.holders import sketch
from paceline.parallel.exchange.share import ParameterShare
from paceline.state.absent import is_absent
from paceline.state.stored import in_file

EXACT = {"rtol": 1e-8, "atol": 1e-10}


def network():
    layers = [nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 31), nn.Tanh(), nn.Linear(31, 32)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(32, 3)).double()


def held(model):
    return {name for name, parameter in model.named_parameters() if not is_absent(parameter)}


def edit(model):
    """In each of the ways that scripts have."""
    with torch.no_grad():
        model[0].weight.mul_(0.9)
    model[0].bias.data.add_(0.01)
    model[2].weight.data = model[2].weight.data * 1.1
    model[4].load_state_dict({key: -value for key, value in model[4].state_dict().items()})


def validate(model):
    """Few rows go to the weights, and for many the weights are fetched."""
    rows = torch.linspace(-1, 1, 800, dtype=torch.float64).view(100, 8)
    with torch.no_grad():
        few = model(rows[:2])
    return [few, model(rows).detach(), copy.deepcopy(model)(rows[:3]).detach()]


def train_network(parallel=None, weights=None, seeds=False, frozen=False):
    """With `seeds`, each process has its own at join."""
    torch.manual_seed(0)
    loader, seen = points(), {}
    with torch.device("meta"):
        model = network()
    model[2].bias.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
    torch.manual_seed(address() * seeds)
    options = {"parallel": parallel, "weights": weights, "clip_norm": 0.5}
    with paceline.join(model, optimizer, **options) as run:
        start = copy.deepcopy(model.state_dict()) if run.is_main else None
        for epoch in run.epochs(2):
            for x, y in run.batches(loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            seen[epoch] = validate(model)
            if run.is_main and not epoch:
                edit(model)
        mean = run.evaluate(loader, lambda batch: {"sum": model(batch[0]).sum(1).mean()})
        assert len(held(model)) < 10 or not parallel
    state = optimizer.state_dict()["state"]
    return {"model": model.state_dict(), "state": state, "seen": seen, "mean": mean}, start


def plain_network(start, frozen=False):
    torch.manual_seed(0)
    loader, seen, model = points(), {}, network()
    model.load_state_dict(start)
    model[2].bias.requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
    torch.manual_seed(0)
    for epoch in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        seen[epoch] = validate(model)
        if not epoch:
            edit(model)
    mean = {"sum": model(loader.dataset.tensors[0]).sum(1).mean().item()}
    state = optimizer.state_dict()["state"]
    return {"model": model.state_dict(), "state": state, "seen": seen, "mean": mean}


def test_the_script_needs_no_launcher():
    result, start = train_network()
    torch.testing.assert_close(result, plain_network(start), **EXACT)


@pytest.mark.parametrize(
    ("parallel", "processes"),
    [("pipeline:stages=3", 3), ("pipeline:cut=even", 4), ("tensor", 2), (None, 2)],
)
def test_first_values_and_training_do_not_depend_on_the_split(tmp_path, parallel, processes):
    options = {"parallel": parallel, "seeds": True, "frozen": True}
    run = launch(tmp_path, train_network, processes, **options).finished()
    _, start = train_network()
    torch.testing.assert_close(run.results[0][1], start, rtol=0, atol=0)
    for result, _ in run.results.values():
        torch.testing.assert_close(result, plain_network(start, frozen=True), **EXACT)
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), result["model"])


def convolutional():
    dense = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    return nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 8, 1), nn.Flatten(), *dense).double()


def train_convolutional(parallel, meta):
    """Its last layer is not in the file. Returns also the most weights that were lent at once."""
    with torch.device("meta" if meta else "cpu"):
        model = convolutional()
    torch.manual_seed(0)
    model[-1], loader = nn.Linear(64, 3).double(), points()
    if not meta:
        model.load_state_dict(load_file("first.safetensors"), strict=False)
    optimizer, seen, lent = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    fetch = Lender.fetch

    def counted(lender, name):
        tensor = fetch(lender, name)
        alive[name] = tensor
        lent.append(len(alive))
        return tensor

    alive = weakref.WeakValueDictionary()
    Lender.fetch = lambda lender, name: (fetch if "bias" in name else counted)(lender, name)
    weights = "first.safetensors" if meta else None
    with paceline.join(model, optimizer, parallel=parallel, weights=weights) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
                if run.every(3):
                    seen.append(model(loader.dataset.tensors[0]).detach())
    most, state = max(lent, default=0), model.state_dict()
    state["3.weight"].mul_(2)  # it is the model's own, as in one process
    return {"model": state, "seen": seen, "doubled": model[3](torch.ones(1, 64).double())}, most


@pytest.mark.parametrize(
    "parallel", ["hybrid", "pipeline:cut=5", "pipeline:cut=5,schedule=pipedream"]
)
def test_it_trains_as_an_ordinary_model_does_and_borrows_one_weight_at_a_time(tmp_path, parallel):
    first, results = convolutional()[:-1].state_dict(), []
    for meta in (True, False):
        (folder := tmp_path / str(meta)).mkdir()
        save_file(first, folder / "first.safetensors")
        run = launch(folder, train_convolutional, 2, parallel=parallel, meta=meta).finished()
        results.append(run.results[0])
    torch.testing.assert_close(results[0][0], results[1][0], **EXACT)
    assert results[0][1] == 1


def misuse(what):
    with torch.device("meta"):
        model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def decayed(output, y):
        return F.cross_entropy(output, y) + model[0].weight.square().sum()

    with paceline.join(model, optimizer, parallel="pipeline:cut=even") as run:
        if what == "alone" and not run.is_main:
            model[0].weight.data.mul_(0.5)
        for x, y in run.batches(points()):
            run.step(run.backward(x, y, loss_fn=decayed if what == "loss" else F.cross_entropy))
            with pytest.raises(UsageError, match=r"backward\(\) through weights"):
                model[0](x).sum().backward()
            with pytest.raises(UsageError, match=r"cannot become torch\.float32"):
                model[0].float()
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                model[0](x[:1, :3])
            model[0].weight.data.mul_(0.5)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("edit", "changed 0.weight in the middle of an epoch"),
        ("loss", "another process holds"),
        ("alone", "has changed 0.weight, and the main worker's has not"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, what, message):
    launch(tmp_path, misuse, 4 if what == "alone" else 2, what=what).failed_with(message)


def differing_files():
    torch.manual_seed(address())
    save_file(network().state_dict(), path := f"{os.getpid()}.safetensors")
    train_network("pipeline", path)


def test_processes_with_different_files_are_refused(tmp_path):
    launch(tmp_path, differing_files, 2).failed_with("weights")


def llama_config():
    from transformers import LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaConfig(**sizes, **heads, tie_word_embeddings=True, initializer_range=0.3)


def adapted(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


def texts():
    tokens = torch.randint(3, 64, (12, 6), generator=torch.Generator().manual_seed(0))
    return DataLoader(tokens, batch_size=8)


def next_token(output, y):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def generate(model):
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.eval().generate(input_ids=torch.tensor([[5, 9]]), do_sample=False, **options)
    model.train()
    return [result.sequences, *result.logits]


def trained_of(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_llama(parallel, lora):
    from transformers import AutoConfig, AutoModelForCausalLM

    from paceline.state.origin import ModelOrigin

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base"))
    model = (adapted(model) if lora else model).double()
    optimizer, seen = torch.optim.AdamW(trained_of(model), lr=0.01, eps=1e-6), []
    with paceline.join(model, optimizer, parallel=parallel, weights="base") as run:
        start = {name: p.detach() for name, p in model.named_parameters() if "lora" in name}
        read, ModelOrigin.read = (
            ModelOrigin.read,
            lambda self, name: reads.add(name) or read(self, name),
        )
        reads = set()
        for _ in run.epochs(2):
            for ids in run.batches(texts()):
                run.step(run.backward({"input_ids": ids}, ids, loss_fn=next_token))
            seen.append(generate(model))
        assert reads == held(model) or parallel == "tensor", reads ^ held(model)
        assert len(held(model)) < len(list(model.parameters()))
    return {"model": model.state_dict(), "seen": seen}, start


@pytest.mark.parametrize(
    ("parallel", "processes", "lora"),
    [("pipeline:stages=3", 3, False), ("pipeline:cut=even", 2, True), ("tensor", 2, False)],
)
def test_a_llama_trains_from_sharded_files_and_generates(tmp_path, parallel, processes, lora):
    from transformers import LlamaForCausalLM

    torch.manual_seed(1)
    model = LlamaForCausalLM(llama_config())
    model.save_pretrained(tmp_path / "base", max_shard_size="10KB")
    assert len(list((tmp_path / "base").glob("*.safetensors"))) > 2
    run = launch(tmp_path, train_llama, processes, parallel=parallel, lora=lora).finished()
    result, start = run.results[0]

    model = (adapted(model) if lora else model).double()
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    assert all(value.any() == ("lora_A" in name) for name, value in start.items())
    optimizer, seen = torch.optim.AdamW(trained_of(model), lr=0.01, eps=1e-6), []
    for _ in range(2):
        for ids in texts():
            optimizer.zero_grad()
            next_token(model(input_ids=ids), ids).backward()
            optimizer.step()
        seen.append(generate(model))
    torch.testing.assert_close(result["model"], model.state_dict(), **EXACT)
    torch.testing.assert_close(result["seen"], seen)


def drifting(parallel, error):
    """The second group's optimizer adds `error` to one element, in a tensor of a follower's."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = network()
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.1), ParameterShare.step

    def skewed(share, gradients):
        step(share, gradients)
        if address() == 3:
            name = next(name for name, tensor in share.tensors.items() if tensor.dim() == 2)
            share.tensors[name].data[1, 3] += error

    ParameterShare.step = skewed
    with paceline.join(model, optimizer, parallel=parallel) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(points()):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if run.is_main:  # the others learn of this only at the barrier that compares them
                model[6].requires_grad_(False)
        return held(model) != set(dict(model.named_parameters()))


@pytest.mark.parametrize("parallel", ["pipeline:cut=even", "tensor"])
def test_groups_that_drift_apart_fail_the_run(tmp_path, parallel):
    run = launch(tmp_path, drifting, 4, parallel=parallel, error=1e-3)
    run.failed_with(".weight differs from the main worker's", "more than rounding")


def test_groups_may_differ_by_rounding(tmp_path):
    run = launch(tmp_path, drifting, 4, parallel="pipeline:cut=even", error=1e-9).finished()
    assert run.results == {0: True, 2: True}


def test_a_sketch_keeps_norms_and_distances():
    generator = torch.Generator().manual_seed(0)
    for tensor in (torch.ones(700, 999), torch.randn(700, 999, generator=generator)):
        assert 0.5 < sketch(tensor, 0).norm() / tensor.norm() < 2
        other = tensor.clone()
        other[-1, -1] += 3
        assert (sketch(other, 0) - sketch(tensor, 0)).norm() == pytest.approx(3)


def wide(width=256):
    layers = [nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)).double()


def train_wide(dies=None, local=False, launched=True):
    """Process 3 dies in its sum of that number, once one chunk of it has been summed. The survivors
    have no room for two gradients."""
    all_reduce, summing, calls = Communicator.all_reduce, lane._sum, []

    def fatal(communicator, chunks, algorithm):
        calls.append(None)
        if len(calls) == dies:
            all_reduce(communicator, chunks[0], algorithm).result()
            Path("fired").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        summing(communicator, chunks, algorithm)

    if address() == 3:
        lane._sum = fatal
    if launched:
        sums.has_room = lambda nbytes, device: False
        sums.in_file = lambda tensor: Path("moved").touch() or in_file(tensor)
    with torch.device("meta" if launched else "cpu"):
        model = wide()
    optimizer, weights = torch.optim.SGD(model.parameters(), lr=0.1), "first.safetensors"
    torch.manual_seed(0)
    batches = list(points(64))
    if not launched:
        model.load_state_dict(load_file(weights))
        for number, (x, y) in enumerate(batches):
            rows = 8 if local and number + 1 >= dies else 16
            optimizer.zero_grad()
            F.cross_entropy(model(x[:rows]), y[:rows]).backward()
            optimizer.step()
        return model.state_dict()
    with paceline.join(model, optimizer, parallel="pipeline:cut=even", weights=weights) as run:
        own = ((x.chunk(2)[run.rank], y.chunk(2)[run.rank]) for x, y in batches)
        for x, y in run.batches(own if local else iter(batches), local=local):
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
    return model.state_dict()


@pytest.mark.parametrize(
    ("dies", "local", "processes"),
    [(3, False, 4), (1, False, 4), (3, False, 6), (3, True, 4)],
    ids=["in a window", "led", "three groups", "local"],
)
def test_a_sum_that_breaks_half_way_changes_nothing(tmp_path, monkeypatch, dies, local, processes):
    monkeypatch.chdir(tmp_path)
    save_file(wide().state_dict(), "first.safetensors")
    flags = "--strategy", "sync:balance=false"
    run = launch(tmp_path, train_wide, processes, *flags, dies=dies, local=local).finished()
    assert (tmp_path / "fired").exists() and [e["worker"] for e in run.events("lost")] == [1]
    assert (tmp_path / "moved").exists() != local  # a survivor has computed the lost rows too
    torch.testing.assert_close(run.results[0], train_wide(dies, local, launched=False), **EXACT)


def peak_of_a_stage(micro_batch=None):
    """Each of two stages has 128 MiB of weights, in 16 tensors."""
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(1024, 1024, bias=False) for _ in range(32)]).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sums.has_room = lambda nbytes, device: False
    loader, before = DataLoader(torch.ones(16, 1024).double(), 4), resident("VmRSS")
    try:
        with paceline.join(
            model, optimizer, parallel="pipeline:cut=even", micro_batch=micro_batch
        ) as run:
            for x in run.batches(loader):
                run.step(run.backward(x, x, loss_fn=F.mse_loss))
    finally:
        Path(f"peak-{address()}").write_text(str(resident("VmHWM") - before))


def resident(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_second_group_or_piece_costs_no_copy_of_the_gradient(tmp_path):
    peaks = []
    for number, (processes, micro_batch) in enumerate([(2, None), (4, None), (2, 2)]):
        (folder := tmp_path / str(number)).mkdir()
        launch(folder, peak_of_a_stage, processes, micro_batch=micro_batch).finished()
        peaks.append(max(int(file.read_text()) for file in folder.glob("peak-*")))
    assert max(peaks) - peaks[0] < 96 << 20, peaks
