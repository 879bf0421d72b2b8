"""Trains well-known architectures at tiny sizes on two workers, to find false refusals.

Each runs for a few steps with its own loss and padded labels, in a loop that steps by itself and in
one that calls run.step. In float64 it is in eval mode, so without dropout or batch statistics, and
its cell is the distance from plain PyTorch's weights as a part of how far those have moved. The
status is 1 if any cell is not as it should be.
"""

import argparse
import importlib
import importlib.util
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import paceline
from benchmarks import common

Batch = dict[str, Tensor]

ROWS, BATCH, LENGTH, WORDS, CLASSES = 43, 12, 10, 50, 5  # so the last batch is smaller
EXACT = 1e-4  # transformers computes losses and some norms in float32, whatever the model's type
FORMS = ("own loop", "run.step")


@dataclass(frozen=True)
class Setting:
    weights: torch.dtype = torch.float32
    autocast: bool = False
    compiled: bool = False


SETTINGS = {
    "float64": Setting(torch.float64),
    "float32": Setting(),
    "bf16": Setting(torch.bfloat16),
    "autocast": Setting(autocast=True),
    "compiled-float64": Setting(torch.float64, compiled=True),
    "compiled": Setting(compiled=True),
    "compiled-autocast": Setting(autocast=True, compiled=True),
}


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    data: Callable[[], Batch]
    library: str = "transformers"
    couples: bool = False  # its loss compares the rows of a batch, so the refusal is right

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.library == "transformers":
            return model(**batch).loss
        return F.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=0.1)


def padded(length: int = LENGTH, fill: int = 0, kinds: int = WORDS) -> Tensor:
    kept = torch.arange(length) < torch.randint(3, length + 1, (ROWS, 1))
    return torch.randint(3, kinds, (ROWS, length)).where(kept, fill)


def text(**labels: Callable[[Tensor], Tensor]) -> Callable[[], Batch]:
    def data() -> Batch:
        ids = padded()
        made = {name: make(ids) for name, make in labels.items()}
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), **made}

    return data


def tokens(ids: Tensor) -> Tensor:
    return ids.masked_fill(ids == 0, -100)


def some_tokens(ids: Tensor) -> Tensor:
    return tokens(ids).masked_fill(torch.rand(ids.shape) < 0.6, -100)


def tags(ids: Tensor) -> Tensor:
    return (ids % CLASSES).masked_fill(ids == 0, -100)


def classes(ids: object = None, count: int = CLASSES) -> Tensor:
    return torch.randint(count, (ROWS,))


def positions(ids: Tensor) -> Tensor:
    """Those beyond the text are ignored."""
    return classes(count=LENGTH + 4)


def targets(ids: object = None) -> Tensor:
    return padded(6, -100)


def images(size: int = 32, x: str = "x", y: str = "y") -> Batch:
    return {x: torch.randn(ROWS, 3, size, size), y: classes()}


def hugging_face(name: str, **options: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        kind = getattr(importlib.import_module("transformers"), name)
        return kind(kind.config_class(**options))

    return build


def vision(name: str) -> nn.Module:
    models = importlib.import_module("torchvision.models")
    if name == "resnet":
        return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], CLASSES)
    if name == "mobilenet":
        return models.mobilenet_v3_small(num_classes=CLASSES, width_mult=0.25)
    if name == "efficientnet":
        stage = models.efficientnet.MBConvConfig
        stages = [stage(1, 3, 1, 8, 8, 2), stage(4, 3, 2, 8, 16, 2)]
        return models.EfficientNet(stages, 0.2, num_classes=CLASSES)
    if name == "convnext":
        stage = models.convnext.CNBlockConfig
        return models.ConvNeXt([stage(8, 16, 1), stage(16, None, 2)], 0.2, 0.5, CLASSES)
    if name == "densenet":
        return models.DenseNet(4, (2, 2), 8, drop_rate=0.1, num_classes=CLASSES)
    return models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], 2, 0.1, num_classes=CLASSES)


class Tagger(nn.Module):
    def __init__(self, packs: bool) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 16, 0), nn.Linear(32, CLASSES)
        self.lstm = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.1, bidirectional=True)
        self.packs = packs

    def forward(self, ids: Tensor) -> Tensor:
        x, rnn = self.embedding(ids), nn.utils.rnn
        if self.packs:
            packed = rnn.pack_padded_sequence(x, (ids > 0).sum(1), True, enforce_sorted=False)
            x = rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=LENGTH)[0]
        else:
            x = self.lstm(x)[0]
        return self.head(x).transpose(1, 2)


def tagged() -> Batch:
    return {"x": (ids := padded()), "y": tags(ids)}


def speech() -> Batch:
    heard = torch.arange(400) < torch.randint(300, 401, (ROWS, 1))
    sound = torch.randn(ROWS, 400) * heard
    return {"input_values": sound, "attention_mask": heard.long(), "labels": targets()}


def spectra() -> Batch:
    return {"input_features": torch.randn(ROWS, 8, 20), "labels": targets()}


def pictures() -> Batch:
    return images(16, "pixel_values", "labels")


def captions() -> Batch:
    return text()() | {"pixel_values": pictures()["pixel_values"]}


WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = WIDTHS | SPECIAL | {"num_hidden_layers": 2}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8, "attention_dropout": 0.1}
EXPERTS = DECODER | {"num_local_experts": 4, "experts_implementation": "eager"}
BERT = partial(hugging_face, **ENCODER)
GPT2 = SPECIAL | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": LENGTH}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
START = SPECIAL | {"decoder_start_token_id": 1}
BOTH = START | {"d_model": 16, "dropout": 0.1}
for side in ("encoder", "decoder"):
    BOTH |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
VIT = WIDTHS | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
WAV2VEC2 = ENCODER | {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAV2VEC2 |= {"mask_time_length": 2, "feat_extract_norm": "layer"}


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.clip = hugging_face("CLIPModel", text_config=ENCODER, vision_config=VIT)()

    def forward(self, **batch: Tensor) -> object:
        return self.clip(**batch, return_loss=True)


ARCHITECTURES = {
    "gpt2": Architecture(hugging_face("GPT2LMHeadModel", **GPT2), text(labels=tokens)),
    "llama": Architecture(hugging_face("LlamaForCausalLM", **DECODER), text(labels=tokens)),
    "qwen3": Architecture(hugging_face("Qwen3ForCausalLM", **DECODER), text(labels=tokens)),
    "gemma2": Architecture(hugging_face("Gemma2ForCausalLM", **DECODER), text(labels=tokens)),
    "mixtral": Architecture(hugging_face("MixtralForCausalLM", **EXPERTS), text(labels=tokens)),
    "bert-masked": Architecture(BERT("BertForMaskedLM"), text(labels=some_tokens)),
    "bert-pretraining": Architecture(
        BERT("BertForPreTraining"),
        text(labels=some_tokens, next_sentence_label=partial(classes, count=2)),
    ),
    "bert-sequences": Architecture(
        BERT("BertForSequenceClassification", num_labels=CLASSES), text(labels=classes)
    ),
    "bert-tokens": Architecture(
        BERT("BertForTokenClassification", num_labels=CLASSES), text(labels=tags)
    ),
    "bert-answers": Architecture(
        BERT("BertForQuestionAnswering"),
        text(start_positions=positions, end_positions=positions),
    ),
    "t5": Architecture(
        hugging_face("T5ForConditionalGeneration", **T5, **START), text(labels=targets)
    ),
    "bart": Architecture(
        hugging_face("BartForConditionalGeneration", **BOTH), text(labels=targets)
    ),
    "vit": Architecture(
        hugging_face(
            "ViTForImageClassification", **VIT, num_labels=CLASSES, hidden_dropout_prob=0.1
        ),
        pictures,
    ),
    "whisper": Architecture(
        hugging_face(
            "WhisperForConditionalGeneration", **BOTH, num_mel_bins=8, max_source_positions=10
        ),
        spectra,
    ),
    "wav2vec2-sum": Architecture(hugging_face("Wav2Vec2ForCTC", **WAV2VEC2), speech),
    "wav2vec2-mean": Architecture(
        hugging_face("Wav2Vec2ForCTC", **WAV2VEC2, ctc_loss_reduction="mean"), speech
    ),
    **{
        name: Architecture(partial(vision, name), images, "torchvision")
        for name in ("resnet", "mobilenet", "efficientnet", "convnext", "densenet", "swin")
    },
    "lstm": Architecture(partial(Tagger, False), tagged, "torch"),
    "lstm-packed": Architecture(partial(Tagger, True), tagged, "torch"),
    "mixtral-balanced": Architecture(
        hugging_face(
            "MixtralForCausalLM", **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.1
        ),
        text(labels=tokens),
        couples=True,
    ),
    "clip": Architecture(Clip, captions, couples=True),
}


def prepare(architecture: Architecture, setting: Setting) -> tuple[nn.Module, DataLoader[Batch]]:
    torch.manual_seed(0)
    model = architecture.build().to(setting.weights).train(setting.weights != torch.float64)
    columns = {
        name: column.to(setting.weights) if column.is_floating_point() else column
        for name, column in architecture.data().items()
    }
    rows = [{name: column[row] for name, column in columns.items()} for row in range(ROWS)]
    return model, DataLoader(rows, BATCH)


def weights_of(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def train(architecture: Architecture, setting: Setting, form: str, backend: str) -> float:
    """Returns the distance from plain PyTorch in float64, and otherwise 0 if all is finite."""
    warnings.simplefilter("ignore")

    def loss_of(model: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, setting.autocast):
            return architecture.loss(model, batch)

    def own_loop(model: nn.Module, batches: Iterator[Batch]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

    model, loader = prepare(architecture, setting)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    model = torch.compile(model, backend=backend) if setting.compiled else model
    with paceline.join(model, optimizer) as run:
        if form == "own loop":
            own_loop(model, run.batches(loader))
        else:
            _let_paceline_step(run, loader, partial(loss_of, model))
    if setting.weights != torch.float64:
        return float(weights_of(model).sum() * 0)
    plain, loader = prepare(architecture, setting)
    first, optimizer = weights_of(plain), torch.optim.SGD(plain.parameters(), 1e-3, 0.9)
    own_loop(plain, iter(loader))
    last = weights_of(plain)
    return float((weights_of(model) - last).norm() / (last - first).norm())


def _let_paceline_step(
    run: paceline.Run, loader: DataLoader[Batch], loss_of: Callable[[Batch], Tensor]
) -> None:
    for batch in run.batches(loader):
        (loss := loss_of(batch)).backward()
        run.step(loss)


def outcome(name: str, setting: str, form: str, backend: str = "aot_eager") -> tuple[str, str]:
    """A cell of the table, and the run's output if that cell is not as it should be."""
    architecture, output = ARCHITECTURES[name], io.StringIO()
    job = partial(train, architecture, SETTINGS[setting], form, backend)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            distance = paceline.launch(job, workers=2, max_restarts=0, timeout=900)
    except paceline.RunFailed as error:
        refused = "UsageError" in f"{output.getvalue()}{error}"
        right = refused and architecture.couples
        return "refused" if refused else "failed", "" if right else f"{output.getvalue()}{error}"
    cell = f"{distance:.0e}" if setting.endswith("float64") or distance else "runs"
    if architecture.couples:
        return cell, "It should have been refused."
    return cell, "" if distance < EXACT else "The weights are wrong."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all, or some of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--backend", default="aot_eager", help="of torch.compile, such as inductor")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"no architecture is called {', '.join(sorted(unknown))}")
    common.unwind_on_signals()
    common.describe_machine()
    torch.set_num_threads(1)
    for module in ("paceline.api.joining", "torch._dynamo"):  # or each launch would
        importlib.import_module(module)
    names, faults = options.names or list(ARCHITECTURES), []
    for library in sorted({ARCHITECTURES[name].library for name in names}):
        if not importlib.util.find_spec(library):
            print(f"{library} is not installed, so its architectures are left out.\n")
            names = [name for name in names if ARCHITECTURES[name].library != library]

    def row(name: str) -> list[str]:
        ARCHITECTURES[name].build()  # so that the workers inherit what it imports
        cells = [f"{name} (couples rows)" if ARCHITECTURES[name].couples else name]
        for setting in options.settings:
            results = {f: outcome(name, setting, f, options.backend) for f in options.forms}
            cells.append(" / ".join(f"**{c}**" if bad else c for c, bad in results.values()))
            faults.extend(f"{name}, {setting}, {f}: {r[1]}" for f, r in results.items() if r[1])
        return cells

    title = f"Two workers, live: {' / '.join(options.forms)}. Compiled by {options.backend}"
    common.table(title, ["Architecture", *options.settings], map(row, names))
    raise SystemExit("\n\n".join(faults) or None)


if __name__ == "__main__":
    main()
