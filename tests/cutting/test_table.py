"""Each loss of the table gives plain PyTorch's weights on real workers, or is refused at its line.

`test_pieces.py` has the whole table without a launcher.
"""

import pytest
import torch
from cutting import table
from live.launching import launch


def assert_as_listed(run, name):
    if (expected := table.TABLE[name].meeting) != "exact":
        run.failed_with(expected, "table.py:")
        return
    plain = table.train(name, "plain")
    assert run.finished().results
    for result in run.results.values():
        torch.testing.assert_close(result, plain, rtol=0, atol=1e-10)


OWN_LOOP = "sum_over_eight penalised masked_rarely by_sample by_time_step running_mean queue"
CHOSEN = [(name, "own loop") for name in OWN_LOOP.split()]
CHOSEN += [(name, "run.step") for name in ("vae", "class_weights", "running_mean", "contrastive")]


@pytest.mark.parametrize(("name", "form"), CHOSEN)
def test_on_two_workers(tmp_path, name, form):
    assert_as_listed(launch(tmp_path, table.train, 2, loss=name, form=form), name)


@pytest.mark.parametrize("form", ["own loop", "run.step"])
@pytest.mark.parametrize("name", table.TABLE)
def test_on_three_workers_of_two_hosts(tmp_path, name, form):
    run = launch(tmp_path, table.train, 3, hosts="aab", loss=name, form=form)
    assert_as_listed(run, name)
