"""Spec strings and settings objects, and what is said about wrong ones."""

import msgspec
import numpy as np
import pytest

from paceline.errors import UsageError
from paceline.strategies import as_strategy
from paceline.strategies.asynchronous import Async
from paceline.strategies.smooth_switch import SmoothSwitch
from paceline.strategies.sync import Sync


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("sync", Sync()),
        ("async", Async()),
        ("sync:via=server,split=false", Sync(via="server", split=False)),
        ("sync:algorithm=halving-doubling", Sync(algorithm="halving-doubling")),
        ("smooth-switch:step=500", SmoothSwitch(step=500)),
        ("smooth-switch:step=2.5,cap=4,wait=false", SmoothSwitch(step=2.5, cap=4, wait=False)),
    ],
)
def test_a_string_and_an_object_stand_for_each_other(text, strategy):
    assert as_strategy(text) == strategy
    assert str(strategy) == text
    assert as_strategy(strategy) is strategy


def test_spelling_is_forgiven_where_it_is_not_ambiguous():
    assert as_strategy(" smooth-switch: step = 1e3, wait=No,") == SmoothSwitch(
        step=1000, wait=False
    )


def test_numbers_from_numpy_become_ones_that_can_travel():
    strategy = SmoothSwitch(step=np.float64(2.5), cap=np.int64(4))
    assert str(strategy) == "smooth-switch:step=2.5,cap=4"
    plain = SmoothSwitch(step=2.5, cap=4)
    assert msgspec.msgpack.encode(strategy._options()) == msgspec.msgpack.encode(plain._options())


def test_a_function_is_shown_as_custom():
    strategy = SmoothSwitch(schedule=lambda t: 2)
    assert str(strategy) == str(strategy._resolved(None)) == "smooth-switch:schedule=custom"


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("asink", "there is no strategy 'asink'. Did you mean 'async'?"),
        ("", "The choices are sync, auto, delayed, "),
        ("sync:spilt=false", "sync has no option 'spilt'. Did you mean 'split'?"),
        ("async:step=1", "async has no option 'step'. The choices are balance, lr_scale, max_st"),
        ("sync:split", "Write split=VALUE."),
        ("sync:split=true,split=false", "sets split twice"),
        ("sync:split=maybe", "sync:split is 'maybe', but must be true or false."),
        ("sync:via=post", "must be one of allreduce, server."),
        ("sync:via=server,algorithm=ring", "algorithm= chooses an allreduce"),
        ("smooth-switch:cap=2.5", "must be a whole number."),
        ("smooth-switch:step=nan", "must be a number."),
        ("smooth-switch:step=0", "step is 0, but must be above 0."),
        ("smooth-switch:start=0", "start is 0, but must be at least 1."),
        ("smooth-switch:schedule=cubic", "must be one of step, linear, exponential."),
        ("smooth-switch:schedule=exponential,increment=2", "increment= belongs to"),
        (Sync, "Pass a string or an object, such as 'async'"),
    ],
)
def test_a_wrong_spec_is_refused_with_the_fix(value, complaint):
    with pytest.raises(UsageError) as error:
        as_strategy(value)
    assert complaint in str(error.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"step": "500"}, "step is '500', but must be a number"),
        ({"cap": True}, "must be a whole number"),
        ({"wait": 1}, "must be true or false"),
        ({"schedule": abs, "step": 5}, "Leave out step= and start="),
    ],
)
def test_a_wrong_object_is_refused_when_it_is_made(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        SmoothSwitch(**options)
