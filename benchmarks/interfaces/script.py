"""The contestants' script: `python -m benchmarks.interfaces.script FRONT_END MODEL`.

Whatever drives the loop, the model notes the time at which each of its forward passes begins.
"""

import atexit
import os
import sys
import tempfile
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks import common
from benchmarks.interfaces.sizes import EPOCHS, SIZES, WORKERS

LENGTH = 8


class Tagger(nn.Module):
    """An embedding, gated residual blocks and a classifier for each token."""

    def __init__(self, words: int, width: int, blocks: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
            for _ in range(blocks)
        )

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        STAMPS.append(time.time())
        hidden = self.words(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return {"loss": cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


STAMPS: list[float] = []
front_end, size = sys.argv[1], SIZES[sys.argv[2]]
under_ddp = "--ddp" in sys.argv
torch.manual_seed(0)
tokens = torch.randint(size.words, (size.batch * size.steps, LENGTH))
rows = [{"tokens": row, "labels": row % 10} for row in tokens]
batch = size.batch // WORKERS if under_ddp else size.batch


def build() -> tuple[Tagger, torch.optim.Optimizer]:
    model = Tagger(size.words, size.width, size.blocks)
    return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)


def own_loop() -> None:
    import paceline

    model, optimizer = build()
    run = paceline.join(model, optimizer)
    for _ in run.epochs(EPOCHS):
        for inputs in run.batches(DataLoader(rows, batch, shuffle=True)):
            optimizer.zero_grad()
            model(**inputs)["loss"].backward()
            optimizer.step()
    common.report(STAMPS)


def run_step() -> None:
    import paceline

    model, optimizer = build()
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(EPOCHS):
            for inputs in run.batches(DataLoader(rows, batch, shuffle=True)):
                loss = model(**inputs)["loss"]
                loss.backward()
                run.step(loss)
    common.report(STAMPS)


def launched() -> None:
    import paceline

    paceline.launch(own_loop, workers=WORKERS)


def plain_loop() -> None:
    """With DDP, or else each worker's half of a batch in turn, as the simulator computes them."""
    import torch.distributed as dist

    model, optimizer = build()
    sampler, pieces = None, WORKERS
    if under_ddp:
        dist.init_process_group("gloo")
        atexit.register(os._exit, 0)  # gloo's threads can hang in the interpreter's shutdown
        options = {"gradient_as_bucket_view": True, "static_graph": True}
        model = nn.parallel.DistributedDataParallel(model, **options)
        sampler, pieces = torch.utils.data.DistributedSampler(rows), 1
    for epoch in range(EPOCHS):
        if sampler:
            sampler.set_epoch(epoch)
        loader = DataLoader(rows, size.batch // WORKERS, shuffle=not sampler, sampler=sampler)
        for number, inputs in enumerate(loader, 1):
            model(**inputs)["loss"].backward()
            if number % pieces == 0:
                optimizer.step()
                optimizer.zero_grad()
    common.report(STAMPS)


def trainer() -> None:
    from transformers import Trainer, TrainingArguments

    model, optimizer = build()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            num_train_epochs=EPOCHS,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            ddp_find_unused_parameters=False,
        )
        Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
    common.report(STAMPS)


def lightning() -> None:
    import lightning as L
    from lightning.pytorch.strategies import DDPStrategy

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = build()

        def training_step(self, inputs: dict[str, Tensor]) -> Tensor:
            return self.model(**inputs)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.optimizer

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if under_ddp:
        options |= {"devices": WORKERS, "strategy": DDPStrategy(gradient_as_bucket_view=True)}
    loader = DataLoader(rows, batch, shuffle=True)
    L.Trainer(max_epochs=EPOCHS, accelerator="cpu", **options).fit(Module(), loader)
    common.report(STAMPS)


if "--peer" in sys.argv:
    from paceline.state.layout import keep_freed_memory

    keep_freed_memory()  # as join does, so that the peers are at their best too
globals()[front_end]()
