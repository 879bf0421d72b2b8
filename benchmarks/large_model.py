"""A decoder whose weights are 1.5 times the cap on each process's memory is fine-tuned, live.

It trains on four processes, is killed once, resumes on five, and is loaded with `from_pretrained`.
The cap is RLIMIT_DATA, which the launcher and all that it starts inherit. The result is compared
with the plain loop's, which has no cap. It trains LoRA's adapters.
"""

import argparse
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import paceline
from benchmarks import common

MODULE = "benchmarks.large_model"
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 8192}
LAYERS, EPOCHS, BATCHES, ROWS, TOKENS = 16, 2, 3, 4, 16
EVERY = 4  # steps between checkpoints, so the first is in the middle of an epoch
OPTIMIZERS = {
    "lora": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3, eps=1e-6),
    "full": lambda parameters: torch.optim.AdamW(parameters, lr=1e-4, eps=1e-6),  # in the tests
}


def save_base(folder: Path, dtype: torch.dtype = torch.float32, **sizes: int) -> int:
    """A Llama with random weights. Returns their bytes."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(**{"num_hidden_layers": LAYERS} | sizes, num_attention_heads=4)
    model = LlamaForCausalLM(config).to(dtype)
    size = sum(each.nbytes for each in model.parameters())
    model.save_pretrained(folder / "base", max_shard_size=size // 3)
    return size


def prepared(model: Any, kind: str) -> tuple[Any, torch.optim.Optimizer, DataLoader[Any]]:
    if kind == "lora":
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
    trained = [each for each in model.parameters() if each.requires_grad]
    return model, OPTIMIZERS[kind](trained), DataLoader(texts(model), batch_size=ROWS)  # type: ignore[arg-type]


def texts(model: Any) -> torch.Tensor:
    shape, generator = (BATCHES * ROWS, TOKENS), torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator)


def next_token(output: Any, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def train(folder: Path, kind: str) -> None:
    """The lead kills itself once, as soon as there is a checkpoint."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "base"))
    model, optimizer, loader = prepared(model, kind)
    with paceline.join(model, optimizer, weights=folder / "base") as run:
        if run.is_main and not (folder / "adapters.pt").exists():  # for the plain loop
            first = {name: p.detach() for name, p in model.named_parameters() if "lora" in name}
            torch.save(first, folder / "adapters.pt")
        for _ in run.epochs(EPOCHS):
            for ids in run.batches(loader):
                if run.steps == EVERY and not (folder / "killed").exists():
                    while not any((folder / "run" / "checkpoints").glob("0*")):
                        time.sleep(0.05)
                    (folder / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                run.step(run.backward({"input_ids": ids}, ids, loss_fn=next_token))


@torch.no_grad()
def logits_of(model: Any) -> torch.Tensor:
    return model.eval()(input_ids=texts(model)[:ROWS]).logits  # type: ignore[no-any-return]


def load(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def plain(folder: Path, kind: str) -> Any:
    """The oracle: the whole model in one process, without paceline."""
    model, optimizer, loader = prepared(load(folder / "base").train(), kind)
    assert not model.load_state_dict(torch.load(folder / "adapters.pt"), strict=False)[1]
    for _ in range(EPOCHS):
        for ids in loader:
            optimizer.zero_grad()
            next_token(model(input_ids=ids), ids).backward()
            optimizer.step()
    return model


def capped(cap: int, flags: list[object], arguments: list[object]) -> tuple[int, int]:
    """A launch's exit status, and the highest peak of resident bytes in any of its processes."""
    command = [sys.executable, "-m", "paceline", "run", *flags, "-m", MODULE, *arguments]
    peaks = Counter[int]()
    with subprocess.Popen(
        list(map(str, command)),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    ) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                for each in [parent := psutil.Process(launcher.pid), *parent.children(True)]:
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    peaks[each.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.1)
    return launcher.returncode, max(peaks.values())


def measure(folder: Path) -> None:
    size = save_base(folder, **LARGE)
    cap, rows = int(size / 1.5), []
    for stages, what in (4, "killed"), (5, "resumed"):
        flags: list[object] = ["-n", stages, "--parallel", f"pipeline:stages={stages}"]
        flags += ["--out", folder / "run", "--resume", "--checkpoint-every", f"{EVERY}steps"]
        flags += ["--max-restarts", 0, "--timeout", 120]
        status, peak = capped(cap, flags, ["--train", folder])
        assert status == (what == "killed") and (folder / "killed").exists(), status
        rows.append([what, stages, f"{peak / 1e6:,.0f}"])
    title = f"Weights of {size / 1e6:,.0f} MB, under a cap of {cap / 1e6:,.0f} MB"
    common.table(title, ["Launch", "Processes", "Highest peak, MB"], rows)
    for files in [*sorted(folder.glob("run/checkpoints/0*")), folder / "run"]:
        sizes = {p.stem: round(p.stat().st_size / 1e6) for p in sorted(files.glob("*.safetensors"))}
        print(f"MB in {files.name}: {sizes}")
    before, result = (logits_of(load(folder / name)) for name in ("base", "run"))
    expected = logits_of(plain(folder, "lora"))
    moved, apart = ((expected - each).abs().max() for each in (before, result))
    print(
        f"Training has moved the logits by {moved:.2g}. They are {apart:.2g} from the plain loop's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, "lora")
        return
    common.describe_machine()
    common.unwind_on_signals()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    main()
