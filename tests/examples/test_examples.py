"""The examples themselves, on tiny models, launched from this process to share its imports."""

import csv
import json
import math
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch.utils.data import DataLoader, random_split

import paceline

pytest.importorskip("transformers")  # an extra, which the tests on a GPU do without

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DistilBertConfig,
    DistilBertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = [f"w{number}" for number in range(30)]
EPOCHS, BATCH, RATE, LENGTH = 3, 8, 3e-3, 12
OPTIONS = ["--epochs", EPOCHS, "--batch-size", BATCH, "--lr", RATE, "--length", LENGTH]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def launch(name, *arguments, **flags):
    """Returns the loss of each update, by step."""

    def script():
        torch.cuda.is_available = lambda: False
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [name, *map(str, arguments)]
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    paceline.launch(script, max_restarts=0, **flags)
    losses = {}
    for event in map(json.loads, (flags["out"] / "events.jsonl").read_text().splitlines()):
        if event["event"] == "resumed":
            losses = {}
        if event["event"] == "update":
            pieces = event["contributions"]
            total = sum(piece["sums"]["loss"] for piece in pieces)
            losses[event["steps"]] = total / sum(piece["weight"] for piece in pieces)
    return losses


def alone(name, *arguments):
    subprocess.run([sys.executable, EXAMPLES / name, *map(str, arguments)], check=True)


def go_back(out):
    """Leave the run as if it had been killed after its oldest checkpoint. Returns that step."""
    oldest, *later = sorted((out / "checkpoints").iterdir())
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    (out / "model.safetensors").unlink()
    return int(oldest.name.rpartition("-")[2])


def pretrained(folder, kind, config):
    torch.manual_seed(1)
    kind(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[END]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", eos_token="[END]"
    ).save_pretrained(folder)
    return folder


def sentences(count):
    """Of very unequal lengths, so that a wrong weight or a counted padding shows."""
    draw = random.Random(0)
    return [draw.choices(WORDS, k=draw.choice([1, 2, 5, LENGTH - 1])) for _ in range(count)]


def plain_loop(model, samples, loss_of):
    """One process, no padding, no paceline. Returns the loss at each step."""
    generator = torch.Generator().manual_seed(0)
    held = len(samples) // 10
    samples, _ = random_split(samples, [len(samples) - held, held], generator)
    loader = DataLoader(samples, BATCH, shuffle=True, collate_fn=list, generator=generator)
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups)
    steps = EPOCHS * len(loader)
    warm, losses, clipped = steps // 10, {}, 0
    for step, batch in enumerate(batch for _ in range(EPOCHS) for batch in loader):
        for group in optimizer.param_groups:
            group["lr"] = RATE * min(step / warm, (steps - step) / (steps - warm))
        loss = torch.cat([loss_of(sample) for sample in batch]).mean()
        loss.backward()
        clipped += torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
        losses[step + 1] = loss.item()
    assert clipped
    return losses


def follows_plain_loop(name, arguments, tmp_path, expected):
    flags = {"out": tmp_path / "run", "checkpoint_every": "4steps", "resume": True}
    arguments = [*arguments, *OPTIONS, "--no-dropout", "--save", tmp_path / "saved"]
    assert launch(name, *arguments, workers=2, **flags) == pytest.approx(expected, rel=1e-4)
    shutil.rmtree(tmp_path / "saved")
    step = go_back(flags["out"])
    rest = {later: loss for later, loss in expected.items() if later > step}
    assert rest
    assert launch(name, *arguments, workers=3, **flags) == pytest.approx(rest, rel=1e-4)


def test_the_classifier_follows_a_plain_loop(tmp_path):
    config = DistilBertConfig(
        vocab_size=32, dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.3
    )
    folder = pretrained(tmp_path / "model", DistilBertModel, config)
    names = ["bad", "fair", "good"]
    rows = [(words, WORDS.index(words[0]) % 3) for words in sentences(41)]
    with (tmp_path / "data.csv").open("w") as file:
        lines = [(" ".join(words), names[label]) for words, label in rows]
        csv.writer(file).writerows([("text", "label"), *lines])
    torch.manual_seed(0)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)

    def logits(model, words):
        return model(torch.tensor([[WORDS.index(word) + 2 for word in words]])).logits

    def loss_of(row):
        return F.cross_entropy(logits(plain, row[0]), torch.tensor(row[1:]), reduction="none")

    expected = plain_loop(plain, rows, loss_of)
    arguments = [tmp_path / "data.csv", "--model", folder]
    follows_plain_loop("classify_text.py", arguments, tmp_path, expected)

    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert saved.config.id2label == dict(enumerate(names))
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("w0 w1")["input_ids"] == [2, 3]
    torch.testing.assert_close(logits(saved, WORDS), logits(plain, WORDS), atol=1e-3, rtol=0)


def test_the_language_model_follows_a_plain_loop(tmp_path):
    config = GPT2Config(
        vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    folder = pretrained(tmp_path / "model", GPT2LMHeadModel, config)
    texts = [*sentences(39), WORDS[:20]]
    (tmp_path / "data.txt").write_text("\n\n".join(map(" ".join, texts)))
    *samples, long = [torch.tensor([*(WORDS.index(w) + 2 for w in words), 1]) for words in texts]
    samples += [long[:LENGTH], long[LENGTH - 1 :]]
    plain = AutoModelForCausalLM.from_pretrained(folder)

    def loss_of(tokens):
        return F.cross_entropy(plain(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")

    expected = plain_loop(plain, samples, loss_of)
    arguments = [tmp_path / "data.txt", "--model", folder]
    follows_plain_loop("language_model.py", arguments, tmp_path, expected)

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert saved.lm_head.weight is saved.transformer.wte.weight
    torch.testing.assert_close(
        saved(long[None]).logits, plain(long[None]).logits, atol=1e-3, rtol=0
    )


@pytest.fixture
def resnet(tmp_path):
    """The arguments for 36 training images, in 4 batches an epoch."""
    draw = np.random.default_rng(0)
    for split, count in (("train", 4), ("test", 1)):
        for label in range(10):
            (folder := tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = draw.integers(20 * label, 20 * label + 60, (32, 32, 3), np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.png")
    arguments = ["--data", tmp_path / "data", "--save", tmp_path / "best.safetensors"]
    return ["resnet_cifar10.py", *arguments, "--epochs", 3, "--batch-size", 8, "--width", 2]


def test_the_resnet_anneals_and_saves_its_best_average(resnet, tmp_path, capsys):
    losses = launch(*resnet, "--loaders", 1, workers=2, out=tmp_path / "run")
    assert list(losses) == list(range(1, 13))
    *epochs, _ = [line.split() for line in capsys.readouterr().out.splitlines()]
    rates = [0.05 * (1 + math.cos(math.pi * epoch / 3)) for epoch in range(3)]
    assert [float(words[3]) for words in epochs] == pytest.approx(rates, abs=1e-4)
    scores = [float(words[-1].rstrip("%")) for words in epochs]
    with safe_open(tmp_path / "best.safetensors", "pt") as file:
        assert int(file.metadata()["epoch"]) == scores.index(max(scores)) + 1
        assert file.get_tensor("0.1.running_mean").any()


def test_the_resnet_resumes_with_its_schedule_average_and_best(resnet, tmp_path, capsys):
    """Loader processes and a second worker would make the draws depend on timing."""
    out, arguments = tmp_path / "run", [*resnet, "--loaders", 0]
    flags = {"workers": 1, "out": out, "checkpoint_every": "5steps", "resume": True}

    def outcome():
        last = sorted((out / "checkpoints").iterdir())[-1]
        averaged = int(load_file(last / "run.safetensors")["keep/ema/n_averaged"])
        best = load_file(tmp_path / "best.safetensors")
        (tmp_path / "best.safetensors").unlink()
        return averaged, best, load_file(out / "model.safetensors")

    launch(*arguments, **flags)
    (averaged, *whole), lines = outcome(), capsys.readouterr().out.splitlines()
    assert 4 < go_back(out) < 8
    launch(*arguments, **flags)
    assert capsys.readouterr().out.splitlines() == lines[1:]
    # A checkpoint is taken inside run.step, so the average misses that one step.
    torch.testing.assert_close(outcome(), (averaged - 1, *whole))


def test_the_lora_example_has_the_adapter_that_it_has_alone(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    folder = pretrained(tmp_path / "model", LlamaForCausalLM, config)
    lines = [f"{' '.join(words)} w1;x" for words in sentences(60)]
    (tmp_path / "data.csv").write_text("\n".join(["Text;Other", *lines]))
    arguments = ["sft_lora.py", tmp_path / "data.csv", "--model", folder, "--epochs", 2, "--save"]
    launch(*arguments, tmp_path / "three", workers=3, out=tmp_path / "run")
    alone(*arguments, tmp_path / "one")
    one, *others = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "three", "run")
    )
    torch.testing.assert_close(others, [one, one], rtol=0, atol=1e-5)


def test_the_lightning_example_has_the_best_model_that_it_has_alone(tmp_path):
    lines = [f"{' '.join(words)}\t{words[0] < 'w2'}" for words in sentences(60)]
    (tmp_path / "data.csv").write_text("\n".join(["text\tlabel", *lines]))
    arguments = ["lightning_classifier.py", tmp_path / "data.csv", "--batch-size", 12, "--save"]
    launch(*arguments, tmp_path / "three", workers=3, out=tmp_path / "run")
    alone(*arguments, tmp_path / "one")
    (one,), (three,) = ((tmp_path / name).rglob("*.ckpt") for name in ("one", "three"))
    assert one.name == three.name
    weights = [torch.load(file)["state_dict"] for file in (one, three)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
