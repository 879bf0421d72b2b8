"""Losses under `micro_batch=`, which cuts a batch without a launcher."""

import contextlib
import copy
import io
import json
import math
import random
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cutting import table
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import paceline
from paceline.worker.cutting.replay import TapeReplay

MICRO = {"micro_batch": 8}
# A piece's buffers would change once for each piece, which is refused by itself.
WITHOUT_BUFFERS = [name for name in table.TABLE if name not in ("running_mean", "batch_counter")]


def assert_exact(loss, wrap=None, **options):
    cut = table.train(loss, "run.step", wrap, MICRO, **options)
    torch.testing.assert_close(cut, table.train(loss, "plain"), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", WITHOUT_BUFFERS)
def test_the_table(name):
    if (expected := table.TABLE[name].in_pieces) == "exact":
        assert_exact(name)
    else:
        with pytest.raises(paceline.UsageError, match=expected):
            table.train(name, "run.step", joining=MICRO)


@pytest.mark.parametrize("name", ["running_mean", "batch_counter"])
def test_a_buffer_that_would_change_once_a_piece_is_refused(name):
    with pytest.raises(paceline.UsageError, match="each time that the loop's body runs"):
        table.train(name, "run.step", joining=MICRO)


def test_the_refusal_has_the_line_the_fixes_and_the_true_difference():
    """With two equal halves, the measure is that of the gradients of the halves themselves."""
    model, _, loader = table.build()
    x, *others = (each[:6] for each in loader.dataset.tensors)

    def gradient(rows):
        loss = table.rmse(model, table.Batch(x[rows], *[each[rows] for each in others]))
        used = [*model.body.parameters(), *model.head.parameters()]
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, used)])

    whole, cut = gradient(slice(6)), (gradient(slice(3)) + gradient(slice(3, 6))) / 2
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.raises(paceline.UsageError) as refusal,
        paceline.join(model, optimizer, micro_batch=6) as run,
    ):
        for batch in run.batches(DataLoader(loader.dataset, 12)):
            loss = table.rmse(model, table.Batch(*batch))
            loss.backward()
            run.step(loss)
    message, line = str(refusal.value), table.rmse.__code__.co_firstlineno + 2
    assert f"table.py:{line} (in sqrt)" in message
    assert "run.gather" in message and "per_worker=True" in message
    said = float(message.partition("whole's by ")[2].partition("%")[0])
    assert said == pytest.approx(100 * float((cut - whole).norm() / whole.norm()), rel=0.05)


def test_per_worker_gives_the_mean_of_the_pieces_own_losses():
    def by_pieces(model, b):
        parts = zip(*(each.chunk(2) for each in vars(b).values()), strict=True)
        return sum(table.contrastive(model, table.Batch(*part)) for part in parts) / 2

    cut = table.train("contrastive", "run.step", joining=MICRO, per_worker=True)
    torch.testing.assert_close(cut, table.train(by_pieces, "plain"), rtol=0, atol=1e-10)


class FusedLoss(torch.autograd.Function):
    """A mean over tokens that the graph does not show."""

    @staticmethod
    def forward(context, errors, mask):
        context.save_for_backward(errors * mask, mask.sum())
        return (errors * mask).square().sum() / mask.sum()

    @staticmethod
    def backward(context, gradient):
        errors, count = context.saved_tensors
        return gradient * 2 * errors / count, None


def fused(model, b):
    return FusedLoss.apply(model.steps(b)[..., 0] - 1, b.mask)


def test_a_custom_function_is_refused_until_weight_gives_its_denominator():
    with pytest.raises(paceline.UsageError, match="weight="):
        table.train(fused, "run.step", joining=MICRO)
    assert_exact(fused, weight=lambda batch: (batch[2] >= 0).sum())


def test_weight_does_not_let_a_contrastive_loss_through():
    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        table.train("contrastive", "run.step", joining=MICRO, weight=lambda batch: len(batch[0]))


def test_a_count_from_python_that_cannot_be_added_up_is_refused():
    def over_the_longest(model, b):
        return model(b).square().sum() / (len(b.x) + max(b.mask.sum(1).tolist()))

    with pytest.raises(paceline.UsageError, match="in different parts of one batch"):
        table.train(over_the_longest, "run.step", joining=MICRO)


@pytest.mark.parametrize("batches", [range(3, 6), range(1, 6, 2)], ids=["later", "at times"])
def test_a_term_that_couples_rows_is_found_when_it_appears(batches):
    calls = iter(range(1000))

    def later(model, b):
        return table.variance(model, b) if next(calls) // 2 in batches else table.mean(model, b)

    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        table.train(later, "run.step", joining=MICRO)


def annealed(model, b):
    """A constant varies from turn to turn, and does not follow what is logged."""
    scores = model(b)
    logged = (scores.argmax(1) == b.y).sum().item(), scores.detach().numpy(), scores.std().item()
    return F.cross_entropy(scores, b.y) + random.random() * bool(logged) * scores.square().mean()


def in_chunks(model, b):
    hidden = [F.dropout(model.body(each), 0.3) for each in b.x.split(3)]
    return F.cross_entropy(model.head(torch.cat(hidden)).mean(1), b.y)


def with_noise_from_numpy(model, b):
    return in_chunks(model, replace(b, x=b.x + torch.from_numpy(np.random.randn(*b.x.shape))))


def some_rows_erased(model, b):
    for row in range(len(b.x)):
        if random.random() < 0.3:
            b.x[row, 0] = 0
    return table.mean(model, b)


def with_stratified_noise(model, b):
    times = (torch.rand(()) + torch.arange(len(b.x)) / len(b.x)) % 1
    return table.mean(model, replace(b, x=b.x * times[:, None, None]))


@pytest.mark.parametrize(
    "loss", [annealed, in_chunks, with_noise_from_numpy, some_rows_erased, with_stratified_noise]
)
def test_noise_is_not_taken_for_a_row_or_its_place(loss):
    random.seed(0)
    np.random.seed(0)
    weights = table.train(loss, "run.step", joining=MICRO)["head.weight"]
    assert weights.isfinite().all() and not weights.equal(table.build()[0].head.weight)


def above_its_own_mean(model, b):
    losses = table.token_losses(model, b)
    return losses[losses > losses.mean(1, keepdim=True)].mean()


def by_listed_lengths(model, b):
    rows = zip(model.steps(b), b.mask.sum(1).tolist(), strict=True)
    return F.cross_entropy(torch.stack([scores[:n].sum(0) / n for scores, n in rows]), b.y)


def by_offsets(model, b):
    last = torch.arange(len(b.x)) * table.STEPS + b.mask.sum(1) - 1
    return F.cross_entropy(model.steps(b).flatten(0, 1)[last], b.y)


def over_a_logged_count(model, b):
    """The constant equals the number of hits in some pieces."""
    scores = model(b)
    (scores.argmax(1) == b.y).sum().item()
    return F.cross_entropy(scores, b.y, reduction="sum") / 2


def over_the_confident(model, b):
    losses = table.token_losses(model, b)
    chosen = model.steps(b).detach().amax(2) > 0.3
    return (losses * chosen).sum() / max(chosen.sum().item(), 1)


@pytest.mark.parametrize(
    "loss",
    [above_its_own_mean, by_listed_lengths, by_offsets, over_a_logged_count, over_the_confident],
)
def test_what_only_looks_like_rows_that_meet_is_exact(loss):
    assert_exact(loss)


def with_tallied_weights(model, b):
    counts = np.bincount(b.y.numpy(), minlength=table.CLASSES)
    return F.cross_entropy(model(b), b.y, weight=torch.tensor(1 / (counts + 1)))


def below_a_percentile(model, b):
    losses = F.cross_entropy(model(b), b.y, reduction="none")
    return losses[losses < np.percentile(losses.detach().numpy(), 70)].mean()


def co_teaching(model, b):
    losses = F.cross_entropy(model(b), b.y, reduction="none")
    return losses[np.argsort(losses.detach().numpy())[: len(losses) // 2]].mean()


def with_labels_by_place(model, b):
    half = len(b.x) // 2
    labels = torch.cat([torch.ones(half), torch.zeros(len(b.x) - half)]).double()
    return F.binary_cross_entropy_with_logits(F.dropout(model(b))[:, 0], labels)


@pytest.mark.parametrize(
    "loss", [with_tallied_weights, below_a_percentile, co_teaching, with_labels_by_place]
)
def test_further_ways_for_rows_to_meet_are_refused(loss):
    with pytest.raises(paceline.UsageError, match=f"{table.COUPLED}|{table.PLACED}"):
        table.train(loss, "run.step", joining=MICRO)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_body_may_cut_its_piece_further(rows):
    def train(cut):
        model, optimizer, loader = table.build()
        run = paceline.join(model, optimizer, **MICRO) if cut else None
        for batch in run.batches(loader) if cut else loader:
            for part in zip(*(each.split(rows) for each in batch), strict=True):
                loss = table.mean(model, table.Batch(*part)) * len(part[0]) / len(batch[0])
                loss.backward()
            run.step(loss) if cut else (optimizer.step(), optimizer.zero_grad())
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=1e-10)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    def loss(model, b):
        hidden = checkpoint(torch.tanh, model.body(b.x), use_reentrant=reentrant)
        return F.cross_entropy(model.head(hidden).flatten(0, 1), b.tokens.flatten())

    assert_exact(loss)


@pytest.mark.parametrize("name", ["ignored", "summed", "means"])
def test_a_loss_inside_a_compiled_function(name):
    torch.compiler.reset()
    assert_exact(name, lambda loss: torch.compile(loss, backend="aot_eager", dynamic=True))


def test_a_scale_that_the_compiler_saves_is_not_taken_for_a_count():
    """As Gemma has one for its embeddings."""
    scale = torch.tensor(4.0, dtype=torch.float64)

    def scaled(model, b):
        return F.cross_entropy(scale * model.steps(b).flatten(0, 1), b.tokens.flatten())

    torch.compiler.reset()
    assert_exact(scaled, lambda loss: torch.compile(loss, backend="aot_eager", dynamic=True))


def test_a_count_that_the_compiler_has_not_saved_is_refused_once_it_matters():
    def over_few(model, b):
        return (model(b)[:, 0].square() * b.y).sum() / b.y.sum()

    def masking_from(turn):
        def wrap(loss):
            torch.compiler.reset()
            compiled, calls = torch.compile(loss, backend="aot_eager", dynamic=True), count()
            return lambda model, b: compiled(model, replace(b, y=(b.y > 1) | (next(calls) < turn)))

        return wrap

    cut = table.train(over_few, "run.step", masking_from(99), MICRO)
    plain = table.train(over_few, "plain", masking_from(99))
    torch.testing.assert_close(cut, plain, rtol=0, atol=1e-10)
    with pytest.raises(paceline.UsageError, match="none is saved"):
        table.train(over_few, "run.step", masking_from(4), MICRO)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(5, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.InstanceNorm1d(8)
        )
        self.rnn = nn.LSTM(4, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.head = nn.Linear(8, 4)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x, lengths):
        x = self.features(x + torch.randn(x.shape, generator=self.generator) * random.random())
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        x, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True, total_length=8)
        return self.head(self.attention(x).mean(1))


def noisy(precision, per_worker):
    torch.manual_seed(0)
    random.seed(0)
    model, turns = Noisy(), []
    data = TensorDataset(torch.randn(32, 5, 6), torch.randint(1, 9, (32,)), torch.arange(32) % 4)
    with (
        paceline.join(model, torch.optim.SGD(model.parameters(), 0.1), **MICRO) as run,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        for x, lengths, y in run.batches(DataLoader(data, 16), per_worker=per_worker):
            with torch.autocast("cpu", precision, enabled=precision != torch.float32):
                loss = F.cross_entropy(model(x, lengths), y)
            print(turns.append(len(x)), loss.item())
            loss.backward()
            run.step(loss)
    streams = torch.get_rng_state(), model.generator.get_state(), random.random()
    return model.state_dict(), streams, turns, output.getvalue()


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_check_passes_random_layers_and_leaves_no_trace(precision, monkeypatch):
    *unchecked, printed = noisy(precision, per_worker=True)
    measured, coupling = [], TapeReplay.coupling
    monkeypatch.setattr(
        TapeReplay, "coupling", lambda *a: measured.append(coupling(*a)) or measured[-1]
    )
    *checked, printed_too = noisy(precision, per_worker=False)
    assert measured and 0 < measured[0].size < measured[0].tolerance / 3
    torch.testing.assert_close(checked, unchecked, rtol=0, atol=0)
    assert printed == printed_too


def faint(model, b):
    routes = (model(b) + 3 * b.target).float().softmax(1)
    load = F.one_hot(routes.argmax(1), table.CLASSES).float().mean(0)
    return table.mean(model, b) + 0.001 * (load * routes.mean(0)).sum()


def faint_in_the_model(model, b):
    scores = model(b)
    return F.cross_entropy(scores * (1 + 0.05 * scores.mean(0)), b.y)


@pytest.mark.parametrize("loss", ["contrastive", faint, faint_in_the_model])
def test_coupled_rows_are_refused_in_half_precision(loss):
    def half(loss):
        def within(model, b):
            weights = {name: each.bfloat16() for name, each in model.named_parameters()}
            b.x, b.target = b.x.bfloat16(), b.target.bfloat16()
            return loss(lambda b: torch.func.functional_call(model, weights, b), b)

        return within

    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        table.train(loss, "run.step", half, MICRO)


@pytest.mark.parametrize("steps", [5, 8])
def test_rows_along_the_second_dimension(steps):
    """With eight steps a piece is square, and either dimension could have its rows."""

    def train(cut, loss_of):
        torch.manual_seed(0)
        model, data = nn.GRU(3, 2).double(), torch.randn(32, steps, 3, dtype=torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        loader = DataLoader(data, 16, collate_fn=lambda rows: torch.stack(rows, 1))
        run = paceline.join(model, optimizer, **MICRO) if cut else None
        for x in run.batches(loader) if cut else loader:
            (loss := loss_of(model(x)[0])).backward()
            run.step(loss) if cut else (optimizer.step(), optimizer.zero_grad())
        return model.state_dict()

    cut, plain = (train(each, lambda y: y.square().mean()) for each in (True, False))
    torch.testing.assert_close(cut, plain, rtol=0, atol=1e-10)
    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        train(True, lambda y: y.std())


def test_a_body_may_do_anything_else_while_it_is_recorded(tmp_path):
    scripted = torch.jit.trace(torch.tanh, torch.zeros(2))

    def busy(model, b):
        twin = copy.deepcopy(model)
        torch.save(twin.state_dict(), tmp_path / "model.pt")
        twin.load_state_dict(torch.load(tmp_path / "model.pt"))
        with torch.inference_mode():
            assert twin(b).numpy().shape == torch.tensor(b.target.tolist()).shape
        torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(b.x)
        torch.eye(3).to_sparse() @ torch.ones(3, 2)
        with FlopCounterMode(display=False):
            scores = scripted(model(b))
        return F.cross_entropy(scores, b.y)

    assert_exact(busy)


def test_a_check_is_made_again_if_the_gradient_has_overflowed():
    calls = iter(range(1000))

    def overflowing(model, b):
        return table.contrastive(model, b) * (math.inf if next(calls) < 2 else 1.0)

    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        table.train(overflowing, "run.step", joining=MICRO)
    assert next(calls) > 2


def test_a_batch_that_the_body_turns_into_tensors():
    def train(loss_of, cut):
        model, optimizer, loader = table.build()
        rows = loader.dataset.tensors[0][:, 0].tolist()
        loader = DataLoader(rows, 16, collate_fn=lambda rows: {"rows": [*map(json.dumps, rows)]})
        run = paceline.join(model, optimizer, **MICRO) if cut else None
        for batch in run.batches(loader) if cut else loader:
            x = torch.tensor([*map(json.loads, batch["rows"])], dtype=torch.float64)
            (loss := loss_of(model.body(x))).backward()
            run.step(loss) if cut else (optimizer.step(), optimizer.zero_grad())
        return model.state_dict()

    cut, plain = (train(lambda y: y.square().sum() / 99, each) for each in (True, False))
    torch.testing.assert_close(cut, plain, rtol=0, atol=1e-10)
    with pytest.raises(paceline.UsageError, match=table.COUPLED):
        train(lambda y: y.std(), True)


EDITS = {
    "norm": lambda model, rows: nn.utils.clip_grad_norm_(model.parameters(), 100.0),
    "value": lambda model, rows: nn.utils.clip_grad_value_(model.parameters(), 100.0),
    "rows": lambda model, rows: model.head.weight.grad.div_(rows),
    "linear": lambda model, rows: model.head.weight.grad.mul_(0.3).add_(model.head.weight.data),
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_a_linear_edit_of_a_pieces_gradient_is_allowed(edit):
    def train(cut):
        model, optimizer, loader = table.build()
        run = paceline.join(model, optimizer, **MICRO) if cut else None
        for batch in run.batches(loader) if cut else loader:
            (loss := table.mean(model, table.Batch(*batch))).backward()
            EDITS[edit](model, len(batch[0]))
            run.step(loss) if cut else (optimizer.step(), optimizer.zero_grad())
        return model.state_dict()

    if edit == "linear":
        torch.testing.assert_close(train(True), train(False), rtol=0, atol=1e-10)
    else:
        with pytest.raises(paceline.UsageError, match=r"clips or normalises \.grad at test_pieces"):
            train(True)


def test_accumulation_by_leaving_out_run_step_is_refused():
    model, optimizer, loader = table.build()
    with (
        pytest.raises(paceline.UsageError, match="many turns"),
        paceline.join(model, optimizer) as run,
    ):
        for turn, batch in enumerate(run.batches(DataLoader(loader.dataset, 6))):
            (loss := table.mean(model, table.Batch(*batch))).backward()
            if turn % 4 == 3:
                run.step(loss)
