"""The calls that p2ptree makes for a group of torch ranks, and the choice of those that it hands on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from p2ptree.errors import InputError, MismatchError, PeerError
from p2ptree.runtime import Communicator, arguments, lifetime
from p2ptree.runtime.cluster import open_communicator
from p2ptree.runtime.cluster.machines import renumbered
from p2ptree.runtime.packing import packed
from p2ptree.runtime.tables import TYPE_NAMES
from p2ptree.runtime.views import view_of
from p2ptree.torch import gloo, roster
from p2ptree.torch.channel import Channel, CudaChannel
from p2ptree.torch.work import Tensors

_REDUCTIONS: Any = dist.ReduceOp
OPS = {
    _REDUCTIONS.SUM: "sum",
    _REDUCTIONS.AVG: "avg",
    _REDUCTIONS.PRODUCT: "prod",
    _REDUCTIONS.MIN: "min",
    _REDUCTIONS.MAX: "max",
}
_TYPES = {getattr(torch, name) for name in TYPE_NAMES}
_WORDS = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie at its address, in memory that an engine reaches."""
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and not (tensor.is_nested or tensor.is_quantized)
    )


def can_reduce(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _TYPES and is_dense(tensor)


def as_supported_type(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, for a broadcast, which never looks at the values."""
    if tensor.dtype in _TYPES:
        return tensor
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.view(_WORDS[tensor.itemsize])


def described(name: str, tensors: Tensors, **details: object) -> str:
    """A call in words that ranks must share. A long list is cut short, and a digest stands for the rest."""
    parts = [f"{t.numel()} {'sparse ' * t.is_sparse}{str(t.dtype).removeprefix('torch.')}" for t in tensors]
    if parts[3:]:
        digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
        parts[3:] = [f"{len(parts) - 3} more with digest {digest}"]
    return f"{name}({', '.join([*parts, *(f'{key}={value}' for key, value in details.items())])})"


class Collectives:
    """All ranks of the group make one together. The GPU is bound by the first CUDA tensor."""

    faulty_edge_found: ClassVar[bool] = False  # by any group, since NCCL's settings are the process's

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int], timeout_s: float) -> None:
        self.rank, self.global_ranks, self.timeout_s = rank, global_ranks, arguments.seconds(timeout_s)
        self.cuda: CudaChannel | None = None
        self._closed = False
        try:
            self._roster = roster.meet(store, rank, len(global_ranks), timeout_s)
        except PeerError as error:
            raise renumbered(error, global_ranks) from None
        self._store = store
        self.cpu = Channel(self._open(None, lambda: None), global_ranks)
        lifetime.keep(self, self.cpu)

    def store_for(self, use: str) -> Store:
        """A part of the store that no earlier group has written to."""
        return PrefixStore(f"{self._roster.name}/{use}", self._store)

    def _open(self, gpu: int | None, look_out: Callable[[], None]) -> Communicator:
        machines, use = self._roster.machines, "cpu" if gpu is None else "cuda"

        def connect() -> gloo.GlooNetwork:
            count = len(machines.members)
            return gloo.GlooNetwork(
                gloo.connect(self.store_for(use), machines.own, count, self.timeout_s, look_out)
            )

        try:
            return open_communicator(
                f"{self._roster.name[:16]}-{use}", machines, connect, gpu, self.timeout_s
            )
        except (PeerError, MismatchError) as error:
            raise renumbered(error, self.global_ranks) from None

    def new_gloo(self, use: str) -> Any:
        """A Gloo backend of all ranks."""
        size = len(self.global_ranks)
        return gloo.connect(self.store_for(use), self.rank, size, self.timeout_s, self.cpu.look_for_deaths)

    def channel_for(self, tensor: torch.Tensor) -> Channel:
        if not tensor.is_cuda:
            return self.cpu
        if self.cuda is None:
            if self._closed:
                raise InputError("this process group has been destroyed; make a new one")
            # A rank that died since the group began would be missed only at the timeout of a new rendezvous.
            self.cpu.submit(partial(self.cpu.agree, "a first CUDA tensor"), [], blocking=True)
            self.cuda = CudaChannel(
                self._open(tensor.get_device(), self.cpu.look_for_deaths), self.global_ranks
            )
            lifetime.keep(self, self.cuda)
            Collectives.faulty_edge_found |= bool(self.cuda.member.gpu and self.cuda.member.gpu.faults)
        return self.cuda

    def all_reduce(self, tensor: torch.Tensor, op: str, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        return channel.submit(partial(channel.comm.all_reduce, tensor, op), [tensor], blocking)

    def all_reduce_many(self, tensors: Tensors, op: str, blocking: bool) -> dist.Work:
        """One message for each type. The tensors are on one device."""
        channel = self.channel_for(tensors[0])

        def job() -> None:
            with channel.member, channel.member.checking():
                by_type = defaultdict(list)
                for index, tensor in enumerate(tensors):
                    view = view_of(tensor, "tensors", index)
                    arguments.check_writable(view, f"tensors[{index}]")
                    by_type[view.type].append(view)
            channel.agree(described("all_reduce_coalesced", tensors, op=op), wait=False)
            for views in by_type.values():
                stream = torch.cuda.current_stream(views[0].gpu).cuda_stream if channel.uses_gpus else None
                with packed(views, stream, write_back=True) as message:
                    channel.comm.all_reduce(message, op, stream=stream)

        return channel.submit(job, tensors, blocking)

    def reduce(self, tensor: torch.Tensor, op: str, root: int, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        return channel.submit(partial(channel.comm.reduce, tensor, op, root=root), [tensor], blocking)

    def broadcast(self, tensor: torch.Tensor, root: int, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        job = partial(channel.comm.broadcast, as_supported_type(tensor), root)
        return channel.submit(job, [tensor], blocking)

    def barrier(self, blocking: bool, limit: timedelta | None) -> dist.Work:
        """It waits for this rank's GPU calls too, and raises what went wrong in them."""
        if self.cuda:
            self.cuda.submit(self.cuda.comm.synchronize, [], blocking=True)
        if limit is None:
            return self.cpu.submit(self.cpu.comm.barrier, [], blocking)
        work = self.cpu.enqueue(self.cpu.comm.barrier, [])
        work.limit = limit
        return work

    def close(self, abandon: bool) -> None:
        self._closed = True
        with ExitStack() as closing:
            for channel in filter(None, (self.cpu, self.cuda)):
                closing.callback(lifetime.release, channel, abandon)
