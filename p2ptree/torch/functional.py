"""Before 2.14, torch's `all_gather_into_tensor_out` skips a group that is written in Python.

Inductor emits that operator, and it would reach the group's Gloo, with CUDA tensors too.
"""

from functools import cache
from typing import Any

import torch

from p2ptree.torch.compiler import never_compiled

_c10d: Any = torch._C._distributed_c10d


@cache
def route_all_gather_out() -> object:
    """The operator then does the same for every group, but from Python. It lasts as long as the result."""
    if torch.__version__ >= "2.14.0.dev0":
        return None
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_out, device)  # type: ignore[no-untyped-call]
    return library


@never_compiled
def _all_gather_out(part: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
    group = _c10d._resolve_process_group(group) if isinstance(group, str) else group
    _c10d._register_work(out, group._allgather_base(out, part.contiguous()))
    return out
