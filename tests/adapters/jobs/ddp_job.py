"""Trains one small network under DDP in many ways, on p2ptree and on Gloo, and compares."""

import copy
import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("p2ptree")  # before p2ptree is imported
import p2ptree  # noqa: E402

RANK, SIZE, OURS, GLOO = (
    dist.get_rank(),
    dist.get_world_size(),
    dist.group.WORLD,
    dist.new_group(backend="gloo"),
)
STEPS = 4


class Network(nn.Module):
    def __init__(self, with_branch=False):
        super().__init__()
        torch.manual_seed(RANK)  # DDP must broadcast rank 0's
        self.body = nn.Sequential(
            nn.Linear(16, 200),
            nn.BatchNorm1d(200),
            nn.Tanh(),
            nn.Linear(200, 200),
            nn.Tanh(),
            nn.Linear(200, 4),
        )
        self.branches = nn.ModuleList(nn.Linear(16, 4) for _ in range(2 * with_branch))

    def forward(self, x):
        return self.body(x) + (self.branches[0](x) if self.branches and RANK == 1 else 0)


def loss_of(model, step, dtype=torch.float32):
    batch = torch.randn(8, 20, generator=torch.Generator().manual_seed(100 * step + RANK)).to(dtype)
    return (model(batch[:, :16]) - batch[:, 16:]).square().mean()


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def assert_same_on_all_ranks(values, what):
    everyone = [torch.empty_like(values) for _ in range(SIZE)]
    dist.all_gather(everyone, values, GLOO)
    assert all(torch.equal(other, values) for other in everyone), what


def wrap(group, network, hook=None, **options):
    ddp = DistributedDataParallel(network, process_group=group, **options)
    if hook:
        ddp.register_comm_hook(*hook(group))
    return ddp


def train(group, uneven=False, compiled=False, **options):
    network = Network(with_branch="find_unused_parameters" in options)
    ddp = wrap(group, network, bucket_cap_mb=25 if compiled else 0.05, **options)
    model = torch.compile(ddp, backend="aot_eager") if compiled else ddp
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05, momentum=0.5)
    with ddp.join(enable=uneven):
        for step in range(STEPS - uneven * (RANK % 3)):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
    return flat(ddp.parameters())


def our_hook(group):
    return p2ptree.torch.HookState(group), p2ptree.torch.allreduce_hook


def float16_hook(group):
    return group, default_hooks.fp16_compress_hook


def power_sgd_hook(group):
    state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=4, start_powerSGD_iter=2)
    return state, powerSGD_hook.powerSGD_hook


def gradient_error(group, dtype, hook, one_bucket):
    """Against the float64 mean of the ranks' own gradients."""
    network = Network().to(dtype)
    ddp = DistributedDataParallel(network, process_group=group, bucket_cap_mb=25 if one_bucket else 0.05)
    if hook:
        ddp.register_comm_hook(*hook(group))
    errors = []
    for step in range(STEPS):
        ddp.zero_grad()
        alone = copy.deepcopy(network)
        loss_of(alone, step, dtype).backward()
        exact = flat(parameter.grad for parameter in alone.parameters())
        dist.all_reduce(exact, group=GLOO)
        loss_of(ddp, step, dtype).backward()
        gradients = flat(parameter.grad for parameter in network.parameters())
        assert_same_on_all_ranks(gradients, (dtype, hook))
        errors.append(gradients - exact / SIZE)
    return torch.cat(errors).norm().item()


def report(line):
    if RANK == 0:
        print(line, flush=True)


def compare(name, ours, gloos):
    assert_same_on_all_ranks(ours, name)
    distance = (ours - gloos).abs().max().item()
    assert distance <= 1e-6, (name, distance)
    report(f"{name}: {distance:.1e} from Gloo")


plain = train(GLOO)
assert (plain - flat(Network().parameters())).abs().max() > 1e-3
compare("plain", train(OURS), plain)
for option in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "uneven", "compiled"):
    compare(option, train(OURS, **{option: True}), train(GLOO, **{option: True}))
compare("hook on Gloo", train(GLOO, hook=our_hook), plain)
compare("hook on p2ptree", train(OURS, hook=our_hook), plain)
compare("hook with join", train(GLOO, hook=our_hook, uneven=True), train(GLOO, uneven=True))

for name, dtype, hook in (
    ("bfloat16", torch.bfloat16, None),
    ("float16 hook", torch.float32, float16_hook),
    ("PowerSGD", torch.float32, power_sgd_hook),
):
    ratio = gradient_error(OURS, dtype, hook, True) / gradient_error(GLOO, dtype, hook, True)
    assert ratio <= 1.1, (name, ratio)
    report(f"{name}: {ratio:.2f} of Gloo's error")
# PowerSGD makes calls from its callbacks, which race with the next bucket's unless the backend orders them.
assert gradient_error(OURS, torch.float32, power_sgd_hook, one_bucket=False) > 0

hooked = wrap(None, Network(), our_hook)
copy.deepcopy(hooked), pickle.loads(pickle.dumps(hooked))
report("all passed")  # and the groups are never destroyed
