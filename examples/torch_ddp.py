"""DistributedDataParallel on p2ptree. The backend's name is the only change.

torchrun --nproc-per-node 3 examples/torch_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("p2ptree")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.15)
torch.manual_seed(dist.get_rank())
for _ in range(30):
    x = torch.randn(32, 8, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()

dist.barrier()  # raises any error of the last step on a GPU, so it belongs before a checkpoint
if dist.get_rank() == 0:
    error = (model.module.weight - 1).abs().max().item()
    print(f"{dist.get_world_size()} ranks, {dist.get_backend()}: error {error:.1e}")
dist.destroy_process_group()
