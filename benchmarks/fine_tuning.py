"""examples/sft_lora.py, which never mentions paceline: alone, under torchrun and under paceline.

`one-host` is live, with the real SmolLM2-135M. `far` is paced, needs root and nftables, and has a
narrow model with an adapter of the same size. torchrun gets the same rows in each step, by fewer
accumulation steps on each of its processes. Start-up and the first steps, in which shares
settle, are off the clock.
"""

import argparse
import functools
import os
import runpy
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import common, far_hosts, latency, network

EXAMPLES = Path(__file__).parents[1] / "examples"
MODULE = "benchmarks.fine_tuning"
BATCH = 4
ROW_SECONDS, SLOWER = 0.125, 3  # So a step of 24 rows takes a fast host 3 s.
_ROUTER = """table ip home { chain input { type filter hook input priority 0;
    iifname "lo" accept; ct state established,related accept; drop; }; }"""


def train(warm: int, arguments: list[str]) -> None:
    """Run the example, and report the seconds of a step and the held-out loss."""
    import torch
    from transformers import Trainer

    starts: list[float] = []
    seconds = float(os.environ.get("ROW_SECONDS", 0))
    clip, save = Trainer._clip_grad_norm, Trainer.save_model

    def clocked(trainer: Any, *args: Any) -> Any:
        starts.append(time.monotonic())
        return clip(trainer, *args)

    def report(trainer: Any, *args: Any, **kwargs: Any) -> None:
        save(trainer, *args, **kwargs)
        loss = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each][-1]
        if trainer.is_world_process_zero():
            common.report([(starts[-1] - starts[warm]) / (len(starts) - 1 - warm), loss])

    def pace(layer: Any, inputs: Any, output: Any) -> None:
        if type(layer).__name__ == "LlamaMLP" and layer.training and output.requires_grad:
            whole = seconds * len(output) / layer.config.num_hidden_layers
            rest(whole / 3)
            output.register_hook(lambda gradient: rest(whole * 2 / 3))

    def rest(duration: float) -> None:
        """What was really computed since the last rest counts towards this one."""
        nonlocal computed
        time.sleep(max(0.0, duration - (time.thread_time() - computed)))
        computed = time.thread_time()

    computed = 0.0
    Trainer._clip_grad_norm, Trainer.save_model = clocked, report
    if seconds:
        torch.nn.modules.module.register_module_forward_hook(pace)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = ["sft_lora.py", *arguments]
    runpy.run_path(str(EXAMPLES / "sft_lora.py"), run_name="__main__")


def script(warm: int, arguments: list[object], accumulate: int) -> list[object]:
    return [
        "-m",
        MODULE,
        "train",
        warm,
        *arguments,
        "--batch-size",
        BATCH,
        "--accumulate",
        accumulate,
    ]


def one_host(text: Path, folder: Path, rounds: int) -> None:
    arguments = [text, "--save", folder, "--steps", 12, "--length", 48, "--holdout", 0.01]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    commands = {
        "alone, on one core": script(3, arguments, 2),
        "torchrun": [*torchrun, *script(3, arguments, 1)],
        "paceline": ["-m", "paceline", "run", "-n", 2, *script(3, arguments, 2)],
    }
    entries = {
        name: lambda command=command: common.result_of(common.start(command))
        for name, command in commands.items()
    }
    show("SmolLM2-135M with LoRA, two workers on one host. Live.", common.in_turn(entries, rounds))


def on_hosts(name: str, arguments: list[object]) -> Any:
    with far_hosts.far_hosts(3, 40, 100) as hosts, ExitStack() as stack:
        head, processes = next(iter(hosts.values())), []
        variables = {
            "PACELINE_SECRET": secrets.token_hex(),
            "GLOO_SOCKET_IFNAME": network.INTERFACE,
        }
        for rank, host in enumerate(list(hosts)[: 1 if name == "one fast machine" else None]):
            own = {
                "PACELINE_HOST": host,
                "ROW_SECONDS": str(ROW_SECONDS * (SLOWER if rank == 2 else 1)),
            }
            command = script(16, arguments, 2 if name == "torchrun" else 6)
            if name == "torchrun":
                nodes = ["--nnodes", 3, "--node-rank", rank, "--master-addr", head]
                command = ["-m", "torch.distributed.run", *nodes, *command]
            elif name.startswith("paceline"):
                listen = ["--listen", f"{head}:7000", "--min-workers", 3, *name.split()[1:]]
                flags = ["--join", f"{head}:7000"] if rank else listen
                command = ["-m", "paceline", "run", *flags, *command]
                if rank:
                    nft = ["ip", "netns", "exec", host, "nft", "-f", "-"]
                    subprocess.run(nft, input=_ROUTER, text=True, check=True)
            process = common.start(
                ["-m", latency.__name__, "become", host, *command], variables | own
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
            if name.startswith("paceline") and not rank:
                latency.await_listening(process)
        return common.result_of(*processes)


def far(text: Path, folder: Path, rounds: int, names: list[str]) -> None:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ByteLevelBPETokenizer()
    words.train([str(text)], vocab_size=512, special_tokens=["<eos>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(
        folder / "base"
    )
    sizes = {"hidden_size": 120, "intermediate_size": 120, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=8, **sizes)).save_pretrained(
        folder / "base"
    )
    # The rank gives 460,800 parameters, as the example's adapter has on SmolLM2-135M.
    arguments = [text, "--model", folder / "base", "--rank", 120, "--save", folder / "adapter"]
    arguments += ["--steps", 24, "--length", 16, "--holdout", 0.005]
    entries = {name: functools.partial(on_hosts, name, arguments) for name in names}
    title = "Three hosts at 40 ms and 100 Mbit/s, of which one is three times slower. Paced."
    show(title, common.in_turn(entries, rounds))


def show(title: str, results: dict[str, list[Any]]) -> None:
    times = {name: [seconds for seconds, _ in trials] for name, trials in results.items()}
    rivals = [name for name in times if not name.startswith("paceline")]
    rows = [
        [
            name,
            common.spread(times[name]),
            *(common.ratios(times[rival], times[name]) for rival in rivals),
            common.median((loss for _, loss in trials), ".5f"),
        ]
        for name, trials in results.items()
    ]
    header = ["contestant", "s a step", *(f"speed / {rival}" for rival in rivals), "held-out loss"]
    common.table(title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["one-host", "far"])
    parser.add_argument("text", type=Path, help="plain text, with a sample in each paragraph")
    parser.add_argument("--rounds", type=int, default=2)
    usual = ["one fast machine", "torchrun", "paceline", "paceline --compress bf16"]
    parser.add_argument("--contestants", nargs="+", default=usual, help="of far")
    options = parser.parse_args()
    common.unwind_on_signals()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "far":
            far(options.text, Path(folder), options.rounds, options.contestants)
        else:
            one_host(options.text, Path(folder), options.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(int(sys.argv[2]), sys.argv[3:])
    else:
        main()
