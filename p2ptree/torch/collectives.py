"""The calls that p2ptree makes for a group of torch ranks, and the choice of those that it hands on."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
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
from p2ptree.torch import roster
from p2ptree.torch.channel import Channel, CudaChannel
from p2ptree.torch.connecting import Exchange, connect
from p2ptree.torch.gloo import GlooNetwork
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
        self._uses: Counter[str] = Counter()
        self._gloos: list[Any] = []
        exchange = roster.exchange_through(self.store_for("reports"), rank, len(global_ranks), timeout_s)
        self.cpu = Channel(self._open(None, exchange), global_ranks)
        lifetime.keep(self, self.cpu)

    def store_for(self, use: str) -> Store:
        """A part of the store that no earlier group, and no failed attempt, has written to."""
        self._uses[use] += 1
        return PrefixStore(f"{self._roster.name}/{use}-{self._uses[use]}", self._store)

    def _open(self, gpu: int | None, exchange: Exchange) -> Communicator:
        machines, use = self._roster.machines, "cpu" if gpu is None else "cuda"

        def network() -> GlooNetwork | None:
            backend = connect(self.store_for(use), machines.leaders, self.rank, self.timeout_s, exchange)
            return None if backend is None else GlooNetwork(backend)

        try:
            return open_communicator(
                f"{self._roster.name[:16]}-{use}", machines, network, gpu, self.timeout_s
            )
        except (PeerError, MismatchError) as error:
            raise renumbered(error, self.global_ranks) from None

    def new_gloo(self, use: str, channel: Channel) -> Any:
        """Part of a job of the channel: a Gloo backend of all ranks."""
        everyone = range(len(self.global_ranks))
        backend = connect(self.store_for(use), everyone, self.rank, self.timeout_s, channel.exchange)
        self._gloos.append(backend)  # torch would keep only its C++ half
        return backend

    def check_usable(self) -> None:
        """For calls that bypass our queue."""
        for channel in filter(None, (self.cpu, self.cuda)):
            channel.check_usable()

    def channel_for(self, tensor: torch.Tensor) -> Channel:
        if not tensor.is_cuda:
            return self.cpu
        if self.cuda is None:
            if self._closed:
                raise InputError("this process group has been destroyed; make a new one")
            # A rank that died since the group began would be missed only at the timeout of a new rendezvous.
            self.cpu.submit(partial(self.cpu.agree, "a first CUDA tensor"), [], blocking=True)
            self.cuda = CudaChannel(self._open(tensor.get_device(), self.cpu.exchange), self.global_ranks)
            lifetime.keep(self, self.cuda)
            Collectives.faulty_edge_found |= bool(self.cuda.member.gpu and self.cuda.member.gpu.faults)
        return self.cuda

    def all_reduce(self, tensor: torch.Tensor, op: str, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        return channel.submit(partial(channel.comm.all_reduce, tensor, op), [tensor], blocking)

    def all_reduce_many(self, tensors: Tensors, op: str, blocking: bool) -> dist.Work:
        """One message for each type. The tensors are on one device."""
        channel, tensors = self.channel_for(tensors[0]), list(tensors)

        def job() -> None:
            # One turn, so that a rank which fails between two messages leaves rather than falls out of step.
            with channel.member:
                with channel.member.checking():
                    by_type = defaultdict(list)
                    for index, tensor in enumerate(tensors):
                        view = view_of(tensor, "tensors", index)
                        arguments.check_writable(view, f"tensors[{index}]")
                        by_type[view.type].append(view)
                channel.agree(described("all_reduce_coalesced", tensors, op=op), wait=False)
                for views in by_type.values():
                    gpu = views[0].gpu
                    stream = None if gpu is None else torch.cuda.current_stream(gpu).cuda_stream
                    with packed(views, stream, write_back=True) as message:
                        channel.comm.all_reduce(message, op, stream=stream)

        return channel.submit(job, tensors, blocking)

    def reduce(self, tensor: torch.Tensor, op: str, root: int, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        return channel.submit(partial(channel.comm.reduce, tensor, op, root=root), [tensor], blocking)

    def broadcast(self, tensor: torch.Tensor, root: int, blocking: bool) -> dist.Work:
        channel = self.channel_for(tensor)
        if tensor.dtype in _TYPES:
            return channel.submit(partial(channel.comm.broadcast, tensor, root), [tensor], blocking)
        words = as_supported_type(tensor)

        def job() -> None:
            # The engine would take any two types of one size for the same. A graph holds only data calls.
            if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                channel.agree(described("broadcast", [tensor], root=root), wait=False)
            channel.comm.broadcast(words, root)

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
