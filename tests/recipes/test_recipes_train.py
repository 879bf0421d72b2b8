"""The recipes' shared loop, end to end."""

import re

import numpy as np
import pytest
from recipes.test_cifar import NAMES
from recipes.test_idx import encode

from paceline.recipes import cifar10, fashion_mnist, mnist, synthetic
from paceline.recipes.training import main


def test_the_synthetic_recipe_learns(capsys):
    flags = ["--seed", "0", "--epochs", "3", "--device", "cpu"]
    main(None, synthetic.DEFAULTS, synthetic.load_data, synthetic.build_model, flags)
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert float(re.search(r"test accuracy: (\S+)%", output)[1]) > 40  # chance is 10


LABELS = np.arange(20) % 2


def dark_or_light(*shape):
    noise = np.random.default_rng(0).integers(56, size=(len(LABELS), *shape))
    return (noise + 200 * LABELS.reshape(-1, *[1] * len(shape))).astype(np.uint8)


def write_idx(folder):
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(encode(dark_or_light(28, 28)))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(encode(LABELS))


def write_batches(folder):
    records = np.column_stack([LABELS.astype(np.uint8), dark_or_light(3 * 32 * 32)])
    for name in NAMES:
        (folder / name).write_bytes(records.tobytes())


@pytest.mark.parametrize(
    ("recipe", "write", "epochs"),
    [(mnist, write_idx, 10), (fashion_mnist, write_idx, 10), (cifar10, write_batches, 3)],
)
def test_a_recipe_with_files_learns_dark_from_light(tmp_path, capsys, recipe, write, epochs):
    write(tmp_path)
    flags = f"--seed 0 --epochs {epochs} --batch-size 5 --device cpu --data".split()
    main(None, recipe.DEFAULTS, recipe.load_data, recipe.build_model, [*flags, str(tmp_path)])
    assert "test accuracy: 100.00%" in capsys.readouterr().out
