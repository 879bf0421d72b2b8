"""The runners of `tensor` and `hybrid`, in three processes, against the unsplit gradients."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from parallel import tensor_group
from parallel.tensor_models import ELEMENTWISE


@pytest.fixture(scope="module")
def results():
    command = [sys.executable, "-m", tensor_group.__name__]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    by_case = defaultdict(dict)
    for name, position, result in map(json.loads, done.stdout.splitlines()):
        by_case[name][position] = result
    return by_case


def test_every_gradient_equals_the_unsplit_one(results):
    for name in [*tensor_group.EQUAL, "under_autocast", "a_later_fast_path"]:
        assert results[name][0] == results[name][1] == results[name][2], name


def test_a_pair_needs_one_sum_and_no_gather(results):
    for name in ELEMENTWISE.keys() - {"parameters"} | {"gated", "no bias"}:
        assert results[name][0] == ["a sum of [6, 7]"] * 2 + ["the end of backward"], name


def test_dropout_differs_between_samples_in_the_trunk_and_is_shared_in_the_head(results):
    trunks, heads = zip(*results["masks"].values(), strict=True)
    rows = [tuple(row) for trunk in trunks for row in trunk]
    assert len(set(rows)) == len(rows) == 7
    assert heads[0] == heads[1] == heads[2]
    assert len(set(map(tuple, heads[0]))) == 7


def test_a_later_path_around_the_boundary_is_refused(results):
    assert "conv.weight goes around head.0" in results["a_new_path"][0]


def test_processes_that_part_ways_say_so(results):
    assert all("disagree on the input of up" in t for t in results["a_private_stream"].values())
    assert all("took different paths" in text for text in results["a_hook_in_one_process"].values())
