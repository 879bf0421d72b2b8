from dataclasses import replace
from pathlib import Path

import pytest

from paceline.recipes.training import Options, parse_options

DEFAULTS = Options(epochs=3, batch_size=8, lr=0.1, momentum=0.5)


def parse(line, *, reads_files=True):
    return parse_options(line.split(), DEFAULTS, description=None, reads_files=reads_files)


def test_without_flags_the_defaults_hold_and_there_is_no_seed():
    assert replace(parse(""), device="cpu") == DEFAULTS
    assert parse("").seed is None


def test_every_flag_is_read():
    line = "--epochs 2 --batch-size 4 --lr 1e-2 --momentum 0 --seed 0 --device cpu --data ~/sets"
    assert parse(line) == Options(2, 4, 0.01, 0.0, 0, "cpu", Path.home() / "sets")


@pytest.mark.parametrize(
    "line",
    [
        "--epochs 0",
        "--batch-size 1.5",
        "--lr nan",
        "--lr 0,1",
        "--momentum 1",
        "--seed -1",
        "--device gpu",
        "--device cuda:99",
        "--data sets",
    ],
)
def test_a_bad_flag_is_named_with_its_value(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line, reads_files=False)
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(word in message for word in line.split())
