"""What a run does around a framework's loop: who reports, other strategies, and refusals."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from integrations.running import (
    SCRIPTS,
    alone,
    assert_same,
    events,
    launch,
    samples_by_worker,
    script,
)
from live.launching import address
from safetensors.torch import load_file

import paceline

pytest.importorskip("accelerate")

KINDS = {"causal": 12, "lit": 21, "accelerated": 21}  # with their steps


def test_one_worker_logs_and_saves_and_runs_the_rest_of_the_script(tmp_path, capfd):
    def recorder():
        from transformers import TrainerCallback

        class Recorder(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                Path(f"{'main' if state.is_world_process_zero else 'other'}-{address()}").touch()

            def on_train_end(self, *args, **kwargs):
                Path(f"ended-{address()}").touch()

        return Recorder()

    result = launch(tmp_path, "causal", callbacks=[recorder], save_strategy="epoch")
    counts = [len([*tmp_path.glob(f"{name}-*")]) for name in ("main", "other", "ended")]
    assert counts == [1, 2, 1]
    assert capfd.readouterr().out.count("'eval_loss'") == 2
    for folder in ("final", "out/checkpoint-12", "run"):
        saved = load_file(tmp_path / folder / "model.safetensors")
        assert_same(saved, dict(result["weights"]), tolerance=0)


@pytest.mark.parametrize(
    ("name", "batches"), [("causal", 2 * 4), ("lit", 3 * 7), ("accelerated", 3 + 3)]
)
def test_evaluation_computes_each_batch_once(tmp_path, name, batches):
    """Under Accelerate each of the three workers computes the first."""

    def count(module, inputs, output):
        last = isinstance(module, torch.nn.Linear) and module.out_features in (3, 23)
        if last and not module.training:
            with open(tmp_path / "evaluated", "a") as file:
                file.write(".")

    options = {"num_sanity_val_steps": 0} if name == "lit" else {}
    with torch.nn.modules.module.register_module_forward_hook(count):
        launch(tmp_path, name, **options)
    assert len((tmp_path / "evaluated").read_text()) == batches


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("flags", ["strategy=async", "strategy=local-sgd", "compress=fp16"])
def test_strategies_and_codecs(tmp_path, name, flags):
    options = {"accumulation": 1} if name == "accelerated" else {}
    result = launch(tmp_path, name, 2, flags=[flags.split("=")], **options)
    expected = alone(name, **options)
    assert events(tmp_path, "update")[-1]["steps"] == KINDS[name]
    assert result.get("steps") == expected.get("steps")
    assert_same(result["weights"], expected["weights"], 0.01 if "fp16" in flags else 0.5)
    evaluated = [
        [each["step"] for each in run.get("history", []) if "eval_loss" in each]
        for run in (result, expected)
    ]
    assert evaluated[0] == evaluated[1]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (
            "causal",
            {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1},
            "single row",
        ),
        ("classifier", {"couples": True}, "no loop of its own to edit. Raise gradient_accum"),
        ("dpo", {"kto": True}, "KTOTrainer compares the rows"),
        ("dpo", {"loss_type": "aot"}, "DPOTrainer compares the rows"),
        ("causal", {"resume": "out/checkpoint-1"}, "resume_from_checkpoint.*--resume"),
        ("causal", {"auto_find_batch_size": True}, "once for each setting"),
        ("causal", {"flags": {"strategy": "sync:via=server"}}, "whole batch's gradient"),
        ("lit", {"strategy": "ddp", "devices": 2}, "Lightning's DDPStrategy"),
        ("lit", {"ckpt_path": "a.ckpt"}, "ckpt_path.*--resume"),
        ("accelerated", {"prepares_loader": False}, "model of its own"),
        ("accelerated", {"counts": True}, "has made no step.*torch.no_grad"),
        ("accelerated", {"batch_size": 1}, "single row"),
    ],
)
def test_refusals(tmp_path, capfd, name, options, words):
    with pytest.raises(paceline.PacelineError) as error:
        launch(tmp_path, name, 2, **options)
    assert re.search(words, f"{error.value}{capfd.readouterr().err}", re.DOTALL)
    assert not (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize("name", KINDS)
def test_paceline_check_passes(tmp_path, name):
    # The loss of transformers is in float32, whatever the model is in.
    arguments = "dtype=torch.float32" if name == "causal" else ""
    (tmp_path / "train.py").write_text(f"import torch, {name}\n{name}.main({arguments})\n")
    paths = os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "paceline", "check", "train.py"]
    variables = os.environ | {"PYTHONPATH": paths}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert not result.returncode and "the weights agree" in result.stdout, result.stdout


def test_a_release_whose_hooks_have_moved_is_refused(tmp_path, monkeypatch, capfd):
    script("causal")
    monkeypatch.delattr("transformers.Trainer._run_epoch")
    with pytest.raises(paceline.PacelineError):
        launch(tmp_path, "causal", 2)
    assert re.search("has no _run_epoch.*pip install", capfd.readouterr().err)


@pytest.mark.parametrize("name", KINDS)
def test_one_line_for_torchrun(tmp_path, name):
    (tmp_path / "train.py").write_text(
        "import paceline; paceline.enable()\n"
        f"import os, torch, {name}\n"
        f"torch.save({name}.main()['weights'], f'weights-{{os.getpid()}}.pt')\n"
    )
    paths = os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": paths, "PACELINE_OUT": "run", "OMP_NUM_THREADS": "1"}
    flags = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "--local-addr", "127.0.0.1"]
    subprocess.run([*command, "train.py"], cwd=tmp_path, env=os.environ | variables, check=True)
    assert len(samples_by_worker(tmp_path)) == 2
    assert_same(torch.load(next(tmp_path.glob("weights-*"))), alone(name)["weights"])
