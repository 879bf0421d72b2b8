"""The private names of torch that paceline needs, since they have no public equivalent.

Other modules take them from here, so a release of torch that has moved one fails at once. The
exceptions are the `_foreach` functions, which torch documents, attributes of objects, and modules
that are slow to import or that only one feature loads, such as `torch._dynamo`.
"""

import torch

from paceline.errors import UsageError

try:
    from torch import _disable_dynamo as disable_dynamo
    from torch._C import DisableTorchFunctionSubclass, TensorBase
    from torch._C import _current_graph_task_id as _graph_task
    from torch._C import _disabled_torch_function_impl as disabled_torch_function
    from torch._C import _DisableTorchDispatch as DisableTorchDispatch
    from torch._C import _storage_Use_Count as storage_use_count
    from torch._C import _swap_tensor_impl as swap_tensor_impl
    from torch._C._functorch import is_functorch_wrapped_tensor
    from torch._ops import OpOverload
    from torch._utils import ExceptionWrapper
    from torch._utils import _flatten_dense_tensors as flatten_dense_tensors
    from torch.autograd import _get_sequence_nr as next_node_number
    from torch.autograd.graph import _engine_run_backward as engine_run_backward
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.nn.modules.batchnorm import _NormBase as NormBase
    from torch.optim.optimizer import _global_optimizer_post_hooks as global_post_hooks
    from torch.optim.optimizer import _global_optimizer_pre_hooks as global_pre_hooks
    from torch.serialization import _open_zipfile_writer_file as SavedFile
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
    from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as current_modes
    from torch.utils._python_dispatch import _pop_mode as pop_mode
    from torch.utils._python_dispatch import _push_mode as push_mode
    from torch.utils._pytree import (
        tree_flatten,
        tree_leaves,
        tree_map,
        tree_map_only,
        tree_unflatten,
    )
    from torch.utils.data._utils import signal_handling
    from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator
except ImportError as error:
    raise UsageError(
        f"this paceline does not work with torch {torch.__version__}: {error}. Upgrade paceline, "
        "or install a release that it is tested with: pip install 'torch>=2.11,<2.15'"
    ) from None

__all__ = [
    "BatchNorm",
    "DisableTorchDispatch",
    "DisableTorchFunctionSubclass",
    "ExceptionWrapper",
    "LoaderIterator",
    "NormBase",
    "OpOverload",
    "SavedFile",
    "TensorBase",
    "TorchDispatchMode",
    "current_mode",
    "current_modes",
    "disable_current_modes",
    "disable_dynamo",
    "disabled_torch_function",
    "engine_run_backward",
    "flatten_dense_tensors",
    "global_post_hooks",
    "global_pre_hooks",
    "in_backward",
    "is_functorch_wrapped_tensor",
    "next_node_number",
    "pop_mode",
    "push_mode",
    "pytree",
    "signal_handling",
    "storage_use_count",
    "swap_tensor_impl",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return _graph_task() >= 0
