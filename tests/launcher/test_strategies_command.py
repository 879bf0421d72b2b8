import dataclasses

import pytest

from paceline.cli import main
from paceline.coordinator import spec
from paceline.strategies import STRATEGIES, as_strategy


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_option_is_listed_with_a_meaning_and_its_true_default(name, capsys):
    assert main(["strategies"]) == 0
    listing = capsys.readouterr().out
    assert f"\n{name}\n" in listing
    described = spec.describe(STRATEGIES[name])
    assert len(described) == len(dataclasses.fields(STRATEGIES[name]))
    for setting, meaning in described:
        assert meaning and f"    {setting} " in listing
        if not setting.endswith("..."):
            assert as_strategy(f"{name}:{setting}") == as_strategy(name)


def test_a_mistyped_name_gets_the_nearest(capsys):
    assert main(["strategies", "downpoor"]) == 2
    assert "Did you mean 'downpour'?" in capsys.readouterr().err
