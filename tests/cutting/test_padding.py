"""A piece is padded as far as its whole batch, unless the padding is seen to be masked."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cutting.test_workers import FORMS, assert_plain
from live.interrupting import die
from live.launching import launch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import paceline
from paceline.worker.data.collation import examine

LENGTHS = [2, 3, 1, 2, 3, 2, 9, 4, 1, 2, 7, 2, 3, 3, 2, 1, 4, 2, 2, 6, 1, 3, 2, 2]
SAMPLES = [(torch.arange(n) + place) % 11 + 1 for place, n in enumerate(LENGTHS)]


def right(samples):
    return pad_sequence(samples, True)


def lengths(samples):
    return torch.tensor([len(each) for each in samples])


def by_length(samples):
    order = lengths(samples).argsort(descending=True, stable=True)
    return right(samples)[order], order.argsort()


def masked_words(samples):
    ids = right(samples)
    chosen = (torch.rand(ids.shape) < 0.3) & (ids > 0)
    return {"ids": ids.masked_fill(chosen, 99), "labels": ids.masked_fill(~chosen, -100)}


def images(samples):
    pictures = [each[:, None] * torch.ones(10 - len(each)) for each in samples]
    height, width = map(max, zip(*(each.shape for each in pictures), strict=True))
    return torch.stack([F.pad(p, (0, width - p.shape[1], 0, height - len(p))) for p in pictures])


def examined(collate):
    def seeded(samples, seed):
        torch.manual_seed(seed)
        return collate(samples)

    return examine(SAMPLES[:12], seeded).padding


# For each function, what its result for the first three samples must become.
WIDE = right(SAMPLES[:12])[:3]
EXTENDED = {
    "right": (right, WIDE),
    "left": (
        lambda s: (x := pad_sequence(s, True, -1, "left"), x >= 0),
        (x := pad_sequence(SAMPLES[:12], True, -1, "left")[:3], x >= 0),
    ),
    "time first": (pad_sequence, WIDE.T),
    "numpy": (lambda s: right(s).numpy(), WIDE.numpy()),
    "sorted": (by_length, (WIDE[[1, 0, 2]], torch.tensor([1, 0, 2]))),
    "two views": (lambda s: torch.cat([right(s)] * 2), torch.cat([WIDE] * 2)),
    "joined targets": (
        lambda s: (right(s), torch.cat(s), len(s)),
        (WIDE, torch.cat(SAMPLES[:3]), 3),
    ),
    "without rows": (
        lambda s: (x := right(s), x.shape[1], torch.ones(x.shape[1], x.shape[1]).tril()),
        (WIDE, 9, torch.ones(9, 9).tril()),
    ),
    "images": (images, images(SAMPLES[:12])[:3]),
}


@pytest.mark.parametrize("name", EXTENDED)
def test_a_share_is_extended_to_its_batch(name):
    collate, expected = EXTENDED[name]
    padding = examined(collate)
    assert not padding.irregular
    share = padding.extended(collate(SAMPLES[:3]), collate(SAMPLES[:12]))
    torch.testing.assert_close(share, expected, rtol=0, atol=0)


def test_a_class_of_the_scripts_own_and_random_fields_are_extended_too():
    def collate(samples):
        return SimpleNamespace(**masked_words(samples))

    padding = examined(collate)
    assert not padding.irregular
    share = padding.extended(collate(SAMPLES[:3]), collate(SAMPLES[:12]))
    assert share.ids.where(share.labels < 0, share.labels).equal(WIDE)


@pytest.mark.parametrize(
    "collate",
    [
        list,
        torch.cat,
        lambda s: (lengths(s), sorted(s, key=len)),
        lambda s: right([*s, WIDE[0]])[:-1],
    ],
    ids=["identity", "flattening", "a list of rows", "a fixed length"],
)
def test_other_sizes_that_vary_are_no_padding(collate):
    assert not examined(collate)


class Reader(nn.Module):
    """It takes the fields of a batch, and returns the loss, as those of transformers do."""

    def __init__(self, pooling):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 4, 0), nn.Linear(4, 3)
        self.pooling = pooling
        nn.init.zeros_(self.head.weight)  # so that the first loss does not show the padding

    def forward(self, ids, mask, labels):
        x = self.embedding(ids) * mask[..., None]
        scores = self.head(
            x.sum(1) / (mask.sum(1, True) if self.pooling == "masked" else x.shape[1])
        )
        return {"loss": F.cross_entropy(scores, labels), "scores": scores}


def fields(ids):
    return {"ids": ids, "mask": ids > 0, "labels": ids.amax(1) % 3}


COLLATE = {
    "right": lambda s: fields(right(s)),
    "shifted": lambda s: fields(right(s)) | {"ids": F.pad(right(s), (1, -1), value=1)},
    "cropped": lambda s: fields(torch.stack([each[: min(map(len, s))] for each in s])),
    "repeated": lambda s: fields(
        torch.tensor(np.stack([np.resize(t, max(map(len, s))) for t in s]))
    ),
}
LOSSES = {
    "the model's": lambda model, b: model(**b)["loss"],
    "of the scores": lambda model, b: F.cross_entropy(model(**b)["scores"], b["labels"]),
    "by the length": lambda model, b: model(**b)["loss"] / b["ids"].shape[1],
    "by the mask": lambda model, b: (
        (model(**b)["scores"].T * b["mask"].double().mean(1)).exp().mean()
    ),
}


def train(form, pooling, loss="the model's", collate="right", samples=SAMPLES, **options):
    """Returns the weights, and whether pieces after the first were padded only by themselves."""
    torch.manual_seed(0)
    model, own, micro = Reader(pooling).double(), [], options.pop("micro_batch", None)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    loader = DataLoader(
        samples, 8, collate_fn=COLLATE[collate], num_workers=options.pop("ahead", 0)
    )
    run = None if form == "plain" else paceline.join(model, optimizer, micro_batch=micro)
    for batch in run.batches(loader, epochs=2, **options) if form == "run.step" else ():
        own.append(bool(batch["mask"][:, -1].any()))
        (value := LOSSES[loss](model, batch)).backward()
        run.step(value)
    for batch in (
        () if form == "run.step" else run.batches(loader, epochs=2) if run else 2 * [*loader]
    ):
        LOSSES[loss](model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (model.state_dict(), all(own[1:])) if micro else model.state_dict()


def assert_exact(pooling, loads_its_own, ahead=0, **case):
    weights, own = train("run.step", pooling, micro_batch=4, ahead=ahead, **case)
    torch.testing.assert_close(weights, train("plain", pooling, **case), rtol=0, atol=1e-10)
    assert loads_its_own in (own, None)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("pooling", ["masked", "unmasked"])
def test_only_masked_padding_is_left_to_each_piece(pooling, loss):
    assert_exact(pooling, pooling == "masked" and not loss.startswith("by"), loss=loss)


@pytest.mark.parametrize("collate", ["cropped", "repeated"])
def test_rows_that_no_filling_gives_are_cut_from_the_whole_batch(collate):
    assert_exact("masked", None, collate=collate)


@pytest.mark.parametrize("pooling", ["masked", "unmasked"])
def test_such_padding_may_be_masked_too(pooling):
    assert_exact(pooling, pooling == "masked", collate="shifted")


def test_padding_that_the_first_batch_does_not_show():
    alike = [torch.arange(9) + n % 3 + 1 for n in range(8)]
    assert_exact("unmasked", False, ahead=1, samples=alike + SAMPLES)


def test_per_worker_leaves_the_padding_to_each_piece():
    assert train("run.step", "unmasked", micro_batch=4, per_worker=True)[1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pooling", ["masked", "unmasked"])
def test_on_two_workers(tmp_path, form, pooling):
    assert_plain(launch(tmp_path, train, 2, form=form, pooling=pooling), train("plain", pooling))


def dying(collate):
    """Returns the length of each share."""
    model, widths = Reader("unmasked").double(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    run = paceline.join(model, optimizer)
    for batch in run.batches(DataLoader(SAMPLES, 8, collate_fn=COLLATE[collate])):
        die(run, 1, 1)
        widths.append(batch["ids"].shape[1])
        model(**batch)["loss"].backward()
        optimizer.step()
    return widths


@pytest.mark.parametrize("collate", ["right", "repeated"])
def test_lost_rows_are_padded_with_the_batch_that_they_join(tmp_path, collate):
    run = launch(tmp_path, dying, 2, "--max-restarts", 0, collate=collate).finished()
    assert (tmp_path / "fired-1").exists() and run.results == {0: [9, 7, 6]}
    assert [event["samples"] for event in run.events("epoch")] == [len(SAMPLES)]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_language_model_of_transformers(side):
    """GPT-2 numbers its positions from the first, so padding on the left is not masked."""
    transformers = pytest.importorskip("transformers")

    def collate(samples):
        ids = pad_sequence(samples, True, 0, side)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    config = transformers.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2)
    model, own = transformers.GPT2LMHeadModel(config), []
    samples = [each.repeat(2) for each in SAMPLES]
    with paceline.join(model, torch.optim.SGD(model.parameters(), 0.1), micro_batch=4) as run:
        for batch in run.batches(DataLoader(samples, 8, collate_fn=collate)):
            own.append(bool(batch["attention_mask"].all(1).any()))
            (
                loss := model(**{name: each.to("cpu") for name, each in batch.items()}).loss
            ).backward()
            run.step(loss)
    assert not own[0] and all(own[1:]) == (side == "right")
