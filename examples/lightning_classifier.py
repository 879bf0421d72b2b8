"""Train a bag-of-words classifier with Lightning. Nothing in the script is for paceline.

    paceline run -n 3 --out runs/reviews --resume examples/lightning_classifier.py reviews.csv

DATA is a CSV, TSV or JSON lines file, or a folder that has a folder of text files for each label.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from text_files import read_labelled
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import MulticlassAccuracy

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--text-column", default="text")
parser.add_argument("--label-column", default="label")
parser.add_argument("--save", default="classifier", help="a folder for logs and checkpoints")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=64, help="of all workers together")
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--words", type=int, default=20_000, help="the size of the vocabulary")
parser.add_argument("--holdout", type=float, default=0.1, help="the fraction kept for validation")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self, words: list[str], labels: list[str], lr: float) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.embedding = nn.Embedding(len(words) + 1, 64, padding_idx=0)
        self.head = nn.Linear(64, len(labels))
        self.accuracy = MulticlassAccuracy(len(labels), average="micro")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        counts = tokens.ne(0).sum(1, keepdim=True).clamp(min=1)
        return self.head(self.embedding(tokens).sum(1) / counts)

    def training_step(self, batch: tuple) -> torch.Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple) -> None:
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def collate(samples: list) -> tuple:
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


L.seed_everything(args.seed)
pairs = read_labelled(args.data, args.text_column, args.label_column)
labels = sorted({label for _, label in pairs})
if len(labels) < 2:
    parser.error(f"every text in {args.data} has the label {labels[0]!r}")
texts = [re.findall(r"\w+", text.lower()) for text, _ in pairs]
words = [word for word, _ in Counter(w for text in texts for w in text).most_common(args.words)]
numbers = {word: number for number, word in enumerate(words, 1)}
samples = [
    (torch.tensor([numbers.get(word, 0) for word in text] or [0]), labels.index(label))
    for text, (_, label) in zip(texts, pairs, strict=True)
]
held = max(1, int(args.holdout * len(samples)))
train_set, validation_set = random_split(samples, [len(samples) - held, held])

best = ModelCheckpoint(monitor="val_loss")
trainer = L.Trainer(
    max_epochs=args.epochs,
    devices=1,
    default_root_dir=args.save,
    callbacks=[best, EarlyStopping("val_loss")],
)
trainer.fit(
    Classifier(words, labels, args.lr),
    DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=collate),
    DataLoader(validation_set, args.batch_size, collate_fn=collate),
)
print(f"the best validation loss is {best.best_model_score:.4f}, in {best.best_model_path}")
