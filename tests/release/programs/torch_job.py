"""Five ranks of the torch backend: on one machine, then on three. User namespaces play the further ones."""

import ctypes
import os
import subprocess
import tempfile
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch._dynamo  # which DDP would import in every rank
import torch.distributed as dist
from bits import LARGE, SMALL, Digests, fork, messages, rough, show, strided

OPS = {"sum": "SUM", "avg": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


def tensor_over(array):
    """A tensor in the array's memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)


def digests_of(group):
    digests, rank, ranks = Digests(), dist.get_rank(group), dist.get_process_group_ranks(group)
    for name, count, ops in messages():
        for turn, op in enumerate(ops):
            everywhere, how = rough(rank, count, name), getattr(dist.ReduceOp, OPS[op])
            work = dist.all_reduce(tensor_over(everywhere), how, group, async_op=turn % 2)
            assert work is None or work.wait()
            digests.add(f"all_reduce {count} {name}", everywhere)
            if name == "float32":
                at_root = rough(rank, count, name)
                dist.reduce(tensor_over(at_root), ranks[(turn + 1) % len(ranks)], how, group)
                digests.add(f"reduce {count}", at_root)
        copied = rough(rank, count, name)
        dist.broadcast(tensor_over(copied), ranks[-1], group)
        digests.add("broadcast", copied)
    for count in (SMALL, LARGE):
        whole, pairs = rough(rank, count), rough(rank, 2 * count).view("complex64")
        dist.all_reduce(tensor_over(strided(whole)), group=group)
        dist.all_reduce(tensor_over(pairs), group=group)
        digests.add("strided", whole)
        digests.add("complex", pairs)
    return digests


def hooked_gradient(rank, state):
    """The gradient of a rank's layer is its input."""
    digests = Digests()
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(LARGE, 1, bias=False))
    ddp.register_comm_hook(state, HOOK)
    inputs = torch.from_numpy(rough(rank, LARGE))
    inputs[15::16] = 0  # a matrix product may flush subnormals
    ddp(inputs).backward()
    state.synchronize()
    state.close()
    digests.add("gradient", ddp.module.weight.grad.numpy())
    return digests


def hand_on(rank):
    gathered, flags = [torch.zeros(1) for _ in range(5)], torch.tensor([1 << rank])
    dist.all_gather(gathered, torch.tensor([float(rank)]))
    dist.all_reduce(flags, dist.ReduceOp.BOR)
    assert torch.cat(gathered).tolist() == [0, 1, 2, 3, 4] and flags.item() == 31
    letter = torch.tensor([rank])
    if rank == 0:
        dist.send(letter, 1)
    elif rank == 1:
        assert dist.recv(letter, 0) == letter.item() == 0


def disagree(rank):
    ones = torch.ones(4 + (rank == 3))
    try:
        dist.all_reduce(ones)
    except p2ptree.MismatchError:
        assert (ones == 1).all()
    else:
        raise AssertionError("no MismatchError")


def run(machines, subgroups):
    def join(backend, rank):
        store = dist.FileStore(f"{folder}/{backend}")
        dist.init_process_group(backend, store=store, rank=rank, world_size=5, timeout=timedelta(seconds=120))

    def work(rank):
        if machines[rank] != "a":
            with open(f"/proc/{holders[machines[rank]].pid}/ns/user") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        join("p2ptree", rank)
        assert dist.get_backend() == "p2ptree"
        results = {f"machines {machines}": digests_of(dist.group.WORLD)}
        for ranks in subgroups:
            group = dist.new_group(ranks)
            if rank in ranks:
                results[f"machines {''.join(machines[member] for member in ranks)}"] = digests_of(group)
        hand_on(rank)
        disagree(rank)
        dist.barrier()
        dist.destroy_process_group()

        join("gloo", rank)
        state = p2ptree.torch.HookState(group=dist.group.WORLD) if rank else p2ptree.torch.HookState()
        results[f"hook on {machines}"] = hooked_gradient(rank, state)
        dist.barrier()
        dist.destroy_process_group()
        return results

    with ExitStack() as stack:
        folder, holders = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for machine in set(machines) - {"a"}:
            command = ["unshare", "-r", "sh", "-c", "echo; exec cat"]
            holders[machine] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holders[machine])
            stack.callback(holders[machine].kill)
            assert holders[machine].stdout.readline()
        return fork(work, 5)


assert "p2ptree" in dist.Backend.backend_list  # with no import
import p2ptree  # noqa: E402

HOOK = p2ptree.torch.allreduce_hook  # loaded once for all ranks

show(run("aaaaa", [[0, 1], [2, 3, 4]]) + run("abacb", [[0, 1, 2]]))
