"""The process group that `init_process_group("p2ptree")` makes."""

import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from p2ptree.runtime import ALL_REDUCE, BROADCAST, REDUCE, log
from p2ptree.torch import fallback
from p2ptree.torch.compiler import never_compiled
from p2ptree.torch.queues import Queues
from p2ptree.torch.tensors import OPS, TYPES, Tensors, as_words, can_reduce, described, is_dense, writing_to
from p2ptree.torch.work import Message, Several

_HANDED_ON = (
    "_allgather_base",
    "_reduce_scatter_base",
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_to_all_single",
    "allgather",
    "allgather_coalesced",
    "allgather_into_tensor_coalesced",
    "alltoall",
    "alltoall_base",
    "gather",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
    "scatter",
)
_OPTION_NAMES = ("reduceOp", "rootRank", "rootTensor", "timeout", "asyncOp")
_c10d: Any = torch._C._distributed_c10d
# Its methods are overloaded in C++, in ways that a Python signature cannot repeat.
_ProcessGroup: Any = dist.ProcessGroup


@never_compiled
class P2ptreeGroup(_ProcessGroup):  # type: ignore[misc]
    """Method and argument names are torch's. C++ callers such as DDP reach these methods too.

    There are two inner groups for each kind of device. Calls that are never ours go straight to one,
    which runs beside our queue. Reductions of other types and ops first agree in our queue, so that a
    rank on our path hears of them, and go on to the other from there.
    """

    _nccl_was_used: ClassVar[bool] = False

    def __init__(self, backend_name: str, options: Any, nccl_options: object) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._backend_name, self._store, self._nccl_options = backend_name, options.store, nccl_options
        numbers = options.global_ranks_in_group or range(options.group_size)
        self.queues = Queues(options.store, self.rank(), numbers, options.timeout.total_seconds())
        self._batch: list[dist.Work] | None = None
        self._logged: set[str] = set()
        try:
            gloo = self.queues.new_gloo("gloo", self.queues.cpu)
        except BaseException:
            self.queues.close(abandon=True)
            raise
        # torch keeps the group's name, and finds its devices, in the registered backends.
        fallback.register_gloo(self, gloo)
        group: Any = weakref.proxy(self)
        gloo.on_new_timeout = partial(P2ptreeGroup.set_timeout, group)
        self._inner = {("Gloo", "direct"): fallback.gloo_group(options.store, gloo)}

    def getBackendName(self) -> str:
        return self._backend_name

    def set_timeout(self, timeout: timedelta) -> None:
        self.queues.set_timeout(timeout.total_seconds())
        for inner in self._inner.values():
            fallback.set_timeout(inner, timeout)

    def get_group_store(self) -> Any:
        return self._store

    def allreduce(self, tensors: Any, opts: Any = None, timeout: object = None, op: Any = None) -> dist.Work:
        if type(opts) is not _c10d.AllreduceOptions:
            tensors = _listed(tensors)
            opts = _options(_c10d.AllreduceOptions, reduceOp=_given(opts, op), timeout=timeout)
        name = OPS.get(opts.reduceOp.op)
        if name and len(tensors) == 1 and can_reduce(tensors[0]):
            queue = self.queues[tensors[0].get_device()]
            return self._kept(queue.collective(ALL_REDUCE, tensors, name, 0, opts))
        return self._agree_and_hand_on("allreduce", tensors, opts, op=opts.reduceOp.op.name)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or _c10d.AllreduceCoalescedOptions()
        name = OPS.get(opts.reduceOp.op)
        if name and all(map(can_reduce, tensors)) and len({tensor.device for tensor in tensors}) == 1:
            queue = self.queues[tensors[0].get_device()]
            words = described("all_reduce_coalesced", tensors, op=name)
            task = partial(queue.endpoint.all_reduce_many, tensors := list(tensors), name, words)
            return self._kept(queue.submit(task, tensors, opts))
        return self._agree_and_hand_on("allreduce_coalesced", tensors, opts, op=opts.reduceOp.op.name)

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, timeout: object = None, root: int | None = None
    ) -> dist.Work:
        if type(opts) is not _c10d.ReduceOptions:
            tensors = _listed(tensors)
            opts = _options(_c10d.ReduceOptions, rootRank=_given(opts, root), reduceOp=op, timeout=timeout)
        name = OPS.get(opts.reduceOp.op)
        if name and len(tensors) == 1 and can_reduce(tensors[0]):
            queue = self.queues[tensors[0].get_device()]
            return self._kept(queue.collective(REDUCE, tensors, name, opts.rootRank, opts))
        return self._agree_and_hand_on("reduce", tensors, opts, op=opts.reduceOp.op.name, root=opts.rootRank)

    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: object = None, root: int | None = None
    ) -> dist.Work:
        if type(opts) is not _c10d.BroadcastOptions:
            tensors = _listed(tensors)
            opts = _options(_c10d.BroadcastOptions, rootRank=_given(opts, root), timeout=timeout)
        if len(tensors) != 1 or not is_dense(tensor := tensors[0]):
            return self._agree_and_hand_on("broadcast", tensors, opts, root=opts.rootRank)
        queue, source = self.queues[tensor.get_device()], opts.rootRank
        if tensor.dtype in TYPES:
            return self._kept(queue.collective(BROADCAST, tensors, "sum", source, opts))
        same_memory = as_words(tensor)

        def task() -> None:
            # The engine would take any two types of one size for the same. A graph holds only data calls.
            if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                queue.endpoint.agree(described("broadcast", [tensor], root=source), wait=False)
            queue.endpoint.collective(BROADCAST, same_memory, "sum", source, None, None)

        return self._kept(queue.submit(task, [tensor], opts))

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:
        if type(opts) is not _c10d.BarrierOptions:
            opts = _options(_c10d.BarrierOptions, timeout=_given(opts, timeout))
        return self._kept(self.queues.barrier(opts))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> dist.Work:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._message("recv_anysource", tensors, tag)

    def _message(self, name: str, tensors: Tensors, *arguments: int) -> dist.Work:
        """CUDA tensors go through the host. Two ranks alone cannot prove their edge, and torch gives a
        group written in Python no way to batch messages, without which NCCL's can deadlock.
        """
        self.queues.check()
        self._log(name, "Gloo")
        start, timeout_s = getattr(self._inner["Gloo", "direct"], name), self.queues.timeout_s
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        if name == "send" or not on_gpu:
            on_host = [tensor.detach().cpu().contiguous() for tensor in tensors] if on_gpu else tensors
            return self._kept(Message(start(on_host, *arguments), lambda: tensors, timeout_s))
        (tensor,) = tensors
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        stream = torch.cuda.current_stream(tensor.device)

        def deliver() -> Tensors:
            with torch.cuda.device(tensor.device), torch.cuda.stream(stream), writing_to(tensors):
                tensor.copy_(staged)
            return tensors

        return self._kept(Message(start([staged], *arguments), deliver, timeout_s))

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device_type: torch.device) -> dist.Work:
        batch, self._batch = self._batch, None
        return Several([work for work in batch or () if work is not None], device_type)

    def _kept(self, work: dist.Work) -> dist.Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _hand_on(self, name: str, /, *arguments: Any, **keywords: Any) -> dist.Work:
        self.queues.check()
        tensor = _first_tensor([*arguments, *keywords.values()])
        if tensor is not None and tensor.is_cuda:
            # Opening proves the peer edges. Kernels that wait for other GPUs must start in one order on all.
            self.queues[tensor.get_device()].precede_current_stream()
        return self._kept(getattr(self._inner_for(name, tensor, "direct"), name)(*arguments, **keywords))

    def _agree_and_hand_on(self, name: str, tensors: Tensors, opts: Any, **details: object) -> dist.Work:
        if not tensors or tensors[0].is_meta or (tensors[0].is_cuda and not is_dense(tensors[0])):
            return self._hand_on(name, tensors, opts)
        queue, call = self.queues[tensors[0].get_device()], described(name, tensors, **details)
        tensors = list(tensors)

        def task() -> None:
            queue.endpoint.agree(call)
            inner = self._inner_for(call, tensors[0], "queued-cuda" if queue.uses_gpus else "queued")
            with writing_to(tensors):
                # Gloo would take a strided tensor for the memory that starts at its address.
                copies = [tensor.contiguous() if is_dense(tensor) else tensor for tensor in tensors]
                if work := getattr(inner, name)(copies, own_opts):
                    work.wait()
                for tensor, copy in zip(tensors, copies, strict=True):
                    if copy is not tensor:
                        tensor.copy_(copy)

        # C++ lends its options only for the length of the call.
        own_opts = _options(type(opts), **{key: getattr(opts, key, None) for key in _OPTION_NAMES})
        return self._kept(queue.submit(task, tensors, opts))

    def _inner_for(self, call: str, tensor: torch.Tensor | None, use: str) -> dist.ProcessGroup:
        library = "NCCL" if tensor is not None and tensor.is_cuda and dist.is_nccl_available() else "Gloo"
        self._log(call, library)
        if (library, use) not in self._inner:
            if library == "NCCL":
                self._inner[library, use] = self._new_nccl(use)
            else:
                queue = self.queues[-1 if tensor is None else tensor.get_device()]
                backend = self.queues.new_gloo(f"gloo-{use}", queue)
                self._inner[library, use] = fallback.gloo_group(self._store, backend)
        return self._inner[library, use]

    def _new_nccl(self, use: str) -> dist.ProcessGroup:
        queues = self.queues
        if Queues.faulty_edge_found:
            fallback.keep_nccl_off_peer_access(
                lambda: P2ptreeGroup._nccl_was_used or fallback.other_nccl_groups_have_started()
            )
        P2ptreeGroup._nccl_was_used = True
        store = queues.store_for(f"nccl-{use}")
        return fallback.nccl_group(store, self.rank(), queues.numbers, queues.timeout_s, self._nccl_options)

    def _log(self, call: str, library: str) -> None:
        if (line := f"{call.partition('(')[0]} to {library}") not in self._logged:
            self._logged.add(line)
            log().info("rank %d hands %s to %s", self.queues.numbers[self.rank()], call, library)

    def shutdown(self) -> None:
        """Queued calls finish first, unless the script is failing."""
        error = sys.exception()
        is_failing = bool(error.code) if isinstance(error, SystemExit) else error is not None
        try:
            self.queues.close(abandon=is_failing)
        finally:
            for inner in self._inner.values():
                inner.shutdown()

    def abort(self) -> None:
        try:
            self.queues.close(abandon=True)
        finally:
            for inner in self._inner.values():
                inner.abort()


def _handing_on(name: str) -> Callable[..., dist.Work]:
    @never_compiled
    def method(self: P2ptreeGroup, *arguments: Any, **keywords: Any) -> dist.Work:
        return self._hand_on(name, *arguments, **keywords)

    return method


for _name in _HANDED_ON:
    setattr(P2ptreeGroup, _name, _handing_on(_name))


def _first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, list | tuple):
        return next((found for found in map(_first_tensor, value) if found is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _given(positional: object, keyword: object) -> object:
    return keyword if positional is None else positional


def _options(kind: type, **fields: object) -> Any:
    options = kind()
    for name, value in fields.items():
        if value is not None:
            setattr(options, name, value)
    return options
