"""Accelerate on p2ptree. It knows a closed list of backends, but accepts a group that is already made.

torchrun --nproc-per-node 2 examples/accelerate_ddp.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator

dist.init_process_group("p2ptree")
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
linear = torch.nn.Linear(8, 1)
batches = torch.utils.data.DataLoader(torch.randn(2048, 8), batch_size=32)
model, optimizer, batches = accelerator.prepare(
    linear, torch.optim.SGD(linear.parameters(), lr=0.15), batches
)
for x in batches:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)))
    optimizer.step()

errors = accelerator.gather((linear.weight.detach() - 1).abs())
accelerator.print(f"{accelerator.num_processes} ranks, {dist.get_backend()}: error {errors.max().item():.1e}")
accelerator.end_training()
