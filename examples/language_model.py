"""Fine-tune DistilGPT2 to continue text.

    paceline run -n 4 --out runs/notes --resume examples/language_model.py notes.txt

DATA is plain text, whose paragraphs are the samples, a CSV, TSV or JSON lines file, or a folder of
such files.
"""

import argparse
import math
from pathlib import Path

import torch
from text_files import read_texts
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import paceline

IGNORED = -100  # the label of padding

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--text-column", default="text")
parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
parser.add_argument("--save", type=Path, default="language-model", help="a folder for the result")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=16, help="of all workers together")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--length", type=int, default=128, help="tokens. A longer text is split")
parser.add_argument("--holdout", type=float, default=0.1, help="the fraction kept for validation")
parser.add_argument("--no-dropout", action="store_true", help="to compare runs exactly")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

texts = read_texts(args.data, args.text_column)
tokenizer = AutoTokenizer.from_pretrained(args.model)
samples = []
for ids in tokenizer(texts, verbose=False)["input_ids"]:
    tokens = torch.tensor([*ids, tokenizer.eos_token_id])
    # Windows share one token, since the first of a window is not predicted.
    samples += [tokens[at : at + args.length] for at in range(0, len(ids), args.length - 1)]


def pad(windows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = pad_sequence(windows, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def predicted(batch: dict[str, torch.Tensor]) -> int:
    """The tokens that the loss is a mean over."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


generator = torch.Generator().manual_seed(args.seed)
held = int(args.holdout * len(samples))
train_set, validation_set = random_split(samples, [len(samples) - held, held], generator)
loader = DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=pad, generator=generator)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
matrices = [p for p in model.parameters() if p.ndim > 1]
vectors = [p for p in model.parameters() if p.ndim <= 1]
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0.0}], args.lr
)
steps = args.epochs * len(loader)
scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**{name: value.to(device) for name, value in batch.items()}, use_cache=False).loss


@torch.no_grad()
def perplexity() -> float:
    model.eval()
    batches = list(DataLoader(validation_set, args.batch_size, collate_fn=pad))
    total = sum(float(loss_of(batch)) * predicted(batch) for batch in batches)
    return math.exp(total / sum(map(predicted, batches)))


run = paceline.join(model, optimizer)
for epoch in run.epochs(args.epochs):
    model.train(not args.no_dropout)
    for batch in run.batches(loader):
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if run.is_main:
        validation = f"  validation perplexity {perplexity():.2f}" if held else ""
        print(f"epoch {epoch + 1}  loss {run.metrics['loss']:.4f}{validation}")

if run.is_main:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
    print(f"the model is in {Path(args.save).resolve()}")
