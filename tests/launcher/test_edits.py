"""A process that starts late reads the script anew, and so may train by another loss."""

from live import warm

SCRIPT = """
import torch, paceline

with open(__file__, "r+") as script:
    if not script.read().endswith("# edited"):
        script.write("# edited")
model = torch.nn.Linear(1, 1)
with paceline.join(model, torch.optim.SGD(model.parameters(), 0.1)) as run:
    for x in run.batches(torch.utils.data.DataLoader(torch.ones(6, 1), 3)):
        loss = model(x).mean()
        loss.backward()
        run.step(loss)
"""


def test_an_edit_to_the_script_is_told_once(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    status = warm.run(["run", "-n", "3", "--stagger", str(script)], tmp_path, {}, cold=False)
    said = (tmp_path / "stderr").read_text()
    assert status == 0, said
    assert said.count("train.py has been edited since the run began") == 1
