"""Each loss of the table gives plain PyTorch's weights, or is refused at its line."""

import pytest
import torch
from cutting import table
from live.launching import launch


def assert_as_listed(run, name, expected):
    if expected != "exact":
        run.failed_with(expected, "table.py:")
        return
    plain = table.train(name, "plain")
    assert run.finished().results
    for result in run.results.values():
        torch.testing.assert_close(result, plain, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", table.TABLE)
def test_own_loop(tmp_path, name):
    run = launch(tmp_path, table.train, 2, loss=name, form="own loop")
    assert_as_listed(run, name, table.TABLE[name].own_loop)


@pytest.mark.parametrize("name", table.TABLE)
def test_run_step(tmp_path, name):
    run = launch(tmp_path, table.train, 2, loss=name, form="run.step")
    assert_as_listed(run, name, table.TABLE[name].run_step)
