"""Trainer scripts under `--parallel` get the weights and the logs that they get alone."""

import textwrap
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from integrations.running import alone, assert_same, events, launch, script
from safetensors.torch import load_file

import paceline
from paceline.errors import UsageError
from paceline.integrations.trainer.splitting import options_for_join

pytest.importorskip("accelerate")

PIPELINE = {"parallel": "pipeline:cut=even"}


def comparable(result):
    """A split run logs no `grad_norm`, and none of TRL's own metrics of training."""
    kept = ("loss", "learning_rate", "epoch", "step", "train_", "eval_loss")
    history = [{k: v for k, v in each.items() if k.startswith(kept)} for each in result["history"]]
    return result | {"history": history}


def assert_logged(folder, result):
    """The run's own log has the Trainer's loss, for every step."""
    steps = [update["contributions"][0] for update in events(folder, "update")]
    mean = sum(step["sums"]["loss"] / step["weight"] for step in steps) / len(steps)
    assert mean == pytest.approx(result["history"][-1]["train_loss"], rel=1e-5)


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
    assert_logged(tmp_path, result)


@pytest.mark.parametrize("parallel", ["pipeline", "none"])
def test_a_model_on_the_meta_device(tmp_path, parallel):
    script("deferred")
    import tiny

    tiny.llama(seed=3).save_pretrained(base := str(tmp_path / "base"))
    result = launch(tmp_path, "deferred", 2, flags={"parallel": parallel}, base=base, meta=True)
    expected = alone("deferred", base=base, meta=False)
    assert_same(comparable(result), comparable(expected), 1e-5)
    if parallel != "none":
        assert_logged(tmp_path, result)
    assert_same(
        load_file(tmp_path / "final" / "model.safetensors"), dict(expected["weights"]), 1e-5
    )


def test_a_configuration_from_the_hub_is_refused_with_the_line_to_write():
    script("deferred")
    import tiny

    (model := tiny.llama(seed=3).to("meta")).name_or_path = "some/model"
    with pytest.raises(UsageError, match=r"snapshot_download\('some/model'\)"):
        options_for_join(SimpleNamespace(model=model), split=False)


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
