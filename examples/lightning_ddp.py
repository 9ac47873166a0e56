"""Lightning on p2ptree, which takes the backend's name in its strategy.

python examples/lightning_ddp.py
"""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, x):
        return torch.nn.functional.mse_loss(self.linear(x), x.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.15)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Regression()
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="p2ptree"),
        devices="auto" if torch.cuda.is_available() else 2,
        max_steps=30,
        barebones=True,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(2048, 8), batch_size=32))
    if trainer.is_global_zero:
        error = (model.linear.weight - 1).abs().max().item()
        print(f"{trainer.world_size} ranks, {dist.get_backend()}: error {error:.1e}")
