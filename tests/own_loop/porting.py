"""Turns a plain PyTorch script of `scripts/` into a paceline one, by changing three lines."""

import re
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parent / "scripts"
NAMES = sorted(file.stem for file in SCRIPTS.glob("*.py") if file.stem != "common")
CHANGES = {
    r"# join (.*)": r"run = paceline.join(\1)",
    r"range\(EPOCHS\)": "run.epochs(EPOCHS)",
    r"( in (?:enumerate\(|tqdm\()*)loader\b": r"\1run.batches(loader)",
}


def source(name, ported):
    text = (SCRIPTS / f"{name}.py").read_text()
    for plain, changed in CHANGES.items() if ported else ():
        text, count = re.subn(plain, changed, text)
        assert count == 1, f"{name} has {count} lines like {plain}"
    return text


def execute(name, ported=True, on_forward=None):
    """Returns the script's `result`. `on_forward` is given the run and the rows of each piece."""
    import paceline

    variables = {"paceline": paceline, "__name__": "__main__"}

    def hook(module, arguments):
        if module is variables.get("model") and module.training and on_forward:
            on_forward(variables["run"], len(arguments[0]))

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)
    torch.manual_seed(0)
    try:
        exec(compile(source(name, ported), f"{name}.py", "exec"), variables)
    finally:
        handle.remove()
    return variables["result"]
