import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from paceline.recipes import cifar10, digits, fashion_mnist, mnist, synthetic
from paceline.recipes.training import evaluate, main, warmup_then_decay


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        (digits, (1, 8, 8)),
        (mnist, (1, 28, 28)),
        (fashion_mnist, (1, 28, 28)),
        (cifar10, (3, 32, 32)),
        (synthetic, (20,)),
    ],
)
def test_a_model_gives_log_probabilities_that_do_not_depend_on_the_batch(recipe, shape):
    torch.manual_seed(0)
    model, x = recipe.build_model(), torch.randn(4, *shape)
    assert model(x).shape == (4, 10)
    torch.testing.assert_close(model(x).exp().sum(1), torch.ones(4))
    torch.testing.assert_close(model(x)[:1], model(x[:1]))


@pytest.mark.parametrize(("recipe", "sizes"), [(digits, [1437, 360]), (synthetic, [8000, 2000])])
def test_built_in_data_is_fixed_and_its_splits_are_disjoint(recipe, sizes):
    loads = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        np.random.seed(seed)
        loads.append([samples[:] for samples in recipe.load_data()])
    torch.testing.assert_close(*loads, rtol=0, atol=0)
    assert [len(y) for _, y in loads[0]] == sizes
    assert len(torch.cat([x for x, _ in loads[0]]).unique(dim=0)) == sum(sizes)


@pytest.mark.parametrize(("recipe", "least"), [(digits, 0.95), (synthetic, 0.85)])
def test_the_defaults_learn_in_plain_pytorch(recipe, least):
    torch.manual_seed(0)
    options, model, (train_set, test_set) = (
        recipe.DEFAULTS,
        recipe.build_model(),
        recipe.load_data(),
    )
    loader = train_set.loader(options.batch_size)
    optimizer = torch.optim.SGD(model.parameters(), options.lr, options.momentum)
    scheduler = warmup_then_decay(optimizer, options.epochs * len(loader))
    for _ in range(options.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.nll_loss(model(x), y).backward()
            optimizer.step()
            scheduler.step()
    assert evaluate(model, test_set)["accuracy"] >= least


def test_a_linear_model_does_badly_on_the_synthetic_data():
    train_set, test_set = synthetic.load_data()
    assert LogisticRegression().fit(*train_set[:]).score(*test_set[:]) < 0.7


def test_digits_without_scikit_learn_gives_the_install_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match="1"):
        main(None, digits.DEFAULTS, digits.load_data, digits.build_model, [])
    assert "pip install 'scikit-learn>=" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10"])
def test_a_script_reports_missing_data_in_one_line(name, tmp_path):
    folder = tmp_path / "absent"
    command = [sys.executable, "-m", f"paceline.recipes.{name}", "--data", folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {folder} does not exist; point --data")
