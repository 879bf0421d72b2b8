"""Models of transformers and PEFT, from their base's files to `from_pretrained` of a run."""

from pathlib import Path

import pytest
import torch
from live.interrupting import cut_power
from live.launching import launch
from live.test_frozen import newest, size_of
from live.test_resume import interrupt, resume
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.report.records import read_run

IDS = torch.arange(16 * 12).view(16, 12) * 37 % 2048
MASK = (torch.arange(12) < 4 + torch.arange(16)[:, None] % 9).long()


def save_base(folder, seed=0):
    import transformers  # not when the tests are collected, since it takes seconds

    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=2048, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base")


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def build(folder, kind):
    import peft

    model = load(folder / "base")
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    if kind == "lora":
        model = peft.get_peft_model(model, lora)
    elif kind == "added":
        model.add_adapter(lora)
    rows = [{"input_ids": i, "attention_mask": m} for i, m in zip(IDS, MASK, strict=True)]
    return model, torch.optim.AdamW(model.parameters(), 0.01), DataLoader(rows, 4)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(**batch).logits[:, 0].square().mean(1).sub(1).square().mean().backward()
    optimizer.step()


def train(kind, after=None, wrapped=False):
    model, optimizer, loader = build(Path.cwd(), kind)
    with paceline.join([model] if wrapped else model, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                if after:
                    cut_power(run, after)
                update(model, optimizer, batch)


def assert_is_trained(loaded, folder, kind):
    model, optimizer, loader = build(folder, kind)
    before = model(IDS).logits
    for batch in [*loader, *loader]:
        update(model, optimizer, batch)
    assert not torch.allclose(model(IDS).logits, before, atol=1e-2)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_lora_on_one_worker_stores_no_base_and_refuses_another(tmp_path):
    import peft

    save_base(tmp_path)
    interrupt(tmp_path, train, 1, after=3, kind="lora")
    model = build(tmp_path, "lora")[0]
    adapter = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert 3 * adapter < size_of(newest(tmp_path)) <= 1.2 * 3 * adapter

    save_base(tmp_path, seed=1)
    resume(tmp_path, train, 1, kind="lora").failed_with("another base model", f"{tmp_path}/base")

    save_base(tmp_path)
    resume(tmp_path, train, 2, kind="lora").finished()
    run = tmp_path / "run"
    loaded = peft.PeftModel.from_pretrained(load(tmp_path / "base"), run)
    assert_is_trained(loaded, tmp_path, "lora")
    assert_is_trained(load(run), tmp_path, "lora")
    assert (run / "model.safetensors").stat().st_size <= 1.2 * adapter
    model.load_state_dict(load_file(run / "model.safetensors"), strict=False)
    assert_is_trained(model, tmp_path, "lora")
    record = read_run(run)
    assert record.committed.tokens.sum() == 2 * MASK.sum() and set(record.updates.lr) == {0.01}


@pytest.mark.parametrize(
    ("kind", "wrapped", "place"),
    [("whole", False, ""), ("whole", True, "transformers-model"), ("added", True, "")],
)
def test_a_run_folder_loads_with_from_pretrained(tmp_path, kind, wrapped, place):
    save_base(tmp_path)
    launch(tmp_path, train, 1, kind=kind, wrapped=wrapped).finished()
    assert_is_trained(load(tmp_path / "run" / place), tmp_path, kind)
    if kind == "whole":
        model = build(tmp_path, kind)[0]
        weights = load_file(tmp_path / "run" / "model.safetensors")
        (nn.ModuleList([model]) if wrapped else model).load_state_dict(weights)
