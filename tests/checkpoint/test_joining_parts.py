import pytest
import torch

from paceline.recovery.checkpoint import parts, sections
from paceline.state.stored import loaded


@pytest.mark.parametrize("dim", [0, 1])
def test_uneven_shards_and_their_state_are_joined_along_their_dimension(tmp_path, dim):
    weight, moment, bias, step = (
        torch.randn(5, 5),
        torch.randn(5, 5),
        torch.randn(5),
        torch.ones(()),
    )
    shards = zip(weight.split([3, 2], dim), moment.split([3, 2], dim), strict=True)
    for position, (own, own_moment) in enumerate(shards):
        model = {"weight": own} | ({"bias": bias} if position else {})
        state = {"weight": {"step": step, "moment": own_moment}}
        part = parts.CheckpointPart(model=model, state=state, cuts={"weight": dim})
        opened = sections.stream(part, f"part-{position}", lambda n: (tmp_path / n).open("wb"))
        for file in opened.values():
            file.close()
    found = [sections.read(tmp_path, f"part-{position}", lazy=True) for position in range(2)]
    outline = parts.Outline(count=2, keys=[{"bias": 0, "weight": 1}])
    run, model = loaded(parts.join({"optimizers": [{"state": {}}], "parts": outline}, {}, found))
    torch.testing.assert_close(model, {"weight": weight, "bias": bias}, rtol=0, atol=0)
    expected = [{"state": {1: {"step": step, "moment": moment}}}]
    torch.testing.assert_close(run["optimizers"], expected, rtol=0, atol=0)
