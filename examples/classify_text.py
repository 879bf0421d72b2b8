"""Fine-tune DistilBERT to classify text.

    paceline run -n 4 --out runs/reviews --resume examples/classify_text.py reviews.csv

DATA is a CSV, TSV or JSON lines file, or a folder that has a folder of text files for each label.
"""

import argparse
from pathlib import Path

import torch
from text_files import read_labelled
from torch.utils.data import DataLoader, random_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

import paceline

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--text-column", default="text")
parser.add_argument("--label-column", default="label")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="or a folder")
parser.add_argument("--save", type=Path, default="classifier", help="a folder for the result")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=32, help="of all workers together")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--length", type=int, default=256, help="tokens, after which a text is cut off")
parser.add_argument("--holdout", type=float, default=0.1, help="the fraction kept for validation")
parser.add_argument("--no-dropout", action="store_true", help="to compare runs exactly")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"

texts, labels = zip(*read_labelled(args.data, args.text_column, args.label_column), strict=True)
numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
if len(numbers) < 2:
    parser.error(f"every text in {args.data} has the label {labels[0]!r}")
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer(list(texts), truncation=True, max_length=args.length)["input_ids"]
samples = [
    {"input_ids": ids, "label": numbers[name]} for ids, name in zip(tokens, labels, strict=True)
]

generator = torch.Generator().manual_seed(args.seed)
held = int(args.holdout * len(samples))
train_set, validation_set = random_split(samples, [len(samples) - held, held], generator)
pad = DataCollatorWithPadding(tokenizer)
loader = DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=pad, generator=generator)

model = AutoModelForSequenceClassification.from_pretrained(
    args.model, label2id=numbers, id2label=dict(enumerate(numbers)), dtype=torch.float32
).to(device)
matrices = [p for p in model.parameters() if p.ndim > 1]
vectors = [p for p in model.parameters() if p.ndim <= 1]
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0.0}], args.lr
)
steps = args.epochs * len(loader)
scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


@torch.no_grad()
def validate() -> float:
    model.eval()
    correct = 0
    for batch in DataLoader(validation_set, args.batch_size, collate_fn=pad):
        batch = batch.to(device)
        correct += int((model(**batch).logits.argmax(1) == batch["labels"]).sum())
    return correct / held


run = paceline.join(model, optimizer)
for epoch in run.epochs(args.epochs):
    model.train(not args.no_dropout)
    for batch in run.batches(loader):
        loss = model(**batch.to(device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if run.is_main:
        accuracy = f"  validation accuracy {validate():.2%}" if held else ""
        print(f"epoch {epoch + 1}  loss {run.metrics['loss']:.4f}{accuracy}")

if run.is_main:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
    print(f"the model is in {Path(args.save).resolve()}")
