"""The recipes' shared loop, end to end."""

import re

from paceline.recipes import synthetic
from paceline.recipes.training import main


def test_the_synthetic_recipe_learns(capsys):
    flags = ["--seed", "0", "--epochs", "3", "--device", "cpu"]
    main(None, synthetic.DEFAULTS, synthetic.load_data, synthetic.build_model, flags)
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert float(re.search(r"test accuracy: (\S+)%", output)[1]) > 40  # chance is 10
