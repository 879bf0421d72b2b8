"""A few cells of benchmarks/architectures.py: Hugging Face's models, with their own losses."""

import pytest

from benchmarks import architectures


@pytest.mark.parametrize(
    ("name", "setting", "form"),
    [
        ("llama", "float64", "run.step"),
        ("bert-pretraining", "float64", "own loop"),
        ("t5", "autocast", "own loop"),
    ],
)
def test_it_is_not_refused_and_in_float64_equals_plain_pytorch(name, setting, form):
    pytest.importorskip("transformers")
    architectures.ARCHITECTURES[name].build()  # so that the workers inherit what it imports
    cell, fault = architectures.outcome(name, setting, form)
    assert not fault
    assert float(cell) < 1e-6 if setting == "float64" else cell == "runs"
