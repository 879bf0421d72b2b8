"""`join` gives a model on the meta device its values, or says why it cannot."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import paceline
from paceline.errors import UsageError
from paceline.state.origin import ModelOrigin


def on_meta(build):
    with torch.device("meta"):
        return build()


def joined(build, weights=None, seed=0, optimizer=torch.optim.SGD):
    model = on_meta(build)
    torch.manual_seed(seed)
    with paceline.join(model, optimizer(model.parameters(), lr=0.1), weights=weights):
        return model


class Tied(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.words, self.norm = nn.Embedding(400, width, padding_idx=1), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 400, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("table", torch.empty(3), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table = torch.arange(3.0)


def stored(width=6):
    model = Tied(width)
    model.norm(torch.randn(4, width))
    return {key: value for key, value in model.state_dict().items() if key != "words.weight"}


def test_modules_initialise_their_own_tensors():
    model = joined(Tied)
    assert model.head.weight is model.words.weight and not model.words.weight[1].any()
    assert 0.9 < model.words.weight.std() < 1.1
    assert model.table.tolist() == [0, 1, 2] and "table" not in model.state_dict()
    torch.testing.assert_close(model.norm.state_dict(), nn.BatchNorm1d(6).state_dict())


def test_values_follow_from_the_seed_and_the_name_alone():
    def build():
        return nn.ModuleList(
            [nn.TransformerEncoderLayer(8, 2, 8), nn.LSTM(8, 8), nn.Conv2d(2, 2, 3)]
        )

    whole, other = (dict(joined(build, seed=seed).named_parameters()) for seed in (0, 1))
    torch.manual_seed(0)
    before, origin = torch.get_rng_state(), ModelOrigin(on_meta(build), None)
    for name in reversed(whole):
        assert torch.equal(origin.read(name), whole[name])
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(whole["2.weight"], other["2.weight"])
    assert not torch.equal(whole["0.linear1.weight"], whole["0.linear2.weight"])
    assert not whole["0.self_attn.out_proj.bias"].any()


class Scaled(nn.Sequential):
    """As nanoGPT has it, but with the scaling in a method."""

    def __init__(self):
        super().__init__(nn.Linear(50, 50), nn.Linear(50, 50))
        self.apply(self._init_weights)
        self.reset_parameters()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)
            module.bias.data = torch.full((50,), 2.0)

    def reset_parameters(self):
        self[1].weight.data.mul_(10)


def test_outer_methods_come_after_inner_ones():
    first, second = joined(Scaled)
    assert [round(each.weight.std().item(), 2) for each in (first, second)] == [0.02, 0.2]
    assert set(first.bias.tolist()) == {2.0}


def test_hooks_layouts_and_optimizer_state_survive():
    model, seen = on_meta(lambda: nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)), []
    model.bias.register_hook(lambda gradient: seen.append("before"))
    model.bias.register_post_accumulate_grad_hook(lambda parameter: seen.append("after"))
    optimizer = torch.optim.Adagrad(model.parameters())
    with paceline.join(model, optimizer):
        pass
    model(torch.ones(1, 2, 3, 3)).sum().backward()
    optimizer.step()
    assert seen == ["before", "after"] and optimizer.state[model.bias]["sum"].tolist() == [1, 1]
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


class Bare(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.gain = nn.Parameter(torch.ones(2))


class Half(Bare):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "gain"):
            self.gain.data[:1] = 1


class Constructed(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.weight.data.zero_()


def zeroed():
    nn.init.zeros_((model := nn.Linear(2, 2)).weight)
    return model


def as_in_dcgan(module):
    nn.init.normal_(module.weight.data, 0.0, 0.02)


def truncated():
    nn.init.trunc_normal_((model := nn.Linear(2, 2)).weight, std=0.02)
    return model


class Replaced(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)
        self.head.weight = nn.Parameter(torch.eye(2))


def with_tensor(register):
    model = nn.Linear(2, 2)
    (model.register_buffer if register else model.__setattr__)("mask", torch.ones(2))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Bare, r"gain is on the meta device, and nothing gives it values.*Bare.reset_parameters"),
        (Half, "only a part of it"),
        (Constructed, r"Constructed.__init__, which has no effect"),
        (zeroed, "wrote to weight, which has no effect"),
        (lambda: nn.Linear(2, 2).apply(as_in_dcgan), r"at line \d+ of .*test_origin.py"),
        (truncated, r"at line \d+ of .*test_origin.py"),
        (Replaced, r"at line \d+ of .*test_origin.py"),
        (lambda: with_tensor(True), "mask is on the meta device, and nothing"),
        (lambda: with_tensor(False), "neither a parameter nor a buffer"),
    ],
)
def test_values_that_would_be_lost_or_garbage_are_refused(build, message):
    with pytest.raises(UsageError, match=message):
        joined(build)


def test_a_write_through_data_after_join_is_no_lost_initialisation():
    model = on_meta(lambda: nn.Linear(2, 2))
    with paceline.join(model, torch.optim.SGD(model.parameters())):
        model.weight.data.fill_(3.0)
    assert model.weight.tolist() == [[3.0, 3.0]] * 2


def sharded(folder, tensors):
    places = {key: f"model-0000{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("form", ["file", "folder", "sharded", "list"])
def test_files_fill_parameters_and_buffers_in_the_models_type(tmp_path, form):
    tensors, file = stored(), tmp_path / "any.safetensors"
    sharded(tmp_path, tensors) if form in ("sharded", "list") else save_file(tensors, file)
    weights = {"file": str(file), "list": list(tmp_path.glob("*.safetensors"))}.get(form, tmp_path)
    model = joined(lambda: Tied().double(), weights)
    expected = tensors | {"words.weight": tensors["head.weight"]}
    torch.testing.assert_close(dict(model.state_dict()), expected, check_dtype=False)
    assert model.head.weight.dtype == torch.float64 and model.table.tolist() == [0, 1, 2]


def test_a_new_part_keeps_its_values_and_unused_tensors_are_named(tmp_path, capsys):
    model = on_meta(Tied)
    model.head = nn.Linear(6, 2)
    save_file(stored() | {"words.weight": torch.ones(400, 6)}, file := tmp_path / "a.safetensors")
    before = model.head.weight.clone()
    with paceline.join(model, torch.optim.SGD(model.parameters()), weights=file):
        assert torch.equal(model.head.weight, before) and model.words.weight.eq(1).all()
    assert "does not use head.weight" in "".join(capsys.readouterr())


def test_files_that_do_not_fit_are_refused(tmp_path):
    def refused(weights, message):
        with pytest.raises(UsageError, match=message):
            joined(Tied, weights)

    refused(tmp_path / "typo", "does not exist on this machine")
    refused(tmp_path, "holds no .safetensors file")
    refused(stored(), "must be the path")
    torch.save(stored(), tmp_path / "pytorch_model.bin")
    refused(tmp_path, "pytorch_model.bin is a pickle")
    refused(tmp_path / "pytorch_model.bin", "is a pickle")
    sharded(tmp_path, stored(width=5))
    refused(tmp_path, r"head.weight has the shape \[400, 5\] in .*, and \[400, 6\] in the model")
    sharded(tmp_path, {key.replace("norm", "ln"): value for key, value in stored().items()})
    refused(tmp_path, "lacks norm.weight, norm.bias, norm.running_mean and 2 more. It has ln.bias")
    sharded(tmp_path, stored() | {"head.weight": torch.zeros(400, 6, dtype=torch.int8)})
    refused(tmp_path, "quantized")
    shard = tmp_path / "model-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(tmp_path, "no sound safetensors file")
    shard.unlink()
    refused(tmp_path, "model-00001.safetensors, but it cannot be read")
    (tmp_path / "model.safetensors.index.json").write_text("[]")
    refused(tmp_path, "is not an index")
    with pytest.raises(UsageError, match="this model has none"):
        paceline.join(model := Tied(), torch.optim.SGD(model.parameters()), weights=tmp_path)


def test_hugging_faces_initialisation_is_that_of_an_ordinary_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    for config in (
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, n_positions=64),
        transformers.LlamaConfig(**sizes, intermediate_size=64, pad_token_id=2),
    ):

        def build(config=config):
            return transformers.AutoModelForCausalLM.from_config(config)

        model, ordinary = joined(build), build()
        torch.testing.assert_close(dict(model.named_buffers()), dict(ordinary.named_buffers()))
        for own, theirs in zip(model.parameters(), ordinary.parameters(), strict=True):
            torch.testing.assert_close(*map(torch.std_mean, (own, theirs)), rtol=0.1, atol=2e-3)
            assert torch.equal(own == 0, theirs == 0)


@pytest.mark.parametrize(
    ("kind", "options", "key"),
    [
        ("gpt_neox", {}, "embed_out.weight"),
        ("bert", {"is_decoder": True}, "bert.embeddings.LayerNorm.gamma"),
        (
            "mixtral",
            {"num_local_experts": 11},
            "model.layers.0.block_sparse_moe.experts.10.w3.weight",
        ),
    ],
)
def test_keys_are_renamed_and_experts_stacked_as_by_from_pretrained(tmp_path, kind, options, key):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **options)

    def build():
        return transformers.AutoModelForCausalLM.from_config(config)

    saved = build()
    for parameter in saved.parameters():
        nn.init.normal_(parameter)
    saved.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    old = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v.clone() for k, v in tensors.items()}
    assert key in old
    save_file(old, file)
    torch.testing.assert_close(
        joined(build, tmp_path).state_dict(), saved.state_dict(), rtol=0, atol=0
    )
    del old[key]
    save_file(old, file)
    with pytest.raises(UsageError, match="lacks"):
        joined(build, tmp_path)


def test_a_folders_settings_for_generation_apply_unless_the_script_has_its_own(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=1
    )
    saved = transformers.AutoModelForCausalLM.from_config(config)
    saved.generation_config.update(eos_token_id=[1, 7], do_sample=True, top_k=3)
    saved.save_pretrained(tmp_path)

    def build():
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.generation_config.top_k = 5
        return model

    found = joined(build, tmp_path).generation_config
    assert (found.eos_token_id, found.do_sample, found.top_k) == ([1, 7], True, 5)
