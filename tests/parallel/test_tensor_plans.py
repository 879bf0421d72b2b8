import pytest
import torch
from parallel.tensor_models import MIXING, AlexNet, Attending, Between, Pooled, mlp
from torch import nn

from paceline.errors import UsageError
from paceline.parallel.splits import as_split
from paceline.parallel.tensor.hybrid import share_sizes
from paceline.parallel.tensor.plans import plan_for

IMAGES = (8, 3, 6, 6)


def plan(model, spec="tensor", shape=(6, 5)):
    return plan_for(model, as_split(spec), ((torch.randn(shape),), {}))


def test_the_default_pairs_layers_and_splits_a_lone_one_on_its_wider_side():
    chosen = plan(mlp(5, 16, 16, 4))
    assert chosen.styles == {"0": "column", "2": "row", "4": "row"}
    assert chosen.paired == ["0"]
    assert not plan(Between(MIXING["softmax"])).paired


def test_an_output_that_the_model_keeps_is_gathered():
    assert not plan(Between(lambda m, h: vars(m).update(kept=h) or h)).paired


def test_the_default_leaves_whole_what_is_tied_or_read():
    model = Attending()
    chosen = plan(model)
    assert chosen.styles == {"layer.linear1": "column", "layer.linear2": "row"}
    assert "left whole: head, layer.self_attn.out_proj" in chosen.summary(model)
    assert "up" in plan(Between(lambda m, h: h * m.up.weight.data.norm())).whole


def test_a_layer_with_a_forward_or_weight_of_its_own_is_left_whole():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
    assert list(plan(nn.Sequential(Doubled(5, 6), normed, nn.Linear(6, 6))).styles) == ["2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("columns=*.linear1/fc", "columns=fc matches no dense layer.*layer.linear1"),
        ("rows=tokens", "rows=tokens matches no dense layer"),
        ("columns=*.linear?,rows=*2", "linear2 matches both"),
        ("columns=head", "head cannot be split, because its parameters are tied"),
        ("rows=*.out_proj", "out_proj cannot be split.*without calling it"),
    ],
)
def test_a_wrong_plan_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        plan(Attending(), f"tensor:{options}")


@pytest.mark.parametrize("spec", ["tensor", "hybrid"])
def test_planning_leaves_no_trace(spec):
    model = AlexNet(0.5)
    model.features.append(nn.BatchNorm2d(5))
    model.register_forward_pre_hook(lambda m, args: vars(m).update(calls=args[0].zero_().dim()))
    x, before = torch.randn(IMAGES), {k: v.clone() for k, v in model.state_dict().items()}
    stream = torch.get_rng_state()
    plan_for(model, as_split(spec), ((x,), {}))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())
    assert x.all() and not hasattr(model, "calls")
    assert all(module.training for module in model.modules())


def test_hybrid_splits_from_the_first_dense_layer_that_all_paths_cross():
    chosen = plan(AlexNet(0.5), "hybrid", IMAGES)
    assert chosen.boundary == "classifier.1"
    assert chosen.trunk == [f"features.{n}.{kind}" for n in (0, 3) for kind in ("weight", "bias")]
    wide = nn.Sequential(nn.Flatten(), *mlp(108, 200, 200, 2))
    assert plan(wide, "hybrid", IMAGES).styles == {"1": "column", "3": "row"}
    excited = plan(Pooled(lambda m, h: m.head(h * m.excite(h))), "hybrid", IMAGES)
    assert excited.boundary == "head.0"
    assert "excite.weight" in excited.trunk


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (lambda m, h: h, "no nn.Linear follows"),
        (lambda m, h: m.head(h) + m.gain * h[:, :7], "the result of mean goes around head.0"),
        (lambda m, h: (m.head(h), h), "goes around"),
        (lambda m, h: m.head(h * (1 + m.gain)) + m.gain, "the parameter gain goes around"),
        (lambda m, h: m.head(h) + m.head(-h), "head.0 is called 2 times"),
        (lambda m, h: m.head(h).view(len(h), 7), "fails when the trunk has fewer samples"),
        (lambda m, h: m.head(h) / len(h), "depends on how many samples"),
        (lambda m, h: m.head(h - h.mean(0)), "depends on the other samples"),
        (lambda m, h: m.head(h.mean(0)), r"gets the shape \[8\]"),
    ],
)
def test_hybrid_refuses_another_shape(rest, message):
    torch.manual_seed(0)
    with pytest.raises(UsageError, match=message):
        plan(Pooled(rest), "hybrid", IMAGES)


def test_shares_cover_the_piece_and_avoid_a_lone_sample():
    for samples in range(1, 20):
        sizes = share_sizes(samples, 4)
        assert sum(sizes) == samples and sizes[0] and (1 not in sizes or samples == 1)
