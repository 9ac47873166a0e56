"""Brings torch's forms of a call, with their lists and factors, to the one form that an Endpoint takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from p2ptree.runtime import ALL_GATHER, Endpoint
from p2ptree.torch.tensors import Tensors, is_dense, writing_to

Factor = float | torch.Tensor | None  # of PREMUL_SUM


class Sharded(NamedTuple):
    """The tensors of one reduce-scatter or all-gather. The whole may be a list, of a tensor for each rank."""

    whole: torch.Tensor | Tensors
    part: torch.Tensor

    @property
    def wholes(self) -> Tensors:
        return [self.whole] if isinstance(self.whole, torch.Tensor) else self.whole

    def can_be_carried(self, size: int, device: torch.device) -> bool:
        if isinstance(self.whole, list):
            is_even = len({(tensor.numel(), tensor.dtype) for tensor in self.whole}) == 1
            if not is_even or len(self.whole) != size:
                return False
        return all(is_dense(tensor) and tensor.device == device for tensor in (self.part, *self.wholes))


def run_sharded(
    endpoint: Endpoint, collective: int, calls: Sequence[Sharded], op: str, factor: Factor, words: str | None
) -> None:
    """The ranks first agree on any `words`, so that a mismatch in a later call leaves all unwritten."""
    if words and not (endpoint.uses_gpus and torch.cuda.is_current_stream_capturing()):
        endpoint.agree(words, wait=False)
    for whole, part in calls:
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        if isinstance(whole, list):
            # A GPU tells of a failed call only later, and by then the copies back must have changed nothing.
            whole, copies = _joined(whole, with_values=collective != ALL_GATHER or part.is_cuda)
        source, out = (part, whole) if collective == ALL_GATHER else (whole, part)
        if factor is not None:
            source = premultiplied(source, factor)
        elif _overlap_elsewhere(whole, part, endpoint.rank):
            source = source.detach().clone()  # Gloo allows it
        endpoint.collective(collective, source, op, 0, out, None)
        for tensor, piece in copies if collective == ALL_GATHER else ():
            with writing_to([tensor]):
                tensor.copy_(piece)


def premultiplied(tensor: torch.Tensor, factor: float | torch.Tensor) -> torch.Tensor:
    return tensor.detach() * (factor.detach().reshape(()) if isinstance(factor, torch.Tensor) else factor)


def _joined(
    tensors: Tensors, with_values: bool
) -> tuple[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]:
    """One tensor for them all. Unless they are its slices already, each comes with its piece of it."""
    first = tensors[0].detach()
    shape, storage = (len(tensors), first.numel()), first.untyped_storage()
    if all(
        tensor.is_contiguous()
        and tensor.untyped_storage() is storage
        and tensor.storage_offset() == first.storage_offset() + index * first.numel()
        for index, tensor in enumerate(tensors)
    ):
        return first.as_strided(shape, (first.numel(), 1)), []
    whole = first.new_empty(shape)
    copies = [(tensor, piece.view(tensor.shape)) for tensor, piece in zip(tensors, whole, strict=True)]
    for tensor, piece in copies if with_values else ():
        piece.copy_(tensor.detach())
    return whole, copies


def _overlap_elsewhere(whole: torch.Tensor, part: torch.Tensor, rank: int) -> bool:
    """Whether they may share memory in another way than a call in place does."""
    if not (whole.is_contiguous() and part.is_contiguous()):
        return whole.untyped_storage() is part.untyped_storage()
    offset = part.data_ptr() - whole.data_ptr()
    return -part.nbytes < offset < whole.nbytes and offset != rank * part.nbytes
