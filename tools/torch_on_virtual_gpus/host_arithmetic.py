"""Runs torch's CUDA operators on the CPU, since its wheel holds their machine code and no PTX.

An operator copies its tensors to the host and back on the current stream, and waits for no other stream.
Allocation, plain copies, streams, events, futures, autograd and DDP remain torch's own CUDA code.
"""

import warnings
from functools import partial, reduce
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_NEED_NO_KERNEL = ("empty", "set_", "resize_", "record_stream", "is_set_to", "_local_scalar_dense")
_AS_FOR_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    core: Any = torch._C
    torch.backends.cudnn.enabled = False
    with warnings.catch_warnings(action="ignore"):  # torch warns of each replaced kernel
        _library.impl("copy_", _copy, "CUDA")
        for qualified in core._dispatch_get_registrations_for_dispatch_key("CUDA"):
            space, _, name = qualified.partition("::")
            if space != "aten" or name == "copy_" or name.startswith(_NEED_NO_KERNEL):
                continue
            packet, _, overload = name.partition(".")
            operator = reduce(getattr, (packet, overload or "default"), torch.ops.aten)
            if not operator.is_view and core._dispatch_has_computed_kernel_for_dispatch_key(qualified, "CPU"):
                _library.impl(name, partial(_on_host, operator), "CUDA", allow_override=True)


def _on_host(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
    copies = {id(tensor): tensor.cpu() for tensor in tensors}
    given = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], (arguments, keywords))
    results = operator(*given[0], **given[1])
    # Batch norm changes its statistics without saying so in its schema.
    writes_all = "batch_norm" in operator.name()
    declared = operator._schema.arguments
    by_name = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    for each in declared:
        if each.is_write or (writes_all and each.name.startswith("running_")):
            for tensor in tree_leaves(by_name.get(each.name)):
                if tensor is not None:
                    changed = copies[id(tensor)]
                    (tensor if tensor.shape == changed.shape else tensor.resize_(changed.shape)).copy_(
                        changed
                    )
    originals = {id(copies[id(tensor)]): tensor for tensor in tensors}
    device = next(tensor.device for tensor in tensors if tensor.is_cuda)
    return tree_map_only(
        torch.Tensor, lambda each: originals[id(each)] if id(each) in originals else each.to(device), results
    )


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    source = torch.as_tensor(source)
    alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    if not target.numel() or (alike and target.is_contiguous() and source.is_contiguous()):
        return torch.ops.aten.copy_.default.redispatch(_AS_FOR_CPU, target, source, non_blocking)
    values = _span(source).cpu().as_strided(source.shape, source.stride())
    staged = _span(target).cpu()
    staged.as_strided(target.shape, target.stride()).copy_(values)
    _span(target).copy_(staged)
    return target


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1,), (1,))
