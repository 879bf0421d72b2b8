"""`tensor` and `hybrid` end where the plain loop does: AdamW with clip_norm, in float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel.splitting import Problem, check, points
from parallel.tensor_models import AlexNet, frozen, mlp
from torch.utils.data import DataLoader, TensorDataset


def uneven_mlp():
    """Three processes get unequal shards, and the last layer is too narrow for columns."""
    model = frozen(mlp(8, 16, 11, 13, 7, 2, 3, activation=torch.nn.Tanh), "4").double()

    def between(epoch):
        assert not dist.is_initialized()
        assert model(torch.zeros(2, 8).double()).shape == (2, 3)

    return Problem(model, points(), between=between)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 23, "n_positions": 9, "n_embd": 12, "n_layer": 2, "n_head": 3}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    def unpack(tokens):
        tokens = tokens[:, : 5 + int(tokens[0, 0]) % 5]
        return {"input_ids": tokens[:, :-1]}, tokens[:, 1:]

    def loss_fn(output, y):
        return F.cross_entropy(output.logits.flatten(0, 1), y.flatten())

    loader = DataLoader(torch.randint(23, (14, 9)), batch_size=4, shuffle=True)
    return Problem(GPT2LMHeadModel(config).double(), loader, loss_fn, unpack)


def alexnet():
    """The last batch has one sample."""
    data = TensorDataset(torch.randn(43, 3, 8, 8).double(), torch.randint(7, (43,)))
    return Problem(AlexNet().double(), DataLoader(data, batch_size=14, shuffle=True))


@pytest.mark.parametrize(
    ("build", "parallel", "processes"),
    [
        (uneven_mlp, "tensor:size=3", 6),
        (gpt2, "tensor", 2),
        (alexnet, "hybrid:size=3", 3),
        (alexnet, "hybrid", 4),
    ],
    ids=["mlp-two-groups", "gpt2", "alexnet", "alexnet-two-groups"],
)
def test_it_equals_the_unsplit_model(tmp_path, build, parallel, processes):
    if build is gpt2:
        pytest.importorskip("transformers")
    check(tmp_path, build, parallel, processes)
