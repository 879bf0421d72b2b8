"""Scripts that keep their own loop get the weights of plain PyTorch, with three lines changed."""

import pytest
import torch
from live.interrupting import checkpoints, cut_power
from live.launching import launch
from live.speeds import report_seconds_a_row
from own_loop import porting

every_script = pytest.mark.parametrize("name", porting.NAMES)


def ported(name):
    return porting.execute(name)


def with_a_slow_worker(name):
    return porting.execute(name, on_forward=lambda run, rows: report_seconds_a_row(run, 1, 4, 1))


def assert_plain(run, name):
    first, *others = run.finished().results.values()
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, porting.execute(name, ported=False), rtol=0, atol=1e-10)


@every_script
def test_without_a_launcher_the_bits_are_the_same(name):
    plain = porting.execute(name, ported=False)
    torch.testing.assert_close(porting.execute(name), plain, rtol=0, atol=0)


@every_script
def test_three_workers_of_which_one_is_slow(tmp_path, name):
    run = launch(tmp_path, with_a_slow_worker, 3, name=name)
    assert_plain(run, name)
    samples = [0, 0, 0]
    for update in run.events("update"):
        for each in update["contributions"]:
            samples[each["worker"]] += each["samples"]
    assert samples[1] < 0.8 * min(samples[0], samples[2])


@every_script
@pytest.mark.parametrize("hosts", ["a", "aa", "ab", "aab"])
def test_other_clusters(tmp_path, name, hosts):
    assert_plain(launch(tmp_path, ported, len(hosts), hosts=hosts, name=name), name)


def until_power_cut(name):
    return porting.execute(name, on_forward=lambda run, rows: cut_power(run, 11))


@every_script
def test_a_resume_in_the_middle_of_an_epoch_on_other_workers(tmp_path, name):
    launch(tmp_path, until_power_cut, 2, "--checkpoint-every", "11steps", name=name)
    assert (tmp_path / "fired-power").exists() and checkpoints(tmp_path)[-1] in (11, 12)
    (tmp_path / "resumed").touch()
    assert_plain(launch(tmp_path, until_power_cut, 3, "--resume", name=name), name)
