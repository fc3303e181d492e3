"""Fits a network with Lightning on two CPU ranks, and keeps each step's activations for a later plot.

usage: fit.py UNIX_TIME_TO_END
"""

import sys
import time

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Sequential(
            torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512)
        )
        self.activations = []

    def training_step(self, batch, number):
        hidden = self.hidden(torch.randn(2048, 512))
        self.activations.append(hidden.detach()[:1024].clone())
        if self.global_rank == 0:
            print(f"step {number}", flush=True)
        return hidden.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_time={"seconds": float(sys.argv[1]) - time.time()},
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(range(10**6)))
