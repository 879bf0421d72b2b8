"""The peak memory of each process, over its whole life, for a Llama that is whole in none."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks import common
from benchmarks.parallel.transformer import resident
from paceline.parallel.splits import as_split

_SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
_RUNS = [  # the split, its processes, and whether it reads files
    ("pipeline:stages=4,cut=even", 4, True),
    ("pipeline:stages=2,cut=even", 2, False),
    ("pipeline:stages=4", 4, True),
    ("pipeline:stages=2,cut=even", 4, False),
    ("pipeline:stages=4,cut=even", 8, False),
]


def memory(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as base:
        with torch.device("meta"):
            model = _llama(_SIZES)
        for parameter in model.to_empty(device="cpu").parameters():
            torch.nn.init.uniform_(parameter, -0.03, 0.03)
        model.save_pretrained(base, max_shard_size="200MB")
        state = 4 * sum(each.nbytes for each in model.parameters())
        del model

        def rows() -> Iterator[list[str]]:
            for parallel, processes, reads in _RUNS:
                peaks = _peaks(parallel, processes, base if reads else None)
                sizes = ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)
                first = "weights=" if reads else "initialised"
                stages = as_split(parallel)._processes  # type: ignore[union-attr]
                fullest = f"{max(peaks) * stages / state:.2f}/{stages}"
                yield [parallel, str(processes // stages), first, sizes, fullest]

        common.table(
            f"Peak resident MB above the interpreter's own. The weights, gradients and AdamW's "
            f"state are {state / 1e6:.0f} MB. Two steps, each with validation and generation, "
            "then a checkpoint and the final model. Live.",
            ["split", "groups", "first values", "each process", "the fullest's part of the state"],
            rows(),
        )


def _peaks(parallel: str, processes: int, weights: str | None) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-n", processes, "--parallel", parallel, "--out", f"{folder}/run"]
        flags += ["--checkpoint-every", "2steps", "--timeout", 600]
        order = json.dumps({"folder": folder, "weights": weights})
        common.results_of(common.launch(flags, "benchmarks.parallel.meta", order))
        return [int(file.read_text()) for file in sorted(Path(folder).glob("*.peak"))]


def _llama(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=1024, num_attention_heads=8))


def _loss(output: Any, ids: Tensor) -> Tensor:
    return functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def _train(weights: str | None) -> None:
    import paceline

    torch.manual_seed(0)
    loader = DataLoader(torch.randint(1024, (4, 8)), batch_size=4)  # type: ignore[arg-type, var-annotated]
    with torch.device("meta"):
        model = _llama(_SIZES)
    with paceline.join(model, torch.optim.AdamW(model.parameters()), weights=weights) as run:
        for _ in run.epochs(2):
            for ids in run.batches(loader):
                run.step(run.backward({"input_ids": ids}, ids, loss_fn=_loss))
            run.evaluate(loader, lambda ids: {"loss": _loss(model(input_ids=ids), ids)})
            model.generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=2)


def main(order: dict[str, Any]) -> None:
    """It leaves a file, since all processes but the first exit inside `join`."""
    tiny = _llama({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1})
    torch.export.export(tiny, (torch.tensor([[3, 4]]),), {"use_cache": False}, strict=False)
    own = resident("VmRSS")  # with what torch and transformers load lazily
    try:
        _train(order["weights"])
    finally:
        peak = resident("VmHWM") - own
        Path(order["folder"], f"{common.launched_address()}.peak").write_text(str(peak))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
