"""Front ends for scripts that train through a framework, and never mention paceline.

Each framework believes that it is alone. Its front end joins the run where training begins, and
feeds the framework's own loop from `run.batches`. None is imported before its framework is.
"""

import os
import sys
from functools import cache

from paceline.worker import placement

_FRONT_ENDS = {  # by the module that defines the framework's main class
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "accelerate.accelerator": "accelerate",
}
# From these a framework would learn of the other processes, and set up DDP.
_RANKS = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    *("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
)


def enable() -> None:
    """Train this script's Trainer, Lightning or Accelerate loop on all workers of torchrun or srun.

    Call it before anything of the framework is made. `paceline run` and `paceline.launch` need no
    such call, and in a script that runs alone it does nothing.
    """
    if not placement.current and placement.seek():
        _keep_one_gpu(int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0))
        for name in _RANKS:
            os.environ.pop(name, None)
    if placement.current:
        watch_imports()


@cache
def watch_imports() -> None:
    import wrapt

    for module, front_end in _FRONT_ENDS.items():
        wrapt.register_post_import_hook(f"{__name__}.{front_end}:install", module)


def _keep_one_gpu(local_rank: int) -> None:
    """A framework that is alone takes the first GPU, or all of them."""
    import torch

    if (count := torch.cuda.device_count()) > 1:
        if torch.cuda.is_initialized():
            sys.exit("paceline: error: call paceline.enable() before the script first uses a GPU.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank % count]
