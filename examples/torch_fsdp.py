"""FSDP2 on p2ptree. The backend's name is the only change; `stats()` shows what it carried.

torchrun --nproc-per-node 3 examples/torch_fsdp.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import p2ptree

dist.init_process_group("p2ptree")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

model = torch.nn.Linear(8, 6).to(device)
fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
torch.manual_seed(dist.get_rank())
for _ in range(30):
    x = torch.randn(32, 8, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).expand(-1, 6)).backward()
    optimizer.step()

error = (model.weight.full_tensor() - 1).abs().max().item()
dist.barrier()  # raises any error of the last step on a GPU, so it belongs before a checkpoint
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks, {dist.get_backend()}: error {error:.1e}")
    print(p2ptree.torch.stats())
dist.destroy_process_group()
