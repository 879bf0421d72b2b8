"""Scripts that never mention paceline get the weights and the logs that they get alone."""

import pytest
from integrations.running import (
    alone,
    assert_same,
    events,
    kill_main,
    launch,
    little_memory,
    power_cut,
    samples_by_worker,
    slow_second_worker,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

import paceline
from paceline.report.records import read_run

pytest.importorskip("accelerate")  # an extra, which the tests on a GPU do without

SCRIPTS = {
    "causal": ("causal", {}),
    "causal-checkpointing": ("causal", {"gradient_checkpointing": True, "max_steps": 8}),
    "causal-one-row": (
        "causal",
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    ),
    "causal-stream": ("causal", {"stream": True, "max_steps": 9}),
    "classifier": ("classifier", {}),
    "classifier-coupled": (
        "classifier",
        {"couples": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    ),
    "seq2seq": ("seq2seq", {}),
    "sft": ("sft", {}),
    "sft-packed": (
        "sft",
        {
            "packing": True,
            "max_length": 12,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
        },
    ),
    "dpo": ("dpo", {}),
    "lightning": ("lit", {}),
    "lightning-accumulating": (
        "lit",
        {"accumulate_grad_batches": 2, "package": "pytorch_lightning"},
    ),
    "lightning-coupled": ("lit", {"couples": True, "batch_size": 3, "accumulate_grad_batches": 5}),
    "lightning-manual": ("lit", {"manual": True}),
    "lightning-stream": ("lit", {"stream": True, "val_check_interval": 3, "max_steps": 17}),
    "accelerate": ("accelerated", {}),
    "accelerate-scaled": ("accelerated", {"scaled": True}),
}
HABITS = {
    "causal-smoothed": (
        "causal",
        {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1},
    ),
    "classifier-by-length": (
        "classifier",
        {
            "train_sampling_strategy": "group_by_length",
            "include_num_input_tokens_seen": "non_padding",
        },
    ),
    "kto": ("dpo", {"kto": True, "gradient_accumulation_steps": 2}),
    "lightning-limited": ("habits", {"limit_train_batches": 3, "kind": "Scheduled"}),
    "lightning-reloading": ("habits", {"reload_dataloaders_every_n_epochs": 1}),
    "lightning-counting": ("habits", {"kind": "Counting"}),
    "lightning-counting-whole": ("habits", {"kind": "Counting", "accumulate_grad_batches": 4}),
    "lightning-listing": ("habits", {"kind": "Listing"}),
    "lightning-tuned": ("habits", {"tunes": True}),
    "accelerate-evaluating": ("accelerated", {"every": 3}),
}
every_script = pytest.mark.parametrize("case", SCRIPTS)
one_of_each = pytest.mark.parametrize(
    "case",
    ["causal", "classifier", "classifier-coupled", "lightning", "lightning-coupled", "accelerate"],
)


def approximate(result):
    """Without TRL's own metrics, which are means of the workers' means, and the counts of tokens
    and operations, which may be behind or have other padding."""
    exact = ("loss", "grad_norm", "learning_rate", "epoch", "step", "train_", "eval_", "num_in")
    history = [
        {k: v for k, v in each.items() if k.startswith(exact) and k != "eval_num_tokens"}
        for each in result.get("history", [])
    ]
    return result | {"history": history}


@every_script
def test_three_workers_of_which_one_is_slow(tmp_path, case):
    name, options = SCRIPTS[case]
    result = launch(tmp_path, name, on_forward=slow_second_worker, **options)
    assert_same(approximate(result), approximate(alone(name, **options)))
    assert len([count for count in samples_by_worker(tmp_path).values() if count]) == 3


def test_class_weights_that_are_as_many_as_a_workers_rows(tmp_path):
    result = launch(tmp_path, "classifier", 2, flags={"strategy": "sync:balance=false"})
    assert_same(approximate(result), approximate(alone("classifier")))


@every_script
def test_a_resume_in_the_middle_of_an_epoch_on_other_workers(tmp_path, case):
    name, options = SCRIPTS[case]
    with pytest.raises(paceline.RunFailed):
        launch(tmp_path, name, 2, power_cut(5), {"checkpoint_every": "5steps"}, **options)
    assert (tmp_path / "fired-power").exists()
    result = launch(tmp_path, name, 3, flags={"resume": True}, **options)
    assert events(tmp_path, "resumed")
    expected = alone(name, **options)
    assert_same(approximate(result), approximate(expected))


@pytest.mark.parametrize("case", HABITS)
def test_what_people_add_to_a_script(tmp_path, case):
    name, options = HABITS[case]
    result = launch(tmp_path, name, 2, **options)
    assert_same(approximate(result), approximate(alone(name, **options)))
    assert len([count for count in samples_by_worker(tmp_path).values() if count]) == 2


@pytest.mark.parametrize(
    ("case", "since"),
    [
        ("causal", 0),
        ("causal-checkpointing", 7),  # its last step
        ("classifier", 3),
        ("lightning", 3),
        ("lightning", 6),  # the last of an epoch
        ("lightning-accumulating", 1),
        ("accelerate", 2),
        ("accelerate", 3),
    ],
)
def test_a_worker_with_little_memory(tmp_path, case, since):
    name, options = SCRIPTS[case]
    flags = {"checkpoint_every": "2steps"}
    result = launch(tmp_path, name, 2, little_memory(since), flags, **options)
    assert {each["worker"] for each in events(tmp_path, "limit")} == {0}
    assert_same(approximate(result), approximate(alone(name, **options)))


def test_a_mean_over_tokens_that_is_expanded_to_the_rows(tmp_path):
    options = {"loss_type": ["sigmoid", "sft"]}
    assert_same(
        launch(tmp_path, "dpo", 2, **options)["weights"], alone("dpo", **options)["weights"]
    )


def averager():
    from transformers import TrainerCallback

    class Averager(TrainerCallback):
        """It stops after its ninth step, and leaves an average of the weights."""

        def on_train_begin(self, *args, model, **kwargs):
            self.steps, self.weights = [], model.state_dict()
            self.average = {name: each.clone() for name, each in self.weights.items()}

        def on_step_end(self, args, state, control, **kwargs):
            self.steps.append(state.global_step)
            control.should_training_stop |= len(self.steps) == 9
            for name, each in self.weights.items():
                self.average[name].lerp_(each, 0.1)

        def on_train_end(self, *args, model, **kwargs):
            model.load_state_dict(self.average)

    return Averager()


@pytest.mark.parametrize(
    ("name", "options"), [("causal", {"callbacks": [averager]}), ("habits", {"averages": True})]
)
def test_a_callbacks_average_and_lists_are_resumed(tmp_path, name, options):
    with pytest.raises(paceline.RunFailed):
        launch(tmp_path, name, 2, power_cut(6), {"checkpoint_every": "6steps"}, **options)
    assert (tmp_path / "fired-power").exists()
    result = launch(tmp_path, name, 2, flags={"resume": True}, **options)
    assert events(tmp_path, "resumed")
    assert_same(approximate(result), approximate(alone(name, **options)))


@one_of_each
def test_the_main_worker_is_killed_and_comes_back(tmp_path, case):
    name, options = SCRIPTS[case]
    flags = {"max_restarts": 1, "min_workers": 3}
    result = launch(tmp_path, name, 3, kill_main(3), flags, **options)
    changes = read_run(tmp_path / "run").changes
    assert [change.kind for change in changes] == ["lost", "joined"]
    expected = alone(name, **options)
    # The lost rows have joined the next batch.
    assert_same(result["weights"], expected["weights"], tolerance=0.1)
    assert result.get("steps") == expected.get("steps")
    schedules = [
        [(each["step"], each.get("learning_rate")) for each in run.get("history", [])]
        for run in (result, expected)
    ]
    assert schedules[0] == schedules[1]


@every_script
def test_averaging_in_the_background_moves_the_weights_as_one_process_does(tmp_path, case):
    """Adam's first steps follow the signs of noisy gradients, so they agree only roughly."""
    name, options = SCRIPTS[case]
    start = {}

    def note_distance(optimizer, *_):
        now = {p: p.detach().clone() for group in optimizer.param_groups for p in group["params"]}
        start.update(now | start)
        (tmp_path / "moved").write_text(str(norm(p.detach() - start[p] for p in start)))

    with register_optimizer_step_pre_hook(note_distance):
        expected = alone(name, **options)
    result = launch(tmp_path, name, 2, flags={"strategy": "delayed"}, **options)
    assert result.get("steps") == expected.get("steps")
    apart = norm(result["weights"][key] - each for key, each in expected["weights"].items())
    assert 0 < apart < 0.75 * float((tmp_path / "moved").read_text())


def norm(tensors):
    return sum(float(each.double().square().sum()) for each in tensors) ** 0.5
