"""The optional packages, and how to get one that is missing."""

import importlib.util

from paceline.errors import UsageError

EXTRAS = {  # by the module that is imported: its extra, and the requirement in pyproject.toml
    "PIL": ("recipes", "pillow>=10"),
    "sklearn": ("recipes", "scikit-learn>=1.3"),
    "etcd3gw": ("etcd", "etcd3gw>=2.7"),
    "tensorboard": ("tensorboard", "tensorboard>=2.16"),
    "matplotlib": ("report", "matplotlib>=3.8"),
    "ray": ("ray", "ray>=2.51"),
}


def lacking(module: str, user: str) -> str | None:
    """What to say if it is not installed. The line works without a checkout of paceline."""
    if importlib.util.find_spec(module):
        return None
    extra, requirement = EXTRAS[module]
    return f"{user} needs a package of the {extra} extra. Run: pip install '{requirement}'"


def require(module: str, user: str) -> None:
    if advice := lacking(module, user):
        raise UsageError(advice)
