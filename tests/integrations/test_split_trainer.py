"""Trainer scripts under `--parallel` get the weights and the logs that they get alone."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from integrations.running import alone, assert_same, launch, script
from safetensors.torch import load_file

import paceline

pytest.importorskip("accelerate")

PIPELINE = {"parallel": "pipeline:cut=even"}


def comparable(result):
    """A split run logs no `grad_norm`, and none of TRL's own metrics of training."""
    kept = ("loss", "learning_rate", "epoch", "step", "train_", "eval_loss")
    history = [{k: v for k, v in each.items() if k.startswith(kept)} for each in result["history"]]
    return result | {"history": history}


@pytest.mark.parametrize(
    ("name", "parallel", "options"),
    [
        ("causal", "tensor", {"save_strategy": "epoch"}),
        ("causal", "pipeline", {"gradient_checkpointing": True, "max_steps": 8}),
        ("causal", "pipeline:cut=even", {"gradient_accumulation_steps": 1, "max_grad_norm": 0}),
        ("sft", "pipeline:cut=even", {}),
    ],
)
def test_an_unedited_script(tmp_path, name, parallel, options):
    result = launch(tmp_path, name, 2, flags={"parallel": parallel}, **options)
    assert_same(comparable(result), comparable(alone(name, **options)), 1e-5)


@pytest.mark.parametrize("parallel", ["pipeline:cut=even", "none"])
def test_a_model_on_the_meta_device(tmp_path, parallel):
    script("deferred")
    import tiny

    tiny.llama(seed=3).save_pretrained(base := str(tmp_path / "base"))
    result = launch(tmp_path, "deferred", 2, flags={"parallel": parallel}, base=base, meta=True)
    expected = alone("deferred", base=base, meta=False)
    assert_same(comparable(result), comparable(expected), 1e-5)
    assert_same(
        load_file(tmp_path / "final" / "model.safetensors"), dict(expected["weights"]), 1e-5
    )


def test_several_groups_are_refused(tmp_path):
    with pytest.raises(paceline.RunFailed, match="one group of processes"):
        launch(tmp_path, "causal", 4, flags={"parallel": "tensor"})


def test_the_lines_that_a_refusal_gives_do_train(tmp_path, monkeypatch):
    with pytest.raises(paceline.RunFailed, match="computes a loss of its own") as refusal:
        launch(tmp_path, "classifier", 2, flags=PIPELINE)
    lines = [line for line in str(refusal.value).splitlines() if "run." in line or "run =" in line]
    assert len(lines) == 2
    import classifier

    def loss_fn(output, y):
        return F.cross_entropy(output.logits, y, torch.tensor([1.0, 3.0, 0.5]).double())

    def plain(trainer):
        optimizer = trainer.create_optimizer()
        for x in trainer.get_train_dataloader():
            y = x.pop("labels")
            optimizer.zero_grad()
            loss_fn(trainer.model(**x), y).backward()
            optimizer.step()

    def advised(trainer):
        names = {"paceline": paceline, "model": trainer.model, "trainer": trainer}
        exec(textwrap.dedent("\n".join(lines)), names | {"loss_fn": loss_fn})

    def weights(train):
        def instead(trainer):
            train(trainer)
            trainer.state.max_steps = 1  # the script asserts that it has stopped early

        monkeypatch.setattr(classifier.Weighted, "train", instead)
        return classifier.main()["weights"]

    monkeypatch.chdir(tmp_path)
    assert_same(paceline.launch(lambda: weights(advised), workers=2, **PIPELINE), weights(plain))
